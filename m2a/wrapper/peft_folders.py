"""Read folders that PEFT saved, as the LoRAs of one attribute's ids. This needs no PEFT, and opens no pickle."""

import json
import math
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from numbers import Real
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from m2a.wrapper import weights
from m2a.wrapper.config import M2AConfig, as_list
from m2a.wrapper.default_targets import matches
from m2a.wrapper.from_peft import PLAIN_STARTS
from m2a.wrapper.pretrained import name_of
from m2a.wrapper.structure import modules_of
from m2a.wrapper.targets import ALL_LINEAR, widths
from m2a.wrapper.to_peft import CONFIG_NAME, PREFIX, WEIGHTS_NAME
from m2a.wrapper.wrapping import check_unwrapped

# Settings that are read here, or that do not change what a saved LoRA computes. Any other must be empty, so that a
# variant which PEFT gains later is refused too.
_UNDERSTOOD = {
    *("peft_type", "r", "lora_alpha", "rank_pattern", "alpha_pattern", "use_rslora", "bias", "init_lora_weights"),
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "fan_in_fan_out", "task_type"),
    *("base_model_name_or_path", "revision", "auto_mapping", "peft_version", "inference_mode", "runtime_config"),
    *("lora_dropout", "eva_config", "megatron_core", "qalora_group_size"),
}
_REASONS = {
    "use_dora": "DoRA rescales each layer's whole weight",
    "modules_to_save": "all ids share the head, and every other whole module",
    "bias": "all ids share the backbone's biases",
    "lora_bias": "an id's LoRA has no bias",
    "init_lora_weights": "that start changes the backbone's weights",
}
_FACTOR = re.compile(r"(.+)\.lora_[AB]\.weight")


@dataclass
class _Folder:
    """A checked LoRA whose tensors are still on the disk. `ranks` and `scales` are by layer."""

    path: Path
    base: tuple[str, str | None]
    ranks: dict[str, int]
    scales: dict[str, float]

    def factors(self) -> dict[str, tuple[Tensor, Tensor]]:
        with safe_open(self.path / WEIGHTS_NAME, "pt") as file:
            stored = {key.removeprefix(PREFIX): file.get_tensor(key) for key in file.keys()}  # noqa: SIM118
        return {
            name: (stored[f"{name}.lora_A.weight"].double(), stored[f"{name}.lora_B.weight"].double() * scale)
            for name, scale in self.scales.items()
        }


@dataclass
class LoRAs:
    """One attribute's checked folders, by id. `targets` are the layers that any of them adapts."""

    attribute: str
    folders: dict[Any, _Folder]
    targets: list[str]

    def config(self, settings: dict[str, Any]) -> M2AConfig:
        rank = max(rank for folder in self.folders.values() for rank in folder.ranks.values())
        found: dict[str, Any] = {"fine_rank": rank, "fine_targets": self.targets}
        return M2AConfig.independent({self.attribute: list(self.folders)}, **found | settings)

    def copy_with(self, set_lora: Callable[[str, Any, Any], None]) -> None:
        """Only one folder's tensors are in memory at a time."""
        for name, folder in self.folders.items():
            with _blaming(folder.path, name):
                set_lora(self.attribute, name, folder.factors())


def read(backbone: nn.Module, given: Any, *, allow_other_backbone: bool) -> LoRAs:
    """Check the folders of `M2AModel.from_peft` against a backbone, which does not change."""
    if not isinstance(given, Mapping) or len(given) != 1 or not isinstance(next(iter(given.values())), Mapping):
        raise TypeError(f"folders is {given!r:.200}; expected one attribute's: {{'user': {{'ann': 'loras/ann'}}}}")
    ((attribute, paths),) = given.items()
    if not paths or None in paths:
        raise ValueError(f"attribute {attribute!r} needs one or more folders, and a name for each")
    check_unwrapped(backbone)
    layers = {name: each for name, each in modules_of(backbone).items() if isinstance(each, (nn.Linear, Conv1D))}
    folders = {}
    for name, path in paths.items():
        with _blaming(path, name):
            folders[name] = _read(Path(path), layers)
    if not allow_other_backbone:
        _check_bases(list(folders.values()), name_of(backbone))
    return LoRAs(attribute, folders, [name for name in layers if any(name in each.ranks for each in folders.values())])


@contextmanager
def _blaming(path: Any, name: Any) -> Iterator[None]:
    try:
        yield
    except (ValueError, TypeError, OSError, SafetensorError, re.error) as error:
        raise ValueError(f"cannot load {path} as the LoRA of {name!r}: {error}") from error


