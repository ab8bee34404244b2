"""Choose the layers to adapt and the task head, and refuse layers whose adapters could not be right."""

import math
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from torch import nn
from transformers.pytorch_utils import Conv1D

from m2a.wrapper import structure, weights
from m2a.wrapper.config import M2AConfig, active_attributes
from m2a.wrapper.default_targets import FEED_FORWARD, FUSED, QUERY_AND_VALUE, by_structure, matches
from m2a.wrapper.pretrained import settings_of
from m2a.wrapper.structure import Modules
from m2a_kernels import factor_shapes

# Names for sets of layers, in any architecture. No module's name has a hyphen.
ALL_LINEAR, QUERY_VALUE, TASK_HEAD = "all-linear", "query-value", "task-head"
# The most features of the head that an id weighs for each output.
_HEAD_FEATURES = 16

# Layers of one parent that are given the same input.
_SIBLINGS = (
    ("query", "key", "value"),
    ("q", "k", "v"),
    ("q_lin", "k_lin", "v_lin"),
    ("q_proj", "k_proj", "v_proj"),
    ("query_proj", "key_proj", "value_proj"),
    ("Wq", "Wk", "Wv"),
    ("gate_proj", "up_proj"),
    ("wi_0", "wi_1"),
)
_CROSS = re.compile(r"cross|encoder_attn|EncDec|encoder_decoder", re.IGNORECASE)
_PLACEHOLDER = re.compile(r"(image|audio|video)_token_(id|index)$")


@dataclass
class Target:
    """A layer to adapt.

    Args:
        fused: it holds query, key and value in thirds. The key's gets no adapter, and `d_out` and `shape` describe one.
        in_tower: it is a fine target whose rows are images or the like, so a call must have as many for each sample
        time_major: its input is [tokens, samples, width]
        token: it is the token embeddings, and its adapter's input is one number: whether a token is this one
    """

    name: str
    d_in: int
    d_out: int
    fused: bool
    coarse: bool
    fine: bool
    shape: tuple[int, int, int, int]
    in_tower: bool = False
    time_major: bool = False
    token: int | None = None


def widths(layer: Any) -> tuple[int, int]:
    """Return (d_in, d_out). Quantised layers subclass nn.Linear, and their weights have other shapes."""
    if isinstance(layer, nn.Embedding):  # See `Target.token`.
        return 1, layer.embedding_dim
    return (layer.nx, layer.nf) if isinstance(layer, Conv1D) else (layer.in_features, layer.out_features)


def is_transposed(layer: Any) -> bool:
    """Tell whether a layer, which may be adapted, stores its weight as [d_in, d_out]."""
    return isinstance(getattr(layer, "base", layer), (Conv1D, nn.Embedding))


def find_targets(model: nn.Module, config: M2AConfig) -> list[Target]:
    """Return the layers to adapt, in the model's order. The model is not changed."""
    modules = structure.modules_of(model)
    layers, towers = _linear(modules), structure.in_towers(modules)
    if towers and not any(map(_PLACEHOLDER.search, settings_of(model))):
        # Without placeholders in the text, each sample has its own image. Release 0.1.0 reached these layers.
        reached = {name for name in layers if "kwargs" in structure.arguments_of(modules[structure.ancestors(name)[0]])}
        towers -= reached
    bypassed, mixed = _faults(layers, modules)
    mixed |= dict.fromkeys(towers, "it is outside the text part, and gets all samples' images or sounds at once")

    # GPTBigCode lays its matrix out head by head. Adapted whole, a matrix is right in any layout.
    fused = {name for name in _thirds(layers) if not hasattr(modules[structure.ancestors(name)[0]], "multi_query")}
    attention, feed_forward = _by_name(layers, fused)
    body = _body(model, layers, config)
    if not attention - towers - set(bypassed):
        usable = [name for name in layers if name in body and name not in towers and name not in bypassed]
        attention, feed_forward = by_structure(usable, modules)
        attention = attention if attention - set(mixed) else feed_forward

    task_head = find_head(model, M2AConfig())
    head = {name for name in layers if structure.is_under(name, task_head)}
    sets = {ALL_LINEAR: body, QUERY_VALUE: attention, TASK_HEAD: head}

    def select(setting: str, default: set[str], faults: Mapping[str, str]) -> set[str]:
        patterns = getattr(config, setting)
        if patterns is None:
            if chosen := default - set(faults):
                return chosen
            if default:
                raise ValueError(f"{min(default)} cannot be one of {setting}: {faults[min(default)]}")
            raise ValueError(
                f"{type(model).__name__} has no query or value layer that is an nn.Linear under a name that M2A knows; "
                f"set {setting} to some of {_summary(body - set(faults))}"
            )
        chosen = set()
        for pattern in patterns:
            if pattern == ALL_LINEAR:
                fused.difference_update(body)
            if pattern in sets:
                named = sets[pattern] - set(faults) or sets[pattern]
            else:
                named = _named(setting, [pattern], layers)
                named = named - towers or named if setting == "fine_targets" else named
            if not named:
                raise ValueError(f"{setting} is {pattern!r}, but {type(model).__name__} has no such layer")
            if wrong := [name for name in layers if name in named and name in faults]:
                advice = "" if wrong[0] in bypassed else ". It can still be one of coarse_targets"
                raise ValueError(f"{setting} has {pattern!r}, but {wrong[0]} cannot be one: {faults[wrong[0]]}{advice}")
            chosen |= named
        return chosen

    fine = select("fine_targets", attention, mixed | bypassed) if active_attributes(config) else set()
    coarse = select("coarse_targets", attention | feed_forward, bypassed)
    if TASK_HEAD in (config.fine_targets or ()):
        outputs = {name: layers[name] for name in head & fine if not matches(name, config.factor_shapes)}
        config = replace(config, factor_shapes={**config.factor_shapes, **_output_shapes(outputs, model)})
    tokens = [] if config.id_token is None else [_token_target(model, modules, config.id_token)]
    return tokens + _describe(modules, config, fine, coarse, fused)


