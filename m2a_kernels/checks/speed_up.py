"""Checks of the kernels that `m2a.speed_up` adds. The device chooses them, so a target's backend is only a name."""

import importlib.util
from collections.abc import Callable
from functools import partial
from unittest import SkipTest

import torch
from torch import Tensor

from m2a_kernels.attention import attend, refusal, varlen
from m2a_kernels.checks.accuracy import expect_close
from m2a_kernels.checks.problem import NotApplicable, Target
from m2a_kernels.loss import Head, head_loss
from m2a_kernels.loss.fold import fold_for, fold_in_pytorch
from m2a_kernels.loss.functional import GPU_TILE

_BOUNDS, _LONGEST, _HEADS = (0, 270, 270, 271, 336), 270, 4
# Each is (key heads, head size, causal, window).
_ATTENTIONS = ((1, 64, True, None), (4, 32, False, None), (2, 128, True, 70), (4, 64, False, 65))


def packed_attention(target: Target) -> None:
    bounds = torch.tensor(_BOUNDS, dtype=torch.int32, device=target.device)
    for key_heads, size, causal, window in _ATTENTIONS:
        if target.device.type == "cuda" and (reason := varlen.refusal(target.device, target.dtype, size, False)):
            raise (NotApplicable if target.dtype == torch.float32 else SkipTest)(reason)
        if reason := refusal(target.device, target.dtype, size, 0.0):
            raise AssertionError(reason)
        call = partial(attend, cu_seqlens=bounds, longest=_LONGEST, scale=size**-0.5, causal=causal, window=window)
        of_queries, of_keys = ((_BOUNDS[-1], heads, size) for heads in (_HEADS, key_heads))
        _compare(call, {"dq": of_queries, "dk": of_keys, "dv": of_keys}, of_queries, target)


def loss_of_a_head(target: Target) -> None:
    if target.device.type == "cuda" and importlib.util.find_spec("triton") is None:
        raise SkipTest("Triton is not installed")
    if fold_for(target.device, target.dtype) is fold_in_pytorch:
        raise AssertionError("the loss's kernel does not load, or failed its self-check")
    tokens, width, words = 24, 40, GPU_TILE.words + 1031
    targets = torch.linspace(0, words - 1, tokens, device=target.device).long()
    shapes = {"dx": (tokens, width), "dw": (words, width), "dbias": (words,)}

    def loss(scale: float, cap: float | None, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        head = Head(weight, bias, scale, cap)
        return head.loss(x, targets) if x.dtype == torch.float64 else head_loss(x, head, targets)

    for scale, cap in ((0.25, None), (0.05, 5.0)):
        _compare(partial(loss, scale, cap), shapes, (), target)


SPEED_UP_CHECKS: dict[str, Callable[[Target], None]] = {
    check.__name__: check for check in (packed_attention, loss_of_a_head)
}


def _compare(
    function: Callable[..., Tensor], inputs: dict[str, tuple[int, ...]], output: tuple[int, ...], target: Target
) -> None:
    """In float64, `function` is plain PyTorch. `inputs` has each one's shape by its gradient's name."""
    generator = torch.Generator().manual_seed(0)
    values = [torch.randn(shape, generator=generator).to(target.dtype) for shape in (output, *inputs.values())]

    def solve(dtype: torch.dtype) -> dict[str, Tensor]:
        dy, *leaves = (value.to(target.device, dtype, copy=True) for value in values)
        y = function(*(leaf.requires_grad_() for leaf in leaves))
        return {"y": y.detach(), **dict(zip(inputs, torch.autograd.grad(y, leaves, dy.to(y.dtype)), strict=True))}

    expect_close(solve(target.dtype), solve(torch.float64), target)
