"""Measure cases, and lay the results out as text."""

from typing import Any

import torch

from m2a.bench.cases import Case
from m2a.bench.contenders import BEST_PYTORCH, OURS, Contenders
from m2a.bench.timing import Turns, hardware

Times = dict[str, dict[str, float]]


def measure(case: Case, device: torch.device, rounds: int, *, quick: bool = False, backends: bool = False) -> Times:
    turns = Turns(Contenders(case, device, quick=quick, backends=backends).steps(), device)
    for _ in range(rounds):
        turns.round()
    return turns.summary()


def best_pytorch(times: Times) -> dict[str, float]:
    return min((times[name] for name in BEST_PYTORCH if name in times), key=lambda time: time["ms"])


def describe(facts: dict[str, Any]) -> str:
    cpu = ", ".join(str(part) for part in (facts["cpu"], facts.get("instructions")) if part)
    return f"{facts.get('gpu') or f'{cpu}, ' + str(facts['threads']) + ' threads'}, torch {facts['torch']}"


def lay_out(case: Case, times: Times) -> str:
    lines = [f"{case}: {'forward and backward' if case.training else 'forward'}"]
    for name, time in sorted(times.items(), key=lambda item: item[1]["ms"]):
        ratio = time["ms"] / times[OURS]["ms"]
        lines.append(f"  {name:<16}{time['ms']:>10.3f} ms ±{time['noise']:>4.0%}{ratio:>8.2f}× m2a's time")
    return "\n".join(lines)


def headline() -> str:
    """Time one projection beside eager PyTorch, in a few seconds."""
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    case = Case(seq=512, rank=128, dtype=torch.bfloat16) if device.type == "cuda" else Case(rank=128)
    times = measure(case, device, 9, quick=True)
    rows = {
        "M2A, fused kernels": times[OURS],
        "M2A, plain PyTorch": best_pytorch(times),
        "one LoRA, plain PyTorch": times["lora"],
    }
    lines = [f"One projection, forward and backward ({case}), on {describe(hardware(device))}:"]
    lines += [
        f"  {name:<26}{time['ms']:>8.2f} ms{time['ms'] / times[OURS]['ms']:>7.2f}×" for name, time in rows.items()
    ]
    return "\n".join(lines)
