"""Adam on the rows of a table that a batch touched. Its cost does not depend on the size of the table."""

import math

import torch
from torch import Tensor

from m2a_kernels.backends import cuda


@torch.no_grad()
def row_adam_step(
    table: Tensor,
    exp_avg: Tensor,
    exp_avg_sq: Tensor,
    steps: Tensor,
    ids: Tensor,
    grad: Tensor,
    *,
    lr: float,
    betas: tuple[float, float],
    eps: float,
    decay: Tensor | None = None,
) -> None:
    """Update rows `ids` of the table and of its state, in place. No other row is read or written.

        t += 1        m = β₁·m + (1 − β₁)·g        v = β₂·v + (1 − β₂)·mean(g²)
        row = row · max(0, 1 − lr·decay) − lr · m/(1 − β₁ᵗ) / (√(v/(1 − β₂ᵗ)) + eps)

    Every tensor is on the table's device and, except for `ids`, has its dtype: float32 or float64.

    Args:
        table: [rows, width]
        exp_avg: [rows, width], m
        exp_avg_sq: [rows], v
        steps: [rows], t
        ids: int64 [touched], distinct and within the table
        grad: [touched, width], g
        decay: [touched], each row's weight decay
    """
    if not grad.numel():
        return
    state = [table, exp_avg, exp_avg_sq, steps]
    if cuda.takes_rows(state):
        cuda.row_adam_step(state, ids, grad, decay, [float(value) for value in (lr, *betas, eps)])
        return

    t = steps[ids] + 1
    m = exp_avg[ids].lerp_(grad, 1 - betas[0])
    v = exp_avg_sq[ids].lerp_(grad.square().mean(1), 1 - betas[1])
    size = lr / _bias_correction(betas[0], t) / ((v / _bias_correction(betas[1], t)).sqrt() + eps)
    rows = table[ids]
    if decay is not None:
        rows *= (1 - lr * decay).clamp_(min=0)[:, None]
    rows.addcmul_(m, size[:, None], value=-1)
    for whole, touched in zip(state, (rows, m, v, t), strict=True):
        whole.index_copy_(0, ids, touched)


def _bias_correction(beta: float, t: Tensor) -> Tensor:
    """Return 1 − βᵗ. Written plainly, it loses three digits to cancellation at β = 0.999."""
    return -torch.expm1(t * (math.log(beta) if beta else -math.inf))
