"""Checks of the values in ids and `cu_seqlens`. Under tracing they run inside operators, and so survive it."""

from collections.abc import Sequence

import torch
from torch import Tensor

from m2a_kernels.call import places_of, roles_of
from m2a_kernels.compat import assert_on_device, is_traced
from m2a_kernels.roles import BOUNDARIES, FACTOR, GATE, IDS
from m2a_kernels.terms import KINDS


class Guards:
    """Checks the values that steer the CPU's kernels. A GPU's mask them and assert, so that the host need not wait.

    Args:
        tensors, layout: those of a flat call
        trusted: the caller made the ids and gates itself, and nobody else can write to them

    Attributes:
        slots: those of the ids, gates and boundaries. Autograd cannot see a write through NumPy, such as a loader's
            into a buffer that it reuses, so the backward pass gets copies of these.
    """

    def __init__(self, tensors: Sequence[Tensor], layout: Sequence[int], *, trusted: bool = False) -> None:
        places = places_of(layout)
        doubted = () if tensors[0].device.type != "cpu" else (BOUNDARIES,) if trusted else (BOUNDARIES, IDS, GATE)
        self.slots = [slot for slot, role in enumerate(roles_of(places)) if role in doubted]
        self._boundaries = places.cu_seqlens if BOUNDARIES in doubted else None
        self._tables = []
        for projection in places.projections if IDS in doubted else ():
            for kind in KINDS:
                for index, term in enumerate(getattr(projection, kind)):
                    factors = [getattr(term, name) for name, role in term.TENSORS.items() if role is FACTOR]
                    tables = [slot for slot in factors if tensors[slot].ndim == 3]
                    self._tables += [(term.ids, slot, f"{kind}[{index}]") for slot in tables[:1]]

    def check(self, tensors: list[Tensor], keep: bool) -> None:
        """With `keep`, first put copies in the guarded slots."""
        if keep:
            for slot in self.slots:
                tensors[slot] = tensors[slot].clone()
        if self._boundaries is not None:
            check_boundaries(tensors[self._boundaries], tensors[0].shape[0])
        for ids, table, term in self._tables:
            _check_ids(tensors[ids], tensors[table].shape[0], term)


def checked_ids(ids: Tensor, rows: int, term: str) -> Tensor:
    """Return a copy of the ids of the term of this name, having checked them against its table."""
    return (_checked_ids_op if _needs_operator(ids) else _checked_ids)(ids, rows, term)


def sample_of_token(cu_seqlens: Tensor, tokens: int) -> Tensor:
    """Return int64 [tokens]: the segment of each token, having checked the boundaries."""
    return (_sample_of_token_op if _needs_operator(cu_seqlens) else _sample_of_token)(cu_seqlens, tokens)


def _needs_operator(values: Tensor) -> bool:
    """An operator's first call imports Dynamo, which takes a second."""
    return is_traced() or type(values) is not Tensor or values.is_meta


def _checked_ids(ids: Tensor, rows: int, term: str) -> Tensor:
    _check_ids(ids, rows, term)
    return ids.clone()


def _sample_of_token(cu_seqlens: Tensor, tokens: int) -> Tensor:
    check_boundaries(cu_seqlens, tokens)
    token = torch.arange(tokens, device=cu_seqlens.device, dtype=cu_seqlens.dtype)
    return torch.searchsorted(cu_seqlens[1:], token, right=True)


_checked_ids_op = torch.library.custom_op("m2a::checked_ids", _checked_ids, mutates_args=())
_checked_ids_op.register_fake(lambda ids, rows, term: torch.empty_like(ids))
_sample_of_token_op = torch.library.custom_op("m2a::sample_of_token", _sample_of_token, mutates_args=())
_sample_of_token_op.register_fake(lambda cu_seqlens, tokens: cu_seqlens.new_empty(tokens, dtype=torch.int64))


def _check_ids(ids: Tensor, rows: int, term: str) -> None:
    if not ids.is_cpu:
        assert_on_device(((ids >= -1) & (ids < rows)).all(), f"{term}.ids has an id outside its table")
    elif (values := ids.tolist()) and (min(values) < -1 or max(values) >= rows):
        value = min(values) if min(values) < -1 else max(values)
        raise ValueError(
            f"{term}.ids has the id {value} at position {values.index(value)}, but its table has "
            f"{rows} rows: expected 0 to {rows - 1}, or -1 for none"
        )


def check_boundaries(cu_seqlens: Tensor, tokens: int) -> None:
    """Neighbours are compared, since their difference may overflow."""
    expected = f"cu_seqlens must start at 0, never fall, and end at the number of tokens, {tokens}"
    if not cu_seqlens.is_cpu:
        rising = (cu_seqlens[1:] >= cu_seqlens[:-1]).all()
        assert_on_device((cu_seqlens[0] == 0) & (cu_seqlens[-1] == tokens) & rising, expected)
        return
    values = cu_seqlens.tolist()
    if values[0] != 0 or values[-1] != tokens or values != sorted(values):
        raise ValueError(f"{expected}; got {cu_seqlens}")
