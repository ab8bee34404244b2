"""Let all projections of one input share a call, so that it is read, saved and differentiated once.

Wrapping does that only where one of them has an adapter for each id. Nothing is joined or copied: a call takes each
layer's own weight, and each LoRA has its own dropout mask. Rearranging frozen weights ahead of time would need a copy
of them for each pass, and gave no steady gain.
"""

from torch import nn

from m2a.speed.outcome import Outcome
from m2a.wrapper.compat import uncompiled
from m2a.wrapper.layers import AdaptedLayer, Group, is_plain
from m2a.wrapper.model import M2AModel
from m2a.wrapper.shortcuts import Shortcut, attach
from m2a.wrapper.structure import modules_of
from m2a.wrapper.targets import find_groups


def apply(model: M2AModel) -> Outcome:
    backbone = uncompiled(model.backbone)
    modules, found = modules_of(backbone), find_groups(backbone, model._plan.targets, fine=False)
    if not found and any(isinstance(vars(module).get("group"), Group) for module in modules.values()):
        return Outcome(False, "the adapted layers that read one input share a call already")
    if not found:
        return Outcome(False, "no adapted layer is known to read the same input as another layer")
    groups, leaves = [], set()
    for names in found:
        # A layer that has several parents may be in a group already.
        names = [name for name in names if is_plain(modules[name]) and vars(modules[name]).get("group") is None]
        if len(names) > 1 and type(modules[names[0]]) is AdaptedLayer:
            groups.append(Group([modules[name] for name in names], model._owner))
            leaves.add(" + ".join(sorted(name.rpartition(".")[2] for name in names)))
    if not groups:
        return Outcome(False, "the layers that share an input are quantised or hooked, so each runs its own code")
    attach(backbone, "projections", _Groups(groups))
    return Outcome(True, f"one call for {', and for '.join(sorted(leaves))}")


class _Groups(Shortcut):
    def __init__(self, groups: list[Group]) -> None:
        self.groups = groups

    def undo(self, backbone: nn.Module) -> None:
        for group in self.groups:
            group.dissolve()
