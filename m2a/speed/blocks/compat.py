"""Every private name of PyTorch's compiler that this package uses. Importing it takes seconds, so each call does."""

import contextlib
import os
from collections.abc import Callable, Sequence
from types import CodeType
from typing import Any

import torch
from torch import Tensor

from m2a_kernels.bare import use_twins

_AUTOGRAD = {
    # By default a tensor is saved if a matrix product of the backward pass reads it, as an adapter's reads its input.
    # These let a norm's or an activation's output be recomputed from its input, which is saved in any case.
    "ban_recompute_materialized_backward": False,
    "ban_recompute_used_far_apart": False,
    "ban_recompute_long_fusible_chains": False,
    # A backward pass that writes over saved tensors refuses `retain_graph`.
    "donated_buffer": False,
}
_INDUCTOR = {
    # Dropout must draw what eager code draws, in its order: a pass without gradients is eager, and may be repeated
    # with them, as in reentrant checkpointing.
    "fallback_random": True,
    "reorder_for_peak_memory": False,
    # Its patterns are for matrix products, which are inside our operators, and setting them up takes seconds.
    "pattern_matcher": False,
    "size_asserts": False,
}
# PyTorch's cache on disk sees neither `_compile_pass` nor an operator's fake or gradient. Raise this when one changes.
_CACHE_TAG = "m2a-1"


def backend(name: str) -> Callable[..., Any]:
    """Return the backend of this name, with settings that hold only while it compiles."""
    from torch._dynamo import lookup_backend
    from torch._functorch import config

    compile_graph = lookup_backend(name)
    options = {"config_patches": _INDUCTOR, "inner_compile": _compile_pass} if name == "inductor" else {}

    def compile_block(graph: Any, inputs: Any) -> Any:
        tag = torch.compiler.config.cache_key_tag + _CACHE_TAG
        with config.patch(_AUTOGRAD), torch.compiler.config.patch(cache_key_tag=tag):  # type: ignore[attr-defined]
            return compile_graph(graph, inputs, **options)

    return compile_block


def _compile_pass(graph: Any, *args: Any, **kwargs: Any) -> Any:
    """Compile the forward or the backward graph."""
    from torch._inductor.compile_fx import compile_fx_inner

    use_twins(graph)
    # The backward pass reads the global setting, and then takes anything but an empty list for a donation.
    context = torch._guards.TracingContext.try_get()
    if context is not None and context.fw_metadata is not None:
        context.fw_metadata.bw_donated_idxs = []
    return compile_fx_inner(graph, *args, **kwargs)


def has_cpp_compiler() -> bool:
    from torch._inductor import cpp_builder, exc

    try:
        cpp_builder.get_cpp_compiler()
    except exc.InvalidCxxCompiler:
        return False
    return True


def is_switched_off() -> bool:
    """With `fullgraph`, a call would then raise, and only after the function had run."""
    return torch._dynamo.config.disable or os.environ.get("TORCHDYNAMO_DISABLE") == "1"


def compile_errors() -> tuple[type[Exception], ...]:
    """Return those that compiling raises, which is before any of the function has run."""
    from torch._dynamo import exc

    return exc.TorchDynamoException, exc.FailOnRecompileLimitHit


def reason_for(error: Exception) -> str:
    """Put one of `compile_errors` in a line."""
    if isinstance(error, torch._dynamo.exc.FailOnRecompileLimitHit):
        limit = torch._dynamo.config.recompile_limit
        return f"it needs more versions than torch._dynamo.config.recompile_limit, which is {limit}"
    return " ".join(str(error).strip().split("\n\n")[0].split("Hint:")[0].split())[:300]


def without_compiling(function: Callable[..., Any]) -> Callable[..., Any]:
    """Return a function that runs a version that has been compiled if one fits the call, and else runs eagerly."""
    return torch._dynamo.run(function)


def forget(code: CodeType) -> None:
    """Free the compiled versions of a function."""
    torch._dynamo.eval_frame.reset_code(code)


def in_one_piece() -> contextlib.AbstractContextManager[Any]:
    """Under DDP, Dynamo would cut a graph at its buckets. A block's gradients are ready soon enough without that."""
    if torch.nn.parallel.DistributedDataParallel._get_active_ddp_module() is None:
        return contextlib.nullcontext()
    return torch._dynamo.config.patch(optimize_ddp=False)


def let_sizes_vary(tensor: Tensor, dims: Sequence[int]) -> None:
    torch._dynamo.maybe_mark_dynamic(tensor, list(dims))


def varying(number: int) -> int:
    """Return an int on whose value compiled code does not specialise."""
    return torch.fx.experimental.sym_node.DynamicInt(number)
