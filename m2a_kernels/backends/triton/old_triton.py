"""Work around Triton 3.6's faults with nested tuples of arguments.

One more needs care in the kernels: assigning such a tuple to a local name turns its static sizes into run-time values.
"""

from collections.abc import Sized
from typing import Any

import triton
import triton.language as tl
from triton.compiler.code_generator import ASTFunction

OLD_TRITON = tl.constexpr(triton.__version__.startswith("3.6."))


def count_of(values: Sized) -> Any:
    """`len` for a kernel's tuples. `len` itself fails on one that holds a None."""
    return tl.constexpr(len(values))


count_of.__triton_builtin__ = True  # type: ignore[attr-defined]


def _retyped(value: Any) -> Any:
    """A tuple's type is computed before its inner tuples get their static fields, which then read as None in loops."""
    if isinstance(value, tl.tuple):
        value.type = tl.tuple_type([_retyped(item).type for item in value.values], value.type.fields)
    return value


if OLD_TRITON:
    _deserialize = ASTFunction.deserialize
    ASTFunction.deserialize = lambda self, fn: _retyped(_deserialize(self, fn))
