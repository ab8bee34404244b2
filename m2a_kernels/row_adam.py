"""Adam on the rows of a table that a batch touched. Its cost does not depend on the size of the table."""

import math
import warnings
from collections.abc import Sequence

import torch
from torch import Tensor

from m2a_kernels.backends import CHOICES, cuda

_NAMES = ("table", "exp_avg", "exp_avg_sq", "steps")
_trusted: dict[torch.device, bool] = {}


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
    backend: str = "auto",
) -> None:
    """Update rows `ids` of the table and of its state, in place. No other row is read or written.

        t += 1        m = β₁·m + (1 − β₁)·g        v = β₂·v + (1 − β₂)·mean(g²)
        row = row · max(0, 1 − lr·decay) − lr · m/(1 − β₁ᵗ) / (√(v/(1 − β₂ᵗ)) + eps)

    Every tensor is on the table's device and, except for `ids`, has its dtype: float32 or float64.

    Args:
        table: [rows, width]
        exp_avg: [rows, width], m
        exp_avg_sq: [rows], v; or [rows, width] for Adam as usual, in which v follows g² and not its mean
        steps: [rows], t
        ids: int64 [touched], distinct and within the table
        grad: [touched, width], g
        decay: [touched], each row's weight decay
        backend: "reference" is plain PyTorch. Any other uses the CUDA extension's kernel where that can run, once it
            has agreed with PyTorch on this device. It has only one second moment for a row.
    """
    if backend not in CHOICES:
        raise ValueError(f"backend is {backend!r}; expected one of {CHOICES}")
    if not grad.numel():
        return
    state = [table, exp_avg, exp_avg_sq, steps]
    kernel = backend != "reference" and exp_avg_sq.ndim == 1 and cuda.takes_rows(state) and _is_trusted(table.device)
    step = cuda.row_adam_step if kernel else _step_in_pytorch
    step(state, ids, grad, decay, [float(value) for value in (lr, *betas, eps)])


def kernel_mismatch(device: torch.device, width: int) -> str | None:
    """Return how three steps of the kernel differ from PyTorch's in float64, or None if they agree."""
    generator, settings = torch.Generator().manual_seed(0), [0.1, 0.9, 0.999, 1e-8]

    def draw(rows: int) -> Tensor:
        return torch.randn(rows, width, generator=generator, dtype=torch.float32, device="cpu")

    table = draw(5)
    start = [table, torch.zeros_like(table), table.new_zeros(5), table.new_zeros(5)]
    state, exact = [tensor.to(device, copy=True) for tensor in start], [tensor.double() for tensor in start]
    for rows, decayed in (([3, 0], True), ([4, 3, 1], False), ([3], True)):
        grad = draw(len(rows))
        for step, tensors in ((cuda.row_adam_step, state), (_step_in_pytorch, exact)):
            ids = torch.tensor(rows, device=tensors[0].device)
            step(tensors, ids, grad.to(tensors[0]), (ids * 0.25).to(tensors[0]) if decayed else None, settings)
    for name, actual, expected in zip(_NAMES, state, exact, strict=True):
        difference = ((actual.cpu() - expected).norm() / expected.norm()).item()
        if not difference <= 1e-5:
            return f"{name} differs from PyTorch's by {difference:.2g} of its size"
    return None


def _is_trusted(device: torch.device) -> bool:
    if device not in _trusted:
        if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
            return False  # The comparison would wait for the GPU, which a capture forbids.
        try:
            reason = kernel_mismatch(device, 1031)  # odd, and more than a block covers in one go
        except RuntimeError as error:
            reason = f"it raised {type(error).__name__}: {error}"
        _trusted[device] = reason is None
        if reason:
            warnings.warn(
                f"M2A is updating rows with PyTorch, because the CUDA Adam step failed its self-check: {reason}. "
                "Run `m2a check`, and report what it prints",
                RuntimeWarning,
                stacklevel=2,
            )
    return _trusted[device]


def _step_in_pytorch(
    state: Sequence[Tensor], ids: Tensor, grad: Tensor, decay: Tensor | None, settings: Sequence[float]
) -> None:
    (table, exp_avg, exp_avg_sq, steps), (lr, *betas, eps) = state, settings
    t = steps[ids] + 1
    m = exp_avg[ids].lerp_(grad, 1 - betas[0])
    squares = grad.square()
    v = exp_avg_sq[ids].lerp_(squares.mean(1) if exp_avg_sq.ndim == 1 else squares, 1 - betas[1])
    first, second = (_bias_correction(beta, t)[:, None] for beta in betas)
    size = lr / first / (v.view(len(ids), -1) / second).sqrt_().add_(eps)
    rows = table[ids]
    if decay is not None:
        rows *= (1 - lr * decay).clamp_(min=0)[:, None]
    rows.addcmul_(m, size, value=-1)
    for whole, touched in zip(state, (rows, m, v, t), strict=True):
        whole.index_copy_(0, ids, touched)


def _bias_correction(beta: float, t: Tensor) -> Tensor:
    """Return 1 − βᵗ. Written plainly, it loses three digits to cancellation at β = 0.999."""
    return -torch.expm1(t * (math.log(beta) if beta else -math.inf))
