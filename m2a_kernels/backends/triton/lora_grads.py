# mypy: allow-untyped-defs
"""The thin factors' gradients, dB = dyᵀ h and dAᵀ = dropout(x)ᵀ g, as float32 partial sums over tiles of tokens.

They read no factor, so a table's gradient shares a product with the others. Each tile must then lie in one sample.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
import triton
import triton.language as tl

from m2a_kernels.backends.triton.blocks import applies, below, completed, keep_mask, load_seed, place, token_rows
from m2a_kernels.backends.triton.launch import Launch, Setting
from m2a_kernels.backends.triton.operands import Joined, Matrix, PerToken, Table
from m2a_kernels.backends.triton.reduce import Partials, Sum, room_for
from m2a_kernels.backends.triton.segments import span_of, tile_count
from m2a_kernels.backends.triton.tiles import Tiles, block, blocks_in


@dataclass(frozen=True)
class LoRAGrad:
    """Each term's gradient is dropout(wide)ᵀ narrow. `grads` has them as [width, r], in the order of the terms."""

    wide: int
    joined: Joined
    grads: tuple[Matrix, ...]
    tables: tuple[Table | None, ...]


@dataclass(frozen=True)
class _Job:
    """`partials` has each term's, laid out as its gradient is, within a tile's row of `stride`."""

    wide: PerToken
    joined: Joined
    partials: tuple[Matrix, ...]
    stride: int
    columns: int
    ranks: int
    step: int
    waits: bool


def lora_grads(setting: Setting, grads: Sequence[LoRAGrad]) -> tuple[list[Launch], list[Sum]]:
    """Return the launch, and the sums that finish the gradients."""
    if not grads:
        return [], []
    # A tile's partial sums should be small beside the activations that it reads.
    tile, by_sample = setting.tiles("lora_grads").span, any(any(grad.tables) for grad in grads)
    stride = sum(room_for(target.copies * target.size) for grad in grads for target in grad.grads)
    slot = setting.workspace.reserve(torch.float32, lambda args: tile_count(args, tile, by_sample) * stride)
    sums, partials, offset = [], [], 0
    for grad in grads:
        own = []
        for target, table in zip(grad.grads, grad.tables, strict=True):
            own.append(replace(target, slot=slot, offset=offset, copy_stride=target.size))
            parts = Partials(slot, stride, offset, tile, target.copies, by_sample)
            sums.append(Sum(parts, target.slot, target.size, table))
            offset += room_for(target.copies * target.size)
        partials.append(tuple(own))

    def build(tiles: Tiles) -> Launch:
        jobs = []
        for grad, own in zip(grads, partials, strict=True):
            rank, width = grad.joined.factor.rows, grad.joined.factor.columns
            columns, ranks = block(width, tiles.width), block(rank, tiles.depth)
            waits = grad.joined.dropout is not None and setting.overlaps_products
            job = _Job(PerToken(grad.wide, width), grad.joined, own, stride, columns, ranks, tiles.tokens, waits)
            jobs.append((job, blocks_in(width, columns) * blocks_in(rank, ranks)))
        return setting.launch(lora_grads_kernel, jobs, tiles._replace(tokens=tile), by_sample=by_sample)

    return [setting.tunable(build, setting.tiles("lora_grads"))], sums


@triton.jit
def lora_grads_kernel(args, PLAN: tl.constexpr):
    tile = tl.program_id(0) // PLAN.parts
    part = tl.program_id(0) % PLAN.parts
    _, first, count = span_of(args, tile, PLAN)
    for index in tl.static_range(len(PLAN.jobs)):
        if (part >= PLAN.bounds[index]) & (part < PLAN.bounds[index + 1]):
            _partial(args, PLAN.jobs[index], part - PLAN.bounds[index], tile, first, count, PLAN.tile, PLAN.precision)


@triton.jit
def _partial(args, JOB: tl.constexpr, part, tile, first, count, TILE: tl.constexpr, PRECISION: tl.constexpr):
    JOINED: tl.constexpr = JOB.joined
    RANK_BLOCKS: tl.constexpr = (JOINED.factor.rows + JOB.ranks - 1) // JOB.ranks
    column = part // RANK_BLOCKS * JOB.columns + tl.arange(0, JOB.columns)
    rank = part % RANK_BLOCKS * JOB.ranks + tl.arange(0, JOB.ranks)
    within = below(column, JOB.wide.stride)

    total = tl.zeros((JOB.columns, JOB.ranks), tl.float32)
    if applies(args, JOINED, first, count, TILE):  # `narrow` is zero where a gate is, so this only saves work.
        seed = load_seed(args, JOINED.dropout)
        for start in range(0, tl.maximum(count, 1), JOB.step):
            token = start + tl.arange(0, JOB.step)
            live = (token < count)[:, None]
            wide = tl.load(token_rows(args, JOB.wide, first, token, column), live & within[None, :], 0.0)
            if JOINED.dropout is not None:
                keep = keep_mask(args, JOINED.dropout, seed, first + token[:, None], column[None, :])
                wide = tl.where(keep, wide, tl.zeros_like(wide))
            live &= below(rank, JOINED.factor.rows)[None, :]
            narrow = tl.load(token_rows(args, JOINED.narrow, first, token, rank), live, 0.0)
            total = tl.dot(tl.trans(wide), narrow, total, input_precision=PRECISION)
            if JOB.waits:
                total = completed(total)

    for index in tl.static_range(len(JOINED.terms)):
        _store(
            args, JOB.partials[index], total, tile.to(tl.int64) * JOB.stride, column, rank - JOINED.terms[index].begin
        )


@triton.jit
def _store(args, PARTIAL: tl.constexpr, total, row, column, rank):
    """Store the ranks of `total` that are one term's."""
    if PARTIAL.copies > 1:  # Dividing a number that may be negative takes more registers.
        rank = tl.where((rank >= 0) & (rank < PARTIAL.columns), rank, PARTIAL.columns)
    offsets, within = place(PARTIAL, column, rank)
    tl.store(
        args.memory[PARTIAL.slot] + row + offsets, total, within & ((rank >= 0) & (rank < PARTIAL.columns))[None, :]
    )
