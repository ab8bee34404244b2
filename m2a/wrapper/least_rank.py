"""Write a layer's terms as one LoRA of the least rank, without building their sum."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from m2a_kernels import Kron, LoRA


def as_one_lora(
    adapters: Sequence[Sequence[LoRA | Kron]], d_in: int, d_out: int, precision: float
) -> tuple[Tensor, Tensor]:
    """Return A [rank, d_in], whose rows are orthonormal, and B [d_out, rank], in float64 on the CPU.

    Args:
        adapters: a layer's entry of `View.terms`
        precision: singular values below this share of the largest are rounding, and are dropped
    """
    a_parts, b_parts = [torch.zeros(0, d_in, dtype=torch.float64, device="cpu")], []
    for index, terms in enumerate(adapters):
        for a, b in map(_thin, terms):
            before = index * 2 * len(b)  # In a fused layer, the query's rows come first and the value's last.
            a_parts.append(a)
            b_parts.append(F.pad(b, (0, 0, before, d_out - len(b) - before)))
    a, b = torch.cat(a_parts), torch.cat([a_parts[0].new_zeros(d_out, 0), *b_parts], dim=1)
    if not (a.isfinite().all() and b.isfinite().all()):
        raise FloatingPointError
    (q_a, r_a), (q_b, r_b) = torch.linalg.qr(a.T), torch.linalg.qr(b)
    u, values, vh = torch.linalg.svd(r_b @ r_a.T, full_matrices=False)
    kept = values > precision * values[:1]
    return vh[kept] @ q_a.T, q_b @ (u * values)[:, kept]


def _thin(term: LoRA | Kron) -> tuple[Tensor, Tensor]:
    """Return the term's own A and B. With C = L R and D = L' R', kron(C, D) = kron(L, L') kron(R, R')."""
    if isinstance(term, LoRA):
        return _exact(term.a), _exact(term.b) * term.scale
    (c_left, c_right), (d_left, d_right) = _split(_exact(term.c)), _split(_exact(term.d[0]))
    return torch.kron(c_left, d_left).T, torch.kron(c_right, d_right).T * term.scale


def _split(matrix: Tensor) -> tuple[Tensor, Tensor]:
    """Return two factors that meet at the matrix's shorter side."""
    identity = torch.eye(min(matrix.shape), dtype=matrix.dtype, device="cpu")
    return (identity, matrix) if len(matrix) == len(identity) else (matrix, identity)


def _exact(factor: Tensor) -> Tensor:
    return factor.cpu().double().contiguous()