def _token_target(model: Any, modules: Modules, token: int) -> Target:
    layer = next(iter(weights.embeddings(model)), None)
    if type(layer) is not nn.Embedding or model.config.is_encoder_decoder:
        raise ValueError(
            f"id_token needs one plain nn.Embedding of tokens, which {type(model).__name__} does not have. If they are "
            "scaled, or serve an encoder and a decoder, a merged or exported token would be another"
        )
    if token >= layer.num_embeddings:
        raise ValueError(f"id_token is {token}, but the model has only {layer.num_embeddings} tokens")
    name, width = next(name for name, each in modules.items() if each is layer), layer.embedding_dim
    target = Target(name, 1, width, fused=False, coarse=False, fine=True, shape=(1, 1, 1, width), token=token)
    return replace(target, time_major=structure.is_time_major(name, modules))


def _output_shapes(head: Modules, model: Any) -> dict[str, tuple[int, int, int, int]]:
    """With q = m, a layer of two or five outputs would give an id one or two features to weigh. So m is 1 there."""
    shapes = {}
    for name, layer in head.items():
        d_in, d_out = widths(layer)
        if d_out == model.config.num_labels:
            p, q, _, _ = factor_shapes(d_in, d_in, _HEAD_FEATURES)
            shapes[name] = p, q, 1, d_out
    return shapes


def released_targets(model: nn.Module, config: M2AConfig) -> list[Target]:
    """Return the targets of a model that was saved in format 1, which does not list them. This must never change."""
    modules = structure.modules_of(model)
    layers = _linear(modules)
    fused = _thirds(layers)
    attention, feed_forward = _by_name(layers, fused)

    def select(setting: str, default: set[str]) -> set[str]:
        if getattr(config, setting) is not None:
            return _named(setting, getattr(config, setting), layers)
        if not attention:
            raise ValueError(f"{type(model).__name__} has no query or value layer, as the saved model's backbone had")
        return default

    fine = select("fine_targets", attention) if active_attributes(config) else set()
    return _describe(modules, config, fine, select("coarse_targets", attention | feed_forward), fused)


def find_head(model: Any, config: M2AConfig) -> list[str]:
    """Return the modules that train in full: what a task model adds to its base model, and the pooler."""
    if config.head_modules is not None:
        return sorted(_named("head_modules", config.head_modules, structure.modules_of(model)))
    base = getattr(model, "base_model", model)
    if base is model or model.get_output_embeddings() is not None:
        return []
    head = [name for name, child in model.named_children() if child is not base and list(child.parameters())]
    return head + [name for name in structure.modules_of(model) if name == f"{model.base_model_prefix}.pooler"]


def find_output(model: Any, head: Sequence[str]) -> str:
    """Return the layer that gives a classifier's logits. It need not be in `head`, which is what trains."""
    head, labels = [*head, *find_head(model, M2AConfig())], model.config.num_labels
    layers = _linear(structure.modules_of(model))
    found = [name for name, layer in layers.items() if structure.is_under(name, head) and widths(layer)[1] == labels]
    found = [name.removesuffix(".base") for name in found]
    # With as many classes as the model is wide, a pooler has that many outputs too.
    found = [name for name in found if matches(name, ("classifier", "score", "out_proj"))] or found
    if len(found) != 1:
        raise ValueError(f"cannot place the logit bias: {len(found)} layers of the head have {labels} outputs")
    return found[0]


