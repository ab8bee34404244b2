"""The GPU-only checks: on a GPU where there is one, and rehearsed on the CPU with stand-ins for streams and graphs."""

import itertools
import sys
from contextlib import nullcontext
from dataclasses import replace
from unittest import SkipTest

import pytest
import torch
from support.spied_passes import after_each
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from m2a_kernels.backends import FAST, cuda
from m2a_kernels.checks import gpu
from m2a_kernels.checks.cases import Case, Output
from m2a_kernels.checks.problem import NotApplicable, Target

CHECKS = gpu.GPU_CHECKS | gpu.HUGE_CHECKS
ON_HOST = Target("cuda", torch.device("cpu"), torch.bfloat16)
REFERENCE = replace(ON_HOST, backend="reference")
INTERPRETED = Target("triton", torch.device("cpu"), torch.float16, "beside")
TRITON_ONLY = ("new_sizes_compile_nothing", "autotuning_leaves_no_trace")
REHEARSED_APART = (*TRITON_ONLY, "bad_values_assert", "host_never_waits")
# The CPU has one stream and one device, so no kernel could fail these there.
GPU_ONLY = ("side_stream", "other_device_is_current")
ON_GPU = [(name, schedule) for name, row in FAST.items() if row.device == "cuda" for schedule in row.schedules]


@pytest.mark.skipif(not torch.cuda.is_available(), reason="it needs a GPU")
@pytest.mark.parametrize("check", CHECKS)
@pytest.mark.parametrize(("backend", "schedule"), ON_GPU)
def test_on_the_gpu(backend, schedule, check):
    CHECKS[check](Target(backend, torch.device("cuda", 0), torch.bfloat16, schedule))


