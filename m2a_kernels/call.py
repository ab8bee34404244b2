"""A call, nested as users write it and flat as autograd, the operators and the kernels take it."""

import itertools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

from torch import Tensor

from m2a_kernels.roles import ACTIVATION, BOUNDARIES, SEEDS, Role
from m2a_kernels.terms import KINDS, LoRA, Projection, Term, output_width, terms_of, thin_rank


@dataclass(eq=False)
class Call:
    """Projections of one input. Once `validation.make_call` has made it, each tensor is laid out as its role says.

    All are then on one device. Weights, biases and bases have x's dtype. All factors share one, x's or float32.

    Args:
        x: [samples, seq_len, d_in], [samples, d_in], or [tokens, d_in] with `cu_seqlens`
        cu_seqlens: [samples + 1], rising from 0 to tokens; a segment may be empty
        seeds: one for each of `loras`; None when no term has dropout
    """

    x: Tensor
    projections: Sequence[Projection]
    cu_seqlens: Tensor | None = None
    seeds: Tensor | None = None

    TENSORS: ClassVar[dict[str, Role]] = {"x": ACTIVATION, "cu_seqlens": BOUNDARIES, "seeds": SEEDS}
    SCALARS: ClassVar[tuple[str, ...]] = ()

    @property
    def loras(self) -> list[LoRA]:
        """Every LoRA term, projection by projection."""
        return [term for projection in self.projections for term in projection.lora]

    @property
    def terms(self) -> list[Term]:
        """Every term, in the order of the flat form."""
        return [term for projection in self.projections for term in terms_of(projection)]

    @property
    def rank(self) -> int:
        """The width of all that the forward pass keeps for a token."""
        return sum([thin_rank(term) for term in self.terms])

    @property
    def parts(self) -> list[Any]:
        """The call itself, then each projection followed by its terms: the order of the flat form."""
        parts: list[Any] = [self]
        for projection in self.projections:
            parts += [projection, *terms_of(projection)]
        return parts


class Batch(NamedTuple):
    """What may differ between the calls of one plan, apart from the tensors. `seq_len` is 0 in a packed batch."""

    tokens: int
    samples: int
    seq_len: int
    scalars: tuple[float, ...]


def batch_of(x: Tensor, cu_seqlens: Tensor | None, scalars: Sequence[float] = ()) -> Batch:
    shape = x.shape
    if cu_seqlens is not None:
        return Batch(shape[0], cu_seqlens.shape[0] - 1, 0, tuple(scalars))
    seq_len = math.prod(shape[1:-1])
    return Batch(shape[0] * seq_len, shape[0], seq_len, tuple(scalars))


class Flat(NamedTuple):
    """A call's tensors, each in a numbered *slot*, with x first.

    Args:
        layout: the number of projections, each one's numbers of terms, and then 1 or 0 for each tensor that the parts
            declare, as it is there or not
    """

    tensors: list[Tensor]
    layout: list[int]
    scalars: list[float]


def flatten(call: Call) -> Flat:
    tensors, scalars, layout = [], [], [len(call.projections)]
    for projection in call.projections:
        layout += [len(getattr(projection, kind)) for kind in KINDS]
    for part in call.parts:
        for name in part.TENSORS:
            tensor = getattr(part, name)
            layout.append(0 if tensor is None else 1)
            if tensor is not None:
                tensors.append(tensor)
        scalars += [float(getattr(part, name)) for name in part.SCALARS]
    return Flat(tensors, layout, scalars)


def unflatten(tensors: Iterable[Any], layout: Sequence[int], scalars: Iterable[float]) -> Call:
    """Undo `flatten`."""
    values, numbers = iter(tensors), iter(scalars)
    end = 1 + layout[0] * len(KINDS)
    counts, present = iter(layout[1:end]), iter(layout[end:])

    def fields(part: Any) -> dict[str, Any]:
        found = {name: next(values) if next(present) else None for name in part.TENSORS}
        return found | {name: next(numbers) for name in part.SCALARS}

    head, projections = fields(Call), []
    for _ in range(layout[0]):
        own = fields(Projection)
        for name, kind in KINDS.items():
            own[name] = [kind(**fields(kind)) for _ in range(next(counts))]
        projections.append(Projection(**own))
    return Call(projections=projections, **head)


def places_of(layout: Sequence[int]) -> Any:
    """Return a call that has each tensor's slot in that tensor's place."""
    return unflatten(itertools.count(), layout, itertools.repeat(0.0))


def roles_of(call: Call) -> list[Role]:
    """Return the role of each slot."""
    return [role for part in call.parts for name, role in part.TENSORS.items() if getattr(part, name) is not None]


class ProjectionShape(NamedTuple):
    """The sizes that do not change from batch to batch. `kron` has (p, q, m, n) for each term."""

    d_in: int
    d_out: int
    ranks: tuple[int, ...]
    kron: tuple[tuple[int, int, int, int], ...]


def shape_of(d_in: int, projection: Projection) -> ProjectionShape:
    return ProjectionShape(
        d_in,
        output_width(projection),
        tuple(term.a.shape[-2] for term in projection.lora),
        tuple((term.c.shape[0], term.d.shape[1], term.c.shape[1], term.d.shape[2]) for term in projection.kron),
    )
