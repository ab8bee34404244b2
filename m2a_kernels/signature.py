"""The keys under which a call is known again.

Each holds all that validation and the backends look at. So an invalid call never has a valid one's key, and a call
whose key is known needs no validation. An invalid call may make either function raise anything.
"""

from collections.abc import Hashable
from math import inf
from operator import attrgetter
from typing import Any

from torch import Tensor

from m2a_kernels.call import Call
from m2a_kernels.terms import KINDS, Projection, tables_of

_facts = attrgetter("dtype", "device", "requires_grad", "shape")
_terms = attrgetter(*KINDS)
_tensors = {part: attrgetter(*part.TENSORS) for part in (Call, Projection, *KINDS.values())}
_scalars = {kind: attrgetter(*kind.SCALARS, "__class__") for kind in KINDS.values()}
_readers = [(_tensors[kind], _scalars[kind]) for kind in KINDS.values()]


def identify(call: Call) -> tuple[tuple[Hashable, ...], list[Tensor]]:
    """Return a key with the call's exact sizes and scalars, and its tensors as `flatten` would.

    This runs at every call, and is written for speed.
    """
    values, own = list(_tensors[Call](call)), _tensors[Projection]
    rest: list[Any] = [type(call.projections)]
    for projection in call.projections:
        values += own(projection)
        rest.append(type(projection))
        for terms, (tensors_of, scalars_of) in zip(_terms(projection), _readers, strict=False):
            rest += (type(terms), len(terms))
            for term in terms:
                values += tensors_of(term)
                rest += scalars_of(term)
    tensors = [value for value in values if value is not None]
    return (*rest, *map(type, rest), *map(type, values), *map(_facts, tensors)), tensors


def describe(call: Call) -> list[Hashable]:
    """Return the key of the call's form, which has no scale, and no size that follows the batch."""
    lead = call.x.shape[:-1]
    samples = lead[0] if call.cu_seqlens is None else call.cu_seqlens.shape[0] - 1
    key: list[Any] = [type(call.projections)]
    for projection in call.projections:
        for terms in _terms(projection):
            key += (type(terms), len(terms))
    key += [len({getattr(term, name).shape[0] for name in tables_of(term)}) for term in call.loras]
    for part in call.parts:
        key.append(type(part))
        for name, role in part.TENSORS.items():
            tensor = getattr(part, name)
            if tensor is None:
                key.append(None)
            else:
                sizes = role.describe(tensor, lead, samples)
                key += (type(tensor), tensor.dtype, tensor.device, tensor.requires_grad, sizes)
        for name in part.SCALARS:
            value = getattr(part, name)
            key += (type(value), -inf < value < inf if name == "scale" else value)
    return key
