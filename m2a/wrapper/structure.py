"""What a model's structure says about its layers, without running it."""

import dis
import functools
import inspect
import re
from collections.abc import Iterable, Iterator, Mapping
from types import CodeType
from typing import Any

from torch import nn
from transformers import PreTrainedModel

from m2a.wrapper.compat import plain_name

Modules = Mapping[str, nn.Module]

_MEDIA = re.compile(r"pixel_values|image_patches|flattened_patches|input_features|input_values")
_POSITIONS = re.compile(r"(^|_)(pos|position|positions|rel|relative)(_|$)")
_TIME_MAJOR = {"LongformerSelfAttention", "LEDEncoderSelfAttention", "FSMTEncoder", "FSMTDecoder", "XLNetModel"}
# Below these classes, no layer can have an adapter for each id.
_NOT_BY_SAMPLE = {
    "ReformerEncoder": "Reformer runs it again in a backward pass of its own, which ids do not reach",
    "RwkvBlock": "transformers' RWKV mixes the rows of a batch when it decodes",
    "MusicgenDecoder": "MusicGen regroups the batch's rows, by codebook and for guidance",
    "MusicgenMelodyDecoder": "MusicGen regroups the batch's rows, by codebook and for guidance",
}
# Of transformers' own subclasses of nn.Linear, the others are routers, grouped products and the like.
_STILL_LINEAR = {"FalconLinear", "ErgoLinearWithFP32Output"}
_NOT_RUNNING = re.compile(r"(^|_)(init|reset|tie|resize|prune|load|repr)(_|$)|^[gs]et_\w+_embeddings$")
_DESCRIBING = {"dtype", "device", "shape", "size", "ndim", "is_cuda", "is_meta", "requires_grad"}


def modules_of(model: nn.Module) -> dict[str, nn.Module]:
    """Return `named_modules`, under the names that they had before any block was compiled or checkpointed."""
    return {plain_name(name): module for name, module in model.named_modules()}


def is_under(name: str, paths: Iterable[str]) -> bool:
    return any(not path or name == path or name.startswith(f"{path}.") for path in paths)


def ancestors(name: str) -> list[str]:
    """Return the paths above a module, from its parent's to the model's own, which is empty."""
    parts = name.split(".") if name else []
    return [".".join(parts[:depth]) for depth in reversed(range(len(parts)))]


def arguments_of(module: nn.Module) -> tuple[str, ...]:
    return _arguments_of(_class_of(module))


def _class_of(module: nn.Module) -> Any:
    return type(module)


@functools.cache
def _arguments_of(kind: Any) -> tuple[str, ...]:
    return tuple(inspect.signature(kind.forward).parameters)


def text_models(modules: Modules) -> list[str]:
    """Return the innermost models that take tokens: one stack of layers, or an encoder's and a decoder's."""
    paths = [path for path, module in modules.items() if isinstance(module, PreTrainedModel) and _takes_text(module)]
    return [path for path in paths if not any(other != path and is_under(other, [path]) for other in paths)]


def in_towers(modules: Modules) -> set[str]:
    """Return the modules that are outside the text part of a model that takes both text and images or sound.

    They see all of a batch's images at once, however many each sample has. A model without text has no tower.
    """
    model: Any = modules[""]
    if not _takes_text(model) or not any(map(_takes_media, modules.values())):
        return set()
    text, inner = text_models(modules), set()
    for path, module in modules.items():
        if (isinstance(module, PreTrainedModel) or _takes_media(module)) and not _takes_text(module):
            # A tower that sits in the text model has its projector beside it.
            inner |= {each for each in (path, *ancestors(path)) if each and ancestors(each)[0] in text}
    head = model.get_output_embeddings() if isinstance(model, PreTrainedModel) else None
    around = {path for each in text for path in ancestors(each)}
    outside = (path for path in modules if is_under(path, inner) or not is_under(path, text))
    return {path for path in outside if modules[path] is not head and path not in around}


def why_not_by_sample(name: str, modules: Modules) -> str | None:
    """Say why the rows of a layer's input are not the batch's samples, if they are not. Towers are found apart."""
    parent, leaf = modules[ancestors(name)[0]], name.rpartition(".")[2]
    if {"experts", "local_experts"} & set(name.split(".")):
        return "it is in a routed expert, which gets some tokens of every sample, mixed"
    shares = getattr(parent, "share_att_key", False) and getattr(parent, "relative_attention", False)
    if _POSITIONS.search(leaf) or (shares and leaf in ("query_proj", "key_proj")):
        return "it is applied to position embeddings, which belong to no sample"
    return next(filter(None, map(_NOT_BY_SAMPLE.get, _classes_above(name, modules))), None)


def is_time_major(name: str, modules: Modules) -> bool:
    """Tell whether a layer's input is [tokens, samples, width]."""
    return not _TIME_MAJOR.isdisjoint(_classes_above(name, modules)) and not name.endswith("output_projection")


def why_no_adapter(name: str, modules: Modules) -> str | None:
    """Say why not even a shared adapter would be right on a layer, if it would not."""
    kind = type(modules[name])
    if kind.forward.__module__.startswith("transformers.models.") and kind.__name__ not in _STILL_LINEAR:
        return f"{kind.__name__} is no plain linear map, though it subclasses one"
    for path in ancestors(name):
        module, below = modules[path], name.removeprefix(f"{path}.")
        if below in _weights_read(_class_of(module)) and not _reads_are_off(module):
            return f"{type(module).__name__} uses its weight without calling it, which would leave the adapter out"
    return None


def _reads_are_off(module: nn.Module) -> bool:
    """Bloom reads weights only under a setting, and DeBERTa only for `query_states`, which its models never pass."""
    return not getattr(module, "slow_but_exact", True) or type(module).__name__ == "DisentangledSelfAttention"


def _classes_above(name: str, modules: Modules) -> list[str]:
    return [kind.__name__ for path in ancestors(name) for kind in type(modules[path]).__mro__]


def _takes_text(module: nn.Module) -> bool:
    return "input_ids" in arguments_of(module)


def _takes_media(module: nn.Module) -> bool:
    return any(map(_MEDIA.search, arguments_of(module)))


@functools.cache
def _weights_read(kind: type) -> frozenset[str]:
    """Return each `path` for which a method of the class has `self.path.weight`, other than to ask for its dtype."""
    found = set()
    for base in kind.__mro__:
        for name, method in vars(base).items() if base not in PreTrainedModel.__mro__ else ():
            if inspect.isfunction(method) and not _NOT_RUNNING.search(name):
                for chain in _chains(getattr(inspect.unwrap(method), "__code__", method.__code__)):
                    at = chain.index("weight") if "weight" in chain else 0
                    if at and not _DESCRIBING.intersection(chain[at + 1 : at + 2]):
                        found.add(".".join(chain[:at]))
    return frozenset(found)


def _chains(code: CodeType) -> Iterator[list[str]]:
    """Yield each run of attribute reads in code that mentions a weight: ["a", "b"] for `x.a.b`."""
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _chains(constant)
    chain: list[str] = []
    before = ["", ""]
    for step in dis.get_instructions(code) if "weight" in code.co_names else ():
        if step.opname in ("LOAD_ATTR", "LOAD_METHOD"):
            chain.append(step.argval)
        elif step.opname != "EXTENDED_ARG":
            if chain and before[0] not in ("isinstance", "hasattr"):
                yield chain
            chain, before = [], [before[1], str(step.argval)]
