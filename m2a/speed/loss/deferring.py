"""Makes a model's head return deferred logits, in this thread, for the length of a call.

A hook marks the head's input, and `F.linear` of marked states is deferred. So whatever the head does before that still
happens: FSDP gathers its weight, accelerate loads it, and a float32 master is cast.
"""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from m2a.rows.compat import is_sharded
from m2a.speed.loss import compat
from m2a.speed.loss.logits import Source, deferred_linear
from m2a.wrapper.layers import AdaptedLayer
from m2a_kernels.compat import is_traced


class _Open(threading.local):
    """`sources` are the head's calls so far. `outlive` says whether their logits may be read after the block."""

    def __init__(self) -> None:
        self.call: tuple[nn.Module | None, list[Source], bool] = None, [], False


_open = _Open()


def refusal(head: Any) -> str | None:
    """Return why this layer's output cannot be deferred, or None if it can."""
    if isinstance(head, AdaptedLayer):
        return "the head has adapters"
    if not isinstance(head, nn.Linear) or type(head).forward is not nn.Linear.forward:
        return f"the head is a {type(head).__name__}, not a plain linear layer"
    if compat.watchers(head):
        return "the head has a hook that expects its output or its gradient"
    return None


@contextmanager
def deferring(head: nn.Module, *, outlive: bool) -> Iterator[None]:
    """Within the block, a head that has the hook `mark_states` defers its output."""
    sources: list[Source] = []
    outer, _open.call = _open.call, (head, sources, outlive)
    try:
        yield
    finally:
        _open.call = outer
        for source in sources:
            source.in_call = False


def mark_states(head: nn.Module, args: tuple[Any, ...]) -> tuple[Tensor] | None:
    if is_traced() or _open.call[0] is not head or len(args) != 1 or type(args[0]) is not Tensor or refusal(head):
        return None
    if args[0].is_cuda and torch.cuda.is_current_stream_capturing():  # A graph cannot count the labels.
        return None
    return (args[0].as_subclass(_States),)


class _States(Tensor):
    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with compat.as_plain_tensors():
            args, kwargs = compat.tree_map_only(cls, lambda states: states.as_subclass(Tensor), (args, kwargs or {}))
        if function is F.linear and not kwargs and (logits := _linear(*args)) is not None:
            return logits
        result = function(*args, **kwargs)
        return result.as_subclass(cls) if function is Tensor.to else result  # accelerate moves a layer's input.


def _linear(states: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor | None:
    """Return None for a quantised weight, and for all that `F.linear` should refuse."""
    (head, sources, outlive), device = _open.call, states.device
    own = [each for each in (weight, bias) if each is not None]
    if head is None or device.type == "meta" or states.ndim < 2 or states.shape[-1:] != weight.shape[1:]:
        return None
    if any(type(each) not in (Tensor, nn.Parameter) or each.device != device for each in own):
        return None
    dtypes = {each.dtype for each in (states, *own)}
    if torch.is_autocast_enabled(device.type) and dtypes <= {torch.float16, torch.bfloat16, torch.float32}:
        dtypes = {torch.get_autocast_dtype(device.type)}
    if len(dtypes) > 1 or not states.is_floating_point() or (bias is not None and bias.shape != weight.shape[:1]):
        return None
    (dtype,) = dtypes
    # The logits must not follow a weight that is updated, or freed by FSDP. One that is no parameter is a cast copy.
    copies = outlive and (is_sharded(head) or any(isinstance(p, nn.Parameter) and p.requires_grad for p in own))
    own = [p.to(dtype, copy=True) if copies else p.view_as(p) for p in own]  # A view stays if the model is moved.
    sources.append(Source(states.to(dtype, copy=outlive), *own))
    return deferred_linear(sources[-1])
