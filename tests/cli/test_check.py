"""`m2a check`. The checks and the compilation that it runs have their own tests, so here it runs a few of each."""

import re
import subprocess
import sys
from types import SimpleNamespace
from unittest import SkipTest
from unittest.mock import Mock

import pytest
import torch
from support.spied_passes import after_each

from m2a.cli import check, main
from m2a_kernels import backends
from m2a_kernels.backends import cuda
from m2a_kernels.checks import conformance, gpu, runner
from m2a_kernels.checks.problem import NotApplicable
from m2a_kernels.checks.speed_up import SPEED_UP_CHECKS

WHOLE_SUITE = conformance.CHECKS
POPEN = subprocess.Popen


def compiler_runs(monkeypatch, program):
    """Put a program in the place of the module that compiles the Triton kernels."""

    def start(command, **options):
        if "m2a_kernels.backends.triton.offline" in command:
            command = [sys.executable, "-c", program, *command[3:]]
        return POPEN(command, **options)

    monkeypatch.setattr(subprocess, "Popen", start)


@pytest.fixture
def no_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(conformance, "CHECKS", {name: conformance.CHECKS[name] for name in ("packed", "repeatable")})
    for name in SPEED_UP_CHECKS:
        monkeypatch.setitem(SPEED_UP_CHECKS, name, Mock())
    compiler_runs(monkeypatch, "import os; print('interpreting:', os.environ.get('TRITON_INTERPRET'))")


def test_without_a_gpu_it_checks_the_cpu_backend_and_compiles(no_gpu, capsys):
    assert main(["check"]) == 0
    output = capsys.readouterr().out
    assert re.search(rf"torch +{re.escape(torch.__version__.split('+')[0])}", output)
    assert re.search(r"cuda +not available: there is no GPU", output)
    assert len(re.findall(r"cpu \w+ (?:beside|inside) +2 passed", output)) == 6
    assert len(re.findall(r"speed_up \w+ +2 passed", output)) == 3
    assert "interpreting: None" in output and "no GPU kernel has run" in output
    listed = r"sm_\d+ +kron_and_shrink \(forward\) +\d+ +\d+ +3\d{4}"
    assert re.search(listed if cuda.library_path() else "not built", output)


def test_a_wrong_backend_fails(no_gpu, capsys):
    with after_each("cpu", "forward", lambda batch, tensors, ys, hidden: ys[0].add_(1)):
        assert main(["check"]) == 1
    output = capsys.readouterr().out
    assert "FAILED packed on cpu bfloat16 beside: AssertionError: 0.y has a relative error" in output
    assert output.endswith("6 FAILED\n")


def test_a_kernel_that_does_not_compile_fails(no_gpu, monkeypatch, capsys):
    compiler_runs(monkeypatch, "raise SystemExit(1)")
    assert main(["check"]) == 1
    assert "FAILED: a kernel does not compile" in capsys.readouterr().out


def test_quick_compiles_into_an_empty_cache_and_says_how_long_it_took(no_gpu, monkeypatch, capsys, tmp_path):
    (tmp_path / "compiled before").touch()
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(conformance, "QUICK_CHECKS", {"padded": WHOLE_SUITE["padded"]})
    compiler_runs(monkeypatch, "import os, sys; print(sys.argv[1:], os.listdir(os.environ['TRITON_CACHE_DIR']))")
    assert main(["check", "--quick"]) == 0
    output = capsys.readouterr().out
    assert "['--quick'] []" in output and re.search(r"Cold compile time: \d+ s", output)
    assert len(re.findall(r"cpu float32 \w+ +1 passed", output)) == 2
    assert "--quick leaves them out" in output.partition("Not tested")[2]


def test_missing_parts_are_named_and_do_not_fail(no_gpu, monkeypatch, capsys):
    monkeypatch.setattr(check, "_version", lambda package: None)
    monkeypatch.setattr(check, "_was_built", lambda name: False)
    monkeypatch.setattr(cuda, "library_path", lambda: None)
    monkeypatch.setattr(backends, "refusal", lambda *arguments: "it was left out")
    assert main(["check"]) == 0
    end = capsys.readouterr().out.partition("Not tested")[2]
    assert "Triton is not installed" in end and "not built" in end and "it was left out" in end
    assert end.endswith("Nothing could be checked.\n")


def test_a_cpu_extension_that_was_built_and_does_not_load_fails(no_gpu, monkeypatch, capsys):
    monkeypatch.setattr(backends, "refusal", lambda *arguments: "undefined symbol")
    assert main(["check"]) == 1
    assert "FAILED: the cpu extension was built, but cannot be used: undefined symbol" in capsys.readouterr().out


def test_a_cuda_extension_that_does_not_load_fails_without_a_gpu_or_triton(no_gpu, monkeypatch, capsys, tmp_path):
    (tmp_path / "_cuda.so").write_text("not a library")
    monkeypatch.setattr(check, "_version", lambda package: None)
    monkeypatch.setattr(cuda, "library_path", lambda: tmp_path / "_cuda.so")
    monkeypatch.setattr(cuda, "operators", cuda.operators.__wrapped__)
    assert main(["check"]) == 1
    assert "FAILED: the cuda extension was built, but does not load" in capsys.readouterr().out


