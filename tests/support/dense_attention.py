"""Packed attention by another formula than the library's: one masked softmax over the whole row, in any dtype."""

from dataclasses import dataclass
from itertools import accumulate

import torch

from m2a_kernels.attention import attend
from m2a_kernels.checks.accuracy import FACTOR, MARGIN, relative_error
from m2a_kernels.dropout import draw_seeds, keep_mask

NAMES = ("y", "dq", "dk", "dv")


@dataclass(frozen=True)
class Case:
    lengths: tuple[int, ...] = (5, 0, 37, 1)
    heads: int = 4
    key_heads: int = 2
    size: int = 16
    causal: bool = True
    window: int | None = None
    dropout: float = 0.0
    sharpness: float = 1.0

    @property
    def bounds(self):
        return torch.tensor([0, *accumulate(self.lengths)], dtype=torch.int32)

    @property
    def options(self):
        scale = self.sharpness * self.size**-0.5
        return {"scale": scale, "causal": self.causal, "window": self.window, "dropout": self.dropout}

    def tensors(self, dtype=torch.float32):
        """Return q, k, v and dy."""
        generator = torch.Generator().manual_seed(0)
        counts = self.heads, self.key_heads, self.key_heads, self.heads
        return [torch.randn(sum(self.lengths), count, self.size, generator=generator).to(dtype) for count in counts]

    def ours(self, q, k, v):
        return attend(q, k, v, self.bounds, max(self.lengths, default=0), **self.options)

    def dense(self, q, k, v):
        tokens = len(q)
        segment = torch.tensor([number for number, length in enumerate(self.lengths) for _ in range(length)])
        place = torch.tensor([place for length in self.lengths for place in range(length)], dtype=torch.int64)
        seen = segment[:, None] == segment
        if self.causal:
            seen = seen.tril()
        if self.window:
            seen = seen.tril(self.window - 1).triu(1 - self.window)
        k, v = (each.repeat_interleave(self.heads // self.key_heads, 1).transpose(0, 1) for each in (k, v))
        weights = (q.transpose(0, 1) @ k.mT * self.options["scale"]).masked_fill(~seen, -torch.inf).softmax(-1)
        if self.dropout:
            keep = keep_mask(draw_seeds(1, q.device), tokens * self.heads, tokens, self.dropout)
            weights = weights * keep.view(tokens, self.heads, tokens).transpose(0, 1)[..., place] / (1 - self.dropout)
        return (weights @ v).transpose(0, 1)


def solve(function, tensors):
    """Return y and the three gradients. Dropout gets the same seed each time."""
    torch.manual_seed(1)
    leaves = [tensor.detach().requires_grad_() for tensor in tensors[:3]]
    y = function(*leaves)
    return [y.detach(), *torch.autograd.grad(y, leaves, tensors[3])]


def check(case, tensors, function=None):
    """Hold each result to the accuracy rule: twice the error of plain PyTorch in that dtype."""
    exact = solve(case.dense, [tensor.double() for tensor in tensors])
    actual, plain = solve(function or case.ours, tensors), solve(case.dense, tensors)
    for name, ours, pytorch, wanted in zip(NAMES, actual, plain, exact, strict=True):
        assert (ours.dtype, ours.shape) == (tensors[0].dtype, wanted.shape), name
        margin = 1e-13 if ours.dtype == torch.float64 else MARGIN
        assert relative_error(ours, wanted) <= FACTOR * relative_error(pytorch, wanted) + margin, name
