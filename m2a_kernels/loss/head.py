"""The formula of a language model's head, and its loss in plain PyTorch: the specification."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor


class Head(NamedTuple):
    """Maps states x to logits: with z = x Wᵀ + bias, they are scale·z, or cap·tanh(scale·z) if there is a cap.

    Args:
        weight: [vocabulary, width]. Products are taken in x's dtype, whatever this has.
        scale, cap: positive
    """

    weight: Tensor
    bias: Tensor | None = None
    scale: float = 1.0
    cap: float | None = None

    def product(self, states: Tensor) -> Tensor:
        return F.linear(states, self.weight.to(states.dtype), None if self.bias is None else self.bias.to(states.dtype))

    def logits_and_slope(self, z: Tensor) -> tuple[Tensor, Tensor | None]:
        """Return the logits, and with a cap their derivative by z as a share of its greatest, `steepest`."""
        scaled = z if self.scale == 1 else z * self.scale
        if self.cap is None:
            return scaled, None
        squashed = scaled.tanh()
        return self.cap * squashed, 1 - squashed.square()

    @property
    def steepest(self) -> float:
        return self.scale * (self.cap or 1.0)

    def logits(self, states: Tensor) -> Tensor:
        return self.logits_and_slope(self.product(states).to(wide(states.dtype)))[0]

    def loss(self, states: Tensor, targets: Tensor) -> Tensor:
        return F.cross_entropy(self.logits(states), targets, reduction="sum")


def wide(dtype: torch.dtype) -> torch.dtype:
    """Return the dtype of sums."""
    return torch.promote_types(dtype, torch.float32)
