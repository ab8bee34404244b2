# mypy: allow-untyped-defs
"""The Kronecker factors' gradients, as float32 partial sums over chunks of a sample's tokens.

For each token, U = s·dY Dᵀ and Tᵀ = Xᵀ C, then dCᵀ += U Xᵀ and dD += Tᵀ dY. In that order each intermediate is the next
product's left operand, and never leaves its registers. The formulas are linear in blocks of p, q, m and n alike, so
factors too large for one program are split along all four, at the price of more partial sums.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from m2a_kernels.backends.triton.blocks import gather_block, load_block, table_row
from m2a_kernels.backends.triton.launch import Launch, Launcher, options
from m2a_kernels.backends.triton.old_triton import count_of
from m2a_kernels.backends.triton.operands import KronTerm, Static, static
from m2a_kernels.backends.triton.reduce import Sum, SumById
from m2a_kernels.backends.triton.segments import batch_kernel, locate, slot_count
from m2a_kernels.backends.triton.tiles import SHARED_OPERANDS, Tiles, block, blocks_in

# The least tokens in a chunk. With the default factors, its partial sums are a sixteenth of the bytes that it reads.
_CHUNK = 32


class KronGrad(NamedTuple):
    term: KronTerm
    x: Tensor
    dy: Tensor
    dc: Tensor | None
    dd: Tensor | None


class _Plan(NamedTuple):
    """A term's programs for one chunk are those from `begin` to `end`. The tuples are in the order p, q, m, n."""

    begin: Static
    end: Static
    blocks: tuple[Static, ...]
    counts: tuple[Static, ...]