class RecordedGraph(TorchDispatchMode):
    """Like a CUDA graph, it runs the same operators again on the same memory."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        self.calls.append((operator, args, kwargs or {}, operator(*args, **kwargs or {})))
        return self.calls[-1][-1]

    @torch.no_grad()
    def replay(self):
        for operator, args, kwargs, results in self.calls:
            for old, new in zip(tree_leaves(results), tree_leaves(operator(*args, **kwargs)), strict=True):
                if old.data_ptr() != new.data_ptr():
                    old.data.copy_(new)


class SyncDebugMode:
    """Like PyTorch's, it refuses to hand a tensor's values to Python."""

    def __init__(self, monkeypatch):
        self.mode = 0
        for name in ("item", "tolist", "cpu", "numpy", "nonzero", "__bool__", "__int__", "__float__", "__index__"):
            monkeypatch.setattr(torch.Tensor, name, self.guarded(getattr(torch.Tensor, name)))

    def guarded(self, read):
        def method(*arguments, **options):
            # `ranges` reads ids only when they are on the CPU.
            if self.mode and sys._getframe(1).f_globals["__name__"] != "m2a_kernels.ranges":
                raise RuntimeError("called a synchronizing CUDA operation")
            return read(*arguments, **options)

        return method


@pytest.fixture
def rehearsal(host, monkeypatch):
    if torch.cuda.is_available():
        pytest.skip("the checks run on the GPU itself, and PyTorch would apply the stand-ins to it")
    stand_ins = {
        "synchronize": lambda device: None,
        "Stream": lambda device: None,
        "stream": nullcontext,
        "CUDAGraph": RecordedGraph,
        "graph": lambda graph: graph,
        "mem_get_info": lambda device: (2**40, 2**40),
    }
    for name, stand_in in stand_ins.items():
        monkeypatch.setattr(torch.cuda, name, stand_in)
    monkeypatch.setattr(gpu, "INT32_ELEMENTS", 2**18)
    monkeypatch.setattr(gpu, "GRID_LIMIT", 100)
    return host


@pytest.mark.parametrize(
    "check",
    [
        pytest.param(name, marks=[pytest.mark.exhaustive] * (name == "passes_self_check"))
        for name in CHECKS
        if name not in REHEARSED_APART + GPU_ONLY
    ],
)
def test_rehearsal_passes(rehearsal, check):
    CHECKS[check](ON_HOST)
    assert rehearsal.launches.value > 0


@pytest.mark.parametrize(
    "check", ["passes_self_check", "huge_table", "many_samples", "compiles_whole", "tf32_follows_pytorch"]
)
def test_rehearsal_fails_wrong_kernels(rehearsal, check):
    wrong = after_each("cuda", "forward", lambda batch, tensors, ys, hidden: ys[0].mul_(1.1))
    with wrong, pytest.raises(AssertionError, match=r"y (differs|has a relative error)"):
        CHECKS[check](ON_HOST)


@pytest.mark.parametrize("check", ["graph_capture", "graph_draws_new_masks"])
def test_rehearsal_fails_a_graph_that_keeps_old_values(rehearsal, monkeypatch, check):
    monkeypatch.setattr(RecordedGraph, "replay", lambda graph: None)
    with pytest.raises(AssertionError, match=r"relative error|the same elements"):
        CHECKS[check](ON_HOST)


def test_rehearsal_fails_a_graph_that_gives_nan(rehearsal, monkeypatch):
    project = gpu.project
    monkeypatch.setattr(gpu._both_passes, "__defaults__", (lambda *given: [project(*given)[0] * torch.nan],))
    with pytest.raises(AssertionError, match="not finite"):
        gpu.graph_draws_new_masks(ON_HOST)


def test_rehearsal_fails_a_backend_that_reads_a_value(rehearsal, monkeypatch):
    debug = SyncDebugMode(monkeypatch)
    monkeypatch.setattr(torch.cuda, "get_sync_debug_mode", lambda: debug.mode)
    monkeypatch.setattr(torch.cuda, "set_sync_debug_mode", lambda mode: setattr(debug, "mode", mode))
    gpu.host_never_waits(ON_HOST)
    operators = cuda.operators()
    monkeypatch.setattr(cuda, "operators", lambda: (torch.zeros(()).item(), operators)[1])
    with pytest.raises(RuntimeError, match="synchronizing"):
        gpu.host_never_waits(ON_HOST)
    assert not debug.mode


def test_rehearsal_fails_a_wrong_adam_step(rehearsal, monkeypatch):
    monkeypatch.setattr(cuda, "row_adam_step", lambda *arguments: None)
    with pytest.raises(AssertionError, match="table differs"):
        gpu.row_adam(ON_HOST)


@pytest.mark.parametrize(("first", "growth", "fault"), [(7, 0, None), (7, 1, "grew"), (0, 0, "no compiled kernel")])
def test_rehearsal_of_counting_compilations(monkeypatch, first, growth, fault):
    pytest.importorskip("triton")
    counts = itertools.count(first, growth)
    monkeypatch.setattr("m2a_kernels.backends.triton.compiler.compiled_count", lambda: next(counts))
    monkeypatch.setattr(gpu, "solve", lambda problem, target, solve=gpu.solve: solve(problem, REFERENCE))
    with pytest.raises(AssertionError, match=fault) if fault else nullcontext():
        gpu.new_sizes_compile_nothing(INTERPRETED)
    assert next(counts) == first + 4 * growth


@pytest.mark.skipif(torch.cuda.is_available(), reason="Triton's interpreter is used only without a GPU")
def test_rehearsal_of_autotuning(monkeypatch):
    pytest.importorskip("triton")
    monkeypatch.setattr("triton.testing.do_bench", lambda run, **options: (run(), 1.0)[1])
    monkeypatch.setattr(gpu, "_SQUARE", Case(16, (Output(16, (4,), ((4, 4, 4, 4),)),), (3,)))
    gpu.check_case(gpu._SQUARE, INTERPRETED)  # as an earlier check in the same process may have done
    try:
        gpu.autotuning_leaves_no_trace(INTERPRETED)
    except SkipTest as reason:
        pytest.fail(str(reason))
    monkeypatch.setattr(gpu, "check_case", lambda case, target: None)
    with pytest.raises(SkipTest, match="no kernel was tuned"):
        gpu.autotuning_leaves_no_trace(INTERPRETED)


@pytest.mark.parametrize("check", TRITON_ONLY)
def test_tritons_checks_do_not_pass_on_another_backend(check):
    with pytest.raises(NotApplicable):
        CHECKS[check](ON_HOST)


def test_rehearsal_of_bad_values():
    gpu.bad_values_assert(REFERENCE)


def test_a_small_gpu_skips_the_huge_checks(monkeypatch):
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (2**30, 2**30))
    for check in gpu.HUGE_CHECKS.values():
        with pytest.raises(SkipTest, match="GiB of free GPU memory"):
            check(ON_HOST)
