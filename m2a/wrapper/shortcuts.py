"""Where `m2a.speed_up` attaches to a wrapped model. The wrapper knows nothing else of it."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor, nn

from m2a.wrapper.compat import uncompiled
from m2a.wrapper.scope import Frame

_NAME = "_m2a_shortcuts"


class Shortcut:
    """A quicker way to part of a call's result. It is copied with its backbone, and threads share it."""

    detail = ""  # what the report said of it

    def separates(self, backbone: nn.Module, frame: Frame, kwargs: Mapping[str, Any], bounds: Tensor | None) -> bool:
        """Tell, before a call, whether this will keep its segments apart. `bounds` are those of packed samples."""
        return False

    def around(self, frame: Frame, call: Callable[..., Any], /, **kwargs: Any) -> Any:
        """Run a call of the wrapper, but not of `generate`. `frame` is open; `call` is the backbone or its base."""
        return call(**kwargs)

    def resume(self, backbone: nn.Module) -> None:
        """Get ready for training again, after evaluation mode."""

    def undo(self, backbone: nn.Module) -> None:
        """Take out of the backbone all that was put in for this."""


def shortcuts_of(backbone: nn.Module) -> dict[str, Shortcut]:
    """Return them by name, the innermost first."""
    return vars(uncompiled(backbone)).get(_NAME, {})


def attach(backbone: nn.Module, name: str, shortcut: Shortcut) -> None:
    vars(uncompiled(backbone))[_NAME] = shortcuts_of(backbone) | {name: shortcut}


def detach(backbone: nn.Module, name: str) -> None:
    """Undo the shortcut of this name, if there is one."""
    others = dict(shortcuts_of(backbone))
    if name in others:
        others.pop(name).undo(uncompiled(backbone))
        vars(uncompiled(backbone))[_NAME] = others


def through(backbone: nn.Module, frame: Frame, call: Callable[..., Any]) -> Callable[..., Any]:
    for shortcut in shortcuts_of(backbone).values():
        call = functools.partial(shortcut.around, frame, call)
    return call


def undo(backbone: nn.Module) -> None:
    for shortcut in reversed(vars(backbone).pop(_NAME, {}).values()):
        shortcut.undo(backbone)
