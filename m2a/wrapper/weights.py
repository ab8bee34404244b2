"""Read, write and copy a model's tensors, although they may be offloaded, sharded, tied or inside wrappers."""

import copy
import inspect
from collections.abc import Collection, Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, distribute_tensor

from m2a.wrapper import compat


class Slot(NamedTuple):
    """The place of a parameter or a buffer. Moving, sharding and offloading replace the tensor, but not its place."""

    module: nn.Module
    name: str

    @property
    def tensor(self) -> Tensor:
        return getattr(self.module, self.name)

    @property
    def offloaded(self) -> bool:
        return self.tensor.is_meta and compat.offload_hook(self.module) is not None

    def read(self) -> Tensor:
        """Return the values. If they are sharded, every rank must call this."""
        if self.offloaded:
            return compat.offload_hook(self.module).weights_map[self.name].to(self.tensor.dtype)
        return whole(self.tensor)

    @torch.no_grad()
    def write(self, values: Tensor, rows: Tensor | None = None) -> None:
        """Set the values, or those of some rows. A tensor that has no memory takes `values` itself."""
        tensor = self.tensor
        if isinstance(tensor, DTensor):
            if rows is not None:
                values = (full := whole(tensor)).index_copy(0, rows.to(full.device), values.to(full))
            tensor.copy_(distribute_tensor(values, tensor.device_mesh, tensor.placements))
        elif rows is not None:
            tensor.index_copy_(0, rows.to(tensor.device), values.to(tensor))
        elif tensor.is_meta and isinstance(tensor, nn.Parameter):
            setattr(self.module, self.name, nn.Parameter(values, tensor.requires_grad))
        else:
            tensor.copy_(values)


def whole(tensor: Tensor) -> Tensor:
    return tensor.detach().full_tensor() if isinstance(tensor, DTensor) else tensor.detach()  # type: ignore[attr-defined]


def has_shards(model: nn.Module) -> bool:
    return any(isinstance(parameter, DTensor) for parameter in model.parameters())


def slots(model: nn.Module, *, aliases: bool = False) -> dict[str, Slot]:
    """Return what a whole `state_dict` has, by plain name. Without `aliases`, a tied tensor has only its first name."""
    found, seen = {}, set()
    for path, module in model.named_modules(remove_duplicate=not aliases):
        for name, tensor in compat.stored_tensors(module).items():
            if aliases or id(tensor) not in seen:
                seen.add(id(tensor))
                found[compat.plain_name(f"{path}.{name}" if path else name)] = Slot(module, name)
    return found


def embeddings(backbone: Any) -> list[Any]:
    """Return the modules that have a row for each token: the input embeddings, and the LM head if there is one."""
    try:
        first, last = backbone.get_input_embeddings(), backbone.get_output_embeddings()
    except (AttributeError, NotImplementedError):
        return []
    first = getattr(first, "base", first)  # It may be adapted.
    if not isinstance(first, nn.Embedding):
        return []
    return [each for each in (first, last) if hasattr(each, "weight")]


def stop_offloading(backbone: Any, changing: Iterable[Slot]) -> None:
    """Keep these tensors in memory from now on, so that what is written to them lasts."""
    offloaded = [slot.module for slot in changing if slot.offloaded]
    if not offloaded:
        return
    # Offloading gives each of a tied weight's modules a tensor of its own.
    ties = [(one, other) for one, other in _ties(backbone) if one.module in offloaded or other.module in offloaded]
    ties = [(one, other) for one, other in ties if one.offloaded or other.offloaded]
    for module in offloaded + [slot.module for pair in ties for slot in pair]:
        compat.stop_offloading(module)
    for one, other in ties:
        setattr(one.module, one.name, other.tensor)


def any_tied(backbone: Any, chosen: Collection[Slot]) -> bool:
    return any(slot in chosen for pair in _ties(backbone) for slot in pair)


def has_broken_tie(backbone: Any) -> bool:
    """Tell whether weights that transformers takes to be one are no longer one."""
    return any(a.tensor is not b.tensor and not (a.offloaded or b.offloaded) for a, b in _ties(backbone))


def is_tied(backbone: Any) -> bool:
    return bool(_ties(backbone)) and not has_broken_tie(backbone)


@torch.no_grad()
def untie(backbone: Any) -> None:
    """Give every tied weight values of its own. transformers' one setting cannot say that only some are tied."""
    for one, other in _ties(backbone):
        if one.tensor is other.tensor:
            setattr(one.module, one.name, copy.deepcopy(one.tensor))
    compat.forget_ties(backbone)
    # T5 and its kin also take the setting to say whether to scale their outputs. They keep it, and still load right,
    # because transformers does not tie weights that differ in the file.
    config = backbone.config
    tied, untied = (config.from_dict(config.to_dict() | {"tie_word_embeddings": flag}) for flag in (True, False))
    says_more = tied.to_dict() | {"tie_word_embeddings": False} != untied.to_dict()
    if not says_more and "tie_word_embeddings" not in inspect.unwrap(type(backbone).forward).__code__.co_names:
        config.tie_word_embeddings = False


def _ties(backbone: Any) -> list[tuple[Slot, Slot]]:
    def slot(name: str) -> Slot:
        path, _, last = name.rpartition(".")
        module = backbone.get_submodule(path)
        # An adapted layer shows the weight of the layer in it.
        tensor = getattr(module, last)
        owners = (each for each in module.modules() if compat.stored_tensors(each).get(last) is tensor)
        return Slot(next(owners, module), last)

    pairs = []
    for one, other in getattr(backbone, "all_tied_weights_keys", {}).items():
        try:
            pairs.append((slot(one), slot(other)))
        except AttributeError:  # The user has taken a module out.
            continue
    return pairs


def plain_copy(model: nn.Module, *, shared: Iterable[Tensor | nn.Module] = ()) -> Any:
    """Return a deep copy that is not compiled, wrapped for checkpointing or sharded. Every rank must call this.

    The tensors and childless modules in `shared` are not copied.
    """
    memo: dict[int, Any] = {id(each): each for each in shared}
    modules = [module for module in model.modules() if compat.inside(module) is module and id(module) not in memo]
    memo |= {id(module): object.__new__(compat.plain_class(module)) for module in modules}
    memo |= {id(module): memo[id(compat.inside(module))] for module in model.modules()}
    for parameter in model.parameters():
        if isinstance(parameter, DTensor):
            memo[id(parameter)] = nn.Parameter(whole(parameter).clone(), parameter.requires_grad)
    states = {module: compat.plain_state(module) for module in modules}
    for module, state in states.items():  # A hook's handle must lead to the copy's dictionary of hooks.
        own = state | vars(module)
        memo |= {id(own[key]): copy.deepcopy(state[key], memo) for key in state if state[key] is not own[key]}
    for module, state in states.items():
        memo[id(module)].__setstate__(copy.deepcopy(state, memo))
    return memo[id(model)]
