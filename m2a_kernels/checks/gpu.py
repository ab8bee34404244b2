"""Checks that only a GPU can fail: huge sizes, streams, devices, graphs, TF32 and assertions on the device.

A check that needs more than the machine has raises `unittest.SkipTest`.
"""

import os
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from unittest import SkipTest, mock

import torch
from torch import Tensor

from m2a_kernels.backends import cuda
from m2a_kernels.checks import self_check
from m2a_kernels.checks.accuracy import check_case, expect_close
from m2a_kernels.checks.cases import CASES, Case, Output
from m2a_kernels.checks.problem import NotApplicable, Problem, Target, make_problem, project, solve
from m2a_kernels.entry import forget_plans
from m2a_kernels.row_adam import kernel_mismatch

INT32_ELEMENTS = 2**31
GRID_LIMIT = 65_535
_FROZEN = ("weight", "bias")
_SQUARE = Case(256, (Output(256, (16,), ((16, 16, 16, 16),)),), frozen=_FROZEN)
_PACKED = replace(CASES["packed"], frozen=_FROZEN)


def passes_self_check(target: Target) -> None:
    if reason := self_check.compare(target.backend, target.device, target.dtype, target.schedule):
        raise AssertionError(reason)


def huge_activations(target: Target) -> None:
    """The last sample lies past element 2³¹ of x, y and their gradients. All the others are zeros."""
    length = 1024
    samples = INT32_ELEMENTS // (length * _SQUARE.d_in) + 1
    _need_memory(target, 7 * INT32_ELEMENTS * target.dtype.itemsize)
    case = replace(_SQUARE, lengths=(length,))
    expected, problem = _exact(case, target), make_problem(case, target)
    problem.x = problem.leaves["x"] = _last_of(samples, problem.x).requires_grad_()
    problem.dys = [_last_of(samples, problem.dys[0])]
    kron = problem.projections[0].kron[0]
    kron.ids = _last_of(samples, kron.ids)
    actual = solve(problem, target)
    expect_close(actual | {name: actual[name][-1:] for name in ("0.y", "x")}, expected, target)


def huge_table(target: Target) -> None:
    """The rows in use lie past element 2³¹ of the table and of its gradient."""
    _need_memory(target, 3 * INT32_ELEMENTS * target.dtype.itemsize)
    expected, problem = _exact(_SQUARE, target), make_problem(_SQUARE, target)
    kron = problem.projections[0].kron[0]
    unused = INT32_ELEMENTS // kron.d[0].numel()
    kron.d = problem.leaves["0.kron0.d"] = _last_of(unused + len(kron.d), kron.d).requires_grad_()
    kron.ids = torch.where(kron.ids < 0, -1, kron.ids + unused)
    actual = solve(problem, target)
    if actual["0.kron0.d"][:unused].any():
        raise AssertionError("a row that no sample used has a gradient")
    expect_close(actual | {"0.kron0.d": actual["0.kron0.d"][unused:]}, expected, target)


