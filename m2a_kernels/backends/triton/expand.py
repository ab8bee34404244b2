# mypy: allow-untyped-defs, disable-error-code="assignment, index"
"""The thin terms' second product, all in one launch: y = start + bias + h Bᵀ, and dx = start + dropout(g A)."""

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
    output: Output
    columns: int
    steps: tuple[int, ...]

    @property
    def at_once(self) -> bool:
        """Whether all loads can come first, so that none is waited for in turn. Loops leave no registers for that."""
        pairs = zip(self.output.lora, self.steps, strict=True)
        plain = all(joined.factor.rows <= step and not (joined.gated or joined.dropout) for joined, step in pairs)
        return plain and sum(self.steps) <= 64


def expand(setting: Setting, outputs: Sequence[Output]) -> list[Launch]:
    """The outputs have no sources."""

    def build(tiles: Tiles) -> Launch:
        if any(joined.dropout for output in outputs for joined in output.lora):  # It needs a second accumulator.
            tiles = tiles._replace(tokens=tiles.tokens // 2)
        jobs = []
        for output in outputs:
            columns = block(output.width, tiles.width)
            jobs.append((_Job(output, columns, rank_steps(output, tiles)), blocks_in(output.width, columns)))
        by_sample = any(joined.table for output in outputs for joined in output.lora)
        return setting.launch(expand_kernel, jobs, tiles, outputs, by_sample=by_sample)

    return [setting.tunable(build, setting.tiles("expand"))] if outputs else []


def rank_steps(output: Output, tiles: Tiles) -> tuple[int, ...]:
    return tuple(block(joined.factor.rows, tiles.depth) for joined in output.lora)


@triton.jit
def expand_kernel(args, PLAN: tl.constexpr):
    part = tl.program_id(0) % PLAN.parts
    sample, first, count = span_of(args, tl.program_id(0) // PLAN.parts, PLAN)
    for index in tl.static_range(len(PLAN.jobs)):
        if (count > 0) & (part >= PLAN.bounds[index]) & (part < PLAN.bounds[index + 1]):
            _block(args, PLAN.jobs[index], part - PLAN.bounds[index], sample, first, count, PLAN.tile, PLAN.precision)


@triton.jit
def _block(args, JOB: tl.constexpr, part, sample, first, count, TILE: tl.constexpr, PRECISION: tl.constexpr):
    column = part * JOB.columns + tl.arange(0, JOB.columns)
    total = tl.zeros((TILE, JOB.columns), tl.float32)
    if JOB.at_once:
        operands = ()
        for index in tl.static_range(len(JOB.steps)):
            rank = tl.arange(0, JOB.steps[index])
            operands += (_operands(args, JOB.output.lora[index], sample, first, count, rank, column, TILE),)
        total = add_start(args, JOB.output, total, first, count, column)
        for index in tl.static_range(len(JOB.steps)):
            total = tl.dot(operands[index][0], operands[index][1], total, input_precision=PRECISION)
    else:
        for index in tl.static_range(len(JOB.steps)):
            total = add_expansion(
                args, JOB.output.lora[index], total, sample, first, count, column, JOB.steps[index], PRECISION
            )
        total = add_start(args, JOB.output, total, first, count, column)
    store_output(args, JOB.output, total, first, count, column)


@triton.jit
def _operands(args, JOINED: tl.constexpr, sample, first, count, rank, column, TILE: tl.constexpr):
    token = tl.arange(0, TILE)
    live = (token < count)[:, None] & below(rank, JOINED.factor.rows)[None, :]
    narrow = tl.load(token_rows(args, JOINED.narrow, first, token, rank), live, 0.0)
    return narrow, load_factor(args, JOINED, factor_row(args, JOINED, sample), rank, column)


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
        product = total if JOINED.dropout is None else tl.zeros_like(total)
        for start in range(0, JOINED.factor.rows, STEP):
            rank = start + tl.arange(0, STEP)
            narrow, factor = _operands(args, JOINED, sample, first, count, rank, column, TILE)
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
    offsets, live = _cells(OUTPUT, count, column, total.shape[0])
    if OUTPUT.start is not None:
        total += tl.load(args.memory[OUTPUT.start] + first * OUTPUT.width + offsets, live, 0.0).to(tl.float32)
    if OUTPUT.bias is not None:
        total += tl.load(args.memory[OUTPUT.bias] + column, below(column, OUTPUT.width), 0.0).to(tl.float32)[None, :]
    return total


@triton.jit
def store_output(args, OUTPUT: tl.constexpr, total, first, count, column):
    offsets, live = _cells(OUTPUT, count, column, total.shape[0])
    y = args.memory[OUTPUT.y]
    tl.store(y + first * OUTPUT.width + offsets, total.to(y.dtype.element_ty), live)
