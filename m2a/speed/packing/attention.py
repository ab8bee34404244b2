"""The attention function of a packed call, and the way by which an attention layer comes to it.

The model's config is never changed. Each attention layer gets a view of it that names this function only while its
thread runs a packed call, so other calls, other threads and saved files see what the user chose.
"""

from typing import Any, NamedTuple

import torch.nn.functional as F
from torch import Tensor, nn
from transformers import AttentionInterface

from m2a.wrapper.compat import ConfigView
from m2a.wrapper.scope import Owner, scope
from m2a_kernels.attention import attend

_NAME = "m2a_packed"


class Segments(NamedTuple):
    """What attention keeps apart.

    Args:
        bounds: int32 [segments + 1]
        extent: [at least the longest segment's tokens, 0]. Compiled code would take a number for a constant.
    """

    bounds: Tensor
    extent: Tensor


class WhilePacked(ConfigView):
    def __init__(self, config: Any, owner: Owner) -> None:
        vars(self).update(viewed=config, owner=owner)

    def attention_now(self) -> str | None:
        frame = scope.frame
        return _NAME if frame is not None and frame.segments is not None and frame.owner is self.owner else None


def is_causal(module: nn.Module, given: bool | None) -> bool:
    """Decide as transformers' own attention functions do."""
    return bool(getattr(module, "is_causal", True) if given is None else given)


def _attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any = None,
    dropout: float = 0.0,
    scaling: float | None = None,
    sliding_window: int | None = None,
    **kwargs: Any,
) -> tuple[Tensor, None]:
    """Take [1, heads, tokens, d], and return [1, tokens, heads, d]."""
    assert scope.frame is not None
    bounds, extent = scope.frame.segments
    q, k, v = (each.squeeze(0).transpose(0, 1) for each in (query, key, value))
    width, missing = v.shape[2], q.shape[2] - v.shape[2]  # Latent attention has narrower values.
    output = attend(
        q,
        k,
        F.pad(v, (0, missing)) if missing else v,
        bounds.to(q.device),
        extent.shape[0],
        scale=q.shape[2] ** -0.5 if scaling is None else scaling,
        causal=is_causal(module, kwargs.get("is_causal")),
        window=sliding_window,
        dropout=dropout,
    )
    return (output[..., :width] if missing else output).unsqueeze(0), None


AttentionInterface.register(_NAME, _attention)