def many_samples(target: Target) -> None:
    for packed in (False, True):
        case = replace(_PACKED, lengths=(1,) * (GRID_LIMIT + GRID_LIMIT // 8), packed=packed)
        expect_close(solve(make_problem(case, target), target), _exact(case, target), target)


def side_stream(target: Target) -> None:
    """The inputs hold NaN until a side stream, which is kept busy, fills them. Work on any other stream sees that."""
    problem = make_problem(_PACKED, target)
    expected = _both_passes(problem, target)
    late = [problem.x.detach(), *problem.dys]
    values = [tensor.clone() for tensor in late]
    for tensor in late:
        tensor.fill_(torch.nan)
    with _on_side_stream(target):
        square = torch.zeros(4096, 4096, dtype=torch.float32, device=target.device)
        for _ in range(64):  # about 0.2 s on an H100, by its peak rate
            torch.mm(square, square)
        for tensor, value in zip(late, values, strict=True):
            tensor.copy_(value)
        actual = _both_passes(problem, target)
    expect_close(actual, expected, target)


def other_device_is_current(target: Target) -> None:
    if torch.cuda.device_count() < 2:
        raise SkipTest("it needs two GPUs")
    other = 0 if target.device.index else 1
    with torch.cuda.device(other):
        check_case(_PACKED, target)
        if torch.cuda.current_device() != other:
            raise AssertionError("the current device changed")


def host_never_waits(target: Target) -> None:
    problem = make_problem(CASES["long_packed"], target)
    _both_passes(problem, target)
    before = torch.cuda.get_sync_debug_mode()
    torch.cuda.set_sync_debug_mode("error")
    try:
        _both_passes(problem, target)
    finally:
        torch.cuda.set_sync_debug_mode(before)


def graph_capture(target: Target) -> None:
    """A replay reads the values, ids and boundaries that are in its inputs then, not those at the capture."""
    problem = make_problem(_PACKED, target)
    graph, actual = _capture(problem, target)
    assert problem.cu_seqlens is not None
    problem.x.detach().neg_()
    problem.cu_seqlens.copy_(problem.cu_seqlens[-1] - problem.cu_seqlens.flip(0))
    for kron in problem.projections[0].kron:
        kron.ids.copy_(kron.ids.roll(1))
    graph.replay()
    expect_close(actual, _both_passes(problem, target), target)


def graph_draws_new_masks(target: Target) -> None:
    graph, results = _capture(make_problem(replace(CASES["dropout"], frozen=_FROZEN), target), target)
    graph.replay()
    first = results["0.y"].clone()
    graph.replay()
    if not (first.isfinite().all() and results["0.y"].isfinite().all()):
        raise AssertionError("a replay's output is not finite")
    if torch.equal(results["0.y"], first):
        raise AssertionError("two replays dropped the same elements")


def compiles_whole(target: Target) -> None:
    problem = make_problem(_PACKED, target)
    torch.compiler.reset()
    compiled = torch.compile(project, fullgraph=True, dynamic=True, backend="aot_eager")
    expect_close(_both_passes(problem, target, compiled), _exact(_PACKED, target), target)


def tf32_follows_pytorch(target: Target) -> None:
    """TF32 errs by about 4e-4, so with it off the limit is one that only full precision meets."""
    target, before = replace(target, dtype=torch.float32), torch.backends.cuda.matmul.fp32_precision
    expected = _exact(_SQUARE, target)
    try:
        for precision, tolerance in (("tf32", 1e-2), ("ieee", 1e-5)):
            torch.backends.cuda.matmul.fp32_precision = precision
            expect_close(solve(make_problem(_SQUARE, target), target), expected, target, tolerance)
    finally:
        torch.backends.cuda.matmul.fp32_precision = before


def new_sizes_compile_nothing(target: Target) -> None:
    if target.backend != "triton":
        raise NotApplicable("only Triton compiles at run time")
    from m2a_kernels.backends.triton.compiler import compiled_count

    counts = []
    for samples, length, rows in ((3, 9, 6), (1, 16, 16), (16, 1, 7), (2, 129, 129)):
        problem = make_problem(replace(_SQUARE, lengths=(length,) * samples), target)
        kron = problem.projections[0].kron[0]
        kron.d = problem.leaves["0.kron0.d"] = _last_of(rows, kron.d).requires_grad_()
        solve(problem, target)
        counts.append(compiled_count())
    if not counts[0]:
        raise AssertionError("no compiled kernel was counted, so a new one would not be seen either")
    if counts[-1] != counts[0]:
        raise AssertionError(f"the number of compiled kernels grew with the sizes: {counts}")


def autotuning_leaves_no_trace(target: Target) -> None:
    if target.backend != "triton":
        raise NotApplicable("only Triton is tuned at run time")
    from triton import testing

    timer = mock.Mock(wraps=testing.do_bench)
    forget_plans()  # A call that repeats an earlier one does not read the variable again.
    try:
        with mock.patch.dict(os.environ, M2A_AUTOTUNE="1"), mock.patch.object(testing, "do_bench", timer):
            check_case(_SQUARE, target)
    finally:
        forget_plans()
    if not timer.called:
        raise SkipTest("no kernel was tuned during the call")


def bad_values_assert(target: Target) -> None:
    """A failed assertion ends a process's use of the GPU, so each bad value gets a process of its own."""
    for fault, message in (("id", "outside its table"), ("boundary", "cu_seqlens must")):
        program = (
            f"import sys; sys.path[:] = {[str(entry) for entry in sys.path]!r}; import torch, {__name__} as gpu; "
            f"gpu.run_with_bad({fault!r}, gpu.Target({target.backend!r}, torch.device('{target.device}'), "
            f"{target.dtype}, {target.schedule!r}))"
        )
        result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, timeout=300)
        output = result.stdout + result.stderr
        # Ids on the CPU are checked before any kernel runs, with a message of their own.
        if result.returncode == 0 or (message if target.device.type == "cuda" else "ValueError") not in output:
            raise AssertionError(f"a bad {fault} did not fail with {message!r}; the output ended: {output[-300:]}")


def run_with_bad(fault: str, target: Target) -> None:
    problem = make_problem(_PACKED, target)
    assert problem.cu_seqlens is not None
    if fault == "id":
        problem.projections[0].kron[0].ids[1] = 10**9
    else:
        problem.cu_seqlens[-1] = 10**9
    project(problem, target)[0].sum().item()


def row_adam(target: Target) -> None:
    """The kernel is called directly: `row_adam_step` would put PyTorch in the place of a wrong one."""
    if target.backend != "cuda":
        raise NotApplicable("the Adam step belongs to the CUDA extension")
    if not cuda.takes_rows([torch.zeros(5, 8, dtype=torch.float32, device=target.device)] * 4):
        raise AssertionError("the kernel does not take a contiguous float32 table")
    for width in (1, 1031, 4096):
        if reason := kernel_mismatch(target.device, width):
            raise AssertionError(f"at width {width}, {reason}")


GPU_CHECKS: dict[str, Callable[[Target], None]] = {
    check.__name__: check
    for check in (
        passes_self_check,
        many_samples,
        side_stream,
        other_device_is_current,
        host_never_waits,
        graph_capture,
        graph_draws_new_masks,
        compiles_whole,
        tf32_follows_pytorch,
        new_sizes_compile_nothing,
        autotuning_leaves_no_trace,
        bad_values_assert,
        row_adam,
    )
}
# Those that `m2a check --quick` runs: little to compile, and what training and `m2a bench` rest on.
QUICK_GPU_CHECKS = ("passes_self_check", "graph_capture", "row_adam")
# Each needs most of a GPU's memory, so they cannot run side by side.
HUGE_CHECKS: dict[str, Callable[[Target], None]] = {check.__name__: check for check in (huge_activations, huge_table)}


def _exact(case: Case, target: Target) -> dict[str, Tensor]:
    return solve(make_problem(case, target, widen=True), replace(target, backend="reference"))


def _both_passes(
    problem: Problem, target: Target, forward: Callable[[Problem, Target], list[Tensor]] = project
) -> dict[str, Tensor]:
    """Unlike `solve`, this leaves the generator alone, as it must while a graph is captured."""
    (y,) = forward(problem, target)
    grads = torch.autograd.grad(y, list(problem.leaves.values()), problem.dys)
    return {"0.y": y.detach()} | dict(zip(problem.leaves, grads, strict=True))


@contextmanager
def _on_side_stream(target: Target) -> Iterator[None]:
    torch.cuda.synchronize(target.device)
    with torch.cuda.stream(torch.cuda.Stream(target.device)):
        yield
    torch.cuda.synchronize(target.device)


def _capture(problem: Problem, target: Target) -> tuple[torch.cuda.CUDAGraph, dict[str, Tensor]]:
    with _on_side_stream(target):
        _both_passes(problem, target)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = _both_passes(problem, target)
    return graph, results


def _last_of(count: int, values: Tensor) -> Tensor:
    """Return `count` rows: zeros, and then these."""
    whole = values.new_zeros(count, *values.shape[1:])
    whole[count - len(values) :] = values.detach()
    return whole


def _need_memory(target: Target, size: int) -> None:
    torch.cuda.empty_cache()
    if torch.cuda.mem_get_info(target.device)[0] < size:
        raise SkipTest(f"it needs {size / 2**30:.0f} GiB of free GPU memory")
