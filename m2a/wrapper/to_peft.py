"""Write one view of a wrapped model as a plain PEFT LoRA, in the form that vLLM and SGLang also ask for."""

import json
import shutil
import warnings
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from safetensors.torch import save_file
from torch import Tensor, nn

from m2a.wrapper import checkpoint, heads, weights
from m2a.wrapper.config import M2AConfig, active_attributes, as_list, is_list
from m2a.wrapper.default_targets import matches
from m2a.wrapper.id_names import IdNames
from m2a.wrapper.least_rank import as_one_lora
from m2a.wrapper.structure import ancestors, is_under, modules_of
from m2a.wrapper.targets import find_output, is_transposed, widths
from m2a.wrapper.views import View, over_inputs
from m2a.wrapper.wrapping import is_classifier

CONFIG_NAME, WEIGHTS_NAME, PREFIX = "adapter_config.json", "adapter_model.safetensors", "base_model.model."
_MAMBAS = ("falcon_h1", "falcon_mamba", "mamba", "mamba2", "nemotron_h")  # As PEFT lists them.
_VLLM_MOST = 512  # its highest max_lora_rank
# SGLang stacks each of these groups into one matrix. It fills in zeros for the last name, and needs the others.
_STACKED = (("q_proj", "v_proj", "k_proj"), ("gate_proj", "up_proj"))

Factors = dict[str, tuple[Tensor, Tensor]]


def check_folder(folder: Path) -> None:
    """One id's export is made to be handed on."""
    if (folder / checkpoint.CONFIG_NAME).exists():
        raise ValueError(f"{folder} holds a saved model, with the rows of all its ids; export to a folder of its own")


def check_ids(given: Any, names: IdNames) -> None:
    """Refuse a row of ids whose export would be taken for someone's that it is not."""
    config, known = names.config, set()
    if isinstance(given, Mapping):
        for attribute, column in given.items():
            (value,) = as_list(column)
            own = list(value) if is_list(value) else [value]
            if names.existing(attribute, [name for name in own if name not in (None, -1)]):
                known.add(attribute)
    elif given is not None and config.attributes:
        for attribute, own in zip(config.attributes, given.reshape(len(config.attributes), -1).tolist(), strict=True):
            if removed := names.removed[attribute].intersection(own):
                raise ValueError(f"id {min(removed)} of attribute {attribute!r} was removed")
            if max(own) >= 0:
                known.add(attribute)
    if config.unknown != "general" and (missing := [name for name in active_attributes(config) if name not in known]):
        raise ValueError(
            f"no id of {missing[0]!r} is given, and with unknown={config.unknown!r} other ids' adapters would stand in "
            "for it, which an export never holds. Give one, or set model.unknown = 'general'"
        )


