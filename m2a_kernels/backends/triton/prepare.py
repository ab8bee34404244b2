# mypy: allow-untyped-defs
"""A pass's first launch: join the shared thin factors in x's dtype, give each token its gates, and assert on ids.

Later kernels would otherwise each load twice the bytes of float32 factors, and each search for a token's sample. A
device assertion is a function call, which makes `ptxas` serialise a kernel's `wgmma`, so it belongs in this one.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

import triton
import triton.language as tl

from m2a_kernels.backends.triton.blocks import load_block, place
from m2a_kernels.backends.triton.launch import Launch
from m2a_kernels.backends.triton.operands import Arguments, Matrix, PerToken, Table
from m2a_kernels.backends.triton.segments import sample_of
from m2a_kernels.backends.triton.tiles import Tiles, blocks_in

RANKS, COLUMNS = tl.constexpr(16), tl.constexpr(256)  # of a factor, that one program copies
ITEMS = tl.constexpr(512)  # the tokens, or samples, of one program


@dataclass(frozen=True)
class Copy:
    source: Matrix
    target: Matrix


@dataclass(frozen=True)
class Gate:
    """`slot` has a value for each sample."""

    slot: int
    target: PerToken


@dataclass(frozen=True)
class _Plan:
    copies: tuple[Copy, ...]
    bounds: tuple[int, ...]
    gates: tuple[Gate, ...]
    tables: tuple[Table, ...]
    boundaries: int | None
    checks: bool


def prepare(
    copies: Sequence[Copy], gates: Sequence[Gate], boundaries: int | None, checked: Sequence[Table] | None
) -> list[Launch]:
    """With `checked`, also assert on those tables' ids and on `cu_seqlens`."""
    checks = checked is not None and (bool(checked) or boundaries is not None)
    if not copies and not gates and not checks:
        return []
    sizes = (
        blocks_in(copy.source.rows, RANKS.value) * blocks_in(copy.source.columns, COLUMNS.value) for copy in copies
    )
    bounds = tuple(accumulate(sizes, initial=0))
    plan = _Plan(tuple(copies), bounds, tuple(gates), tuple(checked or ()), boundaries, checks)

    def programs(args: Arguments) -> int:
        return (
            bounds[-1]
            + blocks_in(args.tokens, ITEMS.value) * bool(gates)
            + blocks_in(args.samples, ITEMS.value) * checks
        )

    # Triton drops assertions unless `debug` is set.
    return [Launch(prepare_kernel, plan, programs, Tiles(0, 0, 0, 4, 1), {"debug": checks})]


@triton.jit
def prepare_kernel(args, PLAN: tl.constexpr):
    program = tl.program_id(0)
    for index in tl.static_range(len(PLAN.copies)):
        if (program >= PLAN.bounds[index]) & (program < PLAN.bounds[index + 1]):
            _copy(args, PLAN.copies[index], program - PLAN.bounds[index])
    program -= PLAN.bounds[len(PLAN.copies)]
    if len(PLAN.gates) > 0:
        if (program >= 0) & (program < tl.cdiv(args.tokens, ITEMS)):
            token = program * ITEMS + tl.arange(0, ITEMS)
            sample = sample_of(args, token, PLAN.boundaries)
            for index in tl.static_range(len(PLAN.gates)):
                _spread(args, PLAN.gates[index], token, sample)
        program -= tl.cdiv(args.tokens, ITEMS)
    if PLAN.checks:  # noqa: SIM102 (this condition is known when compiling, and the next is not)
        if program >= 0:
            _check(args, PLAN, program * ITEMS + tl.arange(0, ITEMS))


@triton.jit
def _copy(args, COPY: tl.constexpr, part):
    BLOCKS: tl.constexpr = (COPY.source.columns + COLUMNS - 1) // COLUMNS
    rows = part // BLOCKS * RANKS + tl.arange(0, RANKS)
    columns = part % BLOCKS * COLUMNS + tl.arange(0, COLUMNS)
    target = args.memory[COPY.target.slot]
    offsets, within = place(COPY.target, rows, columns)
    tl.store(target + offsets, load_block(args, COPY.source, rows, columns).to(target.dtype.element_ty), within)


@triton.jit
def _spread(args, GATE: tl.constexpr, token, sample):
    gate = tl.load(args.memory[GATE.slot] + sample, token < args.tokens, 0.0)
    offsets = token.to(tl.int64) * GATE.target.stride + GATE.target.offset
    tl.store(args.memory[GATE.target.slot] + offsets, gate, token < args.tokens)


@triton.jit
def _check(args, PLAN: tl.constexpr, sample):
    live = sample < args.samples
    for index in tl.static_range(len(PLAN.tables)):
        row = tl.load(args.memory[PLAN.tables[index].ids] + sample, live, -1)
        fits = (row >= -1) & (row < args.counts[PLAN.tables[index].rows])
        tl.device_assert(fits, "M2A: an id is outside its table")
    if PLAN.boundaries is not None:
        bounds = args.memory[PLAN.boundaries]
        rising = tl.load(bounds + sample, live, 0) <= tl.load(bounds + sample + 1, live, 0)
        sound = rising & (tl.load(bounds) == 0) & (tl.load(bounds + args.samples) == args.tokens)
        tl.device_assert(sound, "M2A: cu_seqlens must start at 0, never fall, and end at the number of tokens")