def kron_grads(launcher: Launcher, grads: Sequence[KronGrad]) -> tuple[list[Sum], list[SumById]]:
    """Return the sums that finish dC and dD."""
    if not grads:
        return [], []
    call, side = launcher.call, launcher.fixed("kron_grads").width
    if launcher.chip.arch not in SHARED_OPERANDS:
        grads = [part for grad in grads for part in _halves(grad, side)]
    plans, row_shapes, end, chunk, largest = [], [], 0, _CHUNK, 0
    for grad in grads:
        c, d = grad.term.c, grad.term.d
        p, q, m, n = sizes = (c.rows.value, d.rows.value, c.columns.value, d.columns.value)
        blocks = [block(size, side) for size in sizes]
        ps, qs, ms, ns = counts = [blocks_in(size, step) for size, step in zip(sizes, blocks, strict=True)]
        begin, end = end, end + ps * qs * ms * ns
        plans.append(_Plan(static(begin), static(end), tuple(map(static, blocks)), tuple(map(static, counts))))
        row_shapes.append((qs * ns, p * m, ps * ms, q * n))
        excess = (qs * ns * p * m + ps * ms * q * n) // (p * q + m * n)
        chunk, largest = max(chunk, block(_CHUNK * excess, 4096)), max(largest, *blocks)

    slots = slot_count(call, chunk)
    jobs, sums, sums_by_id = [], [], []
    for grad, (c_copies, c_size, d_copies, d_size) in zip(grads, row_shapes, strict=True):
        dc = dd = None
        if grad.dc is not None:
            dc = call.x.new_empty(slots * c_copies, c_size, dtype=torch.float32)
            sums.append(Sum(dc, grad.dc, tall=True))
        if grad.dd is not None:
            dd = call.x.new_empty(slots * d_copies, d_size, dtype=torch.float32)
            sums_by_id.append(SumById(dd, grad.dd, grad.term.ids, chunk, d_copies))
        jobs.append(KronGrad(grad.term, grad.x, grad.dy, dc, dd))

    def build(tiles: Tiles) -> Launch:
        if largest <= side // 2:  # A warp takes 16 rows of a product.
            tiles = tiles._replace(warps=tiles.warps // 2)
        arguments = (tuple(jobs), tuple(plans), end, chunk, launcher.precision)
        return Launch(kron_grads_kernel, end * slots, arguments, options(tiles))

    launcher.run("kron_grads", build)
    return sums, sums_by_id


def _halves(grad: KronGrad, side: int) -> list[KronGrad]:
    """With operands in registers, full blocks of both dC and dD would spill, so each gets its own programs."""
    c, d = grad.term.c, grad.term.d
    large = max(c.rows.value, c.columns.value, d.rows.value, d.columns.value) > side // 2
    if large and grad.dc is not None and grad.dd is not None:
        return [grad._replace(dd=None), grad._replace(dc=None)]
    return [grad]


@batch_kernel
def kron_grads_kernel(
    cu_seqlens,
    seeds,
    tokens,
    samples,
    seq_len,
    jobs,
    plans,
    PARTS: tl.constexpr,
    CHUNK: tl.constexpr,
    PRECISION: tl.constexpr,
):
    # Neighbouring programs take the same tokens, so all but the first find them in the L2 cache.
    slot = tl.program_id(0) // PARTS
    part = tl.program_id(0) % PARTS
    sample, first, count = locate(slot, cu_seqlens, tokens, samples, seq_len, CHUNK)
    for index in tl.static_range(count_of(jobs)):
        if (part >= plans[index].begin) & (part < plans[index].end):
            _partial(jobs[index], plans[index], part, slot.to(tl.int64), sample, first, count, PRECISION)


@triton.jit
def _partial(job, plan, part, slot, sample, first, count, PRECISION: tl.constexpr):
    P: tl.constexpr = job.term.c.rows
    Q: tl.constexpr = job.term.d.rows
    M: tl.constexpr = job.term.c.columns
    N: tl.constexpr = job.term.d.columns
    part -= plan.begin
    p_block = part % plan.counts[0]
    q_block = part // plan.counts[0] % plan.counts[1]
    m_block = part // (plan.counts[0] * plan.counts[1]) % plan.counts[2]
    n_block = part // (plan.counts[0] * plan.counts[1] * plan.counts[2]) % plan.counts[3]
    along_p = p_block * plan.blocks[0] + tl.arange(0, plan.blocks[0])
    along_q = q_block * plan.blocks[1] + tl.arange(0, plan.blocks[1])
    along_m = m_block * plan.blocks[2] + tl.arange(0, plan.blocks[2])
    along_n = n_block * plan.blocks[3] + tl.arange(0, plan.blocks[3])

    row = table_row(job.term, sample)
    c = load_block(job.term.c, along_p, along_m).to(job.x.dtype.element_ty)
    d = gather_block(job.term.d, row, along_q, along_n).to(job.x.dtype.element_ty)
    xs = job.x + first * (P * Q) + (along_p[:, None] * Q + along_q[None, :])
    dys = job.dy + first * (M * N) + (along_m[:, None] * N + along_n[None, :])
    x_mask = (along_p < P)[:, None] & (along_q < Q)[None, :]
    dy_mask = (along_m < M)[:, None] & (along_n < N)[None, :]
    dc = tl.zeros((plan.blocks[2], plan.blocks[0]), tl.float32)
    dd = tl.zeros((plan.blocks[1], plan.blocks[3]), tl.float32)
    for _ in range(tl.where(row >= 0, count, 0)):
        x = tl.load(xs, x_mask, 0.0)
        dy = tl.load(dys, dy_mask, 0.0)
        if job.dc is not None:
            u = (tl.dot(dy, tl.trans(d), input_precision=PRECISION) * job.term.scale).to(x.dtype)
            dc = tl.dot(u, tl.trans(x), dc, input_precision=PRECISION)
        if job.dd is not None:
            t = tl.dot(tl.trans(x), c, input_precision=PRECISION).to(x.dtype)
            dd = tl.dot(t, dy, dd, input_precision=PRECISION)
        xs += P * Q
        dys += M * N

    # Empty slots store zeros too, so that dC is a plain sum over all of them.
    if job.dc is not None:
        copy = (slot * plan.counts[1] + q_block) * plan.counts[3] + n_block
        offsets = along_p[None, :] * M + along_m[:, None]
        tl.store(job.dc + copy * (P * M) + offsets, dc, (along_p < P)[None, :] & (along_m < M)[:, None])
    if job.dd is not None:
        copy = (slot * plan.counts[0] + p_block) * plan.counts[2] + m_block
        mask = (along_q < Q)[:, None] & (along_n < N)[None, :]
        tl.store(job.dd + copy * (Q * N) + (along_q[:, None] * N + along_n[None, :]), dd * job.term.scale, mask)
