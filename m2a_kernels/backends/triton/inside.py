# mypy: allow-untyped-defs
"""The adapters inside the projection's own GEMM: yᵀ = (W + Σ s·kron(C, D)ᵀ) xᵀ + B hᵀ.

A tile of tokens lies in one sample, so a program keeps that sample's D in registers, and adds c[i, j]·D to each tile
of W as it passes. The product is transposed because Hopper takes only its left operand from registers.
"""

from collections.abc import Sequence
from typing import NamedTuple

import triton
import triton.language as tl

from m2a_kernels.backends.triton.blocks import expand, store_output, table_row
from m2a_kernels.backends.triton.launch import Launch, Launcher, options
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
    # A term with dropout needs an accumulator of its own.
    crowded = any(term.dropout is not None for output in outputs for term in output.expansions)
    crowded |= any(len(source.kron) > _RESIDENT_TERMS for output in outputs for source in output.sources)

    def build(tiles: Tiles) -> Launch:
        tile = tiles.tokens // 2 if crowded else tiles.tokens
        plans, end = [], 0
        for output in outputs:
            width = output.y.shape[1]
            begin, end = end, end + blocks_in(width, tiles.width)
            rank_step = block(max((term.factor.columns.value for term in output.expansions), default=1), tiles.depth)
            steps = tuple(static(_step(source, tiles.depth)) for source in output.sources)
            plans.append(_Plan(static(begin), static(end), static(width), static(rank_step), steps))
        arguments = (tuple(outputs), tuple(plans), end, tile, tiles.width, launcher.precision)
        return Launch(inside_kernel, end * slot_count(launcher.call, tile), arguments, options(tiles))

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
    for index in tl.static_range(len(outputs)):
        if (count > 0) & (part >= plans[index].begin) & (part < plans[index].end):
            _output_block(outputs[index], plans[index], part, seeds, sample, first, count, TILE, COLUMNS, PRECISION)


@triton.jit
def _output_block(output, plan, part, seeds, sample, first, count, TILE: tl.constexpr, COLUMNS, PRECISION):
    column = (part - plan.begin) * COLUMNS + tl.arange(0, COLUMNS)
    live = column < plan.width
    total = tl.zeros((COLUMNS, TILE), tl.float32)
    for index in tl.static_range(len(output.expansions)):
        total = expand(
            total, output.expansions[index], seeds, sample, first, count, column, live, plan.rank_step, PRECISION
        )
    for index in tl.static_range(len(output.sources)):
        total = _add_product(total, output.sources[index], sample, first, count, column, plan.steps[index], PRECISION)
    store_output(output, total, first, count, column, live, plan.width)


@triton.jit
def _add_product(total, source, sample, first, count, column, STEP: tl.constexpr, PRECISION: tl.constexpr):
    weight = source.weight
    WIDTH: tl.constexpr = weight.columns
    token = tl.arange(0, total.shape[1])[None, :]
    live = (column < weight.rows)[:, None]
    depth = tl.arange(0, STEP)
    xs = source.x + first * WIDTH + (token * WIDTH + depth[:, None])
    ws = weight.data + column[:, None].to(tl.int64) * weight.row_stride
    ws += depth[None, :].to(tl.int64) * weight.column_stride

    if len(source.kron) == 0:
        for start in range(0, WIDTH, STEP):
            x = tl.load(xs + start, (token < count) & (start + depth < WIDTH)[:, None], 0.0)
            w = tl.load(
                ws + tl.cast(start, tl.int64) * weight.column_stride, live & (start + depth < WIDTH)[None, :], 0.0
            )
            total = tl.dot(w, x, total, input_precision=PRECISION)
    else:
        P: tl.constexpr = source.kron[0].c.rows
        Q: tl.constexpr = source.kron[0].d.rows
        N: tl.constexpr = source.kron[0].d.columns
        for q_start in range(0, Q, STEP):
            along_q = q_start + depth
            ds = ()
            for index in tl.static_range(len(source.kron)):
                ds += (_load_d(source.kron[index], sample, column % N, along_q, xs.dtype.element_ty),)
            for row in range(P):
                start = row * Q + q_start
                x = tl.load(xs + start, (token < count) & (along_q < Q)[:, None], 0.0)
                w = tl.load(ws + tl.cast(start, tl.int64) * weight.column_stride, live & (along_q < Q)[None, :], 0.0)
                # The terms are summed first, so that W is rounded once.
                change = _load_c(source.kron[0].c, row, column // N).to(x.dtype) * ds[0]
                for index in tl.static_range(1, len(source.kron)):
                    change += _load_c(source.kron[index].c, row, column // N).to(x.dtype) * ds[index]
                total = tl.dot(w + change, x, total, input_precision=PRECISION)
    return total


@triton.jit
def _load_c(c, row, along_m):
    return tl.load(c.data + row * c.row_stride + along_m[:, None] * c.column_stride, along_m[:, None] < c.columns, 0.0)


@triton.jit
def _load_d(term, sample, along_n, along_q, DTYPE: tl.constexpr):
    """Return s·Dᵀ[along_n, along_q] for the sample, or zeros if it has no row."""
    d = term.d
    row = table_row(term, sample)
    offsets = along_q[None, :] * d.row_stride + along_n[:, None] * d.column_stride
    block = tl.load(d.data + row * (d.rows * d.columns) + offsets, (along_q < d.rows)[None, :] & (row >= 0), 0.0)
    # Triton computes an operand in the tensor cores' own register layout only if all its inputs are loads. With the
    # scale as a plain scalar, each tile of W makes a second trip through shared memory. So it is a load's fill value.
    scale = tl.load(
        d.data.to(tl.pointer_type(tl.float32)) + along_n[:, None], along_n[:, None] < tl.minimum(row, 0), term.scale
    )
    return (block.to(tl.float32) * scale).to(DTYPE)
