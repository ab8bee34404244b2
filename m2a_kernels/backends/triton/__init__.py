"""The Triton backend: training and prefill on tensor cores. `passes` lists the launches."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor

from m2a_kernels.backends.triton import passes
from m2a_kernels.backends.triton.launch import INTERPRETED, Launcher, chip_of
from m2a_kernels.call import Call, ProjectionGrads, ProjectionShape

# Tokens, rows of a table and weights have 64-bit offsets. Those within a tile of tokens, or one factor, have 32 bits.
MAX_WIDTH = 2**20
MAX_FACTOR = 2**30


def refusal(device: torch.device, dtype: torch.dtype, shapes: Sequence[ProjectionShape]) -> str | None:
    if device.type != "cuda" and not (INTERPRETED and device.type == "cpu"):
        return f"the tensors are on {device}; it needs a GPU, or TRITON_INTERPRET=1 for tensors on the CPU"
    if INTERPRETED and dtype == torch.bfloat16:
        return "Triton's interpreter computes bfloat16 products wrongly"
    chip = chip_of(device)
    if isinstance(chip.arch, int) and chip.arch < 80:
        return f"the GPU has compute capability {chip.arch / 10}; it needs 8.0 or later"
    if sum(rank for shape in shapes for rank in shape.ranks) > MAX_WIDTH:
        return f"the ranks add up to more than {MAX_WIDTH:,}"
    for shape in shapes:
        width = max(shape.d_in, shape.d_out)
        if width > MAX_WIDTH:
            return f"a width is {width:,}; it takes at most {MAX_WIDTH:,}"
        sizes = [rank * width for rank in shape.ranks] + [max(p * m, q * n) for p, q, m, n in shape.kron]
        if max(sizes, default=0) > MAX_FACTOR:
            return f"a factor has {max(sizes):,} elements; it takes at most {MAX_FACTOR:,}"
    return None


def forward(call: Call, ys: Sequence[Tensor], hidden: Tensor | None) -> None:
    with _on_device(call.x):
        passes.forward(Launcher(call, chip_of(call.x.device)), ys, hidden)


def backward(
    call: Call, hidden: Tensor, dys: Sequence[Tensor], dx: Tensor | None, grads: Sequence[ProjectionGrads]
) -> None:
    with _on_device(call.x):
        passes.backward(Launcher(call, chip_of(call.x.device)), hidden, dys, dx, grads)


def _on_device(x: Tensor) -> AbstractContextManager[object]:
    """Triton launches on the current device, wherever its arguments are."""
    return torch.cuda.device(x.device) if x.is_cuda else nullcontext()
