"""Keep a backbone with gradient checkpointing inside one compiled graph."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn


def replace_input_hooks(backbone: Any) -> None:
    """Remove the hook by which transformers calls `requires_grad_()` on the embeddings, which breaks the graph.

    Only reentrant checkpointing needs inputs with a gradient, and there the hook is swapped for one that compiles.
    """
    functions = [
        m._gradient_checkpointing_func for m in backbone.modules() if hasattr(m, "_gradient_checkpointing_func")
    ]
    if not functions or not getattr(backbone, "_require_grads_hooks", None):
        return
    backbone.disable_input_require_grads()
    if any(getattr(function, "keywords", {}).get("use_reentrant", True) is not False for function in functions):
        backbone._require_grads_hooks = [backbone.get_input_embeddings().register_forward_hook(_AddZero())]


def run_attention(module: nn.Module, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Call an attention module's forward.

    The `kernels` package wraps Llama's in code that sets a global and restores it. Dynamo refuses any write to a global
    in a checkpointed region, because recomputation would not repeat it, but this one has no effect to repeat.
    """
    if torch.compiler.is_compiling() and hasattr(module, "_kernel_funcs"):
        return torch._dynamo.utils._disable_side_effect_safety_checks_for_current_subtracer(forward, *args, **kwargs)
    return forward(*args, **kwargs)


class _AddZero:
    def __init__(self) -> None:
        self.zero = torch.zeros((), device="cpu", requires_grad=True)

    def __call__(self, module: nn.Module, inputs: Any, output: Tensor) -> Tensor:
        return output + self.zero
