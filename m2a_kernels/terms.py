"""What a caller hands to the operation: adapter terms, and projections made of them.

Each class declares its tensors in `TENSORS`, with their roles, and a term its numbers in `SCALARS`, `scale` first.
Flattening, planning, dtype conversion and autograd all work from those.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

from torch import Tensor

from m2a_kernels.roles import ACTIVATION, BIAS, FACTOR, GATE, IDS, WEIGHT, Role

_NARROW = 64  # the most of m·q


@dataclass(eq=False)
class LoRA:
    """The term scale · gate[i] · dropout(x[i]) Aᵀ Bᵀ for sample i.

    Args:
        a: [r, d_in], or a table of [rows, r, d_in] with `ids`
        b: [d_out, r], or a table of [rows, d_out, r] with `ids`. A slice of a wider table is not copied.
        dropout: the chance of dropping each element of x. It always applies, so pass 0 in evaluation.
        gate: [batch], without a gradient. Samples whose gate is 0 are skipped.
        ids: [batch], each sample's row of the tables, or −1 for a sample without this term
    """

    a: Tensor
    b: Tensor
    scale: float = 1.0
    dropout: float = 0.0
    gate: Tensor | None = None
    ids: Tensor | None = None

    TENSORS: ClassVar[dict[str, Role]] = {"a": FACTOR, "b": FACTOR, "gate": GATE, "ids": IDS}
    SCALARS: ClassVar[tuple[str, ...]] = ("scale", "dropout")


@dataclass(eq=False)
class Kron:
    """The term scale · x[i] kron(c, d[ids[i]]) for sample i, with p·q = d_in and m·n = d_out.

    Factors that another network makes for each sample are a table with `ids = arange(batch)`.

    Args:
        c: [p, m], shared by all ids
        d: [rows, q, n], one row for each id. A slice of a wider table is not copied.
        ids: [batch], −1 for a sample without this term
    """

    c: Tensor
    d: Tensor
    ids: Tensor
    scale: float = 1.0

    TENSORS: ClassVar[dict[str, Role]] = {"c": FACTOR, "d": FACTOR, "ids": IDS}
    SCALARS: ClassVar[tuple[str, ...]] = ("scale",)


Term = LoRA | Kron
# The lists of terms that a projection has, in the order in which they are flattened.
KINDS: dict[str, type[Term]] = {"lora": LoRA, "kron": Kron}


@dataclass(eq=False)
class Projection:
    """One output of `m2a_projections`: x Wᵀ + bias, or `base`, or nothing, plus the adapter terms.

    Args:
        weight: [d_out, d_in]
        bias: [d_out]
        base: another layer's output, [..., d_out], in place of weight and bias
    """

    weight: Tensor | None = None
    bias: Tensor | None = None
    lora: Sequence[LoRA] = ()
    kron: Sequence[Kron] = ()
    base: Tensor | None = None

    TENSORS: ClassVar[dict[str, Role]] = {"weight": WEIGHT, "bias": BIAS, "base": ACTIVATION}
    SCALARS: ClassVar[tuple[str, ...]] = ()


def output_width(projection: Projection) -> int:
    """Return d_out, as told by the first part that the projection has."""
    if projection.weight is not None:
        return projection.weight.shape[0]
    if projection.base is not None:
        return projection.base.shape[-1]
    if projection.lora:
        return projection.lora[0].b.shape[-2]
    return projection.kron[0].c.shape[1] * projection.kron[0].d.shape[2]


def terms_of(projection: Projection) -> list[Term]:
    return [term for kind in KINDS for term in getattr(projection, kind)]


def tables_of(term: Term) -> list[str]:
    """Return the names of the term's factors that have a row for each id. They have the same number of rows."""
    return [name for name, role in term.TENSORS.items() if role is FACTOR and getattr(term, name).ndim == 3]


def thin_rank(term: Term) -> int:
    """Return the width of the term's first product, if that is kept for the backward pass, or else 0.

    A LoRA's is. So is that of a *narrow* Kronecker term, Cᵀ X, which is then a LoRA of rank m·q in disguise:

        x kron(C, D) = x kron(C, I_q) kron(I_m, D)
    """
    if isinstance(term, LoRA):
        return term.a.shape[-2]
    (p, m), (_, q, n) = term.c.shape, term.d.shape
    return narrow_rank(p, q, m, n)


def narrow_rank(p: int, q: int, m: int, n: int) -> int:
    return m * q if m * q <= _NARROW and 2 * m * q <= min(p * q, m * n) else 0
