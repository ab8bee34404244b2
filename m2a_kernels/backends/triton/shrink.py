# mypy: allow-untyped-defs, disable-error-code="assignment, index"
"""The thin terms' first product, all in one launch: h = s·dropout(x) Aᵀ forward, and g = s·dy B backward."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import triton
import triton.language as tl

from m2a_kernels.backends.triton.blocks import (
    accumulate,
    applies,
    below,
    completed,
    factor_row,
    keep_mask,
    load_factor,
    load_gates,
    load_seed,
    token_rows,
)
from m2a_kernels.backends.triton.launch import Launch, Setting
from m2a_kernels.backends.triton.operands import Joined, PerToken
from m2a_kernels.backends.triton.segments import span_of
from m2a_kernels.backends.triton.tiles import Tiles, block, blocks_in


@dataclass(frozen=True)
class _Job:
    """Products that share their loads of x, with the ranks of each one's block."""

    x: PerToken
    products: tuple[Joined, ...]
    ranks: tuple[int, ...]
    step: int
    waits: bool


def shrink(setting: Setting, work: Sequence[tuple[int, Joined]]) -> list[Launch]:
    """`work` has the slot of an input, and terms that apply to it."""

    def build(tiles: Tiles) -> Launch:
        groups = list(_groups(work, tiles.width))
        blocks = [tuple(block(joined.factor.rows, tiles.width) for joined in products) for _, products in groups]
        if max(map(sum, blocks)) > 64:  # The factors would be most of a short tile's traffic.
            tiles = tiles._replace(tokens=2 * tiles.tokens, warps=8)
        jobs = []
        for (x, products), ranks in zip(groups, blocks, strict=True):
            first, width = products[0], products[0].factor.columns
            step = block(width, tiles.depth // 2 if sum(ranks) > 64 else tiles.depth)
            job = _Job(
                PerToken(x, width), tuple(products), ranks, step, bool(first.dropout) and setting.overlaps_products
            )
            jobs.append((job, blocks_in(first.factor.rows, ranks[0])))
        return setting.launch(shrink_kernel, jobs, tiles, by_sample=any(joined.table for _, joined in work))

    return [setting.tunable(build, setting.tiles("shrink"))] if work else []


def _groups(work: Sequence[tuple[int, Joined]], most_ranks: int) -> Iterator[tuple[int, list[Joined]]]:
    """A table's row is a product of its own, but it need not load x again."""
    slot, group = work[0][0], [work[0][1]]
    for x, joined in work[1:]:
        grown = [*group, joined]
        fits = sum(block(each.factor.rows, 2 * most_ranks) for each in grown) <= most_ranks
        if x != slot or not fits or any(each.dropout for each in grown) or not any(each.table for each in grown):
            yield slot, group
            slot, grown = x, [joined]
        group = grown
    yield slot, group


@triton.jit
def shrink_kernel(args, PLAN: tl.constexpr):
    part = tl.program_id(0) % PLAN.parts
    sample, first, count = span_of(args, tl.program_id(0) // PLAN.parts, PLAN)
    for index in tl.static_range(len(PLAN.jobs)):
        if (count > 0) & (part >= PLAN.bounds[index]) & (part < PLAN.bounds[index + 1]):
            _shrink(args, PLAN.jobs[index], part - PLAN.bounds[index], sample, first, count, PLAN.tile, PLAN.precision)


@triton.jit
def _shrink(args, JOB: tl.constexpr, part, sample, first, count, TILE: tl.constexpr, PRECISION: tl.constexpr):
    DROPOUT: tl.constexpr = JOB.products[0].dropout
    token = tl.arange(0, TILE)
    rows, ranks, totals = (), (), ()
    for index in tl.static_range(len(JOB.products)):
        rows += (factor_row(args, JOB.products[index], sample),)
        ranks += (part * JOB.ranks[index] + tl.arange(0, JOB.ranks[index]),)
        totals += (tl.zeros((TILE, JOB.ranks[index]), tl.float32),)
    if applies(args, JOB.products[0], first, count, TILE) if len(JOB.products) == 1 else True:
        seed = load_seed(args, DROPOUT)
        for start in range(0, JOB.x.stride, JOB.step):
            column = start + tl.arange(0, JOB.step)
            live = (token < count)[:, None] & below(column, JOB.x.stride)[None, :]
            x = tl.load(token_rows(args, JOB.x, first, token, column), live, 0.0)
            if DROPOUT is not None:
                keep = keep_mask(args, DROPOUT, seed, first + token[:, None], column[None, :])
                x = tl.where(keep, x, tl.zeros_like(x))
            factors, updated = (), ()
            for index in tl.static_range(len(JOB.products)):
                factors += (tl.trans(load_factor(args, JOB.products[index], rows[index], ranks[index], column)),)
            for index in tl.static_range(len(JOB.products)):
                total = accumulate(totals[index], x, factors[index], PRECISION)
                updated += (completed(total) if JOB.waits else total,)
            totals = updated

    for index in tl.static_range(len(JOB.products)):
        _store(args, JOB.products[index], totals[index], first, token, count, ranks[index])


@triton.jit
def _store(args, JOINED: tl.constexpr, total, first, token, count, rank):
    for index in tl.static_range(len(JOINED.terms)):
        total = _scale(args, JOINED.terms[index], total, first, token, count, rank)
    target = token_rows(args, JOINED.narrow, first, token, rank)
    live = (token < count)[:, None] & below(rank, JOINED.factor.rows)[None, :]
    tl.store(target, total.to(target.dtype.element_ty), live)


@triton.jit
def _scale(args, TERM: tl.constexpr, total, first, token, count, rank):
    """Scale one term's ranks. A closed gate gives zeros, whatever the product was."""
    scaled = total * args.scales[TERM.scale]
    if TERM.gate is not None:
        gate = load_gates(args, TERM.gate, first, token, count)[:, None]
        scaled = tl.where(gate != 0, scaled * gate, 0.0)
    return tl.where(((rank >= TERM.begin) & (rank < TERM.end))[None, :], scaled, total)
