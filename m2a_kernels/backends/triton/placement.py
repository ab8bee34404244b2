"""Where a form's terms are in a pass's memory, and which of them take a product together.

A *thin* term is a LoRA, or a narrow Kronecker term, whose A is kron(C, I_q)ᵀ and whose Bᵀ is kron(I_m, D).
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from m2a_kernels.backends.triton.launch import Setting
from m2a_kernels.backends.triton.operands import Dropout, Joined, KronTerm, Matrix, PerToken, Ranks, Source, Table
from m2a_kernels.backends.triton.prepare import Copy, Gate
from m2a_kernels.backends.triton.tiles import blocks_in
from m2a_kernels.dropout import drop_threshold
from m2a_kernels.form import Form
from m2a_kernels.terms import Kron, LoRA, Projection, Term, tables_of, terms_of, thin_rank

# Up to this many ranks, a product waits for memory however many there are.
_JOINED_RANKS = 128
# Each term's gradient is stored through a mask over all of their ranks, which costs registers.
_JOINED_GRADIENT_RANKS = 64
# A gated term with more stays apart, so that it can be skipped where its gate is closed.
_JOINED_GATED_RANKS = 32


class Numbers:
    """Where a form's run-time numbers come from, in the order of `Arguments.scales` and `Arguments.counts`.

    Attributes:
        scales: each term's place among the batch's scalars, and what that is multiplied by
        tables: their slots. Their rows come first in `counts`, and then their row strides.
        thresholds: each LoRA term's, which follow
    """

    def __init__(self, form: Form) -> None:
        terms = form.call.terms
        self.scales = [(form.scale(term), 1 / (1 - getattr(term, "dropout", 0))) for term in terms]
        self.tables = [form.slot(getattr(term, name)) for term in terms for name in tables_of(term)]
        self.thresholds = [drop_threshold(term.dropout) for term in form.call.loras]


class Factor(NamedTuple):
    """A thin term's A or Bᵀ: where it is `stored`, and where products `read` it. A table is read where it is."""

    tensor: Tensor
    stored: Matrix
    read: Matrix
    table: Table | None


@dataclass(frozen=True, eq=False)
class Thin:
    """A thin term, whose rank-sized products are the columns from `column` up to `end`."""

    column: int
    end: int
    a: Factor
    b: Factor
    scale: int
    gate: PerToken | None
    dropout: Dropout | None

    def factor(self, of_a: bool) -> Factor:
        return self.a if of_a else self.b


