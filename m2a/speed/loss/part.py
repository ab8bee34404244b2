"""The part of `speed_up` that defers the logits of every call with labels."""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from m2a.speed.loss import compat
from m2a.speed.loss.deferring import deferring, mark_states, refusal
from m2a.speed.outcome import Outcome
from m2a.wrapper.compat import uncompiled
from m2a.wrapper.model import M2AModel
from m2a.wrapper.scope import Frame
from m2a.wrapper.shortcuts import Shortcut, attach


class _DeferredLogits(Shortcut):
    """Looks for the head at each call, because resizing the vocabulary replaces it."""

    def __init__(self, backbone: nn.Module) -> None:
        self.backbone = weakref.ref(backbone)

    def __reduce__(self) -> tuple[Any, ...]:
        return _DeferredLogits, (self.backbone(),)

    def around(self, frame: Frame, call: Callable[..., Any], /, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or kwargs.get("labels") is None or refusal(head := _head(self.backbone())):
            return call(**kwargs)
        compat.add_pre_hook(head, mark_states)
        with deferring(head, outlive=True):
            return call(**kwargs)

    def undo(self, backbone: nn.Module) -> None:
        for module in backbone.modules():
            compat.remove_pre_hook(module, mark_states)


def _head(backbone: Any) -> Any:
    return backbone.get_output_embeddings() if hasattr(backbone, "get_output_embeddings") else None


def apply(model: M2AModel) -> Outcome:
    backbone = uncompiled(model.backbone)
    if (head := _head(backbone)) is None:
        return Outcome(False, f"{type(backbone).__name__} has no language-model head")
    if backbone is not model.backbone:
        return Outcome(False, "the backbone is compiled whole, and its loss with it")
    if getattr(backbone.forward, "__module__", "").startswith("liger_kernel."):
        return Outcome(False, "Liger's fused loss is already in the model's forward")
    if reason := refusal(head):
        return Outcome(False, reason)
    attach(backbone, "loss", _DeferredLogits(backbone))
    return Outcome(True, "the head runs only where there is a label, in tiles; logits are computed if they are read")
