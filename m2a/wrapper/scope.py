"""How a call's ids reach its layers: the wrapper opens a frame in this thread, and each adapted layer looks there.

Nothing is stored on a module, so threads can share a model, and a backbone need pass nothing down. A layer that is
recomputed after its frame has closed gets it back through `recomputation`.
"""

import asyncio
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor


@dataclass(eq=False)
class Owner:
    """What one wrapped model shares with its layers, which also know their own frames by it."""

    backend: str
    had_standing_ids: bool = False


@dataclass(eq=False)
class Binding:
    """One call's ids, in the form that layers use.

    Args:
        samples: rows of a padded batch, or segments of a packed one
        rows: for each attribute, the factors in a row, such as each fine adapter's D as [samples, q, n]; or, with
            `projected` storage, one [samples, id_dim] tensor from which each adapter makes its own
        ids: for each attribute, [samples]: the sample's own position in `rows`, or −1
        gate: [samples], how many ids are unknown; None to skip the general module
        device: that of the other tensors
        length: the tokens of a row of the input, if it has tokens
        repeats: a layer may get several rows for each sample, as with beams
        most_rows: in `generate`, the most rows that each layer has had. Fewer mean that samples were dropped.
        even_images: every sample has the same number of images, so a tower's rows can be told apart
        of_block: it is made for compiled code, and `rows` has only one block's factors
    """

    samples: int
    rows: list[Tensor | Sequence[Tensor]]
    ids: list[Tensor]
    gate: Tensor | None
    cu_seqlens: Tensor | None = None
    device: Any = None
    length: int | None = None
    repeats: bool = False
    most_rows: dict[str, int] | None = None
    even_images: bool = False
    of_block: bool = False


@dataclass(eq=False)
class Frame:
    """What a model's layers should do until it closes. A call makes one, and so do `use_ids` and `disable_adapter`.

    Args:
        outer: the call's frame, or the block's, that was open before, and may be another model's
        standing: from `use_ids`: the ids of calls that bring none
        bind: from `use_ids`: makes their binding, for a layer that is reached without the wrapper
        layout: from `speed_up`: how the call's batch is to be packed
        segments: from `speed_up`, in the frame of the packed layers: what attention keeps apart
    """

    owner: Owner
    outer: "Frame | None"
    binding: Binding | None = None
    disabled: bool = False
    standing: Tensor | None = None
    bind: Callable[[], Binding | None] | None = None
    layout: Any = None
    segments: Any = None


class _Scope(threading.local):
    """`frame` is the innermost call's, and `block` is `_block` for compiled code, which cannot read that.

    `ready` has outputs that one layer computed for the rest of its group. `entered` is `recomputation`'s.
    """

    def __init__(self) -> None:
        self.frame: Frame | None = None
        self.block: Frame | None = None
        self.ready: Any = None
        self.entered: Any = None


scope = _Scope()
# A `with` block may span an `await`, during which its thread serves other users.
_block: ContextVar[Frame | None] = ContextVar("m2a_block", default=None)
# Whether each block that a task has open disables adapters. It is not a thread's own, since `to_thread` passes them on.
_blocks_in_tasks: list[bool] = []


def innermost_block(*, for_ids: bool = True) -> Frame | None:
    """Without `for_ids`, the caller only asks whether adapters are disabled."""
    if not torch.compiler.is_compiling():
        return _block.get()
    if _blocks_in_tasks and (for_ids or any(_blocks_in_tasks)):
        raise RuntimeError(
            "compiled code cannot tell one asyncio task's use_ids or disable_adapter from another's; "
            "pass attribute_ids to the call, and disable adapters only in a model that is not compiled"
        )
    return scope.block


def frame_of(owner: Owner) -> Frame | None:
    frame = _owned(scope.frame, owner)
    return _owned(innermost_block(), owner) if frame is None else frame


def is_disabled(owner: Owner) -> bool:
    block = _owned(innermost_block(for_ids=False), owner)
    return block is not None and block.disabled


def _owned(frame: Frame | None, owner: Owner) -> Frame | None:
    while frame is not None and frame.owner is not owner:
        frame = frame.outer
    return frame


def within(frame: Frame | None, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    outer = scope.frame
    if outer is frame:  # Nothing is written, so a checkpointed block has no side effect while it is compiled.
        return function(*args, **kwargs)
    switch(frame)
    try:
        return function(*args, **kwargs)
    finally:
        switch(outer)


@contextmanager
def opened(block: Frame) -> Iterator[None]:
    """Open the frame of a `with` block. It hides the calls around it, such as a `generate` whose callback opens it."""
    block.outer, call, in_task = _block.get(), scope.frame, _in_task()
    token = _block.set(block)
    if in_task:
        _blocks_in_tasks.append(block.disabled)
    else:
        scope.block = block
    switch(None)
    try:
        yield
    finally:
        switch(call)
        _block.reset(token)
        if in_task:
            _blocks_in_tasks.remove(block.disabled)
        else:
            scope.block = block.outer


def _in_task() -> bool:
    try:
        return asyncio.current_task() is not None
    except RuntimeError:
        return False


def switch(frame: Frame | None) -> None:
    scope.frame, scope.ready = frame, None
