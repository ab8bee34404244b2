"""Read and write a saved model's folder: settings as JSON, which names the safetensors file that goes with them."""

import contextlib
import dataclasses
import hashlib
import json
import os
import re
import secrets
import shutil
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor

from m2a.wrapper.compat import plain_name
from m2a.wrapper.config import M2AConfig
from m2a.wrapper.row_layout import row_width
from m2a.wrapper.targets import Target

FORMAT_VERSION = 2
CONFIG_NAME = "m2a_config.json"
WEIGHTS_NAME = re.compile(r"m2a_weights-[0-9a-f]+\.safetensors")
# `Trainer` resumes from this file alone, so what its tensors stand for goes into it as tensors of JSON.
TRAINER_NAME = "model.safetensors"
_ID_NAMES, _SCALES = "m2a_id_names", "m2a_scales"
_FROZEN, _ROWS = "frozen.", "frozen_rows."


class Frozen(NamedTuple):
    """A frozen tensor, or with `rows` only those rows of it."""

    values: Tensor
    rows: Tensor | None


@dataclass
class Base:
    """What builds the backbone again, and what tells it from another. Format 1 has none of it.

    Args:
        architecture: the name of its class
        tokens: how many its checkpoint had and how many it has, if they differ
        tied: False if it has no tied weights, whatever its checkpoint says
        settings: by paths such as `config.pad_token_id`
    """

    architecture: str | None = None
    dtype: str = "auto"
    tokens: list[int] | None = None
    tied: bool = True
    settings: dict[str, Any] = field(default_factory=dict)
    fingerprint: dict[str, str] = field(default_factory=dict)


@dataclass
class Description:
    """A saved model without its tensors. Format 1 has no `targets` or `head`."""

    config: M2AConfig
    removed_ids: dict[str, list[int]]
    backbone: str
    labels: list[str] | None
    targets: list[Target] | None
    head: list[str] | None
    base: Base


@dataclass
class Checkpoint:
    description: Description
    tensors: dict[str, Tensor]
    frozen: dict[str, Frozen]


def write(folder: Path, checkpoint: Checkpoint, *, for_trainer: bool) -> None:
    """The weights go to a new file, so replacing the JSON is the one step that switches to the new checkpoint."""
    saved, tensors = checkpoint.description, dict(checkpoint.tensors)
    for name, (values, rows) in checkpoint.frozen.items():
        tensors |= {_FROZEN + name: values.clone()} | ({} if rows is None else {_ROWS + name: rows.clone()})
    trainers = folder / TRAINER_NAME
    for_trainer = _is_ours(trainers) if trainers.exists() else for_trainer
    for name, note in {_ID_NAMES: saved.config.attributes, _SCALES: scales_of(saved.config)}.items():
        if for_trainer:
            tensors[name] = torch.frombuffer(bytearray(json.dumps(note).encode()), dtype=torch.uint8)
    tensors = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}

    settings = {each.name: getattr(saved.config, each.name) for each in dataclasses.fields(M2AConfig)}
    settings["attributes"] = [
        {"name": name, "ids": ids, "removed": saved.removed_ids[name]} for name, ids in saved.config.attributes.items()
    ]
    weights = folder / f"m2a_weights-{secrets.token_hex(4)}.safetensors"
    description = {
        "format_version": FORMAT_VERSION,
        "weights": weights.name,
        "sha256": {part: _digest(tensors, part) for part in ("tables", "others")},
        "backbone": saved.backbone,
        "labels": saved.labels,
        "config": settings,
        "head": saved.head,
        "targets": [dataclasses.asdict(target) for target in saved.targets or ()],
        "base": dataclasses.asdict(saved.base),
    }
    text = json.dumps(description, indent=2) + "\n"

    folder.mkdir(parents=True, exist_ok=True)
    draft = folder / f"{CONFIG_NAME}.partial"
    save_file(tensors, weights, metadata={"format": "pt", "m2a_format_version": str(FORMAT_VERSION)})
    draft.write_text(text, encoding="utf-8")
    shutil.copymode(draft, weights)  # safetensors ignores the umask, and lets only the owner read.
    for path in (weights, draft):
        with path.open("rb+") as file:
            os.fsync(file.fileno())
    os.replace(draft, folder / CONFIG_NAME)
    if for_trainer:
        _copy(weights, trainers)
    for path in folder.iterdir():
        if path != weights and WEIGHTS_NAME.fullmatch(path.name):
            path.unlink(missing_ok=True)


def weights_name(folder: Path) -> str:
    with _reading(folder) as saved:
        return saved["weights"]


def describe(folder: Path) -> Description:
    with _reading(folder) as saved:
        return _description(saved)


