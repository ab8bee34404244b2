# mypy: allow-untyped-defs
"""Add up every factor's partial sums in one launch, in a fixed order. Each element has one writer, and no atomics."""

from collections.abc import Sequence
from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from m2a_kernels.backends.triton.blocks import decoded
from m2a_kernels.backends.triton.launch import Launch, Launcher
from m2a_kernels.backends.triton.old_triton import count_of
from m2a_kernels.backends.triton.operands import PerSample, Static, static, varying
from m2a_kernels.backends.triton.segments import batch_kernel, segment
from m2a_kernels.backends.triton.tiles import block, blocks_in

ELEMENTS = tl.constexpr(2048)  # that a program loads in one step
SCANNED = tl.constexpr(512)  # ids that it compares in one step


class Sum(NamedTuple):
    """grad = the sum of the rows of `partials`. A `tall` one has hundreds of rows, and gets narrower programs."""

    partials: Tensor
    grad: Tensor
    tall: bool


class SumById(NamedTuple):
    """grad[id] = the sum of the rows of that id's samples. Each slot of `chunk` tokens has `copies` rows."""

    partials: Tensor
    grad: Tensor
    ids: PerSample
    chunk: int
    copies: int


class _Job(NamedTuple):
    """`rows` counts the partial sums, or with `ids` the table's rows."""

    partials: Tensor
    grad: Tensor
    rows: int
    size: Static
    columns: Static
    ids: PerSample | None = None
    chunk: Static | None = None
    copies: Static | None = None


def reduce(launcher: Launcher, sums: Sequence[Sum], sums_by_id: Sequence[SumById]) -> None:
    jobs, programs = [], 0
    for partials, grad, tall in sums:
        rows, size = partials.shape
        columns = block(size, 32 if tall else 512)
        jobs.append(_Job(partials, grad, varying(rows), static(size), static(columns)))
        programs += blocks_in(size, columns)
    for partials, grad, ids, chunk, copies in sums_by_id:
        rows, size = grad.shape[0], partials.shape[1]
        columns = block(size, 512)
        jobs.append(
            _Job(partials, grad, varying(rows), static(size), static(columns), ids, static(chunk), static(copies))
        )
        programs += rows * blocks_in(size, columns)
    if jobs:
        # Left to itself, ptxas spills a few registers to fit one more program on a multiprocessor.
        options = {"maxnreg": 128} if launcher.chip.vendor == "cuda" else {}
        launcher.start(Launch(reduce_kernel, programs, (tuple(jobs),), options))


@batch_kernel
def reduce_kernel(cu_seqlens, seeds, tokens, samples, seq_len, jobs):
    program = tl.program_id(0)
    for index in tl.static_range(count_of(jobs)):
        program = _run_or_pass(jobs[index], program, cu_seqlens, tokens, samples, seq_len)


@triton.jit
def _run_or_pass(job, program, cu_seqlens, tokens, samples, seq_len):
    """Do this program's share of the job if it has one, and return its number among the later jobs' programs."""
    BLOCKS: tl.constexpr = (job.size + job.columns - 1) // job.columns
    programs = BLOCKS if job.ids is None else decoded(job.rows).to(tl.int32) * BLOCKS
    if (program >= 0) & (program < programs):
        row = (program // BLOCKS).to(tl.int64)
        column = program % BLOCKS * job.columns + tl.arange(0, job.columns)
        total = tl.zeros((ELEMENTS // job.columns, job.columns), tl.float32)
        if job.ids is None:
            total = _add_rows(total, job, job.partials, decoded(job.rows), column)
        else:
            for start in range(0, samples, SCANNED):
                candidate = start + tl.arange(0, SCANNED)
                found = tl.load(job.ids.data + decoded(job.ids.skip) + candidate, candidate < samples, -1) == row
                sample = -1
                for _ in range(tl.sum(found.to(tl.int32))):
                    sample = tl.min(tl.where(found & (candidate > sample), candidate, samples))
                    slot, _start, length = segment(sample, cu_seqlens, tokens, seq_len, job.chunk)
                    partials = job.partials + slot.to(tl.int64) * job.copies * job.size
                    total = _add_rows(
                        total, job, partials, (length + (job.chunk - 1)) // job.chunk * job.copies, column
                    )
        tl.store(job.grad + row * job.size + column, tl.sum(total, 0).to(job.grad.dtype.element_ty), column < job.size)
    return program - programs


@triton.jit
def _add_rows(total, job, partials, rows, column):
    for start in range(0, rows, total.shape[0]):
        row = start + tl.arange(0, total.shape[0])
        mask = (row < rows)[:, None] & (column < job.size)[None, :]
        total += tl.load(partials + row[:, None].to(tl.int64) * job.size + column[None, :], mask, 0.0)
    return total
