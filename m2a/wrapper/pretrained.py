"""The checkpoint from which a backbone was loaded, as far as it is on this machine. Nothing here downloads."""

import json
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from huggingface_hub import try_to_load_from_cache
from huggingface_hub.errors import StrictDataclassError
from safetensors import SafetensorError, safe_open
from torch import Tensor
from transformers import GenerationConfig, PreTrainedConfig

# Settings that change no prediction, or that are saved in another way.
_UNSAVED = re.compile(
    r"^_|drop|^initializer|^output_(hidden|att)|^(transformers_version|architectures|dtype|quantization_config|"
    r"use_cache|return_dict|vocab_size|id2label|label2id|tie_word_embeddings)$"
)


class Pretrained:
    """If the checkpoint is not found, it has no tensors and no settings."""

    def __init__(self, backbone: Any) -> None:
        self.prefix = f"{getattr(backbone, 'base_model_prefix', '')}."
        self.places: dict[str, tuple[Path, str, list[int]]] = {}
        self.settings: dict[str, Any] = {}
        self.tokens: int | None = None
        if (folder := _folder(name_of(backbone))) is None:
            return
        try:
            kind = type(backbone.config)
            config = kind.from_dict(kind.get_config_dict(folder)[0])
            self.settings = _flat("config", config)
            self.tokens = getattr(config.get_text_config(), "vocab_size", None)
            if (folder / "generation_config.json").is_file():
                self.settings |= _flat("generation_config", GenerationConfig.from_pretrained(folder))
            # The last is what transformers loads by default: one file, or else shards, but no variant such as `.fp16`.
            paths = sorted(folder.glob("model*.safetensors"))
            for path in sorted(paths, key=lambda path: (path.stem == "model", path.stem.startswith("model-"))):
                with safe_open(path, "pt") as file:
                    for key in file.keys():  # noqa: SIM118 (not a mapping)
                        self.places[key.removeprefix(self.prefix)] = path, key, file.get_slice(key).get_shape()
        except (OSError, ValueError, TypeError, SafetensorError, StrictDataclassError):
            self.places = {}

    def shape_of(self, names: Iterable[str]) -> list[int] | None:
        """Return the shape of the tensor that has one of these names in the backbone, or None if there is none."""
        place = self._place(names)
        return None if place is None else place[2]

    def read(self, names: Iterable[str]) -> Tensor | None:
        """Return that tensor, mapped from its file."""
        if (place := self._place(names)) is None:
            return None
        try:
            with safe_open(place[0], "pt") as file:
                return file.get_tensor(place[1])
        except (OSError, SafetensorError):
            return None

    def _place(self, names: Iterable[str]) -> tuple[Path, str, list[int]] | None:
        names = [name.removeprefix(self.prefix) for name in names]
        keys = [name for name in names if name in self.places]
        if not keys:  # transformers moves whole parts of some models as it loads them.
            ends = tuple("." + ".".join(name.split(".")[-2:]) for name in names if "embed" in name or "head" in name)
            keys = [key for key in self.places if f".{key}".endswith(ends)]
            keys = keys if len(keys) == 1 else []
        return self.places[keys[0]] if keys else None


def name_of(backbone: Any) -> str:
    """Return a name that finds the checkpoint from any working folder, or "" if the backbone has none."""
    name = getattr(backbone.config, "name_or_path", None) or ""
    return str(Path(name).resolve()) if name and Path(name).is_dir() else name


def settings_of(backbone: Any) -> dict[str, Any]:
    """Return a backbone's settings as JSON values, by paths such as `config.pad_token_id`."""
    return _flat("config", backbone.config) | _flat("generation_config", getattr(backbone, "generation_config", None))


def set_setting(holder: Any, path: str, value: Any) -> None:
    *parents, last = path.split(".")
    for parent in parents:
        holder = getattr(holder, parent)
    setattr(holder, last, value)


def _flat(path: str, config: Any) -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for name, value in getattr(config, "__dict__", {}).items():
        if isinstance(value, PreTrainedConfig):
            flat |= _flat(f"{path}.{name}", value)
        elif not _UNSAVED.search(name):
            try:
                flat[f"{path}.{name}"] = json.loads(json.dumps(value, allow_nan=False))
            except (TypeError, ValueError):
                continue
    return flat


def _folder(name: str) -> Path | None:
    if not name or Path(name).is_dir():
        return Path(name) if name else None
    try:
        path = try_to_load_from_cache(name, "config.json")
    except ValueError:  # It is no Hub name.
        return None
    return Path(path).parent if isinstance(path, str) else None
