"""Operators with a *bare* twin, for a graph whose gradient has been derived already.

A custom operator enters Python twice, first for autograd, and then checks that no output is a view of an input.
Its twin enters once, and checks nothing.
"""

from collections.abc import Callable
from typing import Any

import torch

_twins: dict[Any, Any] = {}


def operator(name: str, *tags: torch.Tag) -> Callable[[Callable[..., Any]], torch.library.CustomOpDef]:
    """Like `torch.library.custom_op` for `m2a::name`, of a function that mutates nothing."""

    def define(function: Callable[..., Any]) -> torch.library.CustomOpDef:
        whole = torch.library.custom_op(f"m2a::{name}", function, mutates_args=(), tags=tags)
        twin = f"m2a::bare_{name}"
        torch.library.define(twin, torch.library.infer_schema(function, mutates_args=()), tags=tags)
        torch.library.impl(twin, "default", function)
        torch.library.register_fake(twin, lambda *args: whole(*args))
        _twins[getattr(torch.ops.m2a, name).default] = getattr(torch.ops.m2a, f"bare_{name}").default
        return whole

    return define


def use_twins(graph: "torch.fx.GraphModule") -> None:
    """Change the graph in place. Nothing may differentiate it afterwards."""
    for node in graph.graph.nodes:
        if node.op == "call_function":
            node.target = _twins.get(node.target, node.target)
    graph.recompile()
