# mypy: allow-untyped-defs, disable-error-code="assignment, index"
"""The thin terms' second product, all in one launch: y = start + bias + h Bᵀ, and dx = start + dropout(g A).

It is not part of `kron`, where each token would read all of B from shared memory: 48 KB for 3 KB of x and y at width
768. At width 4096, B does not fit there.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import triton
import triton.language as tl

from m2a_kernels.backends.triton.blocks import applies, below, factor_row, keep_mask, load_factor, load_seed, token_rows
from m2a_kernels.backends.triton.launch import Launch, Setting
from m2a_kernels.backends.triton.operands import Output
from m2a_kernels.backends.triton.segments import span_of
from m2a_kernels.backends.triton.tiles import Tiles, block, blocks_in


@dataclass(frozen=True)
class _Job:
    """A program writes its `columns` of a span of tokens, `tokens` of them at a time.

    Args:
        resident: whether it loads the factors once. Otherwise each product is a loop, in `steps` of ranks.
    """

    output: Output
    tokens: int
    columns: int
    steps: tuple[int, ...]
    resident: bool


def expand(setting: Setting, outputs: Sequence[Output]) -> list[Launch]:
    """The outputs have no sources."""

    def build(tiles: Tiles) -> Launch:
        terms = [joined for output in outputs for joined in output.lora]
        wholes = [rank_steps(output, 4 * tiles.depth) for output in outputs]
        small = [sum(whole) <= 2 * tiles.depth for whole in wholes]
        # Large factors would be most of a short tile's traffic. Dropout needs the registers for a second accumulator.
        if not all(small) and not any(joined.dropout for joined in terms):
            tiles = tiles._replace(tokens=2 * tiles.tokens, warps=8, stages=min(tiles.stages, 2))
        jobs = []
        for output, whole, fits in zip(outputs, wholes, small, strict=True):
            columns = block(output.width, tiles.width)
            resident = fits and not any(joined.gated for joined in output.lora)
            job = _Job(output, tiles.tokens, columns, whole if resident else rank_steps(output, tiles.depth), resident)
            jobs.append((job, blocks_in(output.width, columns)))
        if all(job.resident for job, _ in jobs):
            tiles = tiles._replace(tokens=max(tiles.span, tiles.tokens))
        by_sample = any(joined.table for joined in terms)
        return setting.launch(expand_kernel, jobs, tiles, outputs, by_sample=by_sample)

    return [setting.tunable(build, setting.tiles("expand"))] if outputs else []


def rank_steps(output: Output, limit: int) -> tuple[int, ...]:
    return tuple(block(joined.factor.rows, limit) for joined in output.lora)


@triton.jit
def expand_kernel(args, PLAN: tl.constexpr):
    part = tl.program_id(0) % PLAN.parts
    sample, first, count = span_of(args, tl.program_id(0) // PLAN.parts, PLAN)
    for index in tl.static_range(len(PLAN.jobs)):
        if (count > 0) & (part >= PLAN.bounds[index]) & (part < PLAN.bounds[index + 1]):
            column = (part - PLAN.bounds[index]) * PLAN.jobs[index].columns + tl.arange(0, PLAN.jobs[index].columns)
            if PLAN.jobs[index].resident:
                _stream(args, PLAN.jobs[index], sample, first, count, column, PLAN.stages, PLAN.precision)
            else:
                _block(args, PLAN.jobs[index], sample, first, count, column, PLAN.precision)


@triton.jit
def _stream(args, JOB: tl.constexpr, sample, first, count, column, STAGES: tl.constexpr, PRECISION: tl.constexpr):
    factors, seeds = (), ()
    for index in tl.static_range(len(JOB.steps)):
        row = factor_row(args, JOB.output.lora[index], sample)
        factors += (load_factor(args, JOB.output.lora[index], row, tl.arange(0, JOB.steps[index]), column),)
        seeds += (load_seed(args, JOB.output.lora[index].dropout),)
    bias = _bias(args, JOB.output, column)

    # `ptxas` serialises the products of a loop that, as far as it can tell, may not run at all.
    for done in tl.range(0, tl.maximum(count, 1), JOB.tokens, num_stages=STAGES):
        total = _start(args, JOB.output, first + done, count - done, column, JOB.tokens) + bias
        for index in tl.static_range(len(JOB.steps)):
            total = _add_product(
                args,
                JOB.output.lora[index],
                total,
                factors[index],
                seeds[index],
                first + done,
                count - done,
                column,
                PRECISION,
            )
        store_output(args, JOB.output, total, first + done, count - done, column)


@triton.jit
def _add_product(args, JOINED: tl.constexpr, total, factor, seed, first, count, column, PRECISION: tl.constexpr):
    token = tl.arange(0, total.shape[0])
    narrow = _narrow(args, JOINED, first, count, token, tl.arange(0, factor.shape[0]))
    if JOINED.dropout is None:
        total = tl.dot(narrow, factor, total, input_precision=PRECISION)
    else:
        keep = keep_mask(args, JOINED.dropout, seed, first + token[:, None], column[None, :])
        total += tl.where(keep, tl.dot(narrow, factor, input_precision=PRECISION), 0.0)
    return total


@triton.jit
def _block(args, JOB: tl.constexpr, sample, first, count, column, PRECISION: tl.constexpr):
    total = tl.zeros((JOB.tokens, JOB.columns), tl.float32)
    for index in tl.static_range(len(JOB.steps)):
        total = add_expansion(
            args, JOB.output.lora[index], total, sample, first, count, column, JOB.steps[index], PRECISION
        )
    total = add_start(args, JOB.output, total, first, count, column)
    store_output(args, JOB.output, total, first, count, column)


@triton.jit
def _narrow(args, JOINED: tl.constexpr, first, count, token, rank):
    live = (token < count)[:, None] & below(rank, JOINED.factor.rows)[None, :]
    return tl.load(token_rows(args, JOINED.narrow, first, token, rank), live, 0.0)


@triton.jit
def add_expansion(
    args,
    JOINED: tl.constexpr,
    total,
    sample,
    first,
    count,
    column,
    STEP: tl.constexpr,
    PRECISION: tl.constexpr,
    TRANSPOSED: tl.constexpr = False,
):
    """Add the terms for `count` tokens from `first` to `total`, which is [tokens, columns] unless TRANSPOSED."""
    TILE: tl.constexpr = total.shape[1] if TRANSPOSED else total.shape[0]
    token = tl.arange(0, TILE)
    if applies(args, JOINED, first, count, TILE):
        row = factor_row(args, JOINED, sample)
        product = total if JOINED.dropout is None else tl.zeros_like(total)
        for start in range(0, JOINED.factor.rows, STEP):
            rank = start + tl.arange(0, STEP)
            narrow = _narrow(args, JOINED, first, count, token, rank)
            factor = load_factor(args, JOINED, row, rank, column)
            if TRANSPOSED:
                product = tl.dot(tl.trans(factor), tl.trans(narrow), product, input_precision=PRECISION)
            else:
                product = tl.dot(narrow, factor, product, input_precision=PRECISION)
        if JOINED.dropout is None:
            total = product
        else:
            seed = load_seed(args, JOINED.dropout)
            if TRANSPOSED:
                keep = keep_mask(args, JOINED.dropout, seed, first + token[None, :], column[:, None])
            else:
                keep = keep_mask(args, JOINED.dropout, seed, first + token[:, None], column[None, :])
            total += tl.where(keep, product, 0.0)
    return total


@triton.jit
def _cells(OUTPUT: tl.constexpr, count, column, TILE: tl.constexpr):
    """Return the offsets of a block of an output from its first token, and which of them lie within."""
    token = tl.arange(0, TILE)[:, None]
    return token * OUTPUT.width + column[None, :], (token < count) & below(column, OUTPUT.width)[None, :]


@triton.jit
def add_start(args, OUTPUT: tl.constexpr, total, first, count, column):
    """Add an `Output`'s start and its bias to `total`, which is [tokens, columns]."""
    return total + _start(args, OUTPUT, first, count, column, total.shape[0]) + _bias(args, OUTPUT, column)


@triton.jit
def _start(args, OUTPUT: tl.constexpr, first, count, column, TILE: tl.constexpr):
    offsets, live = _cells(OUTPUT, count, column, TILE)
    start = tl.zeros(offsets.shape, tl.float32)
    if OUTPUT.start is not None:
        start = tl.load(args.memory[OUTPUT.start] + first * OUTPUT.width + offsets, live, 0.0).to(tl.float32)
    return start


@triton.jit
def _bias(args, OUTPUT: tl.constexpr, column):
    bias = tl.zeros(column.shape, tl.float32)
    if OUTPUT.bias is not None:
        bias = tl.load(args.memory[OUTPUT.bias] + column, below(column, OUTPUT.width), 0.0).to(tl.float32)
    return bias[None, :]


@triton.jit
def store_output(args, OUTPUT: tl.constexpr, total, first, count, column):
    offsets, live = _cells(OUTPUT, count, column, total.shape[0])
    y = args.memory[OUTPUT.y]
    tl.store(y + first * OUTPUT.width + offsets, total.to(y.dtype.element_ty), live)
