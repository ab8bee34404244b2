# mypy: allow-untyped-defs, disable-error-code="assignment, index"
"""The Kronecker factors' gradients, streaming, as float32 partial sums over tiles of a sample's tokens.

Both are sums over tokens of (L F) R, with L F as the second product's left operand, so that it stays in its registers:

    dC = s·Σ (X D) dYᵀ        dD = s·Σ (Xᵀ C) dY

They take separate programs. In one, X and dY would each be needed in two layouts, and Triton would not load them ahead.
The sums are linear in blocks of all four sides, so factors too large for one program are split, into more partial sums.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from math import prod

import torch
import triton
import triton.language as tl

from m2a_kernels.backends.triton.blocks import accumulate, gather_block, load_block, load_token, table_row
from m2a_kernels.backends.triton.launch import Launch, Setting
from m2a_kernels.backends.triton.operands import KronTerm, Matrix
from m2a_kernels.backends.triton.reduce import Partials, Sum, room_for
from m2a_kernels.backends.triton.segments import locate, tile_count
from m2a_kernels.backends.triton.tiles import Tiles, block, blocks_in, streaming_warps

_TOGETHER = 2  # terms that share a program's loads: four sums would not fit in its registers


@dataclass(frozen=True)
class KronGrad:
    """A term, and the slots of its gradients; None for one that is not wanted."""

    term: KronTerm
    dc: int | None
    dd: int | None


@dataclass(frozen=True)
class _Job:
    """dC or dD of some terms. `blocks` and `counts` are for L's rows, F's rows, F's columns and R's columns."""

    of_c: bool
    left: Matrix
    right: Matrix
    blocks: tuple[int, ...]
    counts: tuple[int, ...]
    terms: tuple[KronTerm, ...]
    partials: tuple[Partials, ...]


def kron_grads(setting: Setting, x: int, dy: int, grads: Sequence[KronGrad]) -> tuple[Launch, list[Sum]]:
    """Return the launch for one projection's terms of one shape, and the sums that finish their gradients."""
    p, q, m, n = grads[0].term.shape
    tiles = setting.tiles("kron_grads")
    sides = {True: (p, q, n, m), False: (q, p, m, n)}
    blocks = {of_c: _blocks(own, tiles) for of_c, own in sides.items()}
    counts = {of_c: tuple(map(blocks_in, own, blocks[of_c])) for of_c, own in sides.items()}
    copies = {of_c: own[1] * own[2] for of_c, own in counts.items()}
    sizes = {True: p * m, False: q * n}
    wanted = {
        True: [(grad.term, grad.dc) for grad in grads if grad.dc is not None],
        False: [(grad.term, grad.dd) for grad in grads if grad.dd is not None],
    }
    # With the default factors, a term's partial sums are a sixteenth of the bytes read. Longer tiles keep it so.
    excess = sum(copies[of_c] * sizes[of_c] for of_c in sides) // (p * q + m * n)
    tile = min(tiles.tokens * max(excess, 1), 4096)
    stride = sum(len(wanted[of_c]) * room_for(copies[of_c] * sizes[of_c]) for of_c in sides)
    slot = setting.workspace.reserve(torch.float32, lambda args: tile_count(args, tile) * stride)

    jobs, sums, offset = [], [], 0
    xs, dys = Matrix(x, p, q, q), Matrix(dy, m, n, n)
    for of_c, operands in ((True, (xs, dys.T)), (False, (xs.T, dys))):
        for start in range(0, len(wanted[of_c]), _TOGETHER):
            taken, partials = wanted[of_c][start : start + _TOGETHER], []
            for term, grad in taken:
                partials.append(Partials(slot, stride, offset, tile, copies[of_c], by_sample=True))
                sums.append(Sum(partials[-1], grad, sizes[of_c], None if of_c else term.table))
                offset += room_for(copies[of_c] * sizes[of_c])
            job = _Job(of_c, *operands, blocks[of_c], counts[of_c], tuple(term for term, _ in taken), tuple(partials))
            jobs.append((job, prod(job.counts)))

    warps = streaming_warps(min(blocks[True][:2]), max(*blocks[True], *blocks[False]), setting.dtype)
    tiles = tiles._replace(tokens=tile, warps=warps)
    return setting.tunable(lambda tiles: setting.launch(kron_grads_kernel, jobs, tiles), tiles), sums


