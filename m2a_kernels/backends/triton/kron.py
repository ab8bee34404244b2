# mypy: allow-untyped-defs, disable-error-code="assignment, index"
"""The Kronecker terms, streaming: Y = start + bias + Σ s·(Cᵀ X) D forward, and the same with Cᵀ and Dᵀ for dX.

A program loads its sample's factors once, and that sample's tokens then pass them one at a time. Cᵀ X is the next
product's left operand, so it never leaves its registers. Small factors get programs of a single warp, so they need
no second token to fill a product, and a NaN stays in its own token.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import torch
import triton
import triton.language as tl

from m2a_kernels.backends.triton.blocks import accumulate, gather_block, load_block, load_token, place, table_row
from m2a_kernels.backends.triton.launch import Launch, Setting
from m2a_kernels.backends.triton.operands import KronTerm, Matrix, Output, Source
from m2a_kernels.backends.triton.segments import locate
from m2a_kernels.backends.triton.tiles import Tiles, block, blocks_in, streaming_warps

_LONGEST = 256  # the most of p, or of q, that one product covers
_FLOAT32_FACTORS = 4096  # elements
_ALWAYS_FITS = 48 * 1024  # bytes


@dataclass(frozen=True)
class _Stream:
    """A source, whose tokens are read as `x` in blocks of `p_block` × `q_block`."""

    source: Source
    x: Matrix
    p_block: int
    q_block: int

    @property
    def steps(self) -> int:
        return blocks_in(self.x.rows, self.p_block) * blocks_in(self.x.columns, self.q_block)


@dataclass(frozen=True)
class _Job:
    """An output, whose tokens are written as `y`. A program has one block of `m_block` × `n_block` of each.

    Args:
        resident: whether the factors stay on the chip. Those too large for that are loaded again for each token.
    """

    output: Output
    y: Matrix
    m_block: int
    n_block: int
    streams: tuple[_Stream, ...]
    resident: bool

    @property
    def programs(self) -> int:
        return blocks_in(self.y.rows, self.m_block) * blocks_in(self.y.columns, self.n_block)

    @property
    def factor_size(self) -> int:
        """The elements of all terms' blocks of C and D."""
        return sum(
            len(stream.source.kron) * (stream.p_block * self.m_block + stream.q_block * self.n_block)
            for stream in self.streams
        )

    @property
    def token_size(self) -> int:
        """The elements that one step loads."""
        start = self.m_block * self.n_block if self.output.start is not None else 0
        return start + sum(stream.p_block * stream.q_block for stream in self.streams)

    def warps(self, dtype: torch.dtype) -> int:
        longest = max(self.n_block, *(max(stream.p_block, stream.q_block) for stream in self.streams))
        return streaming_warps(self.m_block, longest, dtype)


def kron(setting: Setting, outputs: Sequence[Output]) -> list[Launch]:
    """The outputs have no LoRA terms, and their sources no weights.

    An output takes one more pass for each (m, n) that cannot join another, and for terms that do not fit on the chip
    together. Each pass adds to the one before.
    """
    fixed = setting.tiles("kron")
    launches: dict[tuple[int, int], list[_Job]] = {}
    for output in outputs:
        apart, joined = (list(_jobs(form, fixed, setting)) for form in (output, _on_one_grid(output)))
        for number, job in enumerate(joined if len(joined) < len(apart) else apart):
            launches.setdefault((number, job.warps(setting.dtype)), []).append(job)

    def launch(jobs: list[_Job], warps: int) -> Launch:
        work, updated = [(job, job.programs) for job in jobs], [job.output for job in jobs]
        tiles = fixed._replace(warps=warps)
        if not all(_fits(job, tiles.stages, setting) for job in jobs):
            tiles = tiles._replace(stages=min(tiles.stages, 2))
        return setting.tunable(lambda tiles: setting.launch(kron_kernel, work, tiles, updated), tiles)

    return [launch(launches[key], key[1]) for key in sorted(launches)]


def _on_one_grid(output: Output) -> Output:
    """Widen the rows that are half as long as the longest, as a narrow value projection's are in dx.

    That doubles their second product, and saves a pass over the output.
    """
    longest = max(source.kron[0].d.columns for source in output.sources)
    sources = [
        replace(source, kron=tuple(half for term in source.kron for half in term.regridded(2)))
        if 2 * source.kron[0].d.columns == longest
        else source
        for source in output.sources
    ]
    return replace(output, sources=tuple(sources))


def _jobs(output: Output, tiles: Tiles, setting: Setting) -> Iterator[_Job]:
    """Fill each pass with as many terms as stay on the chip."""
    grids: dict[tuple[int, int], list[Source]] = {}
    for source in output.sources:
        grids.setdefault(source.kron[0].shape[2:], []).append(source)
    passes: list[_Job] = []
    for (m, n), sources in grids.items():
        empty = _Job(output, Matrix(output.y, m, n, n), block(m, tiles.width), block(n, tiles.width), (), True)
        full, looped = [empty], []
        for source in sources:
            p, q, _, _ = source.kron[0].shape
            whole = _Stream(replace(source, kron=()), Matrix(source.x, p, q, q), block(p, _LONGEST), block(q, _LONGEST))
            if whole.steps > 1 or not _fits(_with_term(empty, whole, source.kron[0]), 2, setting):
                looped.append(_Stream(source, whole.x, block(p, tiles.depth), block(q, tiles.depth)))
                continue
            for term in source.kron:
                if not _fits(_with_term(full[-1], whole, term), 2, setting):
                    full.append(empty)
                full[-1] = _with_term(full[-1], whole, term)
        passes += [job for job in (*full, replace(empty, streams=tuple(looped), resident=False)) if job.streams]
    head = replace(output, sources=())
    for job in passes:
        yield replace(job, output=head)
        head = Output(output.y, output.width, start=output.y)


