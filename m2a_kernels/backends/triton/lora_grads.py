# mypy: allow-untyped-defs
"""LoRA's factor gradients, dB = dyᵀ h and dAᵀ = dropout(x)ᵀ g, as float32 partial sums over chunks of tokens."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from m2a_kernels.backends.triton.blocks import keep_mask
from m2a_kernels.backends.triton.launch import Launch, Launcher, options
from m2a_kernels.backends.triton.old_triton import count_of
from m2a_kernels.backends.triton.operands import Dropout, Matrix, PerSample, Static, Thin, static
from m2a_kernels.backends.triton.reduce import Sum
from m2a_kernels.backends.triton.segments import batch_kernel, token_gates
from m2a_kernels.backends.triton.tiles import Tiles, block, blocks_in


class LoRAGrad(NamedTuple):
    """grad = dropout(wide)ᵀ thin, for a gradient of [width, r]."""

    wide: Tensor
    thin: Thin
    grad: Matrix
    gate: PerSample | None
    dropout: Dropout | None


class _Plan(NamedTuple):
    """A gradient's programs for one chunk are those from `begin` to `end`."""

    begin: Static
    end: Static
    columns: Static
    ranks: Static


def lora_grads(launcher: Launcher, grads: Sequence[LoRAGrad]) -> list[Sum]:
    """Return the sums that finish the gradients."""
    if not grads:
        return []
    # A chunk's partial sums should be small beside the activations that it reads.
    chunk = 512 if max(grad.grad.columns.value for grad in grads) <= 32 else 1024
    chunks = blocks_in(launcher.call.x.shape[0], chunk)
    sums = [
        Sum(grad.wide.new_empty(chunks, grad.grad.data.numel(), dtype=torch.float32), grad.grad.data, tall=False)
        for grad in grads
    ]
    jobs = tuple(
        grad._replace(grad=Matrix(total.partials, *grad.grad[1:])) for grad, total in zip(grads, sums, strict=True)
    )

    def build(tiles: Tiles) -> Launch:
        plans, end = [], 0
        for grad in grads:
            width, rank = grad.grad.rows.value, grad.grad.columns.value
            columns, ranks = block(width, tiles.width), block(rank, tiles.depth)
            begin, end = end, end + blocks_in(width, columns) * blocks_in(rank, ranks)
            plans.append(_Plan(static(begin), static(end), static(columns), static(ranks)))
        arguments = (jobs, tuple(plans), end, chunk, tiles.tokens, launcher.precision)
        return Launch(lora_grads_kernel, end * chunks, arguments, options(tiles))

    launcher.run("lora_grads", build)
    return sums


@batch_kernel
def lora_grads_kernel(
    cu_seqlens,
    seeds,
    tokens,
    samples,
    seq_len,
    jobs,
    plans,
    PARTS: tl.constexpr,
    CHUNK: tl.constexpr,
    STEP: tl.constexpr,
    PRECISION: tl.constexpr,
):
    chunk = tl.program_id(0) // PARTS
    part = tl.program_id(0) % PARTS
    for index in tl.static_range(count_of(jobs)):
        if (part >= plans[index].begin) & (part < plans[index].end):
            count = tl.minimum(tokens - chunk * CHUNK, CHUNK)
            if jobs[index].gate is not None:  # `thin` is zero where the gate is, so only whole chunks need skipping.
                token = chunk * CHUNK + tl.arange(0, CHUNK)
                gate = token_gates(jobs[index].gate, token, cu_seqlens, tokens, samples, seq_len)
                count = tl.max(tl.where(gate != 0, count, 0))
            _partial(jobs[index], plans[index], part, seeds, chunk.to(tl.int64), count, CHUNK, STEP, PRECISION)


@triton.jit
def _partial(job, plan, part, seeds, chunk, count, CHUNK: tl.constexpr, STEP: tl.constexpr, PRECISION: tl.constexpr):
    WIDTH: tl.constexpr = job.grad.rows
    RANK: tl.constexpr = job.grad.columns
    RANK_BLOCKS: tl.constexpr = (RANK + plan.ranks - 1) // plan.ranks
    column = (part - plan.begin) // RANK_BLOCKS * plan.columns + tl.arange(0, plan.columns)
    rank = (part - plan.begin) % RANK_BLOCKS * plan.ranks + tl.arange(0, plan.ranks)
    first = chunk * CHUNK

    total = tl.zeros((plan.columns, plan.ranks), tl.float32)
    for start in range(0, count, STEP):
        token = start + tl.arange(0, STEP)
        wide = tl.load(
            job.wide + first * WIDTH + (token[None, :] * WIDTH + column[:, None]),
            (token < count)[None, :] & (column < WIDTH)[:, None],
            0.0,
        )
        thin = tl.load(
            job.thin.data
            + first * job.thin.stride
            + job.thin.offset
            + (token[:, None] * job.thin.stride + rank[None, :]),
            (token < count)[:, None] & (rank < RANK)[None, :],
            0.0,
        )
        if job.dropout is not None:
            keep = keep_mask(seeds, job.dropout, first + token[None, :], column[:, None])
            wide = tl.where(keep, wide, tl.zeros_like(wide))
        total = tl.dot(wide, thin, total, input_precision=PRECISION)

    offsets = column[:, None] * job.grad.row_stride + rank[None, :] * job.grad.column_stride
    tl.store(
        job.grad.data + chunk * (WIDTH * RANK) + offsets, total, (column < WIDTH)[:, None] & (rank < RANK)[None, :]
    )
