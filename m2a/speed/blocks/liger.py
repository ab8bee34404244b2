"""Liger's kernels for norms and gated activations, on a GPU, in blocks that cannot be compiled.

Liger's own patching changes transformers for every model in the process. This changes single modules, and only those
whose code is Llama's, as that of Mistral, Qwen and many others is.
"""

import importlib
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from m2a.wrapper.compat import execution_device, plain_class
from m2a_kernels.compat import is_hooked, is_traced

_WIDEST = 65536  # Liger gives a row to one program, and refuses longer ones.


def is_used_by(module: nn.Module) -> bool:
    return (getattr(module.forward, "__module__", None) or "").startswith("liger_kernel.")


def forwards(blocks: list[nn.Module]) -> dict[nn.Module, Any]:
    """Return a forward for each module that Liger has a kernel for. There are none if it is missing, or off a GPU."""
    if not _serves(execution_device(blocks[0])):
        return {}
    try:
        _operations("rms_norm"), _operations("swiglu")
    except ImportError:
        return {}
    from transformers.activations import ACT2FN
    from transformers.models.llama.modeling_llama import LlamaMLP, LlamaRMSNorm

    found, silu = {}, (nn.SiLU, type(ACT2FN["silu"]))
    for module in (module for block in blocks for module in block.modules() if not is_hooked(module)):
        own: Any = module
        if _has_code_of(module, LlamaRMSNorm) and own.weight.ndim == 1 and len(own.weight) <= _WIDEST:
            found[module] = _Forward(module, _norm)
        elif _has_code_of(module, LlamaMLP) and type(own.act_fn) in silu and own.up_proj.out_features <= _WIDEST:
            found[module] = _Forward(module, _gated)
    return found


class _Forward:
    """Runs `fused` in training mode, and else the module's own code. The module holds it."""

    def __init__(self, module: nn.Module, fused: Callable[[Any, Tensor], Tensor]) -> None:
        self.module, self.fused = weakref.ref(module), fused

    def __reduce__(self) -> tuple[Any, ...]:
        return _Forward, (self.module(), self.fused)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        module: Any = self.module()
        suits = not is_traced() and module.training and torch.is_grad_enabled() and len(args) == 1
        if suits and type(x := args[0]) is Tensor and x.numel() and x.dtype != torch.float64 and _serves(x.device):
            return self.fused(module, x)
        return type(module).forward(module, *args, **kwargs)


def _norm(module: Any, x: Tensor) -> Tensor:
    if module.weight.dtype != x.dtype:  # Liger's result would have x's dtype, and Llama's has the wider.
        return type(module).forward(module, x)
    # Not in place: the incoming gradient may also feed a residual branch.
    norm = _operations("rms_norm").LigerRMSNormFunction
    return norm.apply(x, module.weight, module.variance_epsilon, 0.0, "llama", False)


def _gated(module: Any, x: Tensor) -> Tensor:
    product = _operations("swiglu").LigerSiLUMulFunction.apply(module.gate_proj(x), module.up_proj(x))
    if product.grad_fn is not None:
        product.grad_fn.register_prehook(_OnlyOnce())
    return module.down_proj(product)


class _OnlyOnce:
    """Liger's backward pass writes its results over the tensors that it saved, where autograd does not see it."""

    done = False

    def __call__(self, gradients: Any) -> None:
        if self.done:
            raise RuntimeError(
                "Liger's activation cannot go through a second backward pass; call speed_up with without='blocks'"
            )
        self.done = True


def _operations(name: str) -> Any:
    return importlib.import_module(f"liger_kernel.ops.{name}")


def _serves(device: torch.device) -> bool:
    return device.type == "cuda"


def _has_code_of(module: nn.Module, kind: Any) -> bool:
    own, other = getattr(plain_class(module).forward, "__code__", None), kind.forward.__code__  # type: ignore[attr-defined]
    if not kind.__module__.startswith("transformers."):  # Liger has put its own class under that name.
        return False
    return all(getattr(own, name, None) == getattr(other, name) for name in ("co_code", "co_names", "co_consts"))