def _with_term(job: _Job, stream: _Stream, term: KronTerm) -> _Job:
    streams = job.streams
    if streams and streams[-1].x == stream.x:
        streams, stream = streams[:-1], streams[-1]
    grown = replace(stream, source=replace(stream.source, kron=(*stream.source.kron, term)))
    return replace(job, streams=(*streams, grown))


def _fits(job: _Job, stages: int, setting: Setting) -> bool:
    """Tell whether a job leaves a multiprocessor shared memory for a second program, and for eight warps in all."""
    if setting.dtype == torch.float32:  # Its products are unrolled, so the limit is the size of the code.
        return job.factor_size <= _FLOAT32_FACTORS
    size = job.factor_size + stages * job.token_size + job.m_block * job.n_block
    return 2 * size <= max(setting.chip.shared_limit * job.warps(setting.dtype) // 8, _ALWAYS_FITS)


@triton.jit
def kron_kernel(args, PLAN: tl.constexpr):
    part = tl.program_id(0) % PLAN.parts
    sample, first, count = locate(args, tl.program_id(0) // PLAN.parts, PLAN.boundaries, PLAN.tile)
    for index in tl.static_range(len(PLAN.jobs)):
        if (count > 0) & (part >= PLAN.bounds[index]) & (part < PLAN.bounds[index + 1]):
            _stream(
                args, PLAN.jobs[index], part - PLAN.bounds[index], sample, first, count, PLAN.stages, PLAN.precision
            )


@triton.jit
def _stream(args, JOB: tl.constexpr, part, sample, first, count, STAGES: tl.constexpr, PRECISION: tl.constexpr):
    OUTPUT: tl.constexpr = JOB.output
    N_BLOCKS: tl.constexpr = (JOB.y.columns + JOB.n_block - 1) // JOB.n_block
    along_m = part // N_BLOCKS * JOB.m_block + tl.arange(0, JOB.m_block)
    along_n = part % N_BLOCKS * JOB.n_block + tl.arange(0, JOB.n_block)
    offsets, within = place(JOB.y, along_m, along_n)
    y = args.memory[OUTPUT.y]

    rows, factors = (), ()
    for index in tl.static_range(len(JOB.streams)):
        rows += (_rows(args, JOB.streams[index], sample),)
        if JOB.resident:
            factors += (_factors(args, JOB.streams[index], rows[index], 0, along_m, along_n),)
    bias = tl.zeros((JOB.m_block, JOB.n_block), tl.float32)
    if OUTPUT.bias is not None:
        bias = tl.load(args.memory[OUTPUT.bias] + offsets, within, 0.0).to(tl.float32)

    # `ptxas` serialises the products of a loop that, as far as it can tell, may not run at all.
    for step in tl.range(0, tl.maximum(count, 1), num_stages=STAGES):
        token = first + step
        total = bias
        if OUTPUT.start is not None:
            total += tl.load(args.memory[OUTPUT.start] + token * OUTPUT.width + offsets, within, 0.0).to(tl.float32)
        for index in tl.static_range(len(JOB.streams)):
            if JOB.resident:
                total = _add_block(args, JOB.streams[index], total, rows[index], factors[index], token, 0, PRECISION)
            else:  # The result is linear in blocks of p and of q alike.
                for piece in range(JOB.streams[index].steps):
                    own = _factors(args, JOB.streams[index], rows[index], piece, along_m, along_n)
                    total = _add_block(args, JOB.streams[index], total, rows[index], own, token, piece, PRECISION)
        tl.store(y + token * OUTPUT.width + offsets, total.to(y.dtype.element_ty), within)


@triton.jit
def _rows(args, STREAM: tl.constexpr, sample):
    rows = ()
    for index in tl.static_range(len(STREAM.source.kron)):
        rows += (table_row(args, STREAM.source.kron[index].table, sample),)
    return rows


@triton.jit
def _along(STREAM: tl.constexpr, block):
    """Return the rows and the columns of one block of X."""
    Q_BLOCKS: tl.constexpr = (STREAM.x.columns + STREAM.q_block - 1) // STREAM.q_block
    along_p = block // Q_BLOCKS * STREAM.p_block + tl.arange(0, STREAM.p_block)
    return along_p, block % Q_BLOCKS * STREAM.q_block + tl.arange(0, STREAM.q_block)


@triton.jit
def _factors(args, STREAM: tl.constexpr, rows, block, along_m, along_n):
    """Return each term's Cᵀ and D for one block of X, in x's dtype."""
    DTYPE: tl.constexpr = args.memory[STREAM.x.slot].dtype.element_ty
    along_p, along_q = _along(STREAM, block)
    factors = ()
    for index in tl.static_range(len(STREAM.source.kron)):
        c = load_block(args, STREAM.source.kron[index].c.T, along_m, along_p)
        d = gather_block(args, STREAM.source.kron[index], rows[index], along_q, along_n)
        factors += (c.to(DTYPE), d.to(DTYPE))
    return factors


@triton.jit
def _add_block(args, STREAM: tl.constexpr, total, rows, factors, token, block, PRECISION: tl.constexpr):
    known = rows[0] >= 0
    for index in tl.static_range(1, len(STREAM.source.kron)):
        known |= rows[index] >= 0
    along_p, along_q = _along(STREAM, block)
    x = load_token(args, STREAM.x, token, known, along_p, along_q)
    for index in tl.static_range(len(STREAM.source.kron)):
        t = tl.dot(factors[2 * index], x, input_precision=PRECISION) * args.scales[STREAM.source.kron[index].scale]
        total = accumulate(total, t.to(x.dtype), factors[2 * index + 1], PRECISION)
    return total
