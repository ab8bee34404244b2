"""Run a planned pass: fill in pointers, and launch. This is the Python that every call pays for.

Launches do not call Triton's Python launch hooks. PyTorch's profiler and Nsight do not need them.
"""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial, reduce
from operator import itemgetter, or_
from typing import Any

import torch
import triton
from torch import Tensor

from m2a_kernels.backends.triton import passes
from m2a_kernels.backends.triton.compiler import (
    POINTER_ALIGNMENT,
    STRIDE_ALIGNMENT,
    Signature,
    UnsoundKernel,
    compile_soundly,
    options_of,
)
from m2a_kernels.backends.triton.launch import INTERPRETED, Launch, Setting, Step, Workspace
from m2a_kernels.backends.triton.operands import Arguments
from m2a_kernels.backends.triton.placement import Numbers
from m2a_kernels.backends.triton.tiles import Chip, alternatives
from m2a_kernels.cache import Cache
from m2a_kernels.call import Batch, roles_of
from m2a_kernels.compat import matmul_precision
from m2a_kernels.form import Form
from m2a_kernels.roles import ACTIVATION, BIAS, FACTOR, WEIGHT

_MAX_PROGRAMS = 2**31 - 1
_RECENT_BATCHES = 32

# Starts a step, given the values of `Arguments`, the tensors and the stream.
Start = Callable[[tuple[Any, ...], Sequence[Tensor], int], None]
# A compiled step, which takes a batch's sizes.
Bound = Callable[[Arguments], Start]


@dataclass
class Variant:
    """A pass's steps, for one alignment of its tensors and one choice of settings. Its first run makes `bound`."""

    steps: list[Step]
    workspace: Workspace
    signature: Signature
    tunes: bool
    bound: list[Bound] | None = None


class _Fitted:
    """A variant at one batch's sizes. `numbers` are all arguments but the memory."""

    def __init__(self, variant: Variant, numbers: tuple[Any, ...]) -> None:
        self.variant, self.numbers, sizes = variant, numbers, Arguments((), *numbers)
        *self.offsets, self.scratch_bytes = variant.workspace.offsets(sizes)
        self.starts = None if variant.bound is None else [bound(sizes) for bound in variant.bound]


