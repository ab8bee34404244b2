"""Kernel arguments: named tuples of pointers and compile-time sizes, so that one launch can take any number of terms.

The input gradient has the form of the forward pass with every factor transposed: dx = dy W + g A + dy kron(Cᵀ, Dᵀ).
A `Matrix` carries its strides, so the same kernels compute both.
"""

import functools
from typing import Any, NamedTuple

import triton.language as tl
from torch import Tensor

from m2a_kernels.dropout import drop_threshold
from m2a_kernels.terms import Kron, LoRA


class Static(tl.constexpr):
    """A compile-time integer. Triton hashes each at every launch; `static` interns them, so identity will do."""

    __hash__ = object.__hash__


@functools.cache
def static(value: int) -> Any:
    return Static(int(value))


def varying(value: int) -> int:
    """Encode a count that must not cause a compilation when it changes. `blocks.decoded` undoes this.

    Triton specialises on integers that are 1 or multiples of 16, and inside a tuple it cannot be told not to.
    """
    return 2 * value + 3


class Matrix(NamedTuple):
    data: Tensor
    rows: Static
    columns: Static
    row_stride: Static
    column_stride: Static


class PerSample(NamedTuple):
    """Ids or gates, which start `skip` elements after `data`."""

    data: Tensor
    skip: int


class Thin(NamedTuple):
    """One term's columns of a [tokens, sum of ranks] buffer."""

    data: Tensor
    stride: Static
    offset: Static


class Dropout(NamedTuple):
    seed_index: Static
    threshold: int


class KronTerm(NamedTuple):
    """`c` is [p, m], and `d` is the first [q, n] row of a table of `table_rows`."""

    c: Matrix
    d: Matrix
    table_rows: int
    ids: PerSample
    scale: float


class Expansion(NamedTuple):
    """The product thin · factorᵀ, for a factor of [width, r]. `dropout` masks the result."""

    thin: Thin
    factor: Matrix
    gate: PerSample | None
    dropout: Dropout | None


class Source(NamedTuple):
    """An input, with the weight ([d_out, d_in]) and the Kronecker terms of one shape that apply to it."""

    x: Tensor
    weight: Matrix | None
    kron: tuple[KronTerm, ...]


class Output(NamedTuple):
    """y = start + bias + the sources' products + the expansions. `start` may be y itself."""

    y: Tensor
    start: Tensor | None
    bias: Tensor | None
    sources: tuple[Source, ...]
    expansions: tuple[Expansion, ...]


def matrix(tensor: Tensor, transposed: bool = False) -> Matrix:
    """Describe the last two dimensions of `tensor`."""
    return Matrix(tensor, *_layout(tensor.shape[-2:], tensor.stride()[-2:], transposed))


@functools.cache
def _layout(shape: tuple[int, int], strides: tuple[int, int], transposed: bool) -> tuple[Static, ...]:
    order = -1 if transposed else 1
    return tuple(static(size) for size in (*shape[::order], *strides[::order]))


def per_sample(values: Tensor) -> PerSample:
    """Triton specialises on a pointer's alignment, which for a row of [attributes, batch] follows the batch size."""
    offset = int(values.storage_offset())
    skip = offset % (16 // values.element_size())
    if skip:
        values = values.as_strided((values.shape[0] + skip,), (1,), offset - skip)
    return PerSample(values, varying(skip))


def gate_of(term: LoRA) -> PerSample | None:
    return None if term.gate is None else per_sample(term.gate)


def dropout_of(term: LoRA, index: int) -> Dropout | None:
    return Dropout(static(index), varying(drop_threshold(term.dropout))) if term.dropout > 0 else None


def kron_term(term: Kron, transposed: bool = False) -> KronTerm:
    c, d = matrix(term.c, transposed), matrix(term.d, transposed)
    return KronTerm(c, d, varying(term.d.shape[0]), per_sample(term.ids), term.scale)


def output_grid(source: Source) -> tuple[int, int]:
    """Return (m, n): how the source's Kronecker terms read an output token."""
    return source.kron[0].c.columns.value, source.kron[0].d.columns.value