@torch.no_grad()
def lora_of(
    backbone: Any, config: M2AConfig, view: View, head: list[str], changed: Collection[str]
) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """Return PEFT's settings and tensors. Under FSDP2 every rank must call this.

    Args:
        changed: the names in the backbone of the tensors that its checkpoint would not give, and the export must
    """
    if config.train_backbone:
        raise ValueError("this model is not a LoRA, as its whole backbone trains (train_backbone). Use merge() instead")
    modules: dict[str, Any] = modules_of(backbone)
    dtype = torch.promote_types(heads.compute_dtype(backbone), torch.float32)
    factors = {name: _factors(name, terms, modules[name], dtype) for name, terms in view.terms.items()}
    output = find_output(backbone, head) if view.bias is not None and view.bias.any() else None

    whole, tensors = _whole_modules(backbone, [*head, *filter(None, [output])], changed, view)
    for name in [name for name in factors if is_under(name, whole)]:  # PEFT puts no LoRA on a module that it saves.
        a, b = factors.pop(name)
        weight, change = tensors[f"{name}.weight"], (b @ a).T if is_transposed(modules[name]) else b @ a
        if weight.shape != change.shape or not weight.is_floating_point():
            raise ValueError(f"cannot export {name}, which is quantised and has to be saved whole")
        tensors[f"{name}.weight"] = (weight + change).to(dtype)
    if not any(terms for name in factors for terms in view.terms[name]):
        raise ValueError("these ids get no adapter outside the head, so there is no LoRA to export; use merge()")
    if backbone.config.model_type in _MAMBAS and any(matches(name, ["out_proj"]) for name in factors):
        raise ValueError(
            f"PEFT refuses a LoRA on {backbone.config.model_type}'s out_proj. Use merge(), or train with targets that "
            "leave it out, such as query-value"
        )
    factors |= _partners(factors, modules, whole)

    settings: dict[str, Any] = {"peft_type": "LORA", "task_type": None}
    if output is not None and view.bias is not None and f"{output}.bias" in tensors:
        tensors[f"{output}.bias"] = tensors[f"{output}.bias"].to(dtype) + view.bias.cpu()
    elif output is not None and view.bias is not None:
        if any(_is_embedding(modules[name]) for name in factors):
            raise ValueError(
                "PEFT cannot load id_token together with the logit bias of a head that has no bias; "
                "train without logit_bias to export it"
            )
        _bias_as_lora(output, view.bias.cpu(), whole, factors, tensors)
        settings["lora_bias"] = True
    rank = max(1, *(len(a) for a, _ in factors.values()))
    for name, (a, b) in factors.items():
        a, b = _padded(a, b, rank)
        key = "{}.lora_embedding_{}" if _is_embedding(modules[name]) else "{}.lora_{}.weight"
        tensors |= {key.format(name, "A"): a.to(dtype), key.format(name, "B"): b.to(dtype)}
    for name, tensor in tensors.items():
        if not tensor.isfinite().all():
            raise ValueError(f"cannot export {name}, which is not finite")

    if hasattr(backbone, "generate") and not backbone.config.is_encoder_decoder:
        settings["task_type"] = "CAUSAL_LM"
    elif is_classifier(backbone) and whole:  # For this task, PEFT expects to find all modules of these names saved.
        expected = [name for name in modules if matches(name, ("classifier", "score", "pre_classifier"))]
        settings["task_type"] = "SEQ_CLS" if all(is_under(name, whole) for name in expected) else None
    settings |= {
        "base_model_name_or_path": backbone.config.name_or_path or None,
        "inference_mode": True,
        "r": rank,
        "lora_alpha": rank,
        "rank_pattern": {},
        "alpha_pattern": {},
        "target_modules": list(factors),
        "modules_to_save": whole or None,
        "fan_in_fan_out": any(is_transposed(modules[name]) and not _is_embedding(modules[name]) for name in factors),
    }
    return settings, tensors


def write(folder: Path, settings: dict[str, Any], tensors: dict[str, Tensor]) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    own = {PREFIX + name: tensor.clone(memory_format=torch.contiguous_format) for name, tensor in tensors.items()}
    save_file(own, folder / WEIGHTS_NAME, metadata={"format": "pt"})
    (folder / CONFIG_NAME).write_text(json.dumps(settings, indent=2) + "\n", encoding="utf-8")
    shutil.copymode(folder / CONFIG_NAME, folder / WEIGHTS_NAME)


def warn_of_limits(settings: dict[str, Any], config: M2AConfig, backbone: Any) -> None:
    if settings["r"] > _VLLM_MOST:
        remedy = "a smaller fine_rank or rank" if config.fine_kind == "lora" else "kron_side=4 (--kron-side 4)"
        warnings.warn(
            f"the exported LoRA has rank {settings['r']}. PEFT loads it, but vLLM takes at most {_VLLM_MOST}; "
            f"for a lower rank, train with {remedy}",
            stacklevel=3,
        )
    if config.id_token is not None and weights.is_tied(backbone):
        warnings.warn(
            "id_token is written as a LoRA on the embeddings, which this model shares with its head. PEFT loads it "
            "exactly, but its merge_and_unload or ensure_weight_tying would change the head too; for a merged model, "
            "use M2A's merge()",
            stacklevel=3,
        )
    if settings.get("lora_bias"):
        warnings.warn(
            "the head has no bias to hold the logit bias, so that is written as a LoRA's (lora_bias). "
            "PeftModel.from_pretrained loads it exactly, but cannot merge it, and vLLM refuses it; "
            "to avoid that, train without logit_bias",
            stacklevel=3,
        )


