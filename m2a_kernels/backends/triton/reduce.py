# mypy: allow-untyped-defs
"""Add up every factor's partial sums in one launch, in a fixed order. Each element has one writer, and no atomics."""

from collections.abc import Sequence
from dataclasses import dataclass

import triton
import triton.language as tl

from m2a_kernels.backends.triton.launch import Launch, Setting
from m2a_kernels.backends.triton.operands import Arguments, Table
from m2a_kernels.backends.triton.segments import segment
from m2a_kernels.backends.triton.tiles import Tiles, block, blocks_in

ELEMENTS = tl.constexpr(1024)  # that a program loads in one step
SCANNED = tl.constexpr(256)  # ids that it compares in one step


@dataclass(frozen=True)
class Partials:
    """Each tile of tokens has a row of `stride`, in which `copies` partial sums follow each other from `offset` on.

    Args:
        by_sample: the tiles are those of `segments`
    """

    slot: int
    stride: int
    offset: int
    tile: int
    copies: int = 1
    by_sample: bool = False


@dataclass(frozen=True)
class Sum:
    """The gradient in slot `grad`, of `size` elements, is the sum of all partials; with `table`, of each id's."""

    partials: Partials
    grad: int
    size: int
    table: Table | None = None

    @property
    def columns(self) -> int:
        """The more rows there are to add, the narrower the programs: a wide Kronecker term's dC has hundreds."""
        partials = self.partials
        if self.table is not None or not partials.by_sample:
            return block(self.size, 256 if partials.copies == 1 else 64)
        return block(self.size, 16 if partials.tile < 256 or partials.copies > 1 else 128)

    @property
    def blocks(self) -> int:
        return blocks_in(self.size, self.columns)


@dataclass(frozen=True)
class _Plan:
    sums: tuple[Sum, ...]
    boundaries: int | None


def room_for(elements: int) -> int:
    """Return the room in a tile's row for one gradient's partial sums, which keeps the next one's aligned."""
    return blocks_in(elements, 8) * 8


def reduce(setting: Setting, sums: Sequence[Sum]) -> list[Launch]:
    if not sums:
        return []
    fixed = sum(total.blocks for total in sums if total.table is None)
    tables = [(total.table.rows, total.blocks) for total in sums if total.table is not None]

    def programs(args: Arguments) -> int:
        return fixed + sum([args.counts[rows] * blocks for rows, blocks in tables])

    # One warp needs no barrier to search the ids, or to add up its rows.
    tiles = Tiles(0, 0, 0, 1, 1)
    options = {"maxnreg": 128} if setting.chip.vendor == "cuda" else {}  # Left to choose, `ptxas` spills to reach 80.
    return [Launch(reduce_kernel, _Plan(tuple(sums), setting.boundaries), programs, tiles, options)]


@triton.jit
def reduce_kernel(args, PLAN: tl.constexpr):
    program = tl.program_id(0)
    for index in tl.static_range(len(PLAN.sums)):
        program = _run_or_pass(args, PLAN.sums[index], program, PLAN.boundaries)


@triton.jit
def _run_or_pass(args, SUM: tl.constexpr, program, BOUNDARIES: tl.constexpr):
    """Do this program's share of the sum if it has one, and return its number among the later sums' programs."""
    TILE: tl.constexpr = SUM.partials.tile
    programs = SUM.blocks if SUM.table is None else args.counts[SUM.table.rows].to(tl.int32) * SUM.blocks
    if (program >= 0) & (program < programs):
        row = (program // SUM.blocks).to(tl.int64)
        column = program % SUM.blocks * SUM.columns + tl.arange(0, SUM.columns)
        total = tl.zeros((ELEMENTS // SUM.columns, SUM.columns), tl.float32)
        if SUM.table is not None:
            for start in range(0, args.samples, SCANNED):
                candidate = start + tl.arange(0, SCANNED)
                found = tl.load(args.memory[SUM.table.ids] + candidate, candidate < args.samples, -1) == row
                sample = -1
                for _ in range(tl.sum(found.to(tl.int32))):
                    sample = tl.min(tl.where(found & (candidate > sample), candidate, args.samples))
                    tile, _start, length = segment(args, sample, BOUNDARIES, TILE)
                    total = _add_tiles(args, SUM, total, tile, (length + (TILE - 1)) // TILE, column)
        elif not SUM.partials.by_sample:
            total = _add_tiles(args, SUM, total, 0, (args.tokens + (TILE - 1)) // TILE, column)
        elif BOUNDARIES is None:
            total = _add_tiles(args, SUM, total, 0, args.samples * ((args.seq_len + (TILE - 1)) // TILE), column)
        else:
            total = _add_tiles(args, SUM, total, 0, args.tokens // TILE + args.samples, column)
        grad = args.memory[SUM.grad]
        tl.store(grad + row * SUM.size + column, tl.sum(total, 0).to(grad.dtype.element_ty), column < SUM.size)
    return program - programs


@triton.jit
def _add_tiles(args, SUM: tl.constexpr, total, first, tiles, column):
    PARTIALS: tl.constexpr = SUM.partials
    for start in range(0, tiles * PARTIALS.copies, total.shape[0]):
        number = start + tl.arange(0, total.shape[0])
        tile = (first + number // PARTIALS.copies).to(tl.int64)
        offsets = tile * PARTIALS.stride + (number % PARTIALS.copies).to(tl.int64) * SUM.size + PARTIALS.offset
        live = (number < tiles * PARTIALS.copies)[:, None] & (column < SUM.size)[None, :]
        total += tl.load(args.memory[PARTIALS.slot] + offsets[:, None] + column[None, :], live, 0.0)
    return total