class Runner:
    """Runs the forward or the backward pass of one form, on the tensors that `passes` lists."""

    def __init__(self, form: Form, chip: Chip, *, backward: bool) -> None:
        self.form, self.chip, self.numbers = form, chip, Numbers(form)
        self._planner = passes.backward if backward else passes.forward
        self.dtypes = [tensor.dtype for tensor in form.tensors] + [form.dtype] * (1 + len(form.widths))
        self.dtypes += [form.tensors[slot].dtype for slot in form.wanted] if backward else []
        # Ids and gates may be rows of an [attributes, batch] tensor, whose alignment follows the batch size.
        roles, fused = roles_of(form.call), form.schedule == "inside"
        read = (ACTIVATION, FACTOR, BIAS, WEIGHT) if fused else (ACTIVATION, FACTOR, BIAS)
        self._hinted = [slot for slot, role in enumerate(roles) if role in read]
        self._hinted += range(len(roles), len(self.dtypes))
        self._pick_hinted = itemgetter(*self._hinted)
        self._weights = [slot for slot, role in enumerate(roles) if role is WEIGHT and fused]
        self._may_use_tf32 = form.dtype == torch.float32 and chip.vendor == "cuda"
        self._strided = self.numbers.tables + self._weights
        self._device = form.device.index
        self._variants: Cache[Variant] = Cache()
        self._recent: Cache[_Fitted] = Cache(_RECENT_BATCHES)

    def __call__(self, batch: Batch, tensors: list[Tensor]) -> None:
        memory: list[Any] = list(map(Tensor.data_ptr, tensors))
        hinted, strided = self._pick_hinted(memory), [tensors[slot] for slot in self._strided]
        askew = reduce(or_, hinted) % POINTER_ALIGNMENT and tuple([pointer % POINTER_ALIGNMENT for pointer in hinted])
        key = (batch, askew, self._uses_tf32(), *map(Tensor.size, strided), *map(Tensor.stride, strided))
        fitted = self._recent.get(key)
        if fitted is None or fitted.starts is None:
            fitted = self._recent.put(key, self._fit(batch, memory, tensors))

        if INTERPRETED:
            buffers, sizes = fitted.variant.workspace.buffers, Arguments((), *fitted.numbers)
            memory = tensors + [tensors[0].new_empty(size(sizes), dtype=dtype) for dtype, size in buffers]
        elif fitted.offsets:
            # It is freed while the kernels may still run. PyTorch reuses such memory only for later work on the stream.
            scratch = tensors[0].new_empty(fitted.scratch_bytes, dtype=torch.uint8)
            memory += map(scratch.data_ptr().__add__, fitted.offsets)
        args = (tuple(memory), *fitted.numbers)
        stream = 0 if INTERPRETED else triton.runtime.driver.active.get_current_stream(self._device)
        if fitted.starts is None:
            self._run_first(fitted.variant, Arguments(*args), tensors, stream)
        else:
            for start in fitted.starts:
                start(args, tensors, stream)

    def _uses_tf32(self) -> bool:
        return self._may_use_tf32 and matmul_precision() == "tf32"

    def _fit(self, batch: Batch, pointers: Sequence[int], tensors: Sequence[Tensor]) -> _Fitted:
        numbers = self.numbers
        tables = [tensors[slot] for slot in numbers.tables]
        strides = [table.stride(0) for table in tables]
        # A tuple of arguments cannot be empty, hence the last zeros.
        scales = (*[batch.scalars[place] * factor for place, factor in numbers.scales], 0.0)
        counts = (*[table.shape[0] for table in tables], *strides, *numbers.thresholds, 0)
        variant = self.variant(pointers, strides, tensors)
        return _Fitted(variant, (scales, counts, batch.tokens, batch.samples, batch.seq_len))

    def variant(self, pointers: Sequence[int], strides: Sequence[int], tensors: Sequence[Tensor]) -> Variant:
        """Return the steps for these addresses and row strides, and for the strides of the weights among `tensors`."""
        key: Any = (
            tuple([not pointer % POINTER_ALIGNMENT for pointer in self._pick_hinted(pointers)]),
            tuple([not stride % STRIDE_ALIGNMENT for stride in strides]),
            tuple([tensors[slot].stride() for slot in self._weights]),
            self._uses_tf32(),
            os.environ.get("M2A_AUTOTUNE") == "1",
        )
        return self._variants.get(key) or self._variants.put(key, self._plan(*key))

    def _plan(
        self,
        aligned: Sequence[bool],
        aligned_rows: Sequence[bool],
        strides: Sequence[tuple[int, ...]],
        tf32: bool,
        tunes: bool,
    ) -> Variant:
        form, numbers, workspace = self.form, self.numbers, Workspace(len(self.dtypes))
        setting = Setting(self.chip, form.dtype, "tf32" if tf32 else "ieee", form.slot(form.call.cu_seqlens), workspace)
        steps = self._planner(form, setting, dict(zip(self._weights, strides, strict=True)))
        dtypes = (*self.dtypes, *(dtype for dtype, _ in workspace.buffers))
        slots = [slot for slot, hint in zip(self._hinted, aligned, strict=True) if hint]
        counts = [len(numbers.tables) + index for index, hint in enumerate(aligned_rows) if hint]
        lengths = len(numbers.scales) + 1, 2 * len(numbers.tables) + len(numbers.thresholds) + 1
        signature = Signature(dtypes, *lengths, (*slots, *range(workspace.first, len(dtypes))), tuple(counts))
        return Variant(steps, workspace, signature, tunes)

    def _run_first(self, variant: Variant, args: Arguments, tensors: list[Tensor], stream: int) -> None:
        """Compile each step and run it, so that the next one is tuned on real values."""
        tunes = variant.tunes
        postponed = tunes and self.form.device.type == "cuda" and torch.cuda.is_current_stream_capturing()
        steps = []
        for step in variant.steps:
            if not isinstance(step, Launch):
                bound = _at_any_size(step)
            elif tunes and not postponed and step.rebuild is not None:
                bound = self._tune(step, variant.signature, args, tensors, stream)
            else:
                bound = self._bind(step, variant.signature)
            bound(args)(args, tensors, stream)
            steps.append(bound)
        variant.bound = None if postponed else steps

    def _bind(self, launch: Launch, signature: Signature) -> Bound:
        if INTERPRETED:
            return lambda sizes: lambda args, tensors, stream: interpret(launch, Arguments(*args), tensors, stream)
        launch, compiled = compile_soundly(launch, signature, self.chip, self._device)
        # `run` loads the kernel, and is what `compiled[grid]` calls. The three Nones are a profiler's hooks.
        run, function, metadata, plan = compiled.run, compiled.function, compiled.packed_metadata, launch.plan

        def bound(sizes: Arguments) -> Start:
            count = launch.programs(sizes)
            if count > _MAX_PROGRAMS:
                raise ValueError(f"the {launch.name} kernel needs {count:,} programs; use a smaller batch or table")
            return lambda args, _, stream: run(count, 1, 1, stream, function, metadata, None, None, None, args, plan)

        return bound

    def _tune(self, launch: Launch, signature: Signature, args: Arguments, tensors: list[Tensor], stream: int) -> Bound:
        """Return the fastest of several choices of tiles, having restored whatever the launch adds to in place."""
        assert launch.rebuild is not None and launch.asked is not None
        saved = [tensors[slot].clone() for slot in launch.updated]
        times: dict[Bound, float] = {}
        try:
            for tiles in alternatives(launch.name, launch.asked):
                try:
                    bound = self._bind(Setting.tunable(launch.rebuild, tiles), signature)
                except UnsoundKernel:
                    if tiles == launch.asked:
                        raise
                    continue
                run = partial(bound(args), args, tensors, stream)
                times[bound] = triton.testing.do_bench(run, warmup=5, rep=20, return_mode="median")
        finally:
            for slot, before in zip(launch.updated, saved, strict=True):
                tensors[slot].copy_(before)
        return min(times, key=times.__getitem__)


def interpret(launch: Launch, args: Arguments, tensors: Sequence[Tensor], stream: int) -> None:
    launch.kernel[(launch.programs(args),)](args, launch.plan, **options_of(launch))


def _at_any_size(step: Callable[[Sequence[Tensor]], None]) -> Bound:
    return lambda sizes: lambda args, tensors, stream: step(tensors)
