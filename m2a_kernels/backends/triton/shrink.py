# mypy: allow-untyped-defs
"""LoRA's first product, for every term in one launch: h = s·dropout(x) Aᵀ forward, and g = s·dy B backward.

The forward launch also asserts that ids and boundaries are in range. A device assertion is a function call, which
makes `ptxas` serialise a kernel's `wgmma` instructions, so it belongs in the one kernel that waits for memory anyway.
"""

from collections.abc import Sequence
from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from m2a_kernels.backends.triton.blocks import accumulate, decoded, keep_mask, load_block
from m2a_kernels.backends.triton.launch import Launch, Launcher, options
from m2a_kernels.backends.triton.old_triton import count_of
from m2a_kernels.backends.triton.operands import Dropout, KronTerm, Matrix, PerSample, Static, Thin, static
from m2a_kernels.backends.triton.segments import batch_kernel, token_gates
from m2a_kernels.backends.triton.tiles import Tiles, block, blocks_in

CHECKED = tl.constexpr(256)  # samples that one program checks


class Shrink(NamedTuple):
    """thin = scale · gate · dropout(x) factorᵀ, for a factor of [r, width]."""

    x: Tensor
    factor: Matrix
    thin: Thin
    scale: float
    gate: PerSample | None
    dropout: Dropout | None


class _Plan(NamedTuple):
    """A term's programs for one tile of tokens are those from `begin` to `end`."""

    begin: Static
    end: Static
    ranks: Static
    step: Static


def shrink(launcher: Launcher, terms: Sequence[Shrink], checked: Sequence[KronTerm] | None = None) -> None:
    """With `checked`, also assert on those terms' ids and on `cu_seqlens`."""
    call = launcher.call
    check = checked is not None and (bool(checked) or call.cu_seqlens is not None)
    if not terms and not check:
        return
    tables = tuple((term.ids, term.table_rows) for term in checked or ())

    def build(tiles: Tiles) -> Launch:
        plans, end = [], 0
        for term in terms:
            rank, width = term.factor.rows.value, term.factor.columns.value
            ranks = block(rank, tiles.width)
            step = block(width, tiles.depth // 2 if ranks > 64 else tiles.depth)
            begin, end = end, end + blocks_in(rank, ranks)
            plans.append(_Plan(static(begin), static(end), static(ranks), static(step)))
        programs = end * blocks_in(call.x.shape[0], tiles.tokens)
        programs += blocks_in(call.samples, CHECKED.value) if check else 0
        arguments = (tuple(terms), tuple(plans), tables, max(end, 1), tiles.tokens, check, launcher.precision)
        # Triton drops assertions unless `debug` is set.
        return Launch(shrink_kernel, programs, arguments, options(tiles) | {"debug": check})

    launcher.run("shrink", build)


@batch_kernel
def shrink_kernel(
    cu_seqlens,
    seeds,
    tokens,
    samples,
    seq_len,
    terms,
    plans,
    tables,
    PARTS: tl.constexpr,
    TILE: tl.constexpr,
    CHECK: tl.constexpr,
    PRECISION: tl.constexpr,
):
    program = tl.program_id(0)
    if CHECK:
        checkers = (samples + (CHECKED - 1)) // CHECKED
        if program < checkers:
            _check(tables, program * CHECKED + tl.arange(0, CHECKED), cu_seqlens, tokens, samples)
        program -= checkers
    if program >= 0:
        # Neighbouring programs take the same tokens, so terms of one input find it in the L2 cache.
        first = program // PARTS * TILE
        part = program % PARTS
        for index in tl.static_range(count_of(terms)):
            if (part >= plans[index].begin) & (part < plans[index].end):
                _shrink(
                    terms[index],
                    plans[index],
                    part,
                    first,
                    cu_seqlens,
                    seeds,
                    tokens,
                    samples,
                    seq_len,
                    TILE,
                    PRECISION,
                )


@triton.jit
def _check(tables, sample, cu_seqlens, tokens, samples):
    for index in tl.static_range(count_of(tables)):
        row = tl.load(tables[index][0].data + decoded(tables[index][0].skip) + sample, sample < samples, -1)
        tl.device_assert((row >= -1) & (row < decoded(tables[index][1])), "M2A: a Kronecker id is outside its table")
    if cu_seqlens is not None:
        start = tl.load(cu_seqlens + sample, sample < samples, 0)
        end = tl.load(cu_seqlens + sample + 1, sample < samples, 0)
        sound = (start <= end) & (tl.load(cu_seqlens) == 0) & (tl.load(cu_seqlens + samples) == tokens)
        tl.device_assert(sound, "M2A: cu_seqlens must start at 0, never fall, and end at the number of tokens")


@triton.jit
def _shrink(term, plan, part, first, cu_seqlens, seeds, tokens, samples, seq_len, TILE: tl.constexpr, PRECISION):
    WIDTH: tl.constexpr = term.factor.columns
    token = tl.arange(0, TILE)
    rank = (part - plan.begin) * plan.ranks + tl.arange(0, plan.ranks)
    live = first + token < tokens
    if term.gate is None:
        applies = live
        stop = WIDTH
    else:
        gate = token_gates(term.gate, first + token, cu_seqlens, tokens, samples, seq_len)
        applies = gate != 0
        stop = tl.max(tl.where(applies, WIDTH, 0))

    rows = term.x + first.to(tl.int64) * WIDTH + token[:, None] * WIDTH
    total = tl.zeros((TILE, plan.ranks), tl.float32)
    for start in range(0, stop, plan.step):
        column = start + tl.arange(0, plan.step)
        x = tl.load(rows + column[None, :], applies[:, None] & (column < WIDTH)[None, :], 0.0)
        if term.dropout is not None:
            x = tl.where(keep_mask(seeds, term.dropout, first + token[:, None], column[None, :]), x, tl.zeros_like(x))
        total = accumulate(total, x, tl.trans(load_block(term.factor, rank, column).to(x.dtype)), PRECISION)

    total *= term.scale
    if term.gate is not None:
        total = tl.where(applies[:, None], total * gate[:, None], 0.0)
    tl.store(
        term.thin.data
        + first.to(tl.int64) * term.thin.stride
        + term.thin.offset
        + (token[:, None] * term.thin.stride + rank[None, :]),
        total.to(term.thin.data.dtype.element_ty),
        live[:, None] & (rank < term.factor.rows)[None, :],
    )
