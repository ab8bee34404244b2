"""A task head trains in full, and in float32, where small updates are not rounded away."""

import warnings
import weakref
from collections.abc import Iterable
from typing import Any

import torch
from accelerate.hooks import add_hook_to_module
from torch import Tensor, nn

from m2a.wrapper import compat

_HALF = (torch.float16, torch.bfloat16)


def promote(backbone: Any, head: Iterable[str]) -> list[nn.Parameter]:
    """Make these modules trainable in float32, and return their parameters. They compute in the dtype that they did."""
    trained: list[nn.Parameter] = []
    for top in head:
        for name, module in list(backbone.get_submodule(top).named_modules(prefix=top)):
            compat.stop_offloading(module)
            if type(getattr(module, "weight", None)).__name__ in ("Params4bit", "Int8Params"):
                module = _dequantised(module, backbone.dtype)
                backbone.set_submodule(name, module)
            own = [*module.parameters(recurse=False), *module.buffers(recurse=False)]
            if any(tensor.ndim == 2 and tensor.element_size() == 1 for tensor in own) and hasattr(
                module, "in_features"
            ):
                warnings.warn(f"{name} is part of the head, but quantised, so its weight will not train", stacklevel=2)
            else:
                trained += module.parameters(recurse=False)

    halves = {parameter: parameter.dtype for parameter in trained if parameter.dtype in _HALF}
    for module in backbone.modules() if halves else ():  # A module outside the head may be tied to it.
        dtypes = [halves[parameter] for parameter in module.parameters(recurse=False) if parameter in halves]
        if dtypes:
            compat.set_forward(module, _Forward(module))
            if isinstance(module, nn.Embedding):  # Its input has no dtype to follow. A buffer follows later casts.
                module.register_buffer("output_like", module.weight.new_empty(0, dtype=dtypes[0]), persistent=False)
    for parameter in halves:
        parameter.data = parameter.data.float()
    return trained


def compute_dtype(backbone: Any) -> torch.dtype:
    """transformers takes the first parameter's, which may be a promoted embedding or its adapter."""
    modules = (each for name, each in backbone.named_modules() if ".adapters." not in name and not _is_promoted(each))
    plain = (p for module in modules for p in module.parameters(recurse=False))
    return next((p.dtype for p in plain if p.is_floating_point()), torch.float32)


def _is_promoted(module: nn.Module) -> bool:
    return isinstance(compat.own_forward(module), _Forward)


def demote(backbone: Any) -> None:
    """Undo `promote`, except that what was dequantised stays so."""
    promoted: list[Any] = list(filter(_is_promoted, backbone.modules()))
    dtype = compute_dtype(backbone)
    masters = {parameter for module in promoted for parameter in module.parameters(recurse=False)}
    for module in promoted:
        compat.set_forward(module, None)
        if isinstance(module, nn.Embedding):
            del module.output_like
    for parameter in masters:
        parameter.data = parameter.data.to(dtype)


class _Forward:
    """Runs a module's own code on a shallow copy, whose parameters have the input's dtype. The module holds it."""

    def __init__(self, module: nn.Module) -> None:
        self.module = weakref.ref(module)

    def __reduce__(self) -> tuple[Any, ...]:
        return _Forward, (self.module(),)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        module: Any = self.module()
        inputs = [x for x in (*args, *kwargs.values()) if isinstance(x, Tensor) and x.is_floating_point()]
        like = inputs[0] if inputs else getattr(module, "output_like", None)
        own = compat.parameters_of(module)
        cast = {name: p if p is None or like is None else p.to(like.dtype) for name, p in own.items()}
        view = _View(module, cast) if torch.compiler.is_compiling() else compat.with_parameters(module, cast)
        return type(module).forward(view, *args, **kwargs)


class _View:
    """Serves as that copy when compiling: Dynamo in PyTorch 2.11 cannot copy a module."""

    def __init__(self, module: nn.Module, parameters: dict[str, Any]) -> None:
        self._module, self._own = module, parameters

    def __getattr__(self, name: str) -> Any:
        return self._own[name] if name in self._own else getattr(self._module, name)


def _dequantised(layer: Any, dtype: torch.dtype) -> nn.Linear:
    """Return a plain layer in place of one of bitsandbytes'."""
    from transformers.integrations.bitsandbytes import dequantize_bnb_weight

    weight = layer.weight
    if getattr(weight, "quant_state", None) is not None or weight.dtype == torch.int8:
        weight = dequantize_bnb_weight(weight, getattr(layer, "state", None))
    plain = nn.Linear(layer.in_features, layer.out_features, bias=False, device="meta").train(layer.training)
    plain.weight, plain.bias = nn.Parameter(weight.data.to(dtype)), layer.bias
    if (hook := compat.device_hook(layer)) is not None:
        add_hook_to_module(plain, hook)
    return plain
