"""The step between a tile's two products: it folds the tile into a running softmax. Each device has a kernel for it."""

import functools
import importlib
import warnings
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from m2a_kernels.loss.head import Head, wide


class Running(NamedTuple):
    """What is known of each token after some tiles. All are contiguous, and the *others* are the words but its target.

    Args:
        top: [tokens], the greatest logit of the others
        total: [tokens], the sum over the others of e = exp(logit − top)
        own: [tokens], the target's z
        pull: [tokens, width], the sum over the others of e·slope·W[word], but for the last tile's part. Its width is 0
            if no gradient is wanted.
        last: that part, in the tile's dtype
    """

    targets: Tensor
    top: Tensor
    total: Tensor
    own: Tensor
    pull: Tensor
    last: Tensor

    @classmethod
    def start(cls, targets: Tensor, pull: Tensor | None, dtype: torch.dtype) -> "Running":
        """`pull` holds zeros, and `dtype` is the tiles'."""
        total, own = targets.new_zeros(2, len(targets), dtype=wide(dtype))
        top = torch.full_like(total, torch.finfo(total.dtype).min)  # Not −∞, which a masked word's logit may be.
        pull = total.new_zeros(len(targets), 0) if pull is None else pull
        return cls(targets.contiguous(), top, total, own, pull, torch.zeros_like(pull, dtype=dtype))


Fold = Callable[[Tensor, int, Head, Running], None]


def fold_in_pytorch(tile: Tensor, first: int, head: Head, running: Running) -> None:
    """Update `running` but for `last`, which is added to `pull`. Replace the tile by e·slope, and by 0 at the targets.

    Args:
        tile: contiguous [tokens, words], z for the words from `first` on
    """
    targets, top, total, own, pull, last = running
    place = (targets - first).clamp_(0, tile.shape[1] - 1)[:, None]
    is_here = place + first == targets[:, None]
    z = tile.to(top.dtype)
    own.copy_(torch.where(is_here, z.gather(1, place), own[:, None])[:, 0])
    logits, slope = head.logits_and_slope(z)
    logits.scatter_(1, place, logits.gather(1, place).masked_fill_(is_here, -torch.inf))
    higher = torch.maximum(top, logits.amax(1))
    shrink = (top - higher).exp_()
    top.copy_(higher)
    e = logits.sub_(higher[:, None]).exp_()
    total.mul_(shrink).add_(e.sum(1))
    pull.add_(last).mul_(shrink[:, None])
    tile.copy_(e if slope is None else e.mul_(slope))


@functools.cache
def fold_for(device: torch.device, dtype: torch.dtype) -> Fold:
    """Return the device's kernel if it has one that works, or else PyTorch's way."""
    name = {"cpu": "cpu", "cuda": "triton"}.get(device.type)
    if name is None or dtype.itemsize == 8:
        return fold_in_pytorch
    try:
        kernel: Fold = importlib.import_module(f"m2a_kernels.loss.{name}").fold
    except ImportError:  # The adapters' kernels are missing too, and say so.
        return fold_in_pytorch
    if device.type == "cpu":
        return kernel
    try:
        reason = mismatch(kernel, device, dtype)
    except Exception as error:  # Triton's compiler and its launcher have many kinds.
        reason = f"it raised {type(error).__name__}: {error}"
    if reason is None:
        return kernel
    warnings.warn(
        f"M2A is taking the loss's softmax with PyTorch, because its Triton kernel failed its self-check: {reason}",
        RuntimeWarning,
        stacklevel=2,
    )
    return fold_in_pytorch


def mismatch(kernel: Fold, device: torch.device, dtype: torch.dtype) -> str | None:
    """Return how a kernel differs from PyTorch's way over two tiles, or None if they agree."""

    def run(fold: Fold, cap: float | None) -> dict[str, Tensor]:
        generator = torch.Generator().manual_seed(0)
        targets = torch.tensor([0, 8191, 8192, 9000], device=device)
        running = Running.start(targets, targets.new_zeros(4, 2064, dtype=wide(dtype)), dtype)
        for first, words in ((0, 8192), (8192, 1031)):
            tile = (4 * torch.randn(4, words, generator=generator, device="cpu")).to(device, dtype)
            running.last.copy_(torch.randn(running.last.shape, generator=generator, device="cpu"))
            fold(tile, first, Head(tile, None, 0.5, cap), running)
        return {"tile": tile, "top": running.top, "total": running.total, "own": running.own, "pull": running.pull}

    for cap in (None, 3.0):
        actual = run(kernel, cap)
        for name, expected in run(fold_in_pytorch, cap).items():
            difference = ((actual[name].float() - expected.float()).norm() / expected.float().norm()).item()
            if not difference <= max(1e-5, torch.finfo(expected.dtype).eps):
                return f"{name} differs from PyTorch's by {difference:.2g} of its size"
    return None
