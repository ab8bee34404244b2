"""The table of backends. `reference` is plain PyTorch; each of the others is a module that follows `Kernels`.

Nothing here imports PyTorch, so the command line can read the table.
"""

from __future__ import annotations

import functools
import importlib
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

if TYPE_CHECKING:
    import torch
    from torch import Tensor

    from m2a_kernels.call import Batch, ProjectionShape
    from m2a_kernels.form import Form


class Backend(NamedTuple):
    """A fast backend.

    Args:
        device: the type of device on which `auto` considers it
        schedules: those that it tells apart
        self_checked: whether `auto` compares it with the reference before it first trusts it
    """

    device: str
    schedules: tuple[str, ...]
    self_checked: bool


# `auto` gives a batch to the first usable one that it suits.
FAST = {
    "cpu": Backend("cpu", ("beside", "inside"), self_checked=False),
    "cuda": Backend("cuda", ("auto",), self_checked=True),
    "triton": Backend("cuda", ("beside", "inside"), self_checked=True),
}
CHOICES = ("auto", "reference", *FAST)


@functools.cache
def load(name: str) -> Any:
    return importlib.import_module(f"{__name__}.{name}")


def refusal(name: str, device: torch.device, dtype: torch.dtype, shapes: Sequence[ProjectionShape]) -> str | None:
    """Return why a fast backend cannot take such a call, or None if it can."""
    if dtype.itemsize == 8:
        return "float64 runs on the reference backend only"
    try:
        kernels: Kernels = load(name)
    except ImportError as error:
        return f"it cannot be imported ({error})"
    return kernels.refusal(device, dtype, shapes)


class Kernels(Protocol):
    """A fast backend's module."""

    Passes: type[Passes]

    def refusal(self, device: torch.device, dtype: torch.dtype, shapes: Sequence[ProjectionShape]) -> str | None:
        """Return why this backend cannot take such a call, or None if it can."""

    def suits(self, batch: Batch) -> bool:
        """Tell whether `auto` prefers it to the later ones in the table. The last for a device need not have this."""


class Passes(Protocol):
    """The passes of every call that has one form. Threads share it, so a pass keeps nothing of its call there.

    A pass trusts its arguments, never writes to an input, and is never given a batch without tokens. `tensors` has the
    call's, by slot. x, each y and their gradients are [tokens, width], unless the class sets `takes_leading_sizes`;
    a base has the caller's leading sizes. Ids and `cu_seqlens` on the CPU have been checked. On a GPU the kernels mask
    a bad value and assert on the device.
    """

    def __init__(self, form: Form) -> None: ...

    def forward(self, batch: Batch, tensors: list[Tensor], ys: list[Tensor], hidden: Tensor | None) -> None:
        """Fill each y, and `hidden`.

        `hidden` is [tokens, form.rank] in x's dtype: the place to keep each term's `thin_rank` products, in any
        layout, for this backend's own backward pass. Every element must be written. It is None when no backward pass
        will follow.
        """

    def backward(
        self, batch: Batch, tensors: list[Tensor], hidden: Tensor, dys: list[Tensor], grads: list[Tensor]
    ) -> None:
        """Fill every element of `grads`, which are contiguous and have the shapes and dtypes of `form.wanted`.

        dx is the sum over all projections, dy W included. Rows of a table that no sample used get zeros. The slots of
        biases and bases hold other tensors here: their gradients, and the weights', are the caller's work.
        """
