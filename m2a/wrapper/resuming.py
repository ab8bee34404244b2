"""Load a checkpoint into a model that is already wrapped: match rows by name, and refuse what means something else."""

import re
from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from m2a.wrapper.checkpoint import Description, scales_of
from m2a.wrapper.compat import plain_name
from m2a.wrapper.config import M2AConfig

_ADAPTER = re.compile(r"\.adapters\.\d+\.(coarse|general|fine)_")
_ADVICE = "use M2AModel.from_pretrained, or the settings that it was trained with"


def check_same_ids(saved: Description, current: M2AConfig) -> None:
    if list(saved.config.attributes.items()) != list(current.attributes.items()):
        raise ValueError(
            f"the checkpoint's ids ({saved.config.counts}) differ from this model's ({current.counts}) in number, name "
            "or order; use M2AModel.from_pretrained"
        )


def check_same_meaning(
    saved: Collection[str], scales: Mapping[str, Any] | None, own: Collection[str], config: M2AConfig
) -> None:
    """Refuse tensors that might fit the model, but are for other scales or layers. Both sides' keys are given.

    Without `scales` they are a bare state, which may be meant for a part of the model, or hold only a part.
    """
    ours = scales_of(config)
    if scales is not None and ("fine_rank" in scales) != ("fine_rank" in ours):
        raise ValueError(f"the checkpoint's fine_kind is not this model's, which is {config.fine_kind!r}; {_ADVICE}")
    for name, value in ours.items():
        if scales is not None and scales.get(name) != value:
            raise ValueError(f"the checkpoint's {name} is {scales.get(name)}, and this model's is {value}; {_ADVICE}")
    then, now = ({plain_name(key) for key in keys if _ADAPTER.search(key)} for keys in (saved, own))
    misplaced = (then - now and now - then) or any(key.endswith(".fine_c.0") for key in then - now)
    if then != now and (scales is not None or (misplaced and any(key.startswith("tables.") for key in saved))):
        raise ValueError(
            f"the checkpoint's adapters are for other layers than this model's: only one has {min(then ^ now)}; "
            f"{_ADVICE}. If release 0.1.0 wrote it, wrap with m2a.M2AModel(backbone, config, format_1_targets=True)"
        )


def match_rows(
    state: dict[str, Tensor], prefix: str, saved: Mapping[str, Any], attributes: Mapping[str, Any], tables: nn.Module
) -> None:
    """Put the rows of the tables in `state` in the order of the model's ids, or refuse before anything has changed."""
    if list(saved) != list(attributes):
        raise ValueError(f"the checkpoint has the attributes {list(saved)}, and this model has {list(attributes)}")
    sources = {attribute: _source(attribute, saved[attribute], ids) for attribute, ids in attributes.items()}
    for path, table in tables.named_modules(prefix=f"{prefix}tables"):
        key, attribute = f"{path}.weight", getattr(table, "attribute", "")
        if key not in state or (source := sources.get(attribute)) is None:
            continue
        if saved[attribute] != attributes[attribute]:
            state[key] = state[key][source]
            state[key][[number for number, name in enumerate(attributes[attribute]) if name is None]] = 0
        table.note_reordered(source)  # type: ignore[operator]


def _source(attribute: str, saved: Any, current: Any) -> Tensor | None:
    """Return for each of the model's rows the checkpoint's. The places of removed ids take the rows that are left."""
    if isinstance(saved, int) or isinstance(current, int):
        return None
    numbers = {name: number for number, name in enumerate(saved) if name is not None}
    lacking = [name for name in current if name is not None and name not in numbers]
    if lacking or len(saved) != len(current):
        which = f", and not {lacking[0]!r}" if lacking else ""
        raise ValueError(
            f"this model has {len(current)} ids for {attribute!r}; the checkpoint has {len(saved)}{which}. Resume with "
            "the same names, in any order, or use M2AModel.from_pretrained and add_ids"
        )
    left = iter(sorted(set(range(len(saved))) - {numbers[name] for name in current if name is not None}))
    return torch.tensor([next(left) if name is None else numbers[name] for name in current], device="cpu")
