"""Every private name of PyTorch that this package uses. Each has a test, so that a release that drops one shows."""

from collections.abc import Callable
from typing import TypeVar

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad

_Function = TypeVar("_Function", bound=Callable[..., object])


def is_traced() -> bool:
    """Tell whether a compiler, a dispatch mode or a transform, such as forward mode, needs to see operators."""
    if torch.compiler.is_compiling() or torch._C._is_tracing() or forward_ad._current_level >= 0:
        return True
    return torch._C._len_torch_dispatch_stack() > 0 or torch._C._are_functorch_transforms_active()


def is_transformed() -> bool:
    """Tell whether forward mode or one of `torch.func`'s transforms is at work, outside the compiler."""
    if torch.compiler.is_compiling():
        return False
    return forward_ad._current_level >= 0 or torch._C._are_functorch_transforms_active()


def version_of(tensor: Tensor) -> int | None:
    """Return a number that each write to the tensor changes, or None if writes are not counted."""
    return None if tensor.is_inference() else tensor._version


def constant_when_compiled(function: _Function) -> _Function:
    """Do what `torch.compiler.assume_constant_result` does, without the second that it takes to import Dynamo."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def matmul_precision() -> str:
    """Return `torch.backends.cuda.matmul.fp32_precision`, which takes microseconds when it is read by that name."""
    return torch._C._get_fp32_precision_getter("cuda", "matmul")


def has_no_storage(gradient: Tensor) -> bool:
    """Some derivatives, such as sgn's, are zeros with no memory behind them."""
    return gradient._is_zerotensor()


def assert_on_device(condition: Tensor, message: str) -> None:
    torch._assert_async(condition, message)


def cpu_has_matrix_units() -> bool:
    return torch.cpu._is_amx_tile_supported()


def is_hooked(module: nn.Module) -> bool:
    """Tell whether calling the module does more than run its class's `forward`."""
    hooks = module._forward_hooks or module._forward_pre_hooks or module._backward_hooks or module._backward_pre_hooks
    return bool(hooks) or "forward" in module.__dict__
