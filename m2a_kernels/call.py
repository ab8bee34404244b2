"""What a backend receives: a validated call, and the buffers for its gradients."""

from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from m2a_kernels.terms import LoRA, Projection, output_width


@dataclass(eq=False)
class Call:
    """Projections of one input, as a packed batch. A padded batch is a packed one with equal segments.

    All tensors are on one device, and contiguous except for weights, which have stride 1 in one of their two
    dimensions. Weights, biases and bases ([tokens, d_out]) have x's dtype. All factors share one dtype, which is x's
    or float32. Ids are int64 and gates float32, both [samples].

    Args:
        x: [tokens, d_in]
        seq_len: the tokens in each sample when there are no `cu_seqlens`, else 0
        cu_seqlens: int32 [samples + 1], rising from 0 to tokens; a segment may be empty
        seeds: int64, one for each of `loras`; None when no term has dropout
        schedule: "auto", "beside" or "inside"
    """

    x: Tensor
    projections: list[Projection]
    seq_len: int
    cu_seqlens: Tensor | None
    seeds: Tensor | None
    schedule: str

    @property
    def samples(self) -> int:
        if self.cu_seqlens is not None:
            return self.cu_seqlens.shape[0] - 1
        return self.x.shape[0] // max(self.seq_len, 1)

    @property
    def loras(self) -> list[LoRA]:
        """Every LoRA term, projection by projection."""
        return [term for projection in self.projections for term in projection.lora]


@dataclass(eq=False)
class ProjectionGrads:
    """Buffers for (dA, dB) of each LoRA term and (dC, dD) of each Kronecker term; None where none is wanted.

    They are contiguous and uninitialised, with their parameter's shape and dtype. A backend writes every element,
    so rows of dD that no sample used get zeros.
    """

    lora: list[tuple[Tensor | None, Tensor | None]]
    kron: list[tuple[Tensor | None, Tensor | None]]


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
        tuple(term.a.shape[0] for term in projection.lora),
        tuple((term.c.shape[0], term.d.shape[1], term.c.shape[1], term.d.shape[2]) for term in projection.kron),
    )
