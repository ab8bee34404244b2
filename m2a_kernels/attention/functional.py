"""The entry point: it checks a call, and hands it to the fastest way that the device has."""

import torch
from torch import Tensor

from m2a_kernels.attention import reference
from m2a_kernels.dropout import draw_seeds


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

    Args:
        q: [tokens, heads, d]
        k, v: [tokens, key_heads, d]; neighbouring heads of q share one
        cu_seqlens: int32 [segments + 1], rising from 0 to `tokens`; a segment may be empty
        longest: no segment has more tokens
        window: a token sees only those fewer than this many places away
        dropout: the share of the softmax's weights that is dropped
    """
    seed = draw_seeds(1, q.device) if dropout else None
    return reference.attend(q, k, v, cu_seqlens, seed, scale, causal, window or 0, dropout)


def refusal(device: torch.device, dtype: torch.dtype, head_size: int, dropout: float) -> str | None:
    """Return why `attend` has no fast way for such a call, or None if it has one."""
    return None if device.type == "cpu" else f"there is no kernel for packed attention on {device.type}"
