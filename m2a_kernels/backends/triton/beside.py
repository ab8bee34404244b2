# mypy: allow-untyped-defs, disable-error-code="assignment, misc"
"""The adapters beside the library's GEMM: every Kronecker term and LoRA's expansion, in one pass over y.

A program takes a few tokens of one sample and a block of each token's m×n output. With the tokens stacked, both
Kronecker products are plain matrix products: Tᵀ[(t, k), j] = Xᵀ[(t, k), i] C[i, j], and Y[(t, j), :] = T[(t, j), k] D.
"""

from collections.abc import Sequence
from typing import NamedTuple

import triton
import triton.language as tl

from m2a_kernels.backends.triton.blocks import expand, gather_block, load_block, store_output, table_row
from m2a_kernels.backends.triton.launch import Launch, Launcher, options
from m2a_kernels.backends.triton.old_triton import count_of
from m2a_kernels.backends.triton.operands import Output, Static, output_grid, static
from m2a_kernels.backends.triton.segments import batch_kernel, locate, slot_count
from m2a_kernels.backends.triton.tiles import Tiles, block, blocks_in

_SIDE = 64  # the most of p, or of n, that one product covers


class _Plan(NamedTuple):
    """An output's programs for one tile of tokens are those from `begin` to `end`."""

    begin: Static
    end: Static
    m: Static
    n: Static
    m_block: Static
    n_block: Static
    rank_step: Static
    steps: tuple[tuple[Static, Static], ...]  # each source's blocks of p and q


