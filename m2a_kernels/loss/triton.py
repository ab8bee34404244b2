"""`fold` as a Triton kernel. A program holds one token's row of the tile in registers, so the tile is read once."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from m2a_kernels.loss.fold import Running
from m2a_kernels.loss.head import Head

WIDTH_BLOCK = 1024


@triton.jit(do_not_specialize=["targets", "own", "first"])
def fold_row(  # type: ignore[no-untyped-def]
    tile, targets, top, total, own, pull, last, words, width, first, scale, cap,
    CAPPED: tl.constexpr, WORDS: tl.constexpr, WIDTH: tl.constexpr,
):  # fmt: skip
    token, word = tl.program_id(0).to(tl.int64), tl.arange(0, WORDS)
    row, target = tile + token * words + word, tl.load(targets + token) - first
    z = tl.load(row, mask=word < words, other=0.0).to(tl.float32)
    tl.store(own + token, tl.sum(tl.where(word == target, z, 0.0)), mask=(target >= 0) & (target < words))
    logits = z * tl.cast(scale, tl.float32)
    if CAPPED:  # Not the hardware's tanh, whose error of 5e-4 the cap would multiply.
        squashed = 2 / (1 + tl.exp(-2 * logits)) - 1
        logits = squashed * tl.cast(cap, tl.float32)
    logits = tl.where((word < words) & (word != target), logits, -float("inf"))
    before, total_before = tl.load(top + token), tl.load(total + token)
    higher = tl.maximum(before, tl.max(logits))
    e, shrink = tl.exp(logits - higher), tl.exp(before - higher)
    tl.debug_barrier()  # Every thread has read what one is about to overwrite.
    tl.store(top + token, higher)
    tl.store(total + token, total_before * shrink + tl.sum(e))
    if CAPPED:
        e *= 1 - squashed * squashed
    tl.store(row, e.to(tile.dtype.element_ty), mask=word < words)
    for start in range(0, width, WIDTH):
        column = start + tl.arange(0, WIDTH)
        place, inside = token * width + column, column < width
        so_far = tl.load(pull + place, mask=inside) + tl.load(last + place, mask=inside).to(tl.float32)
        tl.store(pull + place, so_far * shrink, mask=inside)


def fold(tile: Tensor, first: int, head: Head, running: Running) -> None:
    tokens, words = tile.shape
    block = max(WIDTH_BLOCK, triton.next_power_of_2(words))
    sizes = words, running.pull.shape[1], first, float(head.scale), float(head.cap or 0)
    with torch.cuda.device(tile.device if tile.is_cuda else -1):
        fold_row[(tokens,)](tile, *running, *sizes, head.cap is not None, block, WIDTH_BLOCK, num_warps=8)
