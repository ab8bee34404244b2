"""The backends. `reference` is plain PyTorch; each of the others is a module that follows `Kernels`."""

from collections.abc import Sequence
from typing import Protocol

import torch
from torch import Tensor

from m2a_kernels.call import Call, ProjectionGrads, ProjectionShape


class Kernels(Protocol):
    """A fast backend. It trusts its arguments, never writes to an input, and is never given a call without tokens.

    Ids and `cu_seqlens` on the CPU have been checked. On a GPU the kernels mask a bad value and assert on the device.
    """

    def refusal(self, device: torch.device, dtype: torch.dtype, shapes: Sequence[ProjectionShape]) -> str | None:
        """Return why this backend cannot take such a call, or None if it can."""

    def forward(self, call: Call, ys: Sequence[Tensor], hidden: Tensor | None) -> None:
        """Fill each y, [tokens, d_out], and `hidden`.

        `hidden` is [tokens, sum of all ranks] in x's dtype: the place to keep LoRA's rank-sized products, in any
        layout, for this backend's own backward pass. Every element must be written. It is None when no backward pass
        will follow.
        """

    def backward(
        self, call: Call, hidden: Tensor, dys: Sequence[Tensor], dx: Tensor | None, grads: Sequence[ProjectionGrads]
    ) -> None:
        """Fill dx (the sum over all projections, dy W included) and `grads`.

        Each dy is contiguous. The call has no biases and no bases here: their gradients, and the weights', are the
        caller's work.
        """
