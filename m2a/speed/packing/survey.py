"""Learn from one short pass what a model asks of attention, including what shows only in long texts."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface

from m2a.speed.packing.attention import is_causal
from m2a.wrapper.compat import ConfigView

_NAME = "m2a_survey"
# Attention gets these from the stack, and has no use for them.
_PASSING = {"position_ids", "cache_position", "position_embeddings", "token_type_ids"}
_FAR = 2**24 + 3


class Unsuited(Exception):
    """Says why a model's batches cannot be packed."""


@dataclass
class Use:
    """One call of the attention function."""

    module: nn.Module
    head_size: int
    dropout: float
    causal: bool


class _Surveyed(ConfigView):
    def __init__(self, config: Any, uses: list[Use]) -> None:
        vars(self).update(viewed=config, uses=uses)

    def attention_now(self) -> str:
        return _NAME


def survey(stack: nn.Module, run: Callable[[], Mapping[str, Any]]) -> tuple[list[Use], Mapping[str, Any]]:
    """Return each use of attention in `run`, and its output. The model must be in evaluation mode."""
    uses: list[Use] = []
    configs: dict[Any, Any] = {each: vars(each)["config"] for each in stack.modules() if "config" in vars(each)}
    try:
        for module, config in configs.items():
            # Attention layers say what they drop only while they train.
            vars(module).update(config=_Surveyed(config, uses), training=hasattr(module, "is_causal"))
        output = run()
    finally:
        for module, config in configs.items():
            vars(module).update(config=config, training=False)
    if not uses:
        raise Unsuited("its layers do not use transformers' attention interface")
    return uses, output


def _mask(*, mask_function: Callable[..., Tensor], device: Any = None, **_: Any) -> Tensor:
    mask = torch.zeros(1, 1, 1, 1, device=device)
    vars(mask)["shows"] = mask_function
    return mask


def _attention(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any = None,
    dropout: float = 0.0,
    scaling: float | None = None,
    sliding_window: int | None = None,
    **kwargs: Any,
) -> tuple[Tensor, None]:
    kind, causal = type(module).__name__, is_causal(module, kwargs.get("is_causal"))
    for name, given in kwargs.items():
        if name not in _PASSING and (isinstance(given, Tensor) or type(given) in (int, float)):
            raise Unsuited(f"{kind} uses {name}, which packed attention lacks")
    if not _is_plain(getattr(attention_mask, "shows", None), causal, sliding_window, query.device):
        raise Unsuited(f"{kind}'s mask is not just causal or full, within the window that it names")
    if key.shape[2] != query.shape[2] or value.shape[3] > query.shape[3]:
        raise Unsuited(f"{kind} has more keys than tokens, or wider values than keys")
    if "arange" in inspect.unwrap(type(module).forward).__code__.co_names:
        raise Unsuited(f"{kind} counts the places of a row itself")
    module.config.uses.append(Use(module, query.shape[3], dropout, causal))
    return value.new_zeros(query.shape[0], query.shape[2], query.shape[1], value.shape[3]), None


def _is_plain(shows: Callable[..., Tensor] | None, causal: bool, window: int | None, device: torch.device) -> bool:
    """Ask the mask's own formula what a token far into a text sees, near it and at all scales."""
    if shows is None:
        return False
    steps = [0, 3, *(2**power for power in range(24)), *((window - 1, window) if window else ())]
    behind = torch.tensor([*steps, *(-step for step in steps)], device=device)
    expected = (behind.abs() < (window or _FAR)) & ((behind >= 0) | (not causal))
    zero = torch.zeros_like(behind)
    return bool((shows(zero, zero, zero + _FAR, _FAR - behind) == expected).all())


AttentionInterface.register(_NAME, _attention)
AttentionMaskInterface.register(_NAME, _mask)
