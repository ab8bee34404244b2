"""Attention on a GPU: PyTorch's own FlashAttention for segments of any length.

It takes at most 65,535 segments in a call. Its gradients can differ in their last bits from run to run, unless
`torch.use_deterministic_algorithms(True)` is set.
"""

import functools
import inspect
import weakref
from typing import Any

import torch
from torch import Tensor

from m2a_kernels.attention.settings import Settings, check_segments
from m2a_kernels.compat import constant_when_compiled, is_traced, version_of

_LARGEST_HEAD = 256
# FlashAttention reads a window past the longest segment as none. Given none, PyTorch may choose cuDNN, which builds a
# graph for each number of tokens, and so for nearly every packed batch.
_WIDEST_WINDOW = 2**30
_last_checked: tuple["weakref.ref[Tensor]", int, int, int] | None = None


def refusal(device: torch.device, dtype: torch.dtype, head_size: int, drops: bool) -> str | None:
    if dtype not in (torch.bfloat16, torch.float16):
        return f"PyTorch's packed attention takes bfloat16 and float16, not {dtype}"
    if drops:
        return "PyTorch's packed attention has no dropout"
    if head_size % 8 or head_size > _LARGEST_HEAD:
        return f"PyTorch's packed attention takes head sizes of 8, 16, … up to {_LARGEST_HEAD}, not {head_size}"
    if torch.cuda.get_device_capability(device) < (8, 0):
        return "PyTorch's packed attention needs a GPU of compute capability 8.0 or later"
    return None


def attend(q: Tensor, k: Tensor, v: Tensor, cu_seqlens: Tensor, settings: Settings) -> Tensor:
    from torch.nn.attention.varlen import varlen_attn  # This imports Dynamo, which takes a second.

    _check_once(cu_seqlens, q.shape[0], settings.longest)
    options: dict[str, Any] = {}
    if q.shape[1] != k.shape[1] and _takes_groups():
        options["enable_gqa"] = True
    elif q.shape[1] != k.shape[1]:
        k, v = (each.repeat_interleave(q.shape[1] // k.shape[1], dim=1) for each in (k, v))
    reach = min(settings.window or _WIDEST_WINDOW, _WIDEST_WINDOW) - 1
    # Given a length of 1, FlashAttention may take its way for decoding, in which no segment is empty.
    longest: Any = torch.sym_max(settings.longest, 2)
    bounds = cu_seqlens.contiguous()
    return varlen_attn(  # type: ignore[return-value]
        *(q.contiguous(), k.contiguous(), v.contiguous(), bounds, bounds, longest, longest),
        scale=settings.scale,
        window_size=(reach, 0 if settings.causal else reach),
        **options,
    )


@constant_when_compiled
def _takes_groups() -> bool:
    """Early releases of `varlen_attn` have no keyword for grouped key heads."""
    return _has_keyword("enable_gqa")


@functools.cache
def _has_keyword(name: str) -> bool:
    from torch.nn.attention.varlen import varlen_attn

    return name in inspect.signature(varlen_attn).parameters


def _check_once(cu_seqlens: Tensor, tokens: int, longest: int) -> None:
    """The kernel trusts the boundaries. Checking them takes several launches, and all layers bring the same ones."""
    global _last_checked
    if is_traced() or (version := version_of(cu_seqlens)) is None:
        return check_segments(cu_seqlens, tokens, longest)
    last = _last_checked
    if last is None or last[0]() is not cu_seqlens or last[1:] != (version, tokens, longest):
        check_segments(cu_seqlens, tokens, longest)
        _last_checked = weakref.ref(cu_seqlens), version, tokens, longest
