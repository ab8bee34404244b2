"""Every private name of PyTorch that deferred logits use. Each has a test."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

__all__ = ["tree_map_only"]

aten = torch.ops.aten
CAST, UNTRACKED_VIEW = aten._to_copy.default, aten._unsafe_view.default
as_plain_tensors = torch._C.DisableTorchFunctionSubclass


def without_memory(kind: Any, like: Tensor, device: torch.device) -> Any:
    """Return a tensor of a subclass, laid out as `like` is, whose operators all go to its `__torch_dispatch__`."""
    return Tensor._make_wrapper_subclass(  # type: ignore[attr-defined]
        kind, like.shape, like.stride(), like.storage_offset(), dtype=like.dtype, device=device
    )


def version(tensor: Tensor) -> int:
    """Return a number that grows whenever the tensor is changed in place."""
    return 0 if tensor.is_inference() else tensor._version


def is_sharded(module: nn.Module) -> bool:
    """FSDP frees the memory under such a module's parameters when it has run."""
    return "_is_fsdp_managed_module" in vars(module)


def watchers(module: nn.Module) -> list[Any]:
    """Return the hooks that see a module's output or its gradient, other than FSDP's."""
    hooks = [*module._forward_hooks.values(), *module._backward_hooks.values(), *module._backward_pre_hooks.values()]
    return [hook for hook in hooks if not getattr(hook, "__module__", "").startswith("torch.distributed.fsdp.")]