def find_groups(model: nn.Module, targets: Sequence[Target], *, fine: bool = True) -> list[list[str]]:
    """Return the names of layers that are expected to share an input. A wrong guess wastes work, and is not wrong.

    Args:
        fine: choose the groups that have an adapter for each id, or else those that have only shared ones
    """
    modules, by_name, groups = structure.modules_of(model), {target.name: target for target in targets}, []
    for path in dict.fromkeys(structure.ancestors(target.name)[0] for target in targets):
        parent = modules[path]
        if _CROSS.search(f"{path} {type(parent).__name__}") or getattr(parent, "is_cross_attention", False):
            continue
        for leaves in _SIBLINGS:
            names = [name for leaf in leaves if (name := f"{path}.{leaf}") in modules]
            names = [name for name in names if not structure.why_not_by_sample(name, modules)]
            adapted = [name for name in names if name in by_name]
            plain = [name for name in names if name not in by_name and type(modules.get(name)) is nn.Linear]
            names = adapted + plain
            one_width = len({widths(modules[name])[0] for name in names}) == 1
            if len(names) > 1 and one_width and adapted and any(by_name[name].fine for name in adapted) == fine:
                groups.append(names)
    return groups


def _linear(modules: Modules) -> dict[str, nn.Module]:
    return {name: layer for name, layer in modules.items() if isinstance(layer, (nn.Linear, Conv1D))}


def _thirds(layers: Modules) -> set[str]:
    sizes = {name: widths(layer) for name, layer in layers.items() if matches(name, FUSED)}
    return {name for name, (d_in, d_out) in sizes.items() if d_out == 3 * d_in}


def _by_name(layers: Modules, fused: set[str]) -> tuple[set[str], set[str]]:
    attention = fused | {name for name in layers if matches(name, QUERY_AND_VALUE)}
    return attention, {name for name in layers if matches(name, FEED_FORWARD)}


def _faults(layers: Iterable[str], modules: Modules) -> tuple[dict[str, str], dict[str, str]]:
    """Return the reasons why layers can have no adapter at all, and why they can have none for each id."""
    bypassed, mixed = {}, {}
    for name in layers:
        if reason := structure.why_no_adapter(name, modules):
            bypassed[name] = reason
        elif reason := structure.why_not_by_sample(name, modules):
            mixed[name] = reason
    return bypassed, mixed


def _body(model: Any, layers: Modules, config: M2AConfig) -> set[str]:
    """Return the linear layers that are not in a task's or a language model's head."""
    head, output = find_head(model, config), getattr(model, "get_output_embeddings", lambda: None)()
    outputs = set(output.modules()) if isinstance(output, nn.Module) else set()
    return {name for name, layer in layers.items() if layer not in outputs and not structure.is_under(name, head)}


def _describe(modules: Modules, config: M2AConfig, fine: set[str], coarse: set[str], fused: set[str]) -> list[Target]:
    _named("factor_shapes", list(config.factor_shapes), fine | coarse)
    targets, towers = [], structure.in_towers(modules) & fine
    if config.fine_kind == "lora":  # As in PEFT: one A serves all thirds, and any LoRA of the layer can be loaded.
        fused = set()
    sizes = {name: widths(layer) for name, layer in modules.items() if name in fine or name in coarse}
    sizes |= {name: (sizes[name][0],) * 2 for name in fused & sizes.keys()}
    with_kron = {name: sizes[name] for name in (sizes if config.coarse == "kron" else fine)}
    for name, (d_in, d_out) in sizes.items():
        shape = _shape(name, d_in, d_out, config, with_kron)
        target = Target(name, d_in, d_out, name in fused, name in coarse, name in fine, shape)
        target.in_tower, target.time_major = name in towers, structure.is_time_major(name, modules)
        targets.append(target)
    return targets


def _named(setting: str, patterns: Sequence[str], names: Collection[str]) -> set[str]:
    for pattern in patterns:
        if not any(matches(name, [pattern]) for name in names):
            raise ValueError(f"{setting} has {pattern!r}, which matches no module; there are {_summary(names)}")
    return {name for name in names if matches(name, patterns)}


def _summary(names: Iterable[str]) -> list[str]:
    """Shorten names to what follows the layer's number, which is also how to name them as targets."""
    return sorted({re.sub(r".*\.\d+\.", "", name) for name in names} - {""})


def _shape(
    name: str, d_in: int, d_out: int, config: M2AConfig, with_kron: Mapping[str, tuple[int, int]]
) -> tuple[int, int, int, int]:
    """`with_kron` has the widths of every layer that gets a Kronecker term."""
    patterns = [pattern for pattern in config.factor_shapes if matches(name, [pattern])]
    if not patterns and config.kron_side is None:
        return factor_shapes(d_in, d_out)
    if not patterns:  # Projections of one input share (p, q), so that one product gives Cᵀ X for all.
        path, dot, leaf = name.rpartition(".")
        siblings = [path + dot + other for leaves in _SIBLINGS if leaf in leaves for other in leaves]
        outs = [out for width, out in (with_kron[each] for each in siblings if each in with_kron) if width == d_in]
        p, q, m, _ = factor_shapes(d_in, math.gcd(d_out, *outs), config.kron_side)
        return p, q, m, d_out // m
    p, q, m, n = config.factor_shapes[max(patterns, key=len)]
    if (p * q, m * n) != (d_in, d_out):
        raise ValueError(
            f"factor_shapes gives {name} (p, q, m, n) = {(p, q, m, n)}; expected p·q = {d_in} and m·n = {d_out}"
        )
    return p, q, m, n
