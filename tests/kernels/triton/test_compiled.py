"""The kernels as they are compiled for the A100 and the H100, in bf16, through Triton's launcher onto an emulator."""

import re
from dataclasses import replace
from unittest import mock

import pytest
import torch
import triton
import triton.language as tl
from support.triton_compiler import compiling
from support.virtual_gpu.driver import LaunchError, nvidia
from support.virtual_gpu.machine import DeviceAssertion, emulate
from support.virtual_gpu.memory import MemoryFault
from support.virtual_gpu.session import virtual_gpu

from m2a_kernels.backends.triton.compiler import compiled_count
from m2a_kernels.checks.accuracy import check_case
from m2a_kernels.checks.cases import CASES
from m2a_kernels.checks.offline import RECIPES
from m2a_kernels.checks.problem import Target, make_problem, project, solve

# The recipes' kernels are those that are counted and scanned for races, so Triton's cache has them.
COMPILED = {
    "long_packed": CASES["long_packed"],  # dropout, gates, empty segments, and sides that are no powers of two
    "bert": replace(RECIPES["bert"], lengths=(35,) * 3),
    "llama_dropout": replace(RECIPES["llama_dropout"], lengths=(34, 0, 3), ids=(2, 1, 0, -1)),  # 64-sided factors
    "thin_long_packed": CASES["thin_long_packed"],
    "bert_side_4": replace(RECIPES["bert_side_4"], lengths=(35,) * 3),
    "bert_lora_each": replace(RECIPES["bert_lora_each"], lengths=(35,) * 3),
}


def target(schedule="beside"):
    return Target("triton", torch.device("cpu"), torch.bfloat16, schedule)


@compiling(90)
def insist_on_the_interpreter():
    assert triton.knobs.runtime.interpret, "this process compiles"


def test_a_failure_in_the_worker_fails_the_test():
    with pytest.raises(pytest.fail.Exception, match="AssertionError: this process compiles"):
        insist_on_the_interpreter()


@pytest.mark.parametrize(
    ("arch", "name", "schedule"),
    [
        pytest.param(80, "long_packed", "beside", marks=pytest.mark.exhaustive),
        (80, "bert", "beside"),
        pytest.param(80, "bert", "inside", marks=pytest.mark.exhaustive),
        (90, "long_packed", "beside"),
        (90, "long_packed", "inside"),
        (90, "bert", "beside"),
        (90, "bert", "inside"),
        (90, "llama_dropout", "beside"),
        (80, "thin_long_packed", "beside"),
        (90, "bert_side_4", "beside"),
        (90, "bert_lora_each", "beside"),
    ],
)
@compiling()
def test_conformance(arch, name, schedule):
    with virtual_gpu(arch) as gpu:
        before = gpu.driver.launches
        check_case(COMPILED[name], target(schedule))
    assert gpu.driver.launches - before == len(gpu.launches)

    code = {launch.kernel.name.removesuffix("_kernel"): "" for launch in gpu.launches}
    for launch in gpu.launches:
        assert f".target sm_{arch}" in launch.kernel.ptx
        code[launch.kernel.name.removesuffix("_kernel")] += launch.kernel.ptx
    thin = name not in ("long_packed", "bert", "llama_dropout")
    main = "inside" if schedule == "inside" else "expand" if thin else "kron"
    hopper = arch == 90 and (main != "kron" or name == "llama_dropout")
    assert main in code and ("kron_grads" in code) != thin, list(code)
    assert re.search(r"wgmma\.mma_async\S*bf16" if hopper else r"mma\.sync\S*bf16", code[main])


@pytest.mark.parametrize(("arch", "before", "after"), [(80, 16, 32), (90, 16, 32), (90, 3, 4)])
@compiling()
def test_a_table_may_be_columns_of_a_wider_one(arch, before, after):
    problem = make_problem(COMPILED["long_packed"], target())
    (term,) = problem.projections[0].kron
    wider = torch.nn.functional.pad(term.d.detach().flatten(1), (before, after), value=torch.nan)
    with virtual_gpu(arch) as gpu:
        expected = solve(problem, target())
        term.d = problem.leaves["0.kron0.d"] = wider[:, before:-after].view(term.d.shape).requires_grad_()
        actual = solve(problem, target())
    assert term.d.data_ptr() in gpu.launches[-1].pointers  # It was not copied.
    for name, value in actual.items():
        assert torch.equal(value, expected[name]), name


FAULTS = {
    "one_pair_swapped": (r"(?s)(cvt\.rn\.bf16x2\.f32\s+%\w+), (%\w+), (%\w+);(.*)", r"\1, \3, \2;\4"),
    "copies_not_awaited": (r"cp\.async\.wait_group\s+\w+;", ""),
}


