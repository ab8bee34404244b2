"""The gradient of the passes in cpu.py and reference.py: for eager code, and as operators for whatever traces a call.

The arguments are q, k, v, `cu_seqlens`, the dropout's seed or None, and the fields of `Settings`.
"""

import functools
import importlib
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from m2a_kernels.attention import reference
from m2a_kernels.attention.settings import Settings
from m2a_kernels.bare import operator
from m2a_kernels.compat import has_no_storage, is_traced
from m2a_kernels.ops import are_plain


def attend(q: Tensor, k: Tensor, v: Tensor, cu_seqlens: Tensor, seed: Tensor | None, settings: Settings) -> Tensor:
    """An operator's call costs tens of microseconds, and its first imports Dynamo, so eager code goes around it."""
    if is_traced() or q.is_meta or not are_plain((q, k, v, cu_seqlens)):
        return forward_op(q, k, v, cu_seqlens, seed, *settings)[0]
    return _Attention.apply(q, k, v, cu_seqlens, seed, settings)


@functools.cache
def cpu_kernel(dtype: torch.dtype) -> ModuleType | str:
    """Return the kernel's module, or why there is none."""
    if dtype == torch.float64:
        return "there is no attention kernel for float64"
    try:
        return importlib.import_module("m2a_kernels.attention.cpu")
    except ImportError as error:
        return str(error)


def _passes(q: Tensor) -> ModuleType:
    return kernel if q.is_cpu and isinstance(kernel := cpu_kernel(q.dtype), ModuleType) else reference


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Tensor:
        q, k, v, cu_seqlens, seed, ctx.settings = arguments
        y, log_sums = _passes(q).forward(*arguments)
        # Autograd cannot see a write through NumPy, such as a loader's into a buffer that it reuses.
        ctx.save_for_backward(y, log_sums, q, k, v, cu_seqlens.clone(), seed)
        return y

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        dy = torch.zeros_like(grads[0]) if has_no_storage(grads[0]) else grads[0]
        if torch.is_grad_enabled() or is_traced() or not are_plain(grads):
            return *backward_op(dy, *ctx.saved_tensors, *ctx.settings), None, None, None
        return *_passes(dy).backward(dy, *ctx.saved_tensors, ctx.settings), None, None, None


@operator("attention_forward")
def forward_op(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens: Tensor,
    seed: Tensor | None,
    longest: int,
    scale: float,
    causal: bool,
    window: int,
    dropout: float,
) -> tuple[Tensor, Tensor, Tensor]:
    """Return y, the log-sums, and the backward pass's own copy of `cu_seqlens`."""
    settings = Settings(longest, scale, causal, window, dropout)
    y, log_sums = _passes(q).forward(q, k, v, cu_seqlens, seed, settings)
    return y, log_sums, cu_seqlens.clone()


@forward_op.register_fake
def _(q: Tensor, k: Tensor, v: Tensor, cu_seqlens: Tensor, *rest: Any) -> tuple[Tensor, Tensor, Tensor]:
    wide = torch.promote_types(q.dtype, torch.float32)
    return q.new_empty(q.shape), q.new_empty(q.shape[:2], dtype=wide), torch.empty_like(cu_seqlens)


@operator("attention_backward")
def backward_op(
    dy: Tensor,
    y: Tensor,
    log_sums: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens: Tensor,
    seed: Tensor | None,
    longest: int,
    scale: float,
    causal: bool,
    window: int,
    dropout: float,
) -> tuple[Tensor, Tensor, Tensor]:
    settings = Settings(longest, scale, causal, window, dropout)
    return _passes(q).backward(dy, y, log_sums, q, k, v, cu_seqlens, seed, settings)


@backward_op.register_fake
def _(dy: Tensor, y: Tensor, log_sums: Tensor, q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    return q.new_empty(q.shape), k.new_empty(k.shape), v.new_empty(v.shape)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor, Tensor]) -> None:
    q, k, v, _, seed, *ctx.settings = inputs
    y, log_sums, cu_seqlens = output
    ctx.save_for_backward(y, log_sums, q, k, v, cu_seqlens, seed)
    ctx.mark_non_differentiable(log_sums)


def _gradient(ctx: Any, dy: Tensor, *others: Tensor | None) -> tuple[Tensor | None, ...]:
    return *backward_op(dy, *ctx.saved_tensors, *ctx.settings), *[None] * 7


def _refuse_second_derivative(ctx: Any, *grads: Any) -> None:
    raise RuntimeError("M2A's packed attention has no second derivatives; run this model without packing")


forward_op.register_autograd(_gradient, setup_context=_save)
backward_op.register_autograd(_refuse_second_derivative)
