"""Follows what a model does to its head's output, for as long as the result is still a `Head` of some states."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from m2a.speed.loss.compat import CAST, UNTRACKED_VIEW, aten
from m2a_kernels.loss import Head

_RESHAPES = (aten.view.default, UNTRACKED_VIEW, aten.unsqueeze.default, aten.squeeze.dim)
_COPIES = (aten.alias.default, aten.clone.default, aten.detach.default)


@dataclass(frozen=True)
class Formula:
    """Says how some logits come from the states and the parameters of a linear layer.

    Args:
        moves: what to do to the states, in turn, to put them in the logits' places
        words: the rows of the weight that are left, from the first
        addend: a constant that joins the bias
        detached: they were cut from the graph or left the states' device, so a loss must use their values
    """

    words: int
    moves: tuple[Callable[[Tensor], Tensor], ...] = ()
    addend: Tensor | None = None
    scale: float = 1.0
    cap: float | None = None
    detached: bool = False

    def applied(self, states: Tensor, weight: Tensor, bias: Tensor | None) -> tuple[Tensor, Head]:
        for move in self.moves:
            states = move(states)
        if self.words < len(weight):
            weight, bias = weight[: self.words], None if bias is None else bias[: self.words]
        if self.addend is not None:
            bias = self.addend[: self.words] if bias is None else bias + self.addend[: self.words]
        return states, Head(weight, bias, self.scale, self.cap)

    def then(self, operator: Any, like: Tensor, args: tuple[Any, ...], kwargs: dict[str, Any]) -> "Formula | None":
        """Return the formula of `operator(logits, *args, **kwargs)`, or None. `like` has the logits' shape."""
        if operator in _COPIES:
            return replace(self, detached=self.detached or operator is aten.detach.default)
        if operator is CAST:  # Rounding is all that a cast between these can do.
            kinds = (torch.float16, torch.bfloat16, torch.float32, like.dtype)
            return self if kwargs.get("dtype", like.dtype) in kinds and not kwargs.get("pin_memory") else None
        if operator in _RESHAPES:
            shape = operator(like, *args).shape
            return self._moved(lambda x: x.reshape(*shape[:-1], x.shape[-1])) if shape[-1:] == (self.words,) else None
        if operator in (aten.slice.Tensor, aten.select.int, aten.index_select.default) and args:
            if args[0] % like.ndim < like.ndim - 1:
                return self._moved(lambda x: operator(x, *args))
            kept = range(self.words)[slice(*args[1:])] if operator is aten.slice.Tensor and len(args) > 2 else None
            return replace(self, words=len(kept)) if kept and kept == range(len(kept)) else None
        if kwargs:
            return None
        if operator in (aten.mul.Tensor, aten.div.Tensor) and isinstance(args[0], int | float):
            if not 0 < args[0] < math.inf:
                return None
            factor = args[0] if operator is aten.mul.Tensor else 1 / args[0]
            return replace(self, cap=self.cap * factor) if self.cap else replace(self, scale=self.scale * factor)
        if operator is aten.tanh.default and self.cap is None:
            return replace(self, cap=1.0)
        if operator is aten.add.Tensor and self.cap is None and self.addend is None and self._is_bias(args[0], like):
            return replace(self, addend=args[0].flatten() / self.scale)
        return None

    def _moved(self, move: Callable[[Tensor], Tensor]) -> "Formula":
        return replace(self, moves=(*self.moves, move))

    def _is_bias(self, other: Any, like: Tensor) -> bool:
        if not isinstance(other, Tensor) or other.requires_grad or not other.is_floating_point():
            return False
        return 0 < other.ndim <= like.ndim and other.numel() == other.shape[-1] == self.words