@pytest.mark.parametrize(("fault", "kernel"), [("one_pair_swapped", "kron_grads"), ("copies_not_awaited", "kron")])
@compiling(90)
def test_a_planted_fault_fails_conformance(fault, kernel):
    """Neither fault exists at the level of the interpreter."""

    def emulate_wrongly(launch):
        if launch.kernel.name == f"{kernel}_kernel":
            launch = replace(launch, kernel=replace(launch.kernel, ptx=re.sub(*FAULTS[fault], launch.kernel.ptx)))
        emulate(launch)

    with virtual_gpu(90, emulate_wrongly), pytest.raises(AssertionError, match="has a relative error"):
        check_case(COMPILED["bert"], target())


@pytest.mark.parametrize(
    ("name", "place", "value"),
    [
        ("ids", 2, 6),
        ("ids", 0, -2),
        ("ids", 3, 2**32),
        ("cu_seqlens", 0, 1),
        ("cu_seqlens", 2, 9),
        ("cu_seqlens", 4, 999),
    ],
)
@pytest.mark.parametrize("arch", [80, 90])
@compiling()
def test_the_device_asserts_on_bad_values(arch, name, place, value):
    problem = make_problem(COMPILED["long_packed"], target())
    values = problem.projections[0].kron[0].ids if name == "ids" else problem.cu_seqlens
    values[place] = value
    message = "id is outside its table" if name == "ids" else "cu_seqlens must start at 0"
    with virtual_gpu(arch), pytest.raises(DeviceAssertion, match=message):
        project(problem, target())


@pytest.mark.parametrize("name", ["bert", "long_packed"])
@compiling(90)
def test_new_sizes_compile_and_load_nothing(name):
    """Triton would specialise on a number that is 1 or a multiple of 16, and on the alignment of the ids."""
    seen = []
    with virtual_gpu(90, lambda launch: None) as gpu:
        for samples, length, rows in ((3, 9, 6), (1, 16, 16), (16, 1, 1), (2, 129, 129), (1, 1, 7)):
            problem = make_problem(replace(COMPILED[name], lengths=(length,) * samples), target())
            for number, projection in enumerate(problem.projections):
                for index, term in enumerate(projection.kron):
                    term.d = term.d.new_zeros(rows, *term.d.shape[1:], requires_grad=True)
                    term.ids = torch.zeros(2, samples, dtype=torch.int64)[1]
                    problem.leaves[f"{number}.kron{index}.d"] = term.d
            gpu.launches.clear()
            solve(problem, target())
            seen.append((compiled_count(), gpu.driver.module_loads, [launch.kernel for launch in gpu.launches]))
    assert all(seen[0]), seen[0][:2]
    assert seen == [seen[0]] * len(seen), [(compiled, loaded, len(kernels)) for compiled, loaded, kernels in seen]


@triton.jit
def fill(y, count, value):
    index = tl.arange(0, 128)
    tl.store(y + index, value, index < count)


def bound_fill():
    """Return a launch that goes straight to the launcher, as the backend's do. It was bound in an earlier context."""
    with virtual_gpu(90):
        compiled = fill[(1,)](torch.zeros(128), 7, 1.0)
    run, function, metadata = compiled.run, compiled.function, compiled.packed_metadata
    return lambda *arguments: run(1, 1, 1, 0, function, metadata, None, None, None, *arguments)


@compiling(90)
def test_a_launch_that_was_bound_earlier_is_emulated():
    launch, y = bound_fill(), torch.zeros(128)
    with virtual_gpu(90):
        launch(y.data_ptr(), 5, 2.5)
    assert y.tolist() == [2.5] * 5 + [0] * 123


@compiling(90)
def test_wrong_parameters_are_caught():
    launch, y, real = bound_fill(), torch.zeros(64), nvidia.CudaLauncher.__call__
    with virtual_gpu(90):
        with pytest.raises(LaunchError, match="compiled for a multiple of 16"):
            launch(y[1:], 5, 2.5)
        with pytest.raises(LaunchError, match="takes i32"):
            launch(y, 2**31, 2.5)
        with pytest.raises(MemoryFault, match="outside"):
            launch(y, 65, 2.5)

    def garble(launcher, *arguments):
        real(launcher, *arguments[:-2], arguments[-2] + 1, arguments[-1])

    garbled = mock.patch.object(nvidia.CudaLauncher, "__call__", garble)
    with pytest.raises(LaunchError, match="fill, parameters"), virtual_gpu(90), garbled:
        launch(y, 5, 2.5)
