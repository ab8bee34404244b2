"""Give a checkpointed block the frame of its own pass when it is recomputed, which is after that frame has closed.

The checkpointing functions of transformers and of `checkpoint_wrapper` are made to capture the frame. Anyone else's
replays keywords, so the frame also goes down as one, as far as the backbone passes it.
"""

import functools
import inspect
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn

from m2a.wrapper import compat
from m2a.wrapper.scope import innermost_block, scope, switch, within

KEYWORD = "m2a_frame"


class _Replaying:
    """A checkpointing function that runs its block, each time, in the frame that was open the first time."""

    def __init__(self, checkpoint: Callable[..., Any], writes_globals: bool) -> None:
        self.checkpoint, self.writes_globals = checkpoint, writes_globals

    def __call__(self, block: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if self.writes_globals and torch.compiler.is_compiling():
            block = functools.partial(compat.with_side_effects, block)
        return self.checkpoint(functools.partial(within, scope.frame, block), *args, **kwargs)


def capture_frames(backbone: nn.Module) -> bool:
    """Wrap the checkpointing functions that are not yet wrapped, and tell whether there are any."""
    found = False
    for module, name, function in compat.checkpointing_functions(backbone):
        found = True
        if type(function) is not _Replaying:
            setattr(module, name, _Replaying(function, compat.writes_globals(module)))
    return found


def listen_for_keyword(backbone: nn.Module, layers: Iterable[str]) -> bool:
    """Make the nearest ancestor of each layer that takes keywords enter the frame. Tell whether any does."""
    paths = set()
    for name in layers:
        ancestors = [name.rsplit(".", cut)[0] for cut in range(1, name.count(".") + 1)]
        paths |= set([path for path in ancestors if takes_keywords(backbone.get_submodule(path))][:1])
    for path in paths if takes_keywords(backbone) else ():
        passes_on = any(other.startswith(f"{path}.") for other in paths)
        compat.set_hooks(backbone.get_submodule(path), _enter if passes_on else _enter_last, _leave)
    compat.set_hooks(backbone, _refuse_ids)
    return bool(paths) and takes_keywords(backbone)


def takes_keywords(module: nn.Module) -> bool:
    parameters = inspect.signature(type(module).forward).parameters.values()
    return any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters)


def undo(backbone: nn.Module) -> None:
    """Take out all that this module put in."""
    for module, name, function in compat.checkpointing_functions(backbone):
        if type(function) is _Replaying:
            setattr(module, name, function.checkpoint)
    for module in backbone.modules():
        compat.remove_hooks(module)


def is_own_hook(hook: Any) -> bool:
    return hook in (_enter, _enter_last, _leave)


def _refuse_ids(module: nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
    if kwargs.get("attribute_ids") is not None and (block := innermost_block()) and not block.disabled:
        raise TypeError("the backbone would ignore attribute_ids, and take those of use_ids; call the M2AModel")


def _enter(module: nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
    frame = kwargs.get(KEYWORD)
    if frame is not None and frame is not scope.frame:
        scope.entered = (module, scope.frame, scope.entered)
        switch(frame)


def _enter_last(module: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
    _enter(module, args, kwargs)
    return args, {name: value for name, value in kwargs.items() if name != KEYWORD}


def _leave(module: nn.Module, args: Any, output: Any) -> None:
    if scope.entered is not None and scope.entered[0] is module:
        _, outer, scope.entered = scope.entered
        switch(outer)


def prepare(backbone: Any) -> None:
    """Keep a backbone with gradient checkpointing inside one compiled graph.

    transformers' hook calls `requires_grad_()` on the embeddings, which breaks the graph. Only reentrant checkpointing
    needs inputs with a gradient, and there the hook is swapped for one that compiles.
    """
    if not capture_frames(backbone) or not compat.input_hooks(backbone):
        return
    functions = [function.checkpoint for _, _, function in compat.checkpointing_functions(backbone)]
    backbone.disable_input_require_grads()
    if any(getattr(function, "keywords", {}).get("use_reentrant", True) is not False for function in functions):
        compat.set_input_hooks(backbone, [backbone.get_input_embeddings().register_forward_hook(_AddZero())])


class _AddZero:
    def __init__(self) -> None:
        self.zero = torch.zeros((), device="cpu", requires_grad=True)

    def __call__(self, module: nn.Module, inputs: Any, output: Tensor) -> Tensor:
        return output + self.zero
