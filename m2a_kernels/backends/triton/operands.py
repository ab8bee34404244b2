"""What kernels are given: one flat set of run-time arguments for a whole pass, and a compile-time plan each.

A plan is made of the frozen classes here, whose `slot`s are places in `Arguments.memory`. So a launch describes
nothing: it hands over the same tuple as the launch before it.

The input gradient has the form of the forward pass with every factor transposed: dx = dy W + g A + dy kron(Cᵀ, Dᵀ).
A `Matrix` carries its strides, so the same kernels compute both.
"""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple


class Arguments(NamedTuple):
    """Nothing in these causes a compilation when it changes, but the alignment of a pointer or of a row stride.

    Args:
        scales: one for each term; a LoRA term's includes 1 / (1 − dropout)
        counts: tables' rows and row strides, and dropout's thresholds
    """

    memory: tuple[Any, ...]
    scales: tuple[Any, ...]
    counts: tuple[Any, ...]
    tokens: Any
    samples: Any
    seq_len: Any


@dataclass(frozen=True)
class Matrix:
    """With `inner` it is kron(M, I_inner), and with `outer` kron(I_outer, M), where the strides are M's.

    M then stands in it that many times. To read it, `copy_stride` is 0. Its gradient is the sum of the copies, which
    are stored apart.
    """

    slot: int
    rows: int
    columns: int
    row_stride: int
    column_stride: int = 1
    offset: int = 0
    inner: int = 1
    outer: int = 1
    copy_stride: int = 0

    @property
    def T(self) -> "Matrix":
        strides = {"row_stride": self.column_stride, "column_stride": self.row_stride}
        return replace(self, rows=self.columns, columns=self.rows, **strides)

    @property
    def copies(self) -> int:
        return self.inner * self.outer

    @property
    def size(self) -> int:
        """The elements of M."""
        return self.rows * self.columns // self.copies**2

    def with_identity(self, inner: int = 1, outer: int = 1) -> "Matrix":
        copies = inner * outer
        return replace(self, rows=self.rows * copies, columns=self.columns * copies, inner=inner, outer=outer)

    def part(self, first_row: int, rows: int) -> "Matrix":
        return replace(self, rows=rows, offset=self.offset + first_row * self.row_stride)


@dataclass(frozen=True)
class Table:
    """A factor with a row for each id. `ids` is a slot, and `rows` and `row_stride` are places in `counts`."""

    ids: int
    rows: int
    row_stride: int


@dataclass(frozen=True)
class PerToken:
    """Columns from `offset` on of a buffer that has a row for each token."""

    slot: int
    stride: int
    offset: int = 0


@dataclass(frozen=True)
class Dropout:
    """The seed is number `seed` in `slot`, and `threshold` is a place in `counts`."""

    slot: int
    seed: int
    threshold: int


@dataclass(frozen=True)
class Ranks:
    """The ranks from `begin` to `end` of a `Joined` are one term's. `scale` is a place in `scales`."""

    begin: int
    end: int
    scale: int
    gate: PerToken | None


@dataclass(frozen=True)
class Joined:
    """Thin terms that lie side by side, and take one product together.

    Args:
        factor: [ranks, width] in x's dtype: their A, or their Bᵀ
        narrow: their columns of the rank-sized products, h or g
        dropout: on the wide side. A term that has it is joined with no other.
        table: `factor` is the first row of this, in any dtype. Such a term is joined with no other either.
    """

    factor: Matrix
    narrow: PerToken
    terms: tuple[Ranks, ...]
    dropout: Dropout | None
    table: Table | None

    @property
    def gated(self) -> bool:
        """Whether all terms have gates, so that some tokens may need none of them."""
        return all(term.gate is not None for term in self.terms)


@dataclass(frozen=True)
class KronTerm:
    """`c` is [p, m], and `d` is the table's first [q, n] row.

    Args:
        window: D has only these columns, from one up to the other, and zeros in the rest
    """

    c: Matrix
    d: Matrix
    table: Table
    scale: int
    window: tuple[int, int] | None = None

    @property
    def T(self) -> "KronTerm":
        return replace(self, c=self.c.T, d=self.d.T)

    @property
    def shape(self) -> tuple[int, int, int, int]:
        """(p, q, m, n)"""
        return self.c.rows, self.d.rows, self.c.columns, self.d.columns

    def regridded(self, k: int) -> list["KronTerm"]:
        """Return k terms with the same sum, that write a token as m/k × n·k, and not as m × n.

        A long row is k short ones side by side. So term j has every kth column of C from j on, and D in place j.
        """
        c, d, terms = self.c, self.d, []
        for j in range(k):
            own_c = replace(c, columns=c.columns // k, column_stride=c.column_stride * k, offset=j * c.column_stride)
            own_d = replace(d, columns=d.columns * k, offset=-j * d.columns * d.column_stride)
            terms.append(replace(self, c=own_c, d=own_d, window=(j * d.columns, (j + 1) * d.columns)))
        return terms


@dataclass(frozen=True)
class Source:
    """An input, with the weight ([d_out, d_in]) and the Kronecker terms of one shape that apply to it."""

    x: int
    weight: Matrix | None
    kron: tuple[KronTerm, ...]


@dataclass(frozen=True)
class Output:
    """y = start + bias + the sources' products + the thin terms' expansions. `start` may be y itself."""

    y: int
    width: int
    start: int | None = None
    bias: int | None = None
    sources: tuple[Source, ...] = ()
    lora: tuple[Joined, ...] = ()


@dataclass(frozen=True)
class Plan:
    """A kernel's work. Each of its jobs has the programs from `bounds[i]` to `bounds[i + 1]` of every tile of tokens.

    Neighbouring programs thus take the same tokens, and all but the first find them in the L2 cache.

    Args:
        tile: the tokens of one program
        stages: of the pipeline that loads ahead
        by_sample: each tile lies in one sample, and `boundaries` is then the slot of `cu_seqlens`
        precision: of float32 products
    """

    jobs: tuple[Any, ...]
    bounds: tuple[int, ...]
    tile: int
    stages: int
    by_sample: bool
    boundaries: int | None
    precision: str

    @property
    def parts(self) -> int:
        return self.bounds[-1]
