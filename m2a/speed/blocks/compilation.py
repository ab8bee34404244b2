"""One compiled function that serves all of a model's blocks."""

import functools
import itertools
import logging
import os
import weakref
from collections.abc import Callable
from types import FunctionType
from typing import Any

import torch
from torch import nn

from m2a.speed.blocks import compat

logger = logging.getLogger("m2a")

SETTING = "M2A_BLOCK_COMPILER"
_numbers = itertools.count()


def chosen_compiler() -> str:
    """Return the name of a backend of `torch.compile`, or "none"."""
    name = os.environ.get(SETTING) or "inductor"
    if name not in ("inductor", "none") and name not in torch.compiler.list_backends(exclude_tags=()):
        raise ValueError(f"{SETTING} is {name!r}; expected none, or a backend of torch.compile such as inductor")
    return name


def refusal(compiler: str) -> str | None:
    """Say why nothing can be compiled here. A model that is on the CPU now may yet be moved to a GPU."""
    if compiler == "none":
        return f"{SETTING} is none"
    if compat.is_switched_off():
        return "torch.compile is switched off, as by TORCH_COMPILE_DISABLE"
    if compiler == "inductor" and not torch.cuda.is_available() and not compat.has_cpp_compiler():
        return "torch.compile needs a C++ compiler on the CPU, and finds none"
    return None


def run_block(block: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return type(block).forward(block, *args, **kwargs)


class Compilation:
    """Calls `run_block`, compiled when it is first needed. A copy starts afresh.

    After a failure nothing more is compiled, and the versions so far stay in use. So a block that is recomputed runs
    as it did the first time, and saves the same tensors.
    """

    def __init__(self, compiler: str) -> None:
        self.compiler, self.failed = compiler, False

    def __reduce__(self) -> tuple[Any, ...]:
        return Compilation, (self.compiler,)

    @functools.cached_property
    def _functions(self) -> tuple[Callable[..., Any], Callable[..., Any]]:
        # Dynamo keeps a limited number of versions for each code object, and what it has seen vary for each name.
        code = run_block.__code__.replace(co_name=f"run_block_{next(_numbers)}")
        own = FunctionType(code, globals())
        weakref.finalize(self, compat.forget, code)
        return torch.compile(own, fullgraph=True, backend=compat.backend(self.compiler)), compat.without_compiling(own)

    def __call__(self, block: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        compiling, as_it_is = self._functions
        if self.failed or compat.is_switched_off():
            return as_it_is(block, args, kwargs)
        try:
            with compat.in_one_piece():
                return compiling(block, args, kwargs)
        except compat.compile_errors() as error:
            reason = compat.reason_for(error)
        output = as_it_is(block, args, kwargs)  # If the call itself is at fault, this raises, with the usual message.
        self.failed = True
        logger.warning(
            "speed_up: %s runs without compiling, unless a version compiled so far fits the call: %s",
            type(block).__name__,
            reason,
        )
        return output