class Operands:
    """A form's terms, as the kernels take them. `strides` has those of the weights that a kernel reads, by slot."""

    def __init__(self, form: Form, setting: Setting, strides: dict[int, tuple[int, ...]]) -> None:
        self.form, self.numbers, self.strides = form, Numbers(form), strides
        self.hidden = len(form.tensors)
        self.activations = range(self.hidden + 1, self.hidden + 1 + len(form.widths))
        self.copies: list[Copy] = []
        self.gates: list[Gate] = []
        self.thin: list[list[Thin]] = [[] for _ in form.widths]
        if form.rank:
            self._place_thin_terms(setting)

    def _place_thin_terms(self, setting: Setting) -> None:
        form, loras = self.form, self.form.call.loras
        terms = [list(filter(thin_rank, terms_of(projection))) for projection in form.call.projections]
        shapes = [(form.rank, form.d_in), *zip((sum(map(thin_rank, own)) for own in terms), form.widths, strict=True)]
        starts = list(accumulate((blocks_in(rows * width, 64) * 64 for rows, width in shapes), initial=0))
        slot = setting.workspace.reserve(form.dtype, lambda args: starts[-1])
        all_a, *all_b = (Matrix(slot, *shape, shape[1], 1, start) for shape, start in zip(shapes, starts, strict=False))
        gated = sum(term.gate is not None for term in loras)
        gates = setting.workspace.reserve(torch.float32, lambda args: args.tokens * gated) if gated else 0

        column = 0
        for own, own_b, placed in zip(terms, all_b, self.thin, strict=True):
            first = column
            for term in own:
                rank, gate, dropout = thin_rank(term), None, None
                places = all_a.part(column, rank), own_b.part(column - first, rank)
                a, b = (
                    self._factor(term, *pair, place) for pair, place in zip(self._factors(term), places, strict=True)
                )
                if isinstance(term, LoRA) and term.gate is not None:
                    gate = PerToken(gates, gated, len(self.gates))
                    self.gates.append(Gate(form.slot(term.gate), gate))
                if isinstance(term, LoRA) and term.dropout > 0 and form.call.seeds is not None:
                    number = loras.index(term)
                    dropout = Dropout(form.slot(form.call.seeds), number, 2 * len(self.numbers.tables) + number)
                placed.append(Thin(column, column + rank, a, b, form.call.terms.index(term), gate, dropout))
                column += rank

    def _factors(self, term: Term) -> tuple[tuple[Tensor, Matrix], tuple[Tensor, Matrix]]:
        if isinstance(term, LoRA):
            return (term.a, self.matrix(term.a)), (term.b, self.matrix(term.b).T)
        c, d = self.matrix(term.c), self.matrix(term.d)
        return (term.c, c.T.with_identity(inner=d.rows)), (term.d, d.with_identity(outer=c.columns))

    def _factor(self, term: Term, tensor: Tensor, stored: Matrix, among_joined: Matrix) -> Factor:
        if tensor.ndim == 3:
            return Factor(tensor, stored, stored, self.table(term, tensor))
        self.copies.append(Copy(stored, among_joined))
        return Factor(tensor, stored, among_joined, None)

    def matrix(self, tensor: Tensor) -> Matrix:
        """Describe a factor's last two dimensions."""
        rows, columns = tensor.shape[-2:]
        return Matrix(self.form.slot(tensor), rows, columns, columns)

    def table(self, term: Term, tensor: Tensor) -> Table:
        assert term.ids is not None
        place = self.numbers.tables.index(self.form.slot(tensor))
        return Table(self.form.slot(term.ids), place, len(self.numbers.tables) + place)

    def grad(self, tensor: Tensor) -> int | None:
        place = self.form.grad(tensor)
        return None if place is None else self.activations.stop + place

    def wide(self, projection: Projection) -> Iterator[tuple[Kron, KronTerm]]:
        """Yield the Kronecker terms that are not thin."""
        for term in projection.kron:
            if not thin_rank(term):
                table, scale = self.table(term, term.d), self.form.call.terms.index(term)
                yield term, KronTerm(self.matrix(term.c), self.matrix(term.d), table, scale)

    def sources(self, projection: Projection, x: int, *, transposed: bool) -> tuple[Source, ...]:
        """Return a source for each shape of Kronecker term. The first has the weight."""
        shapes: dict[tuple[int, ...], list[KronTerm]] = {}
        for _, term in self.wide(projection):
            shapes.setdefault(term.shape, []).append(term.T if transposed else term)
        first, *others = [tuple(terms) for terms in shapes.values()] or [()]
        weight = None
        if projection.weight is not None:
            slot = self.form.slot(projection.weight)
            weight = Matrix(slot, *projection.weight.shape, *self.strides.get(slot, (0, 0)))
            weight = weight.T if transposed else weight
        return (Source(x, weight, first), *(Source(x, None, terms) for terms in others))

    def join(self, terms: Sequence[Thin], narrow: int, *, of_a: bool) -> tuple[Joined, ...]:
        """Return the products with the terms' A, or with their B."""
        return tuple(self.joined(run, narrow, of_a=of_a) for run in runs(terms, of_a=of_a, reads_factors=True))

    def joined(self, run: Sequence[Thin], narrow: int, *, of_a: bool) -> Joined:
        first, factor = run[0], run[0].factor(of_a)
        ranks = tuple(Ranks(term.column - first.column, term.end - first.column, term.scale, term.gate) for term in run)
        columns, dropout = PerToken(narrow, self.form.rank, first.column), first.dropout if of_a else None
        return Joined(replace(factor.read, rows=ranks[-1].end), columns, ranks, dropout, factor.table)


def runs(terms: Sequence[Thin], *, of_a: bool, reads_factors: bool) -> Iterator[list[Thin]]:
    """Yield the neighbours that can take one product on the side of A, which has the dropout, or on that of B."""

    def stays_apart(term: Thin) -> bool:
        skipped = term.gate is not None and term.end - term.column > _JOINED_GATED_RANKS
        return skipped or bool(of_a and term.dropout) or bool(reads_factors and term.factor(of_a).table)

    run: list[Thin] = []
    most = _JOINED_RANKS if reads_factors else _JOINED_GRADIENT_RANKS
    for term in terms:
        if run:
            fits = run[-1].end == term.column and term.end - run[0].column <= most
            if not fits or stays_apart(run[-1]) or stays_apart(term):
                yield run
                run = []
        run.append(term)
    if run:
        yield run
