"""Rivals take turns inside pytest-benchmark's rounds, and `--record` keeps the results, one file for each machine."""

import json
from pathlib import Path

import pytest
import torch

from m2a.bench.timing import Turns, hardware, machine_name
from m2a.runs.backbone import choose_precision

RESULTS = Path(__file__).parent / "results"


def pytest_addoption(parser):
    parser.addoption("--record", action="store_true", help="write the results into benchmarks/results/")
    parser.addoption("--seconds", type=float, default=4.0, help="how long to time each comparison, at least")
    parser.addoption("--data", type=Path, help="the folder that holds sotu/ and critics/")
    parser.addoption("--steps", type=int, default=100, help="how many steps each trainer is timed for")
    parser.addoption("--emulated", action="store_true", help="time whole steps in bf16 even where PyTorch emulates it")


@pytest.fixture(scope="session")
def device():
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


@pytest.fixture(params=["bf16", "fp32"])
def precision(request):
    """People train in bf16 where they can. Where PyTorch emulates it, every rival would be several times slower."""
    chosen = "bf16" if choose_precision("auto") == "bf16" or request.config.getoption("emulated") else "fp32"
    if request.param != chosen:
        pytest.skip(f"whole steps are timed in {chosen} here")
    return request.param


@pytest.fixture
def in_turns(benchmark, device, request):
    """Time the first step with pytest-benchmark, giving each of the others a turn before each of its rounds."""

    def run(steps, *, at_least=9):
        turns, ours = Turns(steps, device), next(iter(steps))
        rounds = max(at_least, round(request.config.getoption("seconds") / turns.round_seconds))
        benchmark.pedantic(lambda: turns.take(ours), setup=lambda: turns.round(without=ours), rounds=rounds)
        return turns.summary()

    return run


@pytest.fixture
def record(benchmark, device, request):
    def write(section, name, **results):
        benchmark.extra_info.update(results)
        if not request.config.getoption("record"):
            return
        facts = hardware(device)
        path = RESULTS / f"{machine_name(facts)}.json"
        recorded = json.loads(path.read_text()) if path.exists() else {"format_version": 1}
        recorded["hardware"] = facts
        recorded.setdefault(section, {})[name] = results
        RESULTS.mkdir(exist_ok=True)
        path.write_text(json.dumps(recorded, indent=1, ensure_ascii=False) + "\n")

    return write
