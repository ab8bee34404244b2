"""Find a model's blocks, and choose between compiling them, Liger's kernels, and leaving them alone."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from m2a.speed.blocks import compilation, liger
from m2a.speed.blocks.forward import BlockForward, Shared, hooked_module
from m2a.speed.outcome import Outcome
from m2a.wrapper.compat import inside, is_compiled, own_forward, plain_class, remove_recorders, set_forward, uncompiled
from m2a.wrapper.layers import AdaptedLayer, Adapter
from m2a.wrapper.model import M2AModel
from m2a.wrapper.scope import Frame
from m2a.wrapper.shortcuts import Shortcut, attach
from m2a.wrapper.wrapping import is_quantised


def apply(model: M2AModel) -> Outcome:
    backbone, compiler = uncompiled(model.backbone), compilation.chosen_compiler()
    blocks = list(dict.fromkeys(_find_blocks(backbone)))
    if not blocks:
        return Outcome(False, "no adapted layer is in a list of blocks")
    if any(map(is_compiled, model.modules())):
        return Outcome(False, "the model has been given to torch.compile already")
    if any(liger.is_used_by(module) for block in blocks for module in block.modules()):
        return Outcome(False, "the blocks use Liger's kernels already")
    remove_recorders(backbone)
    if reason := _refusal(blocks) or compilation.refusal(compiler):
        forwards = liger.forwards(blocks)
        if not forwards:
            return Outcome(False, reason)
        attach(backbone, "blocks", _Forwards(forwards))
        return Outcome(True, f"Liger's kernels for {_count(list(forwards))}; nothing is compiled, since {reason}")

    shared = Shared(model._owner, compiler)
    compiled: dict[nn.Module, Any] = {block: BlockForward(block, shared, _number(block)) for block in blocks}
    attach(backbone, "blocks", _Forwards(compiled, steady_gate=model.m2a_config.hide_rate > 0))
    return Outcome(
        True, f"{_count(blocks)} run compiled in training; the first step compiles once for all that are alike"
    )


class _Forwards(Shortcut):
    """With `steady_gate`, a batch in which no id happens to be hidden needs no compiled version of its own."""

    def __init__(self, forwards: dict[nn.Module, Any], *, steady_gate: bool = False) -> None:
        self.forwards, self.steady_gate = list(forwards.items()), steady_gate
        for module, forward in self.forwards:
            set_forward(module, forward)

    def around(self, frame: Frame, call: Callable[..., Any], /, **kwargs: Any) -> Any:
        binding = frame.binding
        if self.steady_gate and binding is not None and binding.gate is None and self.forwards[0][0].training:
            binding.gate = torch.zeros(binding.samples, dtype=torch.float32, device=binding.device)
        return call(**kwargs)

    def resume(self, backbone: nn.Module) -> None:
        remove_recorders(backbone)

    def undo(self, backbone: nn.Module) -> None:
        for module, forward in self.forwards:
            if own_forward(module) is forward:
                set_forward(module, None)


def _find_blocks(module: nn.Module) -> list[nn.Module]:
    """Return the outermost members of lists that have adapted layers in them."""
    found = []
    for child in map(inside, module.children()):
        if not isinstance(child, AdaptedLayer) and any(isinstance(each, AdaptedLayer) for each in child.modules()):
            is_block = isinstance(module, nn.ModuleList) and not isinstance(child, nn.ModuleList)
            found += [child] if is_block else _find_blocks(child)
    return found


def _refusal(blocks: list[nn.Module]) -> str | None:
    if any(is_quantised(parameter) for block in blocks for parameter in block.parameters()):
        return "the blocks have quantised layers, which run their own code"
    for block in blocks:
        if (hooked := block if "forward" in vars(block) else hooked_module(block)) is not None:
            return f"a {type(hooked).__name__} has a hook or a forward of its own"
    adapters = [adapter for block in blocks for adapter in _fine_adapters(block)]
    return "some blocks share an adapted layer" if len(set(adapters)) < len(adapters) else None


def _fine_adapters(block: nn.Module) -> list[Adapter]:
    return [module for module in block.modules() if isinstance(module, Adapter) and module.fine_kind is not None]


def _number(block: nn.Module) -> list[int]:
    """Tell each adapter its place among the block's factors, and return the places of those in a row."""
    places: list[int] = []
    for adapter in _fine_adapters(block):
        adapter.first_in_block = len(places)
        places += range(adapter.first, adapter.first + len(adapter.shapes))
    return places


def _count(modules: list[nn.Module]) -> str:
    names = [plain_class(module).__name__ for module in modules]
    return " and ".join(f"{names.count(name)} × {name}" for name in dict.fromkeys(names))