def read(folder: Path, *, check_tables: bool = True) -> Checkpoint:
    """The tensors are mapped from the file, copy-on-write. Only checking them reads them."""
    with _reading(folder) as saved:
        description, tensors = _description(saved), load_file(folder / saved["weights"])
        for part in ("others", "tables")[: 1 + check_tables] if saved["format_version"] > 1 else ():
            if _digest(tensors, part) != saved["sha256"][part]:
                raise ValueError(
                    f"{saved['weights']} does not have its checksum, so it is damaged or from another save"
                )
        ranks = {len(tensor) for name, tensor in tensors.items() if name.endswith((".coarse_a", ".general_a"))}
        if ranks - {description.config.rank}:  # Adapters are allocated before their shapes are compared.
            raise ValueError(f"its rank is {description.config.rank}, and that of its tensors is {min(ranks)}")
        width = row_width(description.targets or (), description.config)
        if description.config.fine_kind == "lora" and width and tensors["tables.fine.0.weight"].shape[1:] != (width,):
            raise ValueError(f"its fine_rank is {description.config.fine_rank}, and its table's rows are not that wide")
        take_notes(tensors)
        frozen = take_frozen(tensors)
        return Checkpoint(description, {plain_name(name): tensor for name, tensor in tensors.items()}, frozen)


def scales_of(config: M2AConfig) -> dict[str, Any]:
    """Return the settings that change what tensors stand for, but not their names or shapes."""
    scales = {name: getattr(config, name) for name in ("coarse_scale", "fine_scale", "general_scale")}
    if config.fine_kind == "lora":  # No tensor but the table shows them, and other values can give it the same width.
        scales |= {"fine_rank": config.fine_rank, "fine_targets": config.fine_targets and sorted(config.fine_targets)}
    scales |= {} if config.id_token is None else {"id_token": config.id_token}
    return scales | {"without_attributes": sorted(config.without_attributes)}


def take_notes(tensors: dict[str, Any], prefix: str = "") -> list[Any]:
    """Remove the ids' names and the scales from a weights file's tensors, and return each, or None."""
    notes = [tensors.pop(prefix + name, None) for name in (_ID_NAMES, _SCALES)]
    return [None if note is None else json.loads(note.cpu().numpy().tobytes()) for note in notes]


def take_frozen(tensors: dict[str, Any], prefix: str = "") -> dict[str, Frozen]:
    """Remove the frozen tensors from a weights file's, and return them."""
    start = prefix + _FROZEN
    names = [key.removeprefix(start) for key in tensors if key.startswith(start)]
    return {name: Frozen(tensors.pop(start + name), tensors.pop(prefix + _ROWS + name, None)) for name in names}


@contextlib.contextmanager
def _reading(folder: Path) -> Iterator[dict[str, Any]]:
    path = folder / CONFIG_NAME
    if not path.is_file():
        raise FileNotFoundError(f"{folder} has no {CONFIG_NAME}; expected a folder written by save_pretrained")
    try:
        saved = json.loads(path.read_text(encoding="utf-8"))
        if saved["format_version"] not in range(1, FORMAT_VERSION + 1):
            raise ValueError(
                f"its format version is {saved['format_version']!r}, and this m2a reads 1 to {FORMAT_VERSION}"
            )
        if not WEIGHTS_NAME.fullmatch(saved["weights"]):
            raise ValueError(f"its weights are {saved['weights']!r}; expected a file m2a_weights-*.safetensors")
        yield saved
    except (KeyError, TypeError, ValueError, SafetensorError) as error:
        cause = f"it has no entry {error}" if isinstance(error, KeyError) else error
        raise ValueError(f"cannot load {path}: {cause}") from error


def _description(saved: dict[str, Any]) -> Description:
    attributes = saved["config"]["attributes"]
    config = M2AConfig(**{**saved["config"], "attributes": {entry["name"]: entry["ids"] for entry in attributes}})
    removed = {entry["name"]: entry["removed"] for entry in attributes}
    if not all(type(n) is int and 0 <= n < config.counts[name] for name in removed for n in removed[name]):
        raise ValueError("it lists a removed id that is no id's number")
    if saved["format_version"] == 1:
        return Description(config, removed, saved["backbone"], saved["labels"], None, None, Base())
    targets = [Target(**{**target, "shape": tuple(target["shape"])}) for target in saved["targets"]]
    return Description(
        config, removed, saved["backbone"], saved["labels"], targets, saved["head"], Base(**saved["base"])
    )


def _digest(tensors: Mapping[str, Tensor], part: str) -> str:
    digest = hashlib.sha256()
    for name in sorted(tensors):
        if name.startswith("tables.") == (part == "tables"):
            tensor = tensors[name]
            digest.update(f"{name} {tensor.dtype} {list(tensor.shape)}\n".encode())
            digest.update(tensor.reshape(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()


def _is_ours(path: Path) -> bool:
    """Tell a wrapped model's state from a backbone's weights. If `Trainer` wrote the file, only its keys show it."""
    try:
        with safe_open(path, "pt") as file:
            ours = re.compile(r"backbone\..*\.adapters\.\d+\.(coarse|general|fine)_|tables\.(fine|bias)\.\d+\.weight")
            return "m2a_format_version" in (file.metadata() or {}) or any(map(ours.match, file.keys()))
    except (OSError, SafetensorError):
        return False


def _copy(source: Path, path: Path) -> None:
    """Not a hard link: `Trainer` copies checkpoints over this file in place, which would change the source too."""
    draft = path.with_name(f"{path.name}.partial")
    shutil.copy(source, draft)
    os.replace(draft, path)
