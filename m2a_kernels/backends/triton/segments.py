# mypy: allow-untyped-defs
"""Cut a batch into tiles of tokens that each lie in one sample, without the host reading `cu_seqlens`.

Tiles live in numbered *slots*. In a packed batch, sample s owns the slots from cu_seqlens[s] // TILE + s on. That
leaves room for all of its tiles and at most one empty slot, and the total depends on the shapes alone.
Boundaries are clamped, so that bad ones cannot send a kernel out of bounds.
"""

import triton
import triton.language as tl

from m2a_kernels.backends.triton.blocks import decoded
from m2a_kernels.call import Call

PROBES = tl.constexpr(128)

# Every kernel takes these arguments, and none is compiled again when they change.
batch_kernel = triton.jit(
    do_not_specialize=["tokens", "samples", "seq_len"], do_not_specialize_on_alignment=["cu_seqlens", "seeds"]
)


def slot_count(call: Call, tile: int) -> int:
    if call.cu_seqlens is None:
        return call.samples * -(-call.seq_len // tile)
    return call.x.shape[0] // tile + call.samples


@triton.jit
def segment(sample, cu_seqlens, tokens, seq_len, TILE: tl.constexpr):
    """Return a sample's first slot, its first token and its length."""
    if cu_seqlens is None:
        slot = sample * ((seq_len + (TILE - 1)) // TILE)
        start = sample * seq_len
        length = seq_len
    else:
        start = tl.minimum(tl.maximum(tl.load(cu_seqlens + sample), 0), tokens)
        length = tl.minimum(tl.maximum(tl.load(cu_seqlens + sample + 1), start), tokens) - start
        slot = start // TILE + sample
    return slot, start, length


@triton.jit
def locate(slot, cu_seqlens, tokens, samples, seq_len, TILE: tl.constexpr):
    """Return the sample of a slot, its first token (int64) and its number of tokens, which is 0 for an empty slot."""
    if cu_seqlens is None:
        sample = slot // ((seq_len + (TILE - 1)) // TILE)
    else:  # A wide search: up to 128 samples cost one trip to memory.
        sample = 0
        span = samples
        while span > 1:
            step = (span + (PROBES - 1)) // PROBES
            ahead = tl.arange(0, PROBES) * step
            first_slot = tl.load(cu_seqlens + sample + ahead, ahead < span, 0) // TILE + sample + ahead
            passed = tl.max(tl.where((ahead < span) & (first_slot <= slot), ahead, 0))
            sample += passed
            span = tl.minimum(step, span - passed)
    own_slot, start, length = segment(sample, cu_seqlens, tokens, seq_len, TILE)
    offset = tl.maximum(slot - own_slot, 0).to(tl.int64) * TILE
    return sample, start + offset, tl.minimum(tl.maximum(length - offset, 0), TILE).to(tl.int32)


@triton.jit
def token_gates(gate, token, cu_seqlens, tokens, samples, seq_len):
    """Return the gate of each token's sample, and 0 past the last token."""
    if cu_seqlens is None:
        sample = token // seq_len
    else:
        sample = tl.zeros_like(token)
        span = samples
        while span > 1:
            half = span // 2
            sample += tl.where(tl.load(cu_seqlens + sample + half) <= token, half, 0)
            span -= half
    return tl.load(gate.data + decoded(gate.skip) + sample, token < tokens, 0.0)
