"""Find the segments of a packed batch, and keep them apart."""

from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from m2a.wrapper.compat import attention_of
from m2a.wrapper.separation import Separation
from m2a_kernels.compat import assert_on_device
from m2a_kernels.roles import BOUNDARIES

_LEAKS = "this batch is packed, but the backbone would let its segments attend to each other"


def segments(samples: int, inputs: Tensor, position_ids: Tensor | None, cu_seq_lens: Tensor | None) -> Tensor | None:
    """Return the boundaries of a packed batch's samples, or None if each row of `inputs` is one sample."""
    if cu_seq_lens is not None:
        if cu_seq_lens.shape[0] > samples + 1:  # TRL rounds their number up with empty ones.
            spare, cu_seq_lens = cu_seq_lens[samples:], cu_seq_lens[: samples + 1]
            message = "cu_seq_lens_q marks more segments than attribute_ids has rows; expected a row for each segment"
            require((spare == spare[0]).all(), message)
        elif cu_seq_lens.shape[0] <= samples:
            raise ValueError(
                f"attribute_ids has {samples} rows, but cu_seq_lens_q marks {cu_seq_lens.shape[0] - 1} segments; "
                "expected a row for each segment"
            )
        return BOUNDARIES.convert(cu_seq_lens, torch.int32).to(inputs.device)
    if samples == inputs.shape[0]:
        return None
    if position_ids is None or position_ids.ndim != 2:
        raise ValueError(
            f"attribute_ids has {samples} rows, but the batch has {inputs.shape[0]}; expected a row for each sample. "
            "A packed batch needs position_ids or cu_seq_lens_q"
        )
    return _boundaries(position_ids.expand(inputs.shape[0], -1), samples)


def starts_of(position_ids: Tensor) -> Tensor:
    """As in transformers' attention masks, a segment starts wherever a position is not the last one plus 1."""
    return F.pad(position_ids.diff(dim=1) != 1, (1, 0), value=True)


def segment_of(bounds: Tensor, inputs: Tensor) -> Tensor:
    """Return the number of each place's segment."""
    return torch.searchsorted(bounds, _places(inputs), right=True) - 1


def complete(kwargs: dict[str, Any], bounds: Tensor, inputs: Tensor, can: Separation) -> None:
    """Add the keywords that a packed call needs, whatever keeps its segments apart."""
    if can.caches and kwargs.get("use_cache") is None:
        kwargs["use_cache"] = False
    if can.first_position is not None and kwargs.get("position_ids") is None:
        kwargs["position_ids"] = _places(inputs) - bounds[segment_of(bounds, inputs)] + can.first_position


def keep_segments_apart(kwargs: dict[str, Any], bounds: Tensor, inputs: Tensor, config: Any, can: Separation) -> None:
    """Have the backbone's own attention do it, or refuse the call if one user's tokens would reach another's."""
    if can.obstacle is not None:
        raise ValueError(f"this batch is packed, but the backbone cannot keep segments apart: {can.obstacle}. Pad it")
    segment, mask = segment_of(bounds, inputs), kwargs.get("attention_mask")
    if "flash" in attention_of(config):
        _tell_flash(kwargs, bounds, inputs, can)
    elif mask is not None and getattr(mask, "ndim", 4) == 4:
        for each in mask.values() if isinstance(mask, Mapping) else [mask]:
            _check_mask(each, segment)
    else:
        _check_positions(kwargs, segment, config, can)


def _places(inputs: Tensor) -> Tensor:
    return torch.arange(inputs.shape[0] * inputs.shape[1], device=inputs.device).view(inputs.shape[:2])


def _tell_flash(kwargs: dict[str, Any], bounds: Tensor, inputs: Tensor, can: Separation) -> None:
    """FlashAttention follows the boundaries only if it gets all four of its keywords, and no mask."""
    if not can.by_keywords:
        raise ValueError(f"{_LEAKS}, as it does not pass their boundaries down to FlashAttention; pad the batch")
    if (mask := kwargs.pop("attention_mask", None)) is not None:
        message = f"{_LEAKS}, as FlashAttention would follow the mask instead; leave attention_mask out"
        if not isinstance(mask, Tensor) or mask.ndim != 2:
            raise ValueError(message)
        require(mask.all(), message)
    if kwargs.get("past_key_values") is not None and kwargs.get("cu_seq_lens_k") is None:
        raise ValueError(f"{_LEAKS} through the cache; leave past_key_values out")
    # Any bound on the length will do, and the true one would have to be read from the device.
    longest = inputs.shape[1] * (1 if kwargs.get("cu_seq_lens_q") is None else inputs.shape[0])
    kwargs["cu_seq_lens_q"] = bounds
    for name, value in (("cu_seq_lens_k", bounds), ("max_length_q", longest), ("max_length_k", longest)):
        if kwargs.get(name) is None:
            kwargs[name] = value
    kwargs["cu_seq_lens_k"] = kwargs["cu_seq_lens_k"][: len(bounds)]


def _check_mask(mask: Any, segment: Tensor) -> None:
    message = f"{_LEAKS}, as attention_mask allows it; expected a block for each segment"
    if mask is None:
        raise ValueError(message)
    if isinstance(mask, Tensor) and mask.shape[-2:] == (segment.shape[1],) * 2:
        visible = mask > -1e3 if mask.is_floating_point() else mask.bool()
        require(~(visible.to(segment.device) & (segment[:, None, :, None] != segment[:, None, None])).any(), message)


def _check_positions(kwargs: dict[str, Any], segment: Tensor, config: Any, can: Separation) -> None:
    """transformers looks for segments in a decoder's positions only if there is no mask and no cache."""
    follows = can.follows_positions(config) and kwargs.get("is_causal") is not False
    if not follows or kwargs.get("attention_mask") is not None:
        remedy = "leave attention_mask out" if follows else "use FlashAttention" if can.by_keywords else "pad it"
        raise ValueError(
            f"{_LEAKS}; {remedy}, or pass a block-diagonal attention_mask of shape [batch, 1, tokens, tokens]"
        )
    if kwargs.get("use_cache") or kwargs.get("past_key_values") is not None:
        raise ValueError(f"{_LEAKS}, as it does whenever it has a cache; leave use_cache and past_key_values out")
    if (positions := kwargs.get("position_ids")) is not None and kwargs.get("cu_seq_lens_q") is not None:
        runs_on = (segment.diff() != 0) & (positions.diff() == 1)
        require(~runs_on.any(), f"{_LEAKS}, as position_ids do not start again at each boundary in cu_seq_lens_q")


def require(condition: Tensor, message: str) -> None:
    """Raise unless it holds, without waiting for a GPU."""
    if not condition.is_cpu or torch.compiler.is_compiling():
        assert_on_device(condition, message)
    elif not condition:
        raise ValueError(message)


@torch.library.custom_op("m2a_model::boundaries", mutates_args=())
def _boundaries(position_ids: Tensor, samples: int) -> Tensor:
    starts = starts_of(position_ids)
    if starts.device.type != "cpu":
        assert_on_device(starts.sum() == samples, "attribute_ids needs a row for each segment in position_ids")
    elif (found := int(starts.sum())) != samples:
        raise ValueError(
            f"attribute_ids has {samples} rows, but position_ids marks {found} segments in a batch of "
            f"{len(starts)}; expected a row for each segment"
        )
    return torch.nonzero_static(starts.flatten(), size=samples + 1, fill_value=starts.numel())[:, 0].int()


@_boundaries.register_fake
def _(position_ids: Tensor, samples: int) -> Tensor:
    return position_ids.new_empty(samples + 1, dtype=torch.int32)
