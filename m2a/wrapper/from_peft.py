"""Start from a `PeftModel`: its LoRA becomes the coarse module, and the outputs stay the same."""

import sys
from collections.abc import Callable
from dataclasses import replace
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from m2a.wrapper import weights, wrapping
from m2a.wrapper.compat import children_of, uncompiled
from m2a.wrapper.config import M2AConfig
from m2a.wrapper.default_targets import matches
from m2a.wrapper.layers import AdaptedLayer
from m2a.wrapper.structure import modules_of
from m2a.wrapper.targets import Target, find_head, find_targets, widths
from m2a_kernels import factor_shapes

Model = TypeVar("Model", bound=nn.Module)

# PEFT's other ways to start a LoRA change the backbone's weights, which a save would not bring back.
PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal")
_NOT_PLAIN = ("use_dora", "lora_bias", "target_parameters", "trainable_token_indices", "layer_replication")


def is_peft(model: Any) -> bool:
    peft = sys.modules.get("peft")
    return peft is not None and isinstance(uncompiled(model), (peft.PeftModel, peft.PeftMixedModel))


def take_over(model: Any, config: M2AConfig, wrap: Callable[..., Model], **options: Any) -> Model:
    """Wrap the backbone that is inside `model`. If that is refused, `model` is as it was."""
    if not isinstance(config, M2AConfig):
        raise TypeError(f"config is a {type(config).__name__}; expected an M2AConfig")
    if config.coarse != "lora" or not config.coarse_scale:
        raise ValueError("a PeftModel's LoRA becomes the coarse module, which needs coarse='lora' and a coarse_scale")
    adapter = _only_adapter(uncompiled(model))
    backbone = uncompiled(model).get_base_model()
    factors, saved, swaps = _read(backbone, adapter)

    flags = [(parameter, parameter.requires_grad) for parameter in model.parameters()]
    places = [(parent, name, child) for parent in backbone.modules() for name, child in children_of(parent).items()]
    places = [place for place in places if place[2] in swaps]
    for parent, name, child in places:
        setattr(parent, name, swaps[child])
    try:
        head = list(dict.fromkeys([*find_head(backbone, config), *saved]))
        config = replace(config, rank=max([config.rank, *(len(a) for a, _ in factors.values())]))
        targets = _targets(backbone, config, list(factors))
        config.coarse_targets = [target.name for target in targets if target.coarse]
        config.head_modules = head if saved else config.head_modules
        wrapped = wrap(backbone, config, _targets=targets, _head=head, **options)
    except BaseException:
        if any(isinstance(module, AdaptedLayer) for module in backbone.modules()):
            wrapping.unwrap(backbone)
        for parent, name, child in places:
            setattr(parent, name, child)
        for parameter, flag in flags:
            parameter.requires_grad_(flag)
        raise

    with torch.no_grad():
        for name, (a, b) in factors.items():
            # Ranks beyond the LoRA's own keep their random A and their zero B.
            own = backbone.get_submodule(name).adapters[0]
            own.coarse_a[: len(a)].copy_(a)
            own.coarse_b[:, : len(a)].copy_(b / config.coarse_scale)
    vars(backbone).pop("peft_config", None)
    if weights.has_broken_tie(backbone):  # PEFT trains a copy of a module, even if its weight is tied.
        weights.untie(backbone)
    return wrapped


def _only_adapter(model: Any) -> str:
    if not hasattr(model, "get_base_model") or len(model.active_adapters) != 1:
        raise _refusal("it has several active adapters")
    (adapter,) = model.active_adapters
    settings = model.peft_config[adapter]
    if settings.peft_type != "LORA":
        raise _refusal(f"its method is {settings.peft_type.value}")
    unusual = [name for name in _NOT_PLAIN if getattr(settings, name, None)]
    unusual += ["bias"] * (settings.bias != "none")
    unusual += ["init_lora_weights"] * (settings.init_lora_weights not in PLAIN_STARTS)
    if unusual:
        raise _refusal(f"it has {unusual[0]}={getattr(settings, unusual[0])!r}")
    return adapter


def _read(backbone: nn.Module, adapter: str) -> tuple[dict[str, tuple[Tensor, Tensor]], list[str], dict[Any, Any]]:
    """Return A and the scaled B by layer, the modules that train in full, and what replaces each of PEFT's modules."""
    from peft.tuners.lora import LoraLayer
    from peft.tuners.tuners_utils import BaseTunerLayer
    from peft.utils import ModulesToSaveWrapper

    factors, saved = {}, []
    swaps: dict[Any, Any] = {}
    module: Any
    for name, module in modules_of(backbone).items():
        if not isinstance(module, (BaseTunerLayer, ModulesToSaveWrapper)):
            continue
        if module.disable_adapters or getattr(module, "merged", False):
            raise _refusal(f"the adapter in {name} is disabled or merged")
        if isinstance(module, ModulesToSaveWrapper):
            swaps[module] = dict(module.modules_to_save).get(adapter, module.original_module)
            saved += [name] * (adapter in module.modules_to_save)
            continue
        swaps[module] = base = module.get_base_layer()
        if any(name.startswith(f"{path}.") for path in saved):
            raise _refusal(f"{name} has a LoRA, and is also in modules_to_save")
        if not isinstance(module, LoraLayer) or not isinstance(base, (nn.Linear, Conv1D)):
            raise _refusal(f"it adapts {name}, which is a {type(base).__name__}")
        if adapter in module.lora_variant:
            raise _refusal(f"{name} has a {type(module.lora_variant[adapter]).__name__}")
        if adapter in module.lora_A:
            a, b = (weights.Slot(each[adapter], "weight").read() for each in (module.lora_A, module.lora_B))
            factors[name] = a, b.double() * module.scaling[adapter]
    return factors, saved, swaps


def _targets(backbone: nn.Module, config: M2AConfig, adapted: list[str]) -> list[Target]:
    """The coarse targets are PEFT's, and any that the settings name. PEFT adapts a fused layer whole."""
    named = config.coarse_targets or []
    found = find_targets(backbone, replace(config, coarse_targets=named, factor_shapes={}))
    chosen = {target.name for target in found if target.coarse} | set(adapted)
    targets = []
    for target in find_targets(backbone, replace(config, coarse_targets=[*named, *adapted])):
        target = replace(target, coarse=target.name in chosen)
        if target.fused and target.name in adapted:
            if matches(target.name, config.factor_shapes):
                raise ValueError(f"factor_shapes describes a third of {target.name}, and PEFT has adapted it whole")
            d_in, d_out = widths(backbone.get_submodule(target.name))
            target = replace(target, d_out=d_out, fused=False, shape=factor_shapes(d_in, d_out, config.kron_side))
        targets += [target] * (target.coarse or target.fine)
    return targets


def _refusal(reason: str) -> ValueError:
    return ValueError(
        f"only a plain LoRA on linear layers can become the coarse module, but {reason}. "
        "Merge it with merge_and_unload(), save the result, and wrap that"
    )