def _read(path: Path, layers: Mapping[str, Any]) -> _Folder:
    settings = _settings(path)
    if not (path / WEIGHTS_NAME).is_file():
        pickled = (path / "adapter_model.bin").exists()
        advice = ". adapter_model.bin is a pickle, which can run code; if you trust it, save it again with PEFT"
        raise ValueError(f"it has no {WEIGHTS_NAME}{advice * pickled}")
    shapes = {}
    with safe_open(path / WEIGHTS_NAME, "pt") as file:
        for key in file.keys():  # noqa: SIM118
            if _FACTOR.fullmatch(name := key.removeprefix(PREFIX)):
                shapes[name] = file.get_slice(key).get_shape()
            elif not _is_backbones(name, file.get_tensor(key), layers):
                raise ValueError(f"it holds {name}, which is no factor of a linear layer's LoRA, and all ids share it")
    if not shapes:
        raise ValueError(f"its {WEIGHTS_NAME} holds no LoRA")

    ranks, scales = {}, {}
    for name in dict.fromkeys(key.rsplit(".", 2)[0] for key in shapes):
        if name not in layers:
            raise ValueError(f"it adapts {name}, and the backbone has no such linear layer, so it is another model's")
        if setting := _leaving_out(name, settings):
            raise ValueError(f"it has factors for {name}, which PEFT would ignore because of its {setting}")
        rank, alpha = _of(name, settings, "r", "rank_pattern"), _of(name, settings, "lora_alpha", "alpha_pattern")
        d_in, d_out = widths(layers[name])
        stored, expected = [shapes.get(f"{name}.lora_{each}.weight") for each in "AB"], [[rank, d_in], [d_out, rank]]
        if stored != expected or rank < 1:
            raise ValueError(f"the factors of {name} are {stored}; its settings and this backbone need {expected}")
        ranks[name], scales[name] = int(rank), alpha / (math.sqrt(rank) if settings.get("use_rslora") else rank)
    base = str(settings.get("base_model_name_or_path") or "")
    base = str(Path(base).resolve()) if base and Path(base).is_dir() else base
    return _Folder(path, (base, str(settings.get("revision") or "") or None), ranks, scales)


def _settings(path: Path) -> dict[str, Any]:
    if not (path / CONFIG_NAME).is_file():
        raise ValueError(f"there is no {CONFIG_NAME}; expected a local folder that PEFT's save_pretrained wrote")
    settings = json.loads((path / CONFIG_NAME).read_bytes())
    if not isinstance(settings, dict) or settings.get("peft_type") != "LORA":
        method = settings.get("peft_type") if isinstance(settings, dict) else None
        raise ValueError(f"its peft_type is {method!r}; expected 'LORA'")
    unusual = [name for name, value in settings.items() if value and name not in _UNDERSTOOD]
    unusual += ["bias"] * (settings.get("bias", "none") != "none")
    unusual += ["init_lora_weights"] * (settings.get("init_lora_weights", True) not in PLAIN_STARTS)
    if unusual:
        reason = _REASONS.get(unusual[0], "only a plain LoRA on linear layers can be an id's")
        raise ValueError(f"it has {unusual[0]}={settings[unusual[0]]!r:.80}, and {reason}")
    return settings


def _leaving_out(layer: str, settings: dict[str, Any]) -> str | None:
    """Return the setting by which the layer is no target, if there is one."""

    def named(patterns: Any) -> bool:
        return bool(re.fullmatch(patterns, layer)) if isinstance(patterns, str) else matches(layer, patterns or ())

    targets, blocks = settings.get("target_modules"), settings.get("layers_to_transform")
    if named(settings.get("exclude_modules")):
        return "exclude_modules"
    if matches(layer, ["lm_head"]) if targets == ALL_LINEAR else targets and not named(targets):
        return "target_modules"
    if blocks in (None, []) or isinstance(targets, str) or layer in (targets or ()):
        return None
    return None if set(map(str, as_list(blocks))) & set(layer.split(".")) else "layers_to_transform"


def _of(layer: str, settings: dict[str, Any], name: str, by_pattern: str) -> Any:
    """Return a layer's rank or alpha by PEFT's rule: the first pattern that matches the end of its name wins."""
    patterns = settings.get(by_pattern) or {}
    if not isinstance(patterns, dict):
        raise ValueError(f"its {by_pattern} is {patterns!r:.80}; expected numbers by layer")
    own = (value for pattern, value in patterns.items() if re.fullmatch(rf"(.*\.)?({pattern})", layer))
    value = next(own, settings.get(name))
    if not isinstance(value, Real):
        raise ValueError(f"its {name} for {layer} is {value!r:.80}; expected a number")
    return value


def _is_backbones(name: str, tensor: Tensor, layers: Mapping[str, Any]) -> bool:
    """PEFT saves an adapted LM head's own weight too, whether or not that has changed."""
    path, found, leaf = name.partition(".base_layer.")
    if not found or getattr(layers.get(path), leaf, None) is None:
        return False
    own = weights.Slot(layers[path], leaf).read().cpu()
    return torch.equal(own, tensor.to(own.dtype))


def _check_bases(loras: list[_Folder], backbone: str) -> None:
    """A PEFT folder says nothing of its backbone's weights, so names are all that can be compared."""
    advice = "If those have the same weights, pass allow_other_backbone=True"
    named = [lora for lora in loras if lora.base[0]]
    for lora in named:
        if backbone and lora.base[0] != backbone:
            raise ValueError(f"{lora.path} was trained on {lora.base[0]!r}, and the backbone is {backbone!r}. {advice}")
        if lora.base != named[0].base:
            bases = ["@".join(filter(None, each.base)) for each in (named[0], lora)]
            raise ValueError(f"{named[0].path} was trained on {bases[0]!r}, and {lora.path} on {bases[1]!r}. {advice}")
