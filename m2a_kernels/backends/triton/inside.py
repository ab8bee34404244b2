# mypy: allow-untyped-defs, disable-error-code="assignment, misc"
"""The adapters inside the projection's own GEMM: yᵀ = (W + Σ s·kron(C, D)ᵀ) xᵀ + B hᵀ.

A tile of tokens lies in one sample, so a program keeps that sample's D in registers, and adds c[i, j]·D to each tile
of W as it passes. The product is transposed because Hopper takes only its left operand from registers.
"""

from collections.abc import Sequence
from typing import NamedTuple

import triton
import triton.language as tl

from m2a_kernels.backends.triton.blocks import accumulate, expand, store_output, table_row
from m2a_kernels.backends.triton.launch import Launch, Launcher, options
from m2a_kernels.backends.triton.old_triton import OLD_TRITON, count_of
from m2a_kernels.backends.triton.operands import Output, Source, Static, static
from m2a_kernels.backends.triton.segments import batch_kernel, locate, slot_count
from m2a_kernels.backends.triton.tiles import Tiles, block, blocks_in

# Tiles of tokens that run together, so that a weight too large for the L2 cache is read once for all of them.
GROUP = tl.constexpr(8)
_RESIDENT_TERMS = 2  # whose blocks of D fit in registers beside a full tile


class _Plan(NamedTuple):
    """An output's programs for one tile of tokens are those from `begin` to `end`."""

    begin: Static
    end: Static
    width: Static
    rank_step: Static
    steps: tuple[Static, ...]  # each source's block of q


