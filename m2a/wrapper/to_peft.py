"""Write one view of a wrapped model as a plain PEFT LoRA."""

import json
import re
import shutil
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from m2a.wrapper import weights
from m2a.wrapper.compat import execution_device
from m2a.wrapper.config import M2AConfig, active_attributes
from m2a.wrapper.layers import AdaptedLayer
from m2a.wrapper.scope import Binding
from m2a.wrapper.wrapping import is_classifier


@torch.no_grad()
def export_peft(backbone: Any, config: M2AConfig, head: list[str], folder: Path, *, writes: bool) -> None:
    """The general view is a sum of LoRAs, and so one LoRA whose rank is the sum of theirs."""
    if config.train_backbone or config.coarse != "lora" or config.unknown != "general":
        raise ValueError(
            "this model's general view is not a LoRA: that needs train_backbone=False, coarse='lora' and "
            "unknown='general'. Use merge() instead"
        )
    tensors: dict[str, Tensor] = {}
    ranks: dict[str, int] = {}
    layers: list[Any] = [module for module in backbone.modules() if isinstance(module, AdaptedLayer)]
    for layer in layers:
        gate = torch.tensor([float(len(active_attributes(config)))], device=execution_device(layer.base))
        a_parts, b_parts = [], []
        for index, adapter in enumerate(weights.plain_copy(layer.adapters)):
            for term in adapter.terms(Binding(1, [], [], gate))[0]:
                b = term.b * term.scale * (1 if term.gate is None else term.gate)
                a_parts.append(term.a)
                # In a fused layer, the query's rows come first and the value's last.
                before = index * 2 * len(b)
                b_parts.append(nn.functional.pad(b, (0, 0, before, layer.out_features - len(b) - before)))
        if a_parts:
            name = layer.name
            tensors[f"{name}.lora_A.weight"] = torch.cat(a_parts)
            tensors[f"{name}.lora_B.weight"] = torch.cat(b_parts, dim=1)
            ranks[name] = sum(len(a) for a in a_parts)
    if not ranks:
        raise ValueError("the model has no coarse or general module, so there is no LoRA to export")
    for path in head:
        slots = weights.slots(backbone.get_submodule(path), aliases=True)
        tensors |= {f"{path}.{name}": slot.read() for name, slot in slots.items()}

    rank = max(ranks.values())
    other_ranks = {re.escape(name): size for name, size in ranks.items() if size != rank}
    settings = {
        "peft_type": "LORA",
        "task_type": "SEQ_CLS" if is_classifier(backbone) and head else None,
        "base_model_name_or_path": backbone.config.name_or_path or None,
        "inference_mode": True,
        "r": rank,
        "lora_alpha": rank,
        "rank_pattern": other_ranks,
        "alpha_pattern": other_ranks,
        "target_modules": list(ranks),
        "modules_to_save": head or None,
        "fan_in_fan_out": any(isinstance(layer.base, Conv1D) for layer in layers),
    }
    if hasattr(backbone, "generate") and not backbone.config.is_encoder_decoder:
        settings["task_type"] = "CAUSAL_LM"
    if not writes:
        return
    folder.mkdir(parents=True, exist_ok=True)
    tensors = {f"base_model.model.{name}": tensor.cpu().contiguous() for name, tensor in tensors.items()}
    save_file(tensors, folder / "adapter_model.safetensors", metadata={"format": "pt"})
    (folder / "adapter_config.json").write_text(json.dumps(settings, indent=2) + "\n", encoding="utf-8")
    shutil.copymode(folder / "adapter_config.json", folder / "adapter_model.safetensors")
