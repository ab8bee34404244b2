"""benchmarks/on_gpu.py. The commands that it starts have their own tests, so most stages here are stand-ins."""

import json
import time
from contextlib import suppress

import psutil
import pytest

from benchmarks import example_data, on_gpu, report
from m2a.bench import cases
from m2a.cli import main
from m2a.data.generated import generate_reviews


def written(folder):
    (path,) = folder.glob("*-short.json")
    return json.loads(path.read_text())


def test_a_failed_stage_is_saved_at_once_and_the_next_still_runs(tmp_path, monkeypatch):
    seen = []
    stages = {
        "first": (lambda args, scratch, deadline, results: on_gpu.python("-c", "exit(3)", deadline=deadline), 0.5),
        "second": (lambda *arguments: seen.append(written(tmp_path)["stages"]["first"]["status"]), 1),
    }
    monkeypatch.setattr(on_gpu, "STAGES", stages)
    assert on_gpu.main(["--out", str(tmp_path)]) == 1
    assert seen == ["FAILED: it exited with 3"] and written(tmp_path)["stages"]["second"]["status"] == "passed"


def test_a_stage_out_of_time_ends_with_its_workers(monkeypatch):
    started, popen = [], on_gpu.subprocess.Popen

    def start(command, **options):
        process = popen(command, **options | {"stdout": on_gpu.subprocess.PIPE})
        started.append(psutil.Process(int(process.stdout.readline())))
        return process

    monkeypatch.setattr(on_gpu.subprocess, "Popen", start)
    program = "import subprocess; worker = subprocess.Popen(['sleep', '600']); print(worker.pid); worker.wait()"
    with pytest.raises(on_gpu.StageError, match="ran out of time"):
        on_gpu.python("-c", program, deadline=time.monotonic())
    (worker,) = started
    with suppress(psutil.NoSuchProcess):
        while worker.status() != psutil.STATUS_ZOMBIE:
            assert time.time() < worker.create_time() + 60, "the worker is still running"
            time.sleep(0.01)


def test_the_report_reads_an_interrupted_benchmark_and_a_training(tmp_path, monkeypatch, capsys):
    def in_this_process(*arguments, deadline, output=None):
        capsys.readouterr()
        assert main([str(word) for word in arguments[2:]] + ["--quick"] * ("bench" in arguments)) == 0
        if output:
            output.write_text(capsys.readouterr().out)
        if "bench" in arguments:
            raise on_gpu.StageError("it ran out of time")

    case = min(cases.GRID, key=lambda case: case.width)
    monkeypatch.setattr(on_gpu, "python", in_this_process)
    monkeypatch.setattr(cases, "ON_CPU", [case])
    monkeypatch.setattr(cases, "ON_GPU", [case])
    monkeypatch.setattr(example_data, "generate_reviews", lambda rows, **options: generate_reviews(40, **options))
    assert on_gpu.main(["--out", str(tmp_path), "--stages", "bench", "train", "--rounds", "1"]) == 1
    page = report.tables(written(tmp_path))
    assert f"| {case} |" in page and "| generated reviews, a small random BERT | 40 |" in page
    assert [stage["status"] for stage in written(tmp_path)["stages"].values()] == [
        "FAILED: it ran out of time",
        "passed",
    ]
    assert all("test_accuracy" in run for run in written(tmp_path)["train"].values())


def test_columns_without_a_table_are_refused(capsys):
    with pytest.raises(SystemExit):
        on_gpu.parse(["--attribute", "user"])
    assert "--table" in capsys.readouterr().err
