"""The benchmarks' machinery. Nothing here asserts a time."""

import json
import pickle
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import Mock

import pytest
import torch

from m2a.bench import cases, rivals, steps, warm_up
from m2a.bench.cases import Case
from m2a.bench.contenders import Contenders, labelled
from m2a.bench.memory import peak_bytes
from m2a.bench.timing import Turns
from m2a.cli import main
from m2a_kernels.dispatch import record_backends

CPU = torch.device("cpu")
TINY = Case(48, 3, 5, 4)


@pytest.fixture(autouse=True)
def compile_quickly(monkeypatch):
    compile_ = torch.compile
    monkeypatch.setattr(torch, "compile", lambda function, **options: compile_(function, backend="eager", **options))


@pytest.mark.parametrize(
    "case", [TINY, Case(48, 3, 5, 4, 3, 0.1, "zipf"), Case(48, 3, 1, 4, ids="alike", training=False)], ids=str
)
def test_every_rival_is_present_and_agrees(case):
    names = set(Contenders(case, CPU, backends=True).steps())
    assert names >= {"m2a", "eager", "compiled", "dense", "lora", "peft", "frozen", "cpu inside", "cpu beside"}


@pytest.mark.parametrize(
    ("options", "own"), [({"side": 4}, {"eager, thin"}), ({"lora_each": True}, {"eager, grouped", "a pass each"})]
)
def test_the_thin_kinds_have_their_own_rivals(options, own):
    names = set(Contenders(Case(48, 3, 8, 8, dtype=torch.bfloat16, **options), CPU).steps())
    assert names >= {"m2a", "m2a, no ids", "eager", "compiled", "peft", *own}


def test_a_rival_with_another_result_is_refused(monkeypatch):
    monkeypatch.setattr(rivals, "folded_kron", lambda x, kron: rivals.stacked_kron(x, kron) * 1.001)
    with pytest.raises(RuntimeError, match="different results"):
        Contenders(TINY, CPU, quick=True)


def test_cases_have_distinct_names():
    assert len({str(case) for case in cases.GRID + cases.ON_GPU}) == len(set(cases.GRID + cases.ON_GPU))


def test_contenders_take_turns_in_a_rotating_order(monkeypatch):
    order = []
    monkeypatch.setattr(Turns, "_time", lambda self, step, repeats: step() or 0.02)
    turns = Turns({name: lambda name=name: order.append(name) for name in "abc"}, CPU)
    order.clear()
    turns.round()
    turns.round()
    assert "".join(order) == "abcbca"
    assert turns.summary()["a"] == {"ms": 20, "noise": 0}


def test_peak_bytes_counts_what_is_alive_at_once():
    assert peak_bytes(lambda: [torch.empty(1000).numel() for _ in range(3)], CPU) == 4000
    assert peak_bytes(lambda: [torch.empty(1000) for _ in range(3)], CPU) == 12000


def test_the_command_names_the_hardware_and_overwrites_nothing(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(cases, "ON_CPU", [TINY])
    out = tmp_path / "times.json"
    command = ["bench", "--device", "cpu", "--quick", "--rounds", "1", "--out", str(out)]
    assert main(command) == 0
    text = out.read_text()
    report = json.loads(text)
    assert report["hardware"]["cpu"] in capsys.readouterr().out
    assert {"reference", "cpu inside", "cpu beside", "eager"} <= set(report["cases"][str(TINY)])
    assert main(command) != 0
    assert "--overwrite" in capsys.readouterr().err and out.read_text() == text


def test_contenders_on_a_gpu_keep_their_names():
    assert labelled("cuda") | labelled("triton") == {
        "cuda beside": "auto",
        "triton beside": "beside",
        "triton inside": "inside",
    }


SIZES = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 32}


def test_the_command_times_a_whole_step_beside_peft_in_bf16(tmp_path, monkeypatch, capsys):
    whole = steps.WholeStep("tiny", SIZES, 2, 4, torch.bfloat16)
    monkeypatch.setattr(cases, "ON_CPU", [])
    monkeypatch.setattr(steps, "ON_CPU", whole)
    adamw = Mock(wraps=torch.optim.AdamW)
    monkeypatch.setattr(torch.optim, "AdamW", adamw)
    assert main(["bench", "--device", "cpu", "--rounds", "1", "--out", str(tmp_path / "times.json")]) == 0
    times = json.loads((tmp_path / "times.json").read_text())["steps"]["tiny, 2×4, rank 16, bf16"]
    assert set(times) == {"m2a", "peft"} and times["m2a"]["backend"] == "cpu"
    assert {parameter.dtype for parameter in adamw.call_args.args[0]} == {torch.bfloat16}
    assert "no device time" in capsys.readouterr().out


@pytest.mark.parametrize("case", [TINY, Case(48, 3, 5, 4, dropout=0.1)], ids=str)
def test_a_wrong_schedule_and_a_failed_case_cost_only_their_own_times(tmp_path, monkeypatch, case):
    ours, impossible = Contenders._ours, Case(0)

    def wrong_inside(self, projection, backend="auto", schedule="auto"):
        return ours(self, projection, backend, schedule) * (1.1 if schedule == "inside" else 1)

    monkeypatch.setattr(Contenders, "_ours", wrong_inside)
    monkeypatch.setattr(cases, "ON_CPU", [impossible, case])
    assert main(["bench", "--device", "cpu", "--quick", "--rounds", "1", "--out", str(tmp_path / "times.json")]) == 1
    report = json.loads((tmp_path / "times.json").read_text())
    assert set(report["failures"]) == {str(impossible), f"{case}: cpu inside"}
    assert "cpu beside" in report["cases"][str(case)] and "cpu inside" not in report["cases"][str(case)]


def test_warming_up_runs_every_case_and_survives_a_bad_one(monkeypatch):
    monkeypatch.setattr(warm_up, "workers_for", lambda device: 2)
    monkeypatch.setattr(warm_up, "worker_pool", lambda workers: ThreadPoolExecutor(1))
    for work in (TINY, steps.WholeStep("tiny", SIZES, 2, 4, torch.float32)):
        with record_backends() as ran:
            warm_up.compile_ahead([Case(0), pickle.loads(pickle.dumps(work))], CPU)
        assert "cpu" in ran
