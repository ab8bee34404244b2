"""The benchmarks' machinery. Nothing here asserts a time."""

import json

import pytest
import torch

from m2a.bench import cases, rivals
from m2a.bench.cases import Case
from m2a.bench.contenders import Contenders
from m2a.bench.memory import peak_bytes
from m2a.bench.timing import Turns
from m2a.cli import main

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