def _blocks(sides: tuple[int, ...], tiles: Tiles) -> tuple[int, ...]:
    """Beside small sides, the one that L F sums over may be long, as p is for a narrow value projection."""
    down, inner, outer, across = (block(side, tiles.width) for side in sides)
    if max(down, outer, across) <= tiles.width // 2:
        inner = block(sides[1], tiles.depth)
    return down, inner, outer, across


@triton.jit
def kron_grads_kernel(args, PLAN: tl.constexpr):
    tile = tl.program_id(0) // PLAN.parts
    part = tl.program_id(0) % PLAN.parts
    sample, first, count = locate(args, tile, PLAN.boundaries, PLAN.tile)
    for index in tl.static_range(len(PLAN.jobs)):
        if (part >= PLAN.bounds[index]) & (part < PLAN.bounds[index + 1]):
            _partial(args, PLAN.jobs[index], part - PLAN.bounds[index], tile, sample, first, count, PLAN.precision)


@triton.jit
def _partial(args, JOB: tl.constexpr, part, tile, sample, first, count, PRECISION: tl.constexpr):
    COPIES: tl.constexpr = JOB.counts[1] * JOB.counts[2]
    DTYPE: tl.constexpr = args.memory[JOB.left.slot].dtype.element_ty
    copy = part % COPIES
    down = part // COPIES % JOB.counts[0] * JOB.blocks[0] + tl.arange(0, JOB.blocks[0])
    inner = copy % JOB.counts[1] * JOB.blocks[1] + tl.arange(0, JOB.blocks[1])
    outer = copy // JOB.counts[1] * JOB.blocks[2] + tl.arange(0, JOB.blocks[2])
    across = part // (COPIES * JOB.counts[0]) * JOB.blocks[3] + tl.arange(0, JOB.blocks[3])

    rows, factors, totals = (), (), ()
    highest = tl.full((), -1, tl.int64)
    for index in tl.static_range(len(JOB.terms)):
        rows += (table_row(args, JOB.terms[index].table, sample),)
        highest = tl.maximum(highest, rows[index])
        if JOB.of_c:
            factors += (gather_block(args, JOB.terms[index], rows[index], inner, outer).to(DTYPE),)
        else:
            factors += (load_block(args, JOB.terms[index].c, inner, outer).to(DTYPE),)
        totals += (tl.zeros((JOB.blocks[0], JOB.blocks[3]), tl.float32),)

    # `ptxas` serialises the products of a loop that may not run at all. So it runs once, on nothing, for an idle tile.
    count = tl.where(highest >= 0, count, 0)
    for step in range(tl.maximum(count, 1)):
        left = load_token(args, JOB.left, first + step, count > 0, down, inner)
        right = load_token(args, JOB.right, first + step, count > 0, outer, across)
        updated = ()
        for index in tl.static_range(len(JOB.terms)):
            product = tl.dot(left, factors[index], input_precision=PRECISION)
            updated += (accumulate(totals[index], product.to(DTYPE), right, PRECISION),)
        totals = updated

    # Idle tiles store zeros too, so that dC is a plain sum over all of them.
    offsets = (
        copy.to(tl.int64) * (JOB.left.rows * JOB.right.columns) + down[:, None] * JOB.right.columns + across[None, :]
    )
    within = (down < JOB.left.rows)[:, None] & (across < JOB.right.columns)[None, :]
    for index in tl.static_range(len(JOB.terms)):
        row = tile.to(tl.int64) * JOB.partials[index].stride + JOB.partials[index].offset
        total = tl.where((rows[index] >= 0) & (count > 0), totals[index] * args.scales[JOB.terms[index].scale], 0.0)
        tl.store(args.memory[JOB.partials[index].slot] + row + offsets, total, within)