def inside(launcher: Launcher, outputs: Sequence[Output]) -> None:
    """Every source has a weight."""
    if not outputs:
        return
    # A full tile leaves no registers for the accumulator of a term with dropout, or for the branch around a gated one.
    crowded = any(term.dropout or term.gate for output in outputs for term in output.expansions)
    crowded |= any(len(source.kron) > _RESIDENT_TERMS for output in outputs for source in output.sources)

    def build(tiles: Tiles) -> Launch:
        if crowded:
            tiles = tiles._replace(tokens=tiles.tokens // 2, depth=max(tiles.depth // 2, 16), stages=tiles.stages + 1)
        plans, end = [], 0
        for output in outputs:
            width = output.y.shape[1]
            begin, end = end, end + blocks_in(width, tiles.width)
            rank_step = block(max((term.factor.columns.value for term in output.expansions), default=1), tiles.depth)
            steps = tuple(static(_step(source, tiles.depth)) for source in output.sources)
            plans.append(_Plan(static(begin), static(end), static(width), static(rank_step), steps))
        arguments = (tuple(outputs), tuple(plans), end, tiles.tokens, tiles.width, launcher.precision)
        return Launch(inside_kernel, end * slot_count(launcher.call, tiles.tokens), arguments, options(tiles))

    launcher.run("inside", build)


def _step(source: Source, limit: int) -> int:
    """A step never crosses a row of X, so padding q wastes base products: take a block that divides it, if one does."""
    if not source.kron:
        return block(source.x.shape[1], limit)
    q = source.kron[0].d.rows.value
    return block(q & -q if q % 16 == 0 else q, limit)


@batch_kernel
def inside_kernel(
    cu_seqlens,
    seeds,
    tokens,
    samples,
    seq_len,
    outputs,
    plans,
    PARTS: tl.constexpr,
    TILE: tl.constexpr,
    COLUMNS: tl.constexpr,
    PRECISION: tl.constexpr,
):
    group_start = tl.program_id(0) // (GROUP * PARTS) * GROUP
    group_size = tl.minimum(tl.num_programs(0) // PARTS - group_start, GROUP)
    within = tl.program_id(0) % (GROUP * PARTS)
    part = within // group_size
    sample, first, count = locate(group_start + within % group_size, cu_seqlens, tokens, samples, seq_len, TILE)
    for index in tl.static_range(count_of(outputs)):
        if (count > 0) & (part >= plans[index].begin) & (part < plans[index].end):
            _output_block(outputs[index], plans[index], part, seeds, sample, first, count, TILE, COLUMNS, PRECISION)


@triton.jit
def _output_block(output, plan, part, seeds, sample, first, count, TILE: tl.constexpr, COLUMNS, PRECISION):
    start = (part - plan.begin) * COLUMNS
    column = start + tl.arange(0, COLUMNS)
    live = _below(column, plan.width)
    total = tl.zeros((COLUMNS, TILE), tl.float32)
    for index in tl.static_range(count_of(output.expansions)):
        total = expand(
            total, output.expansions[index], seeds, sample, first, count, column, live, plan.rank_step, PRECISION
        )
    for index in tl.static_range(count_of(output.sources)):
        total = _add_product(total, output.sources[index], sample, first, count, start, plan.steps[index], PRECISION)
    store_output(output, total, first, count, column, live, plan.width)


@triton.jit
def _add_product(total, source, sample, first, count, start, STEP: tl.constexpr, PRECISION: tl.constexpr):
    """Add the source's product for the columns of y from `start` on."""
    WIDTH: tl.constexpr = source.weight.columns
    COLUMNS: tl.constexpr = total.shape[0]
    token = tl.arange(0, total.shape[1])[None, :]
    depth = tl.arange(0, STEP)
    xs = source.x + first * WIDTH + (token * WIDTH + depth[:, None])

    if count_of(source.kron) == 0:
        for offset in range(0, WIDTH, STEP):
            within = _below(offset + depth, WIDTH)
            x = tl.load(xs + offset, (token < count) & within[:, None], 0.0)
            w = _load_w(source.weight, start, offset, within, COLUMNS)
            total = accumulate(total, w, x, PRECISION)
    else:
        P: tl.constexpr = source.kron[0].c.rows
        Q: tl.constexpr = source.kron[0].d.rows
        N: tl.constexpr = source.kron[0].d.columns
        column = start + tl.arange(0, COLUMNS)
        for q_start in range(0, Q, STEP):
            within = _below(q_start + depth, Q)
            ds = ()
            for index in tl.static_range(count_of(source.kron)):
                ds += (_load_d(source.kron[index], source.weight, sample, column % N, q_start + depth),)
            for row in range(P):
                x = tl.load(xs + (row * Q + q_start), (token < count) & within[:, None], 0.0)
                w = _load_w(source.weight, start, row * Q + q_start, within, COLUMNS)
                # The terms are summed first, so that W is rounded once.
                change = _load_c(source.kron[0].c, row, column // N).to(x.dtype) * ds[0]
                for index in tl.static_range(1, count_of(source.kron)):
                    change += _load_c(source.kron[index].c, row, column // N).to(x.dtype) * ds[index]
                total = accumulate(total, w + change, x, PRECISION)
    return total


@triton.jit
def _below(block, SIZE: tl.constexpr):
    """Return block < SIZE. Where the blocks divide SIZE this is a constant, which costs the main loop no registers."""
    return block < SIZE if SIZE % block.shape[0] else tl.full(block.shape, True, tl.int1)


@triton.jit
def _load_w(weight, start, offset, within, COLUMNS: tl.constexpr):
    """Return the block of W at row `start` and column `offset`."""
    corner = weight.data + start.to(tl.int64) * weight.row_stride + tl.cast(offset, tl.int64) * weight.column_stride
    rows = tl.arange(0, COLUMNS).to(tl.int64) * weight.row_stride
    columns = tl.arange(0, within.shape[0]).to(tl.int64) * weight.column_stride
    live = _below(start + tl.arange(0, COLUMNS), weight.rows)
    return tl.load(corner + (rows[:, None] + columns[None, :]), live[:, None] & within[None, :], 0.0)


@triton.jit
def _load_c(c, row, along_m):
    return tl.load(c.data + row * c.row_stride + along_m[:, None] * c.column_stride, along_m[:, None] < c.columns, 0.0)


@triton.jit
def _load_d(term, weight, sample, along_n, along_q):
    """Return s·Dᵀ[along_n, along_q] for the sample, or zeros if it has no row."""
    DTYPE: tl.constexpr = weight.data.dtype.element_ty
    row = table_row(term, sample)
    offsets = along_q[None, :] * term.d.row_stride + along_n[:, None] * term.d.column_stride
    block = tl.load(
        term.d.data + row * (term.d.rows * term.d.columns) + offsets, (along_q < term.d.rows)[None, :] & (row >= 0), 0.0
    )
    if DTYPE.primitive_bitwidth == 16 and weight.column_stride == 1 and not OLD_TRITON:
        # A product with the identity leaves D in the tensor cores' register layout, and W + c·D inherits that.
        # In a load's layout, each tile of W would make a second trip through shared memory. A transposed W would
        # lose its asynchronous copies this way, and Triton 3.6 would spill.
        identity = tl.where(along_q[:, None] == along_q[None, :], 1.0, 0.0).to(DTYPE)
        block = tl.dot(block.to(DTYPE), identity)
    return (block.to(tl.float32) * term.scale).to(DTYPE)
