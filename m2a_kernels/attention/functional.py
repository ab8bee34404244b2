"""The entry point: it checks a call, and hands it to the fastest way that the device has."""

import operator

import torch
from torch import Tensor

from m2a_kernels.attention import ops, reference, self_check, varlen
from m2a_kernels.attention.settings import Settings
from m2a_kernels.compat import constant_when_compiled, is_transformed
from m2a_kernels.dropout import draw_seeds
from m2a_kernels.validation import autocast_dtype

_DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens: Tensor,
    longest: int,
    *,
    scale: float,
    causal: bool,
    window: int | None = None,
    dropout: float = 0.0,
) -> Tensor:
    """Return softmax(scale · q kᵀ) v, as [tokens, heads, d], where a token sees only its own segment.

    Where `refusal` gives a reason, this runs in plain PyTorch, a segment at a time. Under autocast the inputs are
    cast, as for `scaled_dot_product_attention`.

    Args:
        q: [tokens, heads, d]
        k, v: [tokens, key_heads, d]; neighbouring heads of q share one
        cu_seqlens: int32 [segments + 1], rising from 0 to `tokens`; a segment may be empty
        longest: no segment has more tokens
        window: a token sees only those fewer than this many places away
        dropout: the share of the softmax's weights that is dropped
    """
    if (dtype := autocast_dtype(q)) is not None:
        q, k, v = q.to(dtype), k.to(dtype), v.to(dtype)
    _validate(q, k, v, cu_seqlens, window, dropout)
    settings = Settings(longest, scale, bool(causal), window or 0, dropout)
    seed = draw_seeds(1, q.device) if dropout > 0 else None
    if is_transformed():
        return reference.forward(q, k, v, cu_seqlens, seed, settings)[0]
    if q.is_cuda and q.shape[0] > 0 and refusal(q.device, q.dtype, q.shape[2], dropout) is None:
        return varlen.attend(q, k, v, cu_seqlens, settings)
    return ops.attend(q, k, v, cu_seqlens, seed, settings)


def refusal(device: torch.device, dtype: torch.dtype, head_size: int, dropout: float) -> str | None:
    """Return why `attend` has no fast way for such a call, or None if it has one. `dtype` is that after autocast."""
    # Compiled code specialises on these, even with dynamic shapes.
    return _refusal(device, dtype, operator.index(head_size), True if dropout > 0 else False) or None  # noqa: SIM210


@constant_when_compiled
def _refusal(device: torch.device, dtype: torch.dtype, head_size: int, drops: bool) -> str:
    if device.type == "cpu":
        return kernel if isinstance(kernel := ops.cpu_kernel(dtype), str) else ""
    if device.type != "cuda":
        return f"there is no kernel for packed attention on {device.type}"
    return varlen.refusal(device, dtype, head_size, drops) or self_check.mismatch(device, dtype, head_size) or ""


def _validate(q: Tensor, k: Tensor, v: Tensor, cu_seqlens: Tensor, window: int | None, dropout: float) -> None:
    queries, keys = q.shape, k.shape
    fits = len(queries) == len(keys) == 3 and keys == v.shape and queries[0] == keys[0] and queries[2] == keys[2]
    if not (fits and keys[2] > 0 and queries[1] >= keys[1] > 0 and queries[1] % keys[1] == 0):
        raise ValueError(
            f"q, k and v have the shapes {list(queries)}, {list(keys)} and {list(v.shape)}; expected "
            "[tokens, heads, d] and twice [tokens, key_heads, d], where key_heads divides heads"
        )
    if not (q.dtype == k.dtype == v.dtype and q.dtype in _DTYPES):
        raise TypeError(f"q, k and v have the dtypes {q.dtype}, {k.dtype} and {v.dtype}; expected one of {_DTYPES}")
    if cu_seqlens.dtype != torch.int32 or cu_seqlens.ndim != 1 or cu_seqlens.shape[0] == 0:
        raise ValueError(f"cu_seqlens is {cu_seqlens.dtype} {list(cu_seqlens.shape)}; expected int32 [segments + 1]")
    if not q.device == k.device == v.device == cu_seqlens.device:
        devices = f"{q.device}, {k.device}, {v.device} and {cu_seqlens.device}"
        raise ValueError(f"q, k, v and cu_seqlens are on {devices}; expected one device")
    if window is not None and window < 1:
        raise ValueError(f"window is {window}; expected at least 1, or None")
    if not 0 <= dropout < 1:
        raise ValueError(f"dropout is {dropout}; expected at least 0 and less than 1")