def beside(launcher: Launcher, outputs: Sequence[Output]) -> None:
    """The sources have no weights, and those of one output agree on (m, n)."""
    if not outputs:
        return

    def build(tiles: Tiles) -> Launch:
        # More tokens share each load of B, and narrow blocks of n leave registers for them.
        widest = max((output_grid(output.sources[0])[1] for output in outputs if output.sources), default=0)
        tile = tiles.tokens * (4 if not widest else 2 if widest <= _SIDE // 2 else 1)
        plans: list[_Plan] = []
        for output in outputs:
            plans.append(_plan(output, tiles, tile, plans[-1].end.value if plans else 0))
        parts = plans[-1].end.value
        arguments = (tuple(outputs), tuple(plans), parts, tile, launcher.precision)
        updated = tuple(output.y for output in outputs if output.start is output.y)
        return Launch(beside_kernel, parts * slot_count(launcher.call, tile), arguments, options(tiles), updated)

    launcher.run("beside", build)


def _plan(output: Output, tiles: Tiles, tile: int, begin: int) -> _Plan:
    width, depth = tiles.tokens * tiles.width // tile, tiles.tokens * tiles.depth // tile
    if output.sources:
        m, n = output_grid(output.sources[0])
        n_block = block(n, _SIDE)
        m_block = block(m, min(width // n_block, 8 if 0 < m % 16 <= 8 else 32), least=8)
    else:
        m, n = 1, output.y.shape[1]
        m_block, n_block = 1, block(n, width)
    steps = []
    for source in output.sources:
        p_block = block(source.kron[0].c.rows.value, min(_SIDE, depth // 16))
        q_block = block(source.kron[0].d.rows.value, min(depth // p_block, n_block))
        steps.append((static(p_block), static(q_block)))
    rank = max((term.factor.columns.value for term in output.expansions), default=1)
    rank_step = block(rank, min(_SIDE, 8 * tiles.width // (m_block * n_block)))
    end = begin + blocks_in(m, m_block) * blocks_in(n, n_block)
    sizes = (static(size) for size in (begin, end, m, n, m_block, n_block, rank_step))
    return _Plan._make((*sizes, tuple(steps)))


@batch_kernel
def beside_kernel(
    cu_seqlens,
    seeds,
    tokens,
    samples,
    seq_len,
    outputs,
    plans,
    PARTS: tl.constexpr,
    TILE: tl.constexpr,
    PRECISION: tl.constexpr,
):
    # Neighbouring programs take the same tokens, so all but the first find them in the L2 cache.
    part = tl.program_id(0) % PARTS
    sample, first, count = locate(tl.program_id(0) // PARTS, cu_seqlens, tokens, samples, seq_len, TILE)
    for index in tl.static_range(count_of(outputs)):
        if (count > 0) & (part >= plans[index].begin) & (part < plans[index].end):
            _output_block(outputs[index], plans[index], part, seeds, sample, first, count, TILE, PRECISION)


@triton.jit
def _output_block(output, plan, part, seeds, sample, first, count, TILE: tl.constexpr, PRECISION: tl.constexpr):
    M_BLOCK: tl.constexpr = plan.m_block
    N_BLOCK: tl.constexpr = plan.n_block
    N_BLOCKS: tl.constexpr = (plan.n + N_BLOCK - 1) // N_BLOCK
    m_start = (part - plan.begin) // N_BLOCKS * M_BLOCK
    n_start = (part - plan.begin) % N_BLOCKS * N_BLOCK

    total = tl.zeros((TILE * M_BLOCK, N_BLOCK), tl.float32)
    along_m = m_start + tl.arange(0, M_BLOCK)
    along_n = n_start + tl.arange(0, N_BLOCK)
    for index in tl.static_range(count_of(output.sources)):
        total = _add_kron(
            total, output.sources[index], plan.steps[index], sample, first, count, along_m, along_n, TILE, PRECISION
        )

    # LoRA's product has a column of y in each row, and comes second so that B reuses the shared memory of x.
    flat_m = m_start + tl.arange(0, M_BLOCK * N_BLOCK) // N_BLOCK
    flat_n = n_start + tl.arange(0, M_BLOCK * N_BLOCK) % N_BLOCK
    column = flat_m * plan.n + flat_n
    live = (flat_m < plan.m) & (flat_n < plan.n)
    y = tl.trans(tl.reshape(total, (TILE, M_BLOCK * N_BLOCK)))
    for index in tl.static_range(count_of(output.expansions)):
        y = expand(y, output.expansions[index], seeds, sample, first, count, column, live, plan.rank_step, PRECISION)
    store_output(output, y, first, count, column, live, plan.m * plan.n)


@triton.jit
def _add_kron(total, source, steps, sample, first, count, along_m, along_n, TILE: tl.constexpr, PRECISION):
    P: tl.constexpr = source.kron[0].c.rows
    Q: tl.constexpr = source.kron[0].d.rows
    P_BLOCK: tl.constexpr = steps[0]
    Q_BLOCK: tl.constexpr = steps[1]
    M_BLOCK: tl.constexpr = along_m.shape[0]
    Q_BLOCKS: tl.constexpr = (Q + Q_BLOCK - 1) // Q_BLOCK
    rows = ()
    highest = tl.full((), -1, tl.int64)
    for index in tl.static_range(count_of(source.kron)):
        rows += (table_row(source.kron[index], sample),)
        highest = tl.maximum(highest, rows[index])

    token = tl.arange(0, TILE * Q_BLOCK) // Q_BLOCK
    # The result is linear in blocks of p too, so one flat loop covers X, and the terms share each load of it.
    for step in range(tl.where(highest >= 0, (P + P_BLOCK - 1) // P_BLOCK * Q_BLOCKS, 0)):
        along_p = tl.arange(0, P_BLOCK)
        if P > P_BLOCK:  # Otherwise C's block is the same at each step, and is loaded once.
            along_p += step // Q_BLOCKS * P_BLOCK
        q_start = tl.cast(step, tl.int32) % Q_BLOCKS * Q_BLOCK
        flat_q = q_start + tl.arange(0, TILE * Q_BLOCK) % Q_BLOCK
        x = tl.load(
            source.x + first * (P * Q) + ((token * (P * Q) + flat_q)[:, None] + along_p[None, :] * Q),
            ((token < count) & (flat_q < Q))[:, None] & (along_p < P)[None, :],
            0.0,
        )
        for index in tl.static_range(count_of(source.kron)):
            c = load_block(source.kron[index].c, along_p, along_m).to(x.dtype)
            d = gather_block(source.kron[index].d, rows[index], q_start + tl.arange(0, Q_BLOCK), along_n).to(x.dtype)
            t = (tl.dot(x, c, input_precision=PRECISION) * source.kron[index].scale).to(x.dtype)
            t = tl.permute(tl.reshape(t, (TILE, Q_BLOCK, M_BLOCK)), (0, 2, 1))
            total = tl.dot(tl.reshape(t, (TILE * M_BLOCK, Q_BLOCK)), d, total, input_precision=PRECISION)
    return total
