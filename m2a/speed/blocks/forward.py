"""What takes the place of a block's `forward`. It makes every block's call look alike to the compiler."""

import logging
import weakref
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from transformers import Cache

from m2a.speed.blocks import compat
from m2a.speed.blocks.compilation import Compilation, run_block
from m2a.wrapper import recomputation
from m2a.wrapper.compat import children_of, hooks_of
from m2a.wrapper.layers import AdaptedLayer
from m2a.wrapper.scope import Binding, Frame, Owner, frame_of, within
from m2a_kernels.compat import is_hooked, is_traced

logger = logging.getLogger("m2a")


class Shared:
    """What the blocks of one model have in common."""

    def __init__(self, owner: Owner, compiler: str) -> None:
        self.owner, self.compilation, self.told_of_hooks = owner, Compilation(compiler), False


class BlockForward:
    """Runs a block compiled in a training step, and else eagerly. The block holds it.

    The choice rests only on what is the same when the block is recomputed.

    Args:
        places: those of the block's own factors among a row's
    """

    def __init__(self, block: nn.Module, shared: Shared, places: list[int]) -> None:
        self.block, self.shared, self.places = weakref.ref(block), shared, places

    def __reduce__(self) -> tuple[Any, ...]:
        return BlockForward, (self.block(), self.shared, self.places)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        block: Any = self.block()
        if is_traced() or not (block.training and torch.is_grad_enabled()):
            return run_block(block, args, kwargs)
        owner = self.shared.owner
        frame = kwargs.get(recomputation.KEYWORD) or frame_of(owner) or Frame(owner, None)
        if not self._suits(block, frame, (*args, *kwargs.values())):
            return run_block(block, args, kwargs)

        if args and isinstance(x := args[0], Tensor) and x.is_floating_point() and not x.requires_grad:
            if not any(parameter.requires_grad for parameter in block.parameters()):
                return run_block(block, args, kwargs)  # The backward pass may stop above it.
            # The first block computes a gradient that nobody needs, which costs less than a version of its own.
            args = (x.detach().requires_grad_().clone(), *args[1:])
        kwargs.pop(recomputation.KEYWORD, None)
        _let_vary((*args, *kwargs.values(), frame.segments))
        own = replace(frame, binding=self._part_of(frame.binding) if self.places else None)
        return within(own, self.shared.compilation, block, args, kwargs)

    def _suits(self, block: nn.Module, frame: Frame, values: tuple[Any, ...]) -> bool:
        if frame.disabled or (self.places and frame.binding is None):
            return False
        if any([isinstance(value, Cache) for value in values]):  # noqa: C419 (quicker)
            return False
        hooked = hooked_module(block)
        if hooked is not None and not self.shared.told_of_hooks:
            self.shared.told_of_hooks = True
            logger.warning(
                "speed_up: a block runs without compiling while its %s has a hook or a forward of its own, such as "
                "Liger's, or the hooks that output_hidden_states and output_router_logits leave until the next "
                "model.eval() and model.train(). This is said once.",
                type(hooked).__name__,
            )
        return hooked is None

    def _part_of(self, binding: Any) -> Binding:
        rows = [each if isinstance(each, Tensor) else [each[place] for place in self.places] for each in binding.rows]
        tensors = [tensor for each in rows for tensor in ([each] if isinstance(each, Tensor) else each)]
        for tensor in (*tensors, *binding.ids, binding.gate, binding.cu_seqlens):
            if tensor is not None:
                compat.let_sizes_vary(tensor, [0])
        samples, length = compat.varying(binding.samples), binding.length and compat.varying(binding.length)
        return replace(binding, rows=rows, samples=samples, length=length, of_block=True)


def hooked_module(block: nn.Module) -> nn.Module | None:
    """Return a module inside the block that someone else has hooked. Compiled code would not notice a new hook."""
    modules = list(children_of(block).values())
    for module in modules:
        if module is None:
            continue
        if is_hooked(module) and not all(map(recomputation.is_own_hook, hooks_of(module))):
            return module
        children = children_of(module)
        modules += [children["base"]] if type(module) is AdaptedLayer else children.values()
    return None


def _let_vary(values: Any) -> None:
    """Marking sizes, unlike `dynamic=True`, keeps widths constant, and does not tie sizes that are equal by chance."""
    for value in values:
        if isinstance(value, Tensor):
            has_width = value.ndim == 3 and value.is_floating_point()
            compat.let_sizes_vary(value, range(value.ndim - has_width))
        elif isinstance(value, (tuple, list)):
            _let_vary(value)
