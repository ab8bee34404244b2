# mypy: allow-untyped-defs
"""Cut a batch into tiles of tokens that each lie in one sample, without the host reading `cu_seqlens`.

Tiles are numbered. In a packed batch, sample s owns the numbers from cu_seqlens[s] // TILE + s on. That leaves room
for all of its tiles and at most one empty tile, and the total depends on the shapes alone.
Boundaries are clamped, so that bad ones cannot send a kernel out of bounds.
"""

import triton
import triton.language as tl

from m2a_kernels.backends.triton.operands import Arguments

PROBES = tl.constexpr(128)


def tile_count(batch: Arguments, tile: int, by_sample: bool = True) -> int:
    if not by_sample:
        return -(-batch.tokens // tile)
    if batch.seq_len:
        return batch.samples * -(-batch.seq_len // tile)
    return batch.tokens // tile + batch.samples


@triton.jit
def segment(args, sample, BOUNDARIES: tl.constexpr, TILE: tl.constexpr):
    """Return a sample's first tile, its first token and its length."""
    if BOUNDARIES is None:
        tile = sample * ((args.seq_len + (TILE - 1)) // TILE)
        start = sample * args.seq_len
        length = args.seq_len
    else:
        start = tl.minimum(tl.maximum(tl.load(args.memory[BOUNDARIES] + sample), 0), args.tokens)
        length = tl.minimum(tl.maximum(tl.load(args.memory[BOUNDARIES] + sample + 1), start), args.tokens) - start
        tile = start // TILE + sample
    return tile, start, length


@triton.jit
def locate(args, tile, BOUNDARIES: tl.constexpr, TILE: tl.constexpr):
    """Return the sample of a tile, its first token (int64) and its number of tokens, which may be 0."""
    if BOUNDARIES is None:
        sample = tile // ((args.seq_len + (TILE - 1)) // TILE)
    else:  # A wide search: up to 128 samples cost one trip to memory.
        sample = 0
        span = args.samples
        while span > 1:
            step = (span + (PROBES - 1)) // PROBES
            ahead = tl.arange(0, PROBES) * step
            first_tile = tl.load(args.memory[BOUNDARIES] + sample + ahead, ahead < span, 0) // TILE + sample + ahead
            passed = tl.max(tl.where((ahead < span) & (first_tile <= tile), ahead, 0))
            sample += passed
            span = tl.minimum(step, span - passed)
    own_tile, start, length = segment(args, sample, BOUNDARIES, TILE)
    offset = tl.maximum(tile - own_tile, 0).to(tl.int64) * TILE
    return sample, start + offset, tl.minimum(tl.maximum(length - offset, 0), TILE).to(tl.int32)


@triton.jit
def sample_of(args, token, BOUNDARIES: tl.constexpr):
    if BOUNDARIES is None:
        sample = token // args.seq_len
    else:
        sample = tl.zeros_like(token)
        span = args.samples
        while span > 1:
            half = span // 2
            sample += tl.where(tl.load(args.memory[BOUNDARIES] + sample + half) <= token, half, 0)
            span -= half
    return sample


@triton.jit
def span_of(args, tile, PLAN: tl.constexpr):
    """Return what `locate` does. Tiles that take no notice of samples are all given the first."""
    if PLAN.by_sample:
        sample, first, count = locate(args, tile, PLAN.boundaries, PLAN.tile)
    else:
        sample, first, count = 0, tile.to(tl.int64) * PLAN.tile, tl.minimum(args.tokens - tile * PLAN.tile, PLAN.tile)
    return sample, first, count
