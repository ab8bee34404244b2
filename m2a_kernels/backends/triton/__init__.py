"""The Triton backend: training and prefill on tensor cores. `passes` lists the launches."""

from collections.abc import Sequence

import torch
import triton
from torch import Tensor

from m2a_kernels.backends.triton.launch import INTERPRETED
from m2a_kernels.backends.triton.runner import Runner
from m2a_kernels.backends.triton.tiles import CHIPS, Chip
from m2a_kernels.call import Batch, ProjectionShape
from m2a_kernels.form import Form
from m2a_kernels.terms import narrow_rank

# Tokens, rows of a table and weights have 64-bit offsets. Those within a tile of tokens, or one factor, have 32 bits.
MAX_WIDTH = 2**20
MAX_FACTOR = 2**30
MAX_TOKENS = 2**30  # and samples


def refusal(device: torch.device, dtype: torch.dtype, shapes: Sequence[ProjectionShape]) -> str | None:
    if device.type != "cuda" and not (INTERPRETED and device.type == "cpu"):
        return f"the tensors are on {device}; it needs a GPU, or TRITON_INTERPRET=1 for tensors on the CPU"
    if INTERPRETED and dtype == torch.bfloat16:
        return "Triton's interpreter computes bfloat16 products wrongly"
    chip = chip_of(device)
    if isinstance(chip.arch, int) and chip.arch < 80:
        return f"the GPU has compute capability {chip.arch / 10}; it needs 8.0 or later"
    ranks = [sum(shape.ranks) + sum(narrow_rank(*sides) for sides in shape.kron) for shape in shapes]
    if sum(ranks) > MAX_WIDTH:
        return f"the ranks add up to more than {MAX_WIDTH:,}"
    joined = sum(rank * (shape.d_in + shape.d_out) for shape, rank in zip(shapes, ranks, strict=True))
    if joined > MAX_FACTOR:
        return f"the LoRA factors have {joined:,} elements in all; it takes at most {MAX_FACTOR:,}"
    for shape in shapes:
        width = max(shape.d_in, shape.d_out)
        if width > MAX_WIDTH:
            return f"a width is {width:,}; it takes at most {MAX_WIDTH:,}"
        sizes = [max(p * m, q * n) for p, q, m, n in shape.kron]
        if max(sizes, default=0) > MAX_FACTOR:
            return f"a factor has {max(sizes):,} elements; it takes at most {MAX_FACTOR:,}"
    return None


class Passes:
    def __init__(self, form: Form) -> None:
        chip, self._device = chip_of(form.device), form.device.index if form.device.type == "cuda" else None
        self._rank = form.rank
        self.forward_runner = Runner(form, chip, backward=False)
        self.backward_runner = Runner(form, chip, backward=True)

    def forward(self, batch: Batch, tensors: list[Tensor], ys: list[Tensor], hidden: Tensor | None) -> None:
        # The kernels clamp bad boundaries, but need one segment to clamp to.
        if not 0 < batch.samples <= MAX_TOKENS or batch.tokens > MAX_TOKENS:
            raise ValueError(
                f"the batch has {batch.tokens:,} tokens in {batch.samples or 'no'} segments; "
                f"the triton backend takes 1 to {MAX_TOKENS:,} of each"
            )
        if hidden is None:
            hidden = tensors[0].new_empty((batch.tokens, self._rank))
        self._run(self.forward_runner, batch, [*tensors, hidden, *ys])

    def backward(
        self, batch: Batch, tensors: list[Tensor], hidden: Tensor, dys: list[Tensor], grads: list[Tensor]
    ) -> None:
        self._run(self.backward_runner, batch, [*tensors, hidden, *dys, *grads])

    def _run(self, runner: Runner, batch: Batch, tensors: list[Tensor]) -> None:
        if self._device is None or self._device == torch.cuda.current_device():
            runner(batch, tensors)
        else:
            with torch.cuda.device(self._device):  # Triton launches on the current one, wherever its arguments are.
                runner(batch, tensors)


def chip_of(device: torch.device) -> Chip:
    """The interpreter gets the H100's tiles, so that it tests the ones that matter most."""
    if INTERPRETED and device.type != "cuda":
        return CHIPS["sm_90"]
    with torch.cuda.device(device if device.type == "cuda" else -1):
        target = triton.runtime.driver.active.get_current_target()
    if target.backend == "hip":
        return CHIPS["gfx942"]._replace(arch=target.arch)
    return CHIPS.get(f"sm_{target.arch}", CHIPS["sm_86"]._replace(arch=target.arch))
