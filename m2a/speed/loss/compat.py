"""Every private name of PyTorch that deferred logits use. Each has a test."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

__all__ = ["tree_map_only"]

aten = torch.ops.aten
CAST, UNTRACKED_VIEW = aten._to_copy.default, aten._unsafe_view.default
as_plain_tensors = torch._C.DisableTorchFunctionSubclass
never_compiled: Any = torch._disable_dynamo  # Unlike `torch.compiler.disable`, it imports Dynamo only at first use.


def without_memory(kind: Any, like: Tensor, device: torch.device, complaint: str) -> Any:
    """Return a tensor of a subclass, laid out as `like` is, whose operators all go to its `__torch_dispatch__`.

    Native code that asks for its address raises the `complaint`, and does not follow a null pointer.
    """
    tensor = Tensor._make_wrapper_subclass(  # type: ignore[attr-defined]
        kind, like.shape, like.stride(), like.storage_offset(), dtype=like.dtype, device=device
    )
    with as_plain_tensors():
        torch._C._set_storage_data_ptr_access_error_msg(tensor.untyped_storage()._cdata, complaint)
    return tensor


def watchers(module: nn.Module) -> list[Any]:
    """Return the hooks that see a module's output or its gradient, other than FSDP's."""
    hooks = [*module._forward_hooks.values(), *module._backward_hooks.values(), *module._backward_pre_hooks.values()]
    return [hook for hook in hooks if not is_fsdps(hook)]


def is_fsdps(hook: Any) -> bool:
    """FSDP's hooks mark moments, and read no values."""
    return str(getattr(getattr(hook, "func", hook), "__module__", "")).startswith("torch.distributed.fsdp.")


def add_pre_hook(module: nn.Module, hook: Callable[..., Any]) -> None:
    """Do nothing if the module has it already."""
    if hook not in list(module._forward_pre_hooks.values()):
        module.register_forward_pre_hook(hook)


def remove_pre_hook(module: nn.Module, hook: Callable[..., Any]) -> None:
    for key in [key for key, each in module._forward_pre_hooks.items() if each is hook]:
        del module._forward_pre_hooks[key]