def _factors(name: str, terms: Any, layer: Any, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    try:
        a, b = as_one_lora(terms, layer.in_features, layer.out_features, torch.finfo(dtype).eps)
    except FloatingPointError:
        raise ValueError(f"cannot export the adapters of {name}, which are not finite") from None
    return over_inputs(layer, a), b


def _is_embedding(layer: Any) -> bool:
    return isinstance(getattr(layer, "base", layer), nn.Embedding)


def _whole_modules(
    backbone: Any, head: list[str], changed: Collection[str], view: View
) -> tuple[list[str], dict[str, Tensor]]:
    """Return the modules to save whole, and their tensors: the head, what else has changed, and what is tied to it."""
    slots, saved = {}, set()
    for name, slot in weights.slots(backbone, aliases=True).items():
        if name in changed:
            saved.add(id(slot.tensor))
        layer = next((path for path in ancestors(name) if path in view.terms), None)
        if layer is None or name.startswith(f"{layer}.base."):
            slots[name if layer is None else layer + name.removeprefix(f"{layer}.base")] = slot
    paths = dict.fromkeys([*head, *(ancestors(name)[0] for name, slot in slots.items() if id(slot.tensor) in saved)])
    whole = [path for path in paths if paths.keys().isdisjoint(ancestors(path))]
    return whole, {name: slot.read().cpu() for name, slot in slots.items() if is_under(name, whole)}


def _partners(factors: Factors, modules: dict[str, Any], whole: list[str]) -> Factors:
    """Return an empty LoRA for each layer without which SGLang would not take its neighbour's."""
    partners = {}
    for name, (a, _) in factors.items():
        path, _, leaf = name.rpartition(".")
        for other in [f"{path}.{each}" for group in _STACKED if leaf in group for each in group[:-1]]:
            if other not in factors and isinstance(modules.get(other), nn.Linear) and not is_under(other, whole):
                d_in, d_out = widths(modules[other])
                partners[other] = a.new_zeros(0, d_in), a.new_zeros(d_out, 0)
    return partners


def _bias_as_lora(output: str, bias: Tensor, whole: list[str], factors: Factors, tensors: dict[str, Tensor]) -> None:
    """A saved module cannot gain a bias, but a LoRA can have one. PEFT also loads the weight under that LoRA."""
    if output not in whole:
        raise ValueError(f"cannot export the logit bias: {output} has no bias to hold it, and is part of a larger head")
    whole.remove(output)
    weight = tensors[f"{output}.base_layer.weight"] = tensors.pop(f"{output}.weight")
    factors[output] = weight[:0].double(), weight[:, :0].double()
    tensors |= {f"{name}.lora_B.bias": bias.new_zeros(len(b)) for name, (_, b) in factors.items()}
    tensors[f"{output}.lora_B.bias"] = bias


def _padded(a: Tensor, b: Tensor, rank: int) -> tuple[Tensor, Tensor]:
    """SGLang needs one rank in all layers. The added ranks start as a new LoRA's do, so that PEFT can train them."""
    bound, generator = a.shape[1] ** -0.5, torch.Generator().manual_seed(0)
    more = a.new_empty(rank - len(a), a.shape[1]).uniform_(-bound, bound, generator=generator)
    return torch.cat([a, more]), F.pad(b, (0, len(more)))
