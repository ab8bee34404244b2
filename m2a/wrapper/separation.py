"""Read from a backbone's code whether it can keep the segments of a packed batch apart."""

import ast
import functools
import inspect
import re
import textwrap
from dataclasses import dataclass
from typing import Any

from torch import nn

from m2a.wrapper import structure
from m2a.wrapper.compat import attention_of

_CARRIES_STATE = re.compile(r"Mamba|Recurrent|Rwkv|LSTM|DeltaNet|Lightning|Fourier|Conv(?!1D)|[Nn]gram|Compressor")
_MAKES_MASK = re.compile(r"create_\w*mask")


@dataclass
class Separation:
    """How a backbone can be told where segments end.

    Args:
        obstacle: why it cannot be told in any way, if so
        by_positions: it makes its causal mask from `position_ids`, and starts again wherever they do
        by_keywords: it passes FlashAttention's keywords down to every attention layer
        first_position: of a sequence, or None if it takes no `position_ids`
        caches: it takes `use_cache`
    """

    obstacle: str | None
    by_positions: bool
    by_keywords: bool
    first_position: int | None
    caches: bool

    def follows_positions(self, config: Any) -> bool:
        """Tell whether `by_positions` holds with the config as it is now. FlashAttention has a rule of its own."""
        return self.by_positions and getattr(config, "is_causal", True) and "flash" not in attention_of(config)


def separation_of(model: Any) -> Separation:
    modules = structure.modules_of(model)
    towers, stacks = structure.in_towers(modules), structure.text_models(modules)
    text = {path: module for path, module in modules.items() if path not in towers}
    above = {path for stack in stacks for path in (stack, *structure.ancestors(stack))}
    arguments = {name for path in stacks for name in structure.arguments_of(modules[path])}

    obstacle = None
    if getattr(model.config, "is_encoder_decoder", False):
        obstacle = "its decoder attends to all that its encoder was given"
    elif kinds := [type(each).__name__ for each in text.values() if _CARRIES_STATE.search(type(each).__name__)]:
        obstacle = f"its {kinds[0]} carries each token on to the next, whatever the mask"
    elif getattr(model.config, "trigram_input", False):
        obstacle = "it embeds each token together with its neighbours"

    masks = [follows for path in above for follows in _masks(type(modules[path]))]
    flags = [module.is_causal for module in text.values() if hasattr(module, "is_causal")]
    causal = (not flags or any(flags)) and getattr(model.config, "is_causal", True)
    attention = [path for path, module in text.items() if _attends(type(module))]
    route = {type(modules[path]) for each in attention for path in (each, *structure.ancestors(each))}
    # RoBERTa and its relatives count positions from their padding token's number.
    counters = [each for each in text.values() if hasattr(each, "create_position_ids_from_input_ids")]
    first = getattr(counters[0], "padding_idx", -1) + 1 if counters else 0
    return Separation(
        obstacle,
        by_positions=causal and "position_ids" in arguments and bool(masks) and all(masks),
        by_keywords=bool(attention) and all(map(_passes_keywords, route)),
        first_position=first if "position_ids" in arguments else None,
        caches="use_cache" in arguments,
    )


@functools.cache
def _forward(kind: Any) -> tuple[ast.AST, ...]:
    """Return the nodes of a class's `forward`. Without source there are none, and so nothing is taken to separate."""
    if kind.__module__.startswith("torch."):
        return ()
    try:
        nodes = tuple(ast.walk(ast.parse("if 1:\n" + textwrap.indent(inspect.getsource(kind.forward), " "))))
    except (OSError, TypeError, SyntaxError):
        return ()
    if any(isinstance(node, ast.Name) and node.id == "super" for node in nodes):
        own = next(base for base in kind.__mro__ if "forward" in vars(base))
        nodes += tuple(node for base in own.__bases__ if issubclass(base, nn.Module) for node in _forward(base))
    return nodes


def _masks(kind: Any) -> list[bool]:
    """Tell, for each mask that `forward` makes for a decoder, whether it is a causal one that gets the positions."""
    nodes = _forward(kind)
    assigned = [node for node in nodes if isinstance(node, ast.Assign) and isinstance(node.targets[0], ast.Name)]

    def names(node: ast.AST, depth: int) -> set[str]:
        """Return the names in an expression, and in what was assigned to them: a function or keywords may be kept."""
        own = {each.id for each in ast.walk(node) if isinstance(each, ast.Name)}
        sources = [each.value for each in assigned if depth and ast.unparse(each.targets[0]) in own]
        return own.union(*(names(source, depth - 1) for source in sources))

    found = []
    for call in nodes:
        if isinstance(call, ast.Call) and isinstance(call.func, ast.Name):
            makers = [name for name in names(call.func, 1) if _MAKES_MASK.match(name) and "bidirectional" not in name]
            if makers:
                given = [names(each.value, 0 if each.arg else 2) for each in call.keywords]
                causal = all(re.search("causal|masks_for", name) for name in makers)
                found.append(causal and any("position_ids" in each for each in given))
    return found


def _attends(kind: Any) -> bool:
    """Tell whether `forward` calls one of transformers' attention functions."""
    code = getattr(inspect.unwrap(kind.forward), "__code__", None)
    return code is not None and bool({"ALL_ATTENTION_FUNCTIONS", "_flash_attention_forward"} & set(code.co_names))


def _passes_keywords(kind: Any) -> bool:
    if kind.forward is nn.Module.forward:  # A list of layers.
        return True
    nodes = _forward(kind)
    taken = {node.kwarg.arg for node in nodes if isinstance(node, ast.arguments) and node.kwarg}
    calls = [node for node in nodes if isinstance(node, ast.Call) and "loss" not in ast.unparse(node.func)]
    return any(each.arg is None and ast.unparse(each.value) in taken for call in calls for each in call.keywords)
