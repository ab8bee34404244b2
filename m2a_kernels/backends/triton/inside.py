# mypy: allow-untyped-defs, disable-error-code="assignment, misc"
"""The adapters inside the projection's own GEMM: yᵀ = (W + Σ s·kron(C, D)ᵀ) xᵀ + B hᵀ.

A tile of tokens lies in one sample, so a program keeps that sample's D in registers, and adds c[i, j]·D to each tile
of W as it passes. The product is transposed because Hopper takes only its left operand from registers.

`auto` will not choose it until a card has shown it to be right and faster. It has its best chance on Hopper, in half
precision, at widths up to 2,048 with q and n multiples of 32, on long samples, and with at most two Kronecker terms,
no gate and no dropout.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import triton
import triton.language as tl

from m2a_kernels.backends.triton.blocks import accumulate, below, completed, table_row
from m2a_kernels.backends.triton.expand import add_expansion, add_start, rank_steps, store_output
from m2a_kernels.backends.triton.launch import Launch, Setting
from m2a_kernels.backends.triton.operands import Output, Source
from m2a_kernels.backends.triton.segments import locate
from m2a_kernels.backends.triton.tiles import Tiles, block, blocks_in

# Tiles of tokens that run together, so that a weight too large for the L2 cache is read once for all of them.
GROUP = tl.constexpr(8)
_RESIDENT_TERMS = 2  # whose blocks of D fit in registers beside a full tile
_SPILLS_ON_IDENTITY = tl.constexpr(triton.__version__.startswith("3.6."))


@dataclass(frozen=True)
class _Job:
    output: Output
    columns: int
    rank_steps: tuple[int, ...]
    steps: tuple[int, ...]  # each source's block of q
    waits: bool


def inside(setting: Setting, outputs: Sequence[Output]) -> list[Launch]:
    """Every source has a weight."""
    loras = [joined for output in outputs for joined in output.lora]
    # A full tile leaves no registers for the accumulator of a term with dropout, or for the branch around a gated one.
    crowded = any(joined.dropout or any(term.gate for term in joined.terms) for joined in loras)
    crowded |= any(len(source.kron) > _RESIDENT_TERMS for output in outputs for source in output.sources)

    def build(tiles: Tiles) -> Launch:
        if crowded:
            tiles = tiles._replace(tokens=tiles.tokens // 2, depth=max(tiles.depth // 2, 16))
        jobs = []
        for output in outputs:
            steps = tuple(_step(source, tiles.depth) for source in output.sources)
            job = _Job(output, tiles.width, rank_steps(output, tiles.depth), steps, setting.overlaps_products)
            jobs.append((job, blocks_in(output.width, tiles.width)))
        return setting.launch(inside_kernel, jobs, tiles)

    return [setting.tunable(build, setting.tiles("inside"))] if outputs else []


def _step(source: Source, limit: int) -> int:
    """A step never crosses a row of X, so padding q wastes base products: take a block that divides it, if one does."""
    assert source.weight is not None
    if not source.kron:
        return block(source.weight.columns, limit)
    q = source.kron[0].d.rows
    return block(q & -q if q % 16 == 0 else q, limit)


@triton.jit
def inside_kernel(args, PLAN: tl.constexpr):
    group_start = tl.program_id(0) // (GROUP * PLAN.parts) * GROUP
    group_size = tl.minimum(tl.num_programs(0) // PLAN.parts - group_start, GROUP)
    within = tl.program_id(0) % (GROUP * PLAN.parts)
    part = within // group_size
    sample, first, count = locate(args, group_start + within % group_size, PLAN.boundaries, PLAN.tile)
    for index in tl.static_range(len(PLAN.jobs)):
        if (count > 0) & (part >= PLAN.bounds[index]) & (part < PLAN.bounds[index + 1]):
            _block(args, PLAN.jobs[index], part - PLAN.bounds[index], sample, first, count, PLAN.tile, PLAN.precision)


@triton.jit
def _block(args, JOB: tl.constexpr, part, sample, first, count, TILE: tl.constexpr, PRECISION: tl.constexpr):
    OUTPUT: tl.constexpr = JOB.output
    start = part * JOB.columns
    column = start + tl.arange(0, JOB.columns)
    total = tl.zeros((JOB.columns, TILE), tl.float32)
    for index in tl.static_range(len(JOB.rank_steps)):
        total = add_expansion(
            args, OUTPUT.lora[index], total, sample, first, count, column, JOB.rank_steps[index], PRECISION, True
        )
    for index in tl.static_range(len(JOB.steps)):
        total = _add_product(args, JOB, index, total, sample, first, count, start, PRECISION)
    total = add_start(args, OUTPUT, tl.trans(total), first, count, column)
    store_output(args, OUTPUT, total, first, count, column)


@triton.jit
def _add_product(args, JOB: tl.constexpr, NUMBER: tl.constexpr, total, sample, first, count, start, PRECISION):
    """Add one source's product for the columns of y from `start` on."""
    SOURCE: tl.constexpr = JOB.output.sources[NUMBER]
    STEP: tl.constexpr = JOB.steps[NUMBER]
    WIDTH: tl.constexpr = SOURCE.weight.columns
    COLUMNS: tl.constexpr = total.shape[0]
    token = tl.arange(0, total.shape[1])[None, :]
    depth = tl.arange(0, STEP)
    xs = args.memory[SOURCE.x] + first * WIDTH + (token * WIDTH + depth[:, None])

    if len(SOURCE.kron) == 0:
        for offset in range(0, WIDTH, STEP):
            within = below(offset + depth, WIDTH)
            x = tl.load(xs + offset, (token < count) & within[:, None], 0.0)
            w = _load_w(args, SOURCE.weight, start, offset, within, COLUMNS)
            total = accumulate(total, w, x, PRECISION)
    else:
        P: tl.constexpr = SOURCE.kron[0].c.rows
        Q: tl.constexpr = SOURCE.kron[0].d.rows
        N: tl.constexpr = SOURCE.kron[0].d.columns
        column = start + tl.arange(0, COLUMNS)
        for q_start in range(0, Q, STEP):
            within = below(q_start + depth, Q)
            ds = ()
            for index in tl.static_range(len(SOURCE.kron)):
                ds += (_load_d(args, SOURCE.kron[index], SOURCE.weight, sample, column % N, q_start + depth),)
            for row in range(P):
                x = tl.load(xs + (row * Q + q_start), (token < count) & within[:, None], 0.0)
                w = _load_w(args, SOURCE.weight, start, row * Q + q_start, within, COLUMNS)
                # The terms are summed first, so that W is rounded once.
                change = _load_c(args, SOURCE.kron[0].c, row, column // N).to(x.dtype) * ds[0]
                for index in tl.static_range(1, len(SOURCE.kron)):
                    change += _load_c(args, SOURCE.kron[index].c, row, column // N).to(x.dtype) * ds[index]
                total = accumulate(total, w + change, x, PRECISION)
                if JOB.waits:
                    total = completed(total)
    return total


@triton.jit
def _load_w(args, WEIGHT: tl.constexpr, start, offset, within, COLUMNS: tl.constexpr):
    """Return the block of W at row `start` and column `offset`."""
    corner = start.to(tl.int64) * WEIGHT.row_stride + tl.cast(offset, tl.int64) * WEIGHT.column_stride
    rows = tl.arange(0, COLUMNS).to(tl.int64) * WEIGHT.row_stride
    columns = tl.arange(0, within.shape[0]).to(tl.int64) * WEIGHT.column_stride
    live = below(start + tl.arange(0, COLUMNS), WEIGHT.rows)[:, None] & within[None, :]
    return tl.load(args.memory[WEIGHT.slot] + corner + (rows[:, None] + columns[None, :]), live, 0.0)


@triton.jit
def _load_c(args, C: tl.constexpr, row, along_m):
    offsets = row * C.row_stride + along_m[:, None] * C.column_stride
    return tl.load(args.memory[C.slot] + offsets, along_m[:, None] < C.columns, 0.0)


@triton.jit
def _load_d(args, TERM: tl.constexpr, WEIGHT: tl.constexpr, sample, along_n, along_q):
    """Return s·Dᵀ[along_n, along_q] for the sample, or zeros if it has no row."""
    DTYPE: tl.constexpr = args.memory[WEIGHT.slot].dtype.element_ty
    row = table_row(args, TERM.table, sample)
    table = args.memory[TERM.d.slot] + row * args.counts[TERM.table.row_stride]
    offsets = along_q[None, :] * TERM.d.row_stride + along_n[:, None] * TERM.d.column_stride
    block = tl.load(table + offsets, (along_q < TERM.d.rows)[None, :] & (row >= 0), 0.0)
    if DTYPE.primitive_bitwidth == 16 and WEIGHT.column_stride == 1 and not _SPILLS_ON_IDENTITY:
        # A product with the identity leaves D in the tensor cores' register layout, and W + c·D inherits that.
        # In a load's layout, each tile of W would make a second trip through shared memory. A transposed W would
        # lose its asynchronous copies this way, and Triton 3.6 would spill.
        identity = tl.where(along_q[:, None] == along_q[None, :], 1.0, 0.0).to(DTYPE)
        block = tl.dot(block.to(DTYPE), identity)
    return (block.to(tl.float32) * args.scales[TERM.scale]).to(DTYPE)