@pytest.fixture
def pretend_gpu(monkeypatch):
    """Every check passes without running, and is noted with its target."""
    card = SimpleNamespace(name="A card", major=9, minor=0, total_memory=80 * 2**30)
    answers = {"is_available": True, "current_device": 1, "get_device_properties": card, "is_bf16_supported": True}
    for name, answer in (answers | {"mem_get_info": (2**36, 2**36)}).items():
        monkeypatch.setattr(torch.cuda, name, lambda *arguments, answer=answer, **options: answer)
    monkeypatch.setattr(backends, "refusal", lambda *arguments: None)
    monkeypatch.setattr(runner, "in_processes", lambda tasks, workers: map(runner.attempt, tasks))
    ran = []
    for checks in (
        conformance.CHECKS,
        conformance.WIDE_CHECKS,
        conformance.QUICK_CHECKS,
        gpu.GPU_CHECKS,
        gpu.HUGE_CHECKS,
        SPEED_UP_CHECKS,
    ):
        for name in checks:
            monkeypatch.setitem(checks, name, lambda target, name=name: ran.append((name, target)))
    return ran


def test_with_a_gpu_every_check_runs_on_every_backend(pretend_gpu, capsys):
    assert main(["check"]) == 0
    assert "A card, sm_90, 80 GiB" in capsys.readouterr().out
    for backend, schedule in (("cuda", "auto"), ("triton", "beside"), ("triton", "inside")):
        for dtype in (torch.bfloat16, torch.float16, torch.float32):
            target = conformance.Target(backend, torch.device("cuda", 1), dtype, schedule)
            expected = conformance.CHECKS | conformance.WIDE_CHECKS
            expected |= conformance.QUICK_CHECKS | gpu.GPU_CHECKS | gpu.HUGE_CHECKS if dtype == torch.bfloat16 else {}
            assert [name for name, other in pretend_gpu if other == target].count("packed") == 1
            assert {name for name, other in pretend_gpu if other == target} == set(expected)


@pytest.mark.parametrize(("error", "status", "word"), [(RuntimeError, 1, "FAILED"), (SkipTest, 0, "skipped")])
def test_with_a_gpu_a_failure_is_an_error_and_a_skip_is_not(pretend_gpu, monkeypatch, capsys, error, status, word):
    def huge_table(target):
        raise error("the reason")

    monkeypatch.setitem(gpu.HUGE_CHECKS, "huge_table", huge_table)
    assert main(["check"]) == status
    assert re.search(rf"{word} huge_table on cuda bfloat16: .*the reason", capsys.readouterr().out)


def test_with_a_gpu_the_end_lists_a_skip_but_not_a_check_that_does_not_apply(pretend_gpu, monkeypatch, capsys):
    monkeypatch.setitem(gpu.GPU_CHECKS, "side_stream", Mock(side_effect=SkipTest("it needs more")))
    monkeypatch.setitem(gpu.GPU_CHECKS, "row_adam", Mock(side_effect=NotApplicable("it means nothing")))
    assert main(["check"]) == 0
    counts, _, end = capsys.readouterr().out.partition("Not tested")
    assert "1 skipped, 1 not applicable" in counts and "it means nothing" not in end
    assert end.count("side_stream on triton: it needs more") == 1 and "The cpu backend has not run" in end


def test_with_a_gpu_quick_runs_the_recipe_and_the_adam_step(pretend_gpu):
    assert main(["check", "--quick"]) == 0
    expected = {*conformance.QUICK_CHECKS, *gpu.QUICK_GPU_CHECKS, *SPEED_UP_CHECKS}
    assert {name for name, _ in pretend_gpu} == expected > {"row_adam"}
    targets = {(target.backend, target.schedule, target.dtype) for _, target in pretend_gpu}
    assert targets == {
        (*pair, torch.bfloat16)
        for pair in (("cuda", "auto"), ("triton", "beside"), ("triton", "inside"), ("speed_up", "auto"))
    }


@pytest.mark.parametrize("broken", ["cpu", "cuda"])
@pytest.mark.parametrize("built", [False, True])
def test_with_a_gpu_an_extension_fails_only_if_it_was_built(pretend_gpu, monkeypatch, capsys, broken, built):
    monkeypatch.setattr(backends, "refusal", lambda name, *rest: "the reason" if name == broken else None)
    monkeypatch.setattr(check, "_was_built", lambda name: built)
    assert main(["check", "--quick"]) == built
    assert f"The {broken} backend has not run: the reason" in capsys.readouterr().out


def test_a_gpu_without_a_backend_fails(pretend_gpu, monkeypatch):
    monkeypatch.setattr(backends, "refusal", lambda *arguments: "it was left out")
    monkeypatch.setattr(check, "_was_built", lambda name: False)
    assert main(["check"]) == 1


def test_worker_processes_report_each_outcome():
    targets = [("padded", "reference"), ("padded", "cuda"), ("row_adam", "reference")]
    tasks = [runner.Task(name, backend, "cpu", "float32", "auto") for name, backend in targets]
    assert [outcome.status for outcome in runner.in_processes(tasks, 1)] == ["passed", "FAILED", "not applicable"]
