"""The forward and the backward pass, as sequences of launches."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from m2a_kernels.backends.triton.kron_grads import KronGrad, kron_grads
from m2a_kernels.backends.triton.launch import Launcher
from m2a_kernels.backends.triton.lora_grads import LoRAGrad, lora_grads
from m2a_kernels.backends.triton.operands import (
    Expansion,
    KronTerm,
    Output,
    Source,
    Thin,
    dropout_of,
    gate_of,
    kron_term,
    matrix,
    static,
)
from m2a_kernels.backends.triton.reduce import reduce
from m2a_kernels.backends.triton.schedule import fill
from m2a_kernels.backends.triton.shrink import Shrink, shrink
from m2a_kernels.call import Call, ProjectionGrads
from m2a_kernels.terms import Projection


def forward(launcher: Launcher, ys: Sequence[Tensor], hidden: Tensor | None) -> None:
    call = launcher.call
    if not call.samples:  # The kernels clamp bad boundaries, but need one segment to clamp to.
        raise ValueError(f"cu_seqlens has no segments, but x has {call.x.shape[0]} tokens")
    if hidden is None:
        hidden = call.x.new_empty(call.x.shape[0], sum(term.a.shape[0] for term in call.loras))
    places = _places(call, hidden)
    shrinks: list[Shrink] = []
    outputs = []
    for projection, y in zip(call.projections, ys, strict=True):
        expansions = []
        for term in projection.lora:
            (index, h), gate = next(places), gate_of(term)
            scale = term.scale / (1 - term.dropout)
            shrinks.append(Shrink(call.x, matrix(term.a), h, scale, gate, dropout_of(term, index)))
            expansions.append(Expansion(h, matrix(term.b), gate, None))
        sources = _sources(projection, call.x, transposed=False)
        outputs.append(Output(y, projection.base, projection.bias, sources, tuple(expansions)))

    shrink(launcher, shrinks, [term for output in outputs for source in output.sources for term in source.kron])
    fill(launcher, outputs)


def backward(
    launcher: Launcher, hidden: Tensor, dys: Sequence[Tensor], dx: Tensor | None, grads: Sequence[ProjectionGrads]
) -> None:
    call = launcher.call
    places = zip(_places(call, hidden), _places(call, torch.empty_like(hidden)), strict=True)
    shrinks, expansions, loras, krons = [], [], [], []
    sources: tuple[Source, ...] = ()
    for projection, dy, wanted in zip(call.projections, dys, grads, strict=True):
        for term, (da, db) in zip(projection.lora, wanted.lora, strict=True):
            (index, h), (_, g) = next(places)
            gate, dropout = gate_of(term), dropout_of(term, index)
            if dx is not None or da is not None:
                shrinks.append(Shrink(dy, matrix(term.b, True), g, term.scale / (1 - term.dropout), gate, None))
            expansions.append(Expansion(g, matrix(term.a, True), gate, dropout))
            if da is not None:
                loras.append(LoRAGrad(call.x, g, matrix(da, True), gate, dropout))
            if db is not None:
                loras.append(LoRAGrad(dy, h, matrix(db), gate, None))
        for kron, (dc, dd) in zip(projection.kron, wanted.kron, strict=True):
            if dc is not None or dd is not None:
                krons.append(KronGrad(kron_term(kron), call.x, dy, dc, dd))
        sources += _sources(projection, dy, transposed=True)

    shrink(launcher, shrinks)
    if dx is not None:
        fill(launcher, [Output(dx, None, None, sources, tuple(expansions))])
    lora_sums = lora_grads(launcher, loras)
    c_sums, d_sums = kron_grads(launcher, krons)
    reduce(launcher, c_sums + lora_sums, d_sums)


def _places(call: Call, buffer: Tensor) -> Iterator[tuple[int, Thin]]:
    """Yield each LoRA term's number, which is also its seed's, and its columns of `buffer`."""
    offset = 0
    for index, term in enumerate(call.loras):
        yield index, Thin(buffer, static(buffer.shape[1]), static(offset))
        offset += term.a.shape[0]


def _sources(projection: Projection, x: Tensor, transposed: bool) -> tuple[Source, ...]:
    """Return a source for each shape of Kronecker term. The first has the weight."""
    shapes: dict[tuple[int, ...], list[KronTerm]] = {}
    for term in projection.kron:
        shapes.setdefault(term.d.shape[1:], []).append(kron_term(term, transposed))
    first, *others = [tuple(terms) for terms in shapes.values()] or [()]
    weight = None if projection.weight is None else matrix(projection.weight, transposed)
    return (Source(x, weight, first), *(Source(x, None, terms) for terms in others))
