"""Decide whether a call can be packed, and where its tokens then go."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from m2a.speed.packing.attention import Segments
from m2a.wrapper.packing import segment_of, starts_of
from m2a.wrapper.separation import Separation

_IGNORED = -100


@dataclass
class Traits:
    """What decides, of a model, which of its batches can be packed.

    Args:
        pools: it has an output for each row, made from a place that it chooses
        rescales: its rotations depend on the batch's highest position, be that a padded place's
        seeks: it finds a row's end by the padding token and not by the mask, as a decoder's classifier does
        right, left: it can do without padding on that side
    """

    can: Separation
    causal: bool
    pools: bool
    rescales: bool
    seeks: bool = False
    right: bool = True
    left: bool = True


class Layout(NamedTuple):
    """How a batch becomes one row.

    Args:
        positions: [rows, length], those that the model would give the batch's places
        rows: int32 [rows + 1], the boundaries of the batch's rows in the one
        mask: the call's attention_mask
        real: [rows, length], or None without padding
        places: [tokens], where each token is in the flattened batch, or None without padding
        filler: a padded place's values rise from minus this to this. Zeros would give NaN to whoever normalises them.
    """

    positions: Tensor
    rows: Tensor
    segments: Segments
    mask: Tensor | None = None
    real: Tensor | None = None
    places: Tensor | None = None
    filler: float = 1.0


def lay_out(
    kwargs: Mapping[str, Any], inputs: Tensor, bounds: Tensor | None, traits: Traits, config: Any
) -> Layout | str:
    """Return a call's layout, or why it has none. This reads from the device once at most.

    Args:
        bounds: of the samples, if the user has packed them. The call then has position_ids.
    """
    (rows, length), device = inputs.shape[:2], inputs.device
    mask, given = kwargs.get("attention_mask"), kwargs.get("position_ids")
    if mask is not None and (not isinstance(mask, Tensor) or mask.shape != (rows, length)):
        return "attention_mask is not [batch, tokens]"
    if given is not None and given.shape not in ((1, length), (rows, length)):
        return "position_ids is not [batch, tokens]"
    if bounds is not None and (mask is not None or traits.pools):
        return "its rows hold several samples, and it has a mask, or the model has an output for each row"
    positions = (_positions(inputs, traits.can) if given is None else given.to(device)).expand(rows, -1)
    if mask is None and given is None:
        even = torch.arange(0, rows * length + 1, length, dtype=torch.int32, device=device)
        return Layout(positions, even, _segments(even, length))

    real = torch.ones_like(positions, dtype=torch.bool) if mask is None else mask.to(device, torch.bool)
    starts = real & ~F.pad(real[:, :-1], (1, 0))
    faults = {} if mask is None else _faults_of_padding(kwargs, real, starts, positions, traits, config)
    if bounds is not None:
        starts = starts_of(positions)
        apart = F.pad(segment_of(bounds, inputs).flatten().diff() != 0, (1, 0), value=True)
        faults["its positions do not start again just where its samples do"] = (starts.flatten() != apart).any()
    elif given is not None and mask is None and traits.can.follows_positions(config):
        starts = starts_of(positions)
    elif given is not None:  # Whether that would part a row depends on the attention that the user chose.
        faults["its positions start again within a row"] = (starts_of(positions) & real & ~starts).any()

    place = torch.arange(length, device=device)
    longest = ((place - (place * starts).cummax(1).values) * real).max() + 1
    tokens, count, most, *found = torch.stack([real.sum(), starts.sum(), longest, *faults.values()]).tolist()
    if any(found):
        return list(faults)[found.index(1)]
    ends = F.pad(real.sum(1).cumsum(0), (1, 0)).int()
    if tokens < rows * length:
        return Layout(positions, ends, _segments(ends, most), mask, real, _where(real, tokens))
    return Layout(positions, ends, _segments(_where(starts, count + 1).int(), most), mask)


def _segments(bounds: Tensor, longest: int) -> Segments:
    """A block would be compiled again for a size of 1, and for bounds that are the very tensor of the rows'."""
    return Segments(bounds.clone(), bounds.new_empty(max(2, longest), 0))


def _where(chosen: Tensor, size: int) -> Tensor:
    return torch.nonzero_static(chosen.flatten(), size=size, fill_value=chosen.numel())[:, 0]


def _positions(inputs: Tensor, can: Separation) -> Tensor:
    first = can.first_position or 0
    if first and inputs.ndim == 2:  # RoBERTa and its relatives do not count their padding token, whatever the mask.
        counted = inputs != first - 1
        return counted.cumsum(1) * counted + (first - 1)
    return torch.arange(first, first + inputs.shape[1], device=inputs.device)[None]


def _faults_of_padding(
    kwargs: Mapping[str, Any], real: Tensor, starts: Tensor, positions: Tensor, traits: Traits, config: Any
) -> dict[str, Tensor]:
    """Return each reason for which the padding might be needed, and whether it holds."""
    padded = ~real
    faults = {"a row of attention_mask is empty, or has a hole": (starts.sum(1) != 1).any()}
    if not traits.right:
        faults["the model reads padded places"] = padded[:, -1].any()
    if not traits.left:
        faults["the model needs its padding on the left"] = padded[:, 0].any()
    if traits.rescales:
        faults["the highest position is a padded place's"] = (positions * real).max() != positions.max()

    labelled = False
    for name in ("labels", "shift_labels"):
        if isinstance(labels := kwargs.get(name), Tensor) and labels.shape == real.shape:
            read, labelled = labels.to(real.device) != _IGNORED, True
            if traits.causal and name == "labels":
                read = read | F.pad(read[:, 1:], (0, 1))
            faults[f"one of its {name} is at a padded place, or predicted from one"] = (read & padded).any()
    if traits.seeks:
        tokens, token = kwargs.get("input_ids"), getattr(config, "pad_token_id", None)
        lost = padded.any()
        if tokens is not None and token is not None:
            lost = lost & ((padded & (tokens != token)).any() | (tokens == token).all(1).any())
        faults["its padding is not the config's pad_token_id, by which its head finds a row's end"] = lost
    if traits.causal and not traits.pools and not labelled:
        faults["it is padded on the left, and no labels show that first tokens are not predicted"] = padded[:, 0].any()
    return faults
