"""Make sure that a call reaches its ids' learned token."""

import warnings
from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from m2a.wrapper.packing import segment_of, starts_of


def check_token(
    kwargs: Mapping[str, Any],
    backbone: Any,
    token: int,
    ids: Tensor,
    bounds: Tensor | None,
    *,
    reads: bool,
    trains: bool,
) -> None:
    """`bounds` are those of packed samples. Only with `reads` does this wait for a device."""
    if kwargs.get("inputs_embeds") is not None:
        raise ValueError("inputs_embeds would leave out each id's own embedding of id_token; pass input_ids")
    tokens, mask, positions = (kwargs.get(name) for name in ("input_ids", "attention_mask", "position_ids"))
    if tokens is None or kwargs.get("past_key_values") is not None or torch.compiler.is_compiling():
        return
    if getattr(backbone.get_input_embeddings(), "token", None) != token:
        raise ValueError("the embeddings that held id_token have been replaced; replace them before wrapping")
    if not (reads or tokens.is_cpu):
        return
    samples = torch.arange(len(ids), device=tokens.device)
    owners = samples.view(-1, *[1] * (tokens.ndim - 1)) if bounds is None else segment_of(bounds, tokens)
    owners = owners.expand_as(tokens)
    real = mask.bool() if isinstance(mask, Tensor) and mask.shape == tokens.shape else torch.ones_like(tokens).bool()
    if trains:  # Nothing is predicted from a text's last token, which may be this one too.
        goes_on = real[..., 1:] & (owners.diff() == 0)
        if positions is not None and positions.ndim == tokens.ndim == 2:
            goes_on &= ~starts_of(positions)[:, 1:]
        real = real & F.pad(goes_on, (0, 1))
    known = (ids.flatten(1) >= 0).any(1).to(tokens.device)
    if not torch.isin(samples[known], owners[(tokens == token) & real]).all():
        warn_of_no_token(token)


def warn_of_no_token(token: int) -> None:
    warnings.warn(f"a text lacks id_token, which is {token}, so its id's token goes unused", stacklevel=2)
