"""Measure cases, and lay the results out as text.

`m2a bench` writes projections under `cases`, the whole step under `steps`, and whatever raised or disagreed with
PyTorch under `failures`. A contender has these keys, of which the last three are for projections on a GPU:

    ms            calls back to back, until the device has finished: about the larger of host and device time
    backend       for ours, the one that `auto` chose
    host_ms       Python's time to launch one call on an idle GPU, without waiting for it
    device_ms     the same call, replayed from a CUDA graph, with caches not flushed
    not_captured  in its place, why no graph could hold the call
"""

from typing import TYPE_CHECKING, Any

import torch

from m2a.bench.cases import Case
from m2a.bench.contenders import BEST_PYTORCH, OURS, Contenders
from m2a.bench.gpu_timing import add_host_and_device
from m2a.bench.timing import Step, Times, Turns, hardware
from m2a_kernels.dispatch import record_backends

if TYPE_CHECKING:
    from m2a.bench.steps import WholeStep


def measure(case: Case, device: torch.device, rounds: int, *, quick: bool = False, backends: bool = False) -> Times:
    """Return each contender's wall time."""
    return Turns(Contenders(case, device, quick=quick, backends=backends).steps(), device).run(rounds)


def measure_apart(contenders: Contenders, rounds: int) -> Times:
    """Return each contender's wall time and, on a GPU, its host time and device time."""
    steps, device = contenders.steps(), contenders.device
    times = _wall_times(steps, device, rounds)
    if device.type == "cuda":
        add_host_and_device(times, steps, device, rounds)
    return times


def measure_step(whole: "WholeStep", device: torch.device, rounds: int) -> Times:
    """Return wall times alone: the step reads values from the device, so no graph can hold it."""
    return _wall_times({OURS: whole.ours(device), "peft": whole.peft(device)}, device, rounds)


def _wall_times(steps: dict[str, Step], device: torch.device, rounds: int) -> Times:
    with record_backends() as ran:
        steps[OURS]()
    times = Turns(steps, device).run(rounds)
    times[OURS]["backend"] = ", ".join(sorted(set(ran)))
    return times


def best_pytorch(times: Times, by: str = "ms") -> dict[str, Any]:
    """Return the fastest PyTorch form by that time, or nothing if none has it."""
    timed = [times[name] for name in BEST_PYTORCH if by in times.get(name, ())]
    return min(timed, key=lambda time: time[by], default={})


def describe(facts: dict[str, Any]) -> str:
    cpu = ", ".join(str(part) for part in (facts["cpu"], facts.get("instructions")) if part)
    return f"{facts.get('gpu') or f'{cpu}, ' + str(facts['threads']) + ' threads'}, torch {facts['torch']}"


def lay_out(case: "Case | WholeStep", times: Times) -> str:
    work = "a whole training step"
    if isinstance(case, Case):
        work = "forward and backward" if case.training else "forward"
    ours = times[OURS]
    lines = [f"{case}: {work}" + (f"; m2a is the {ours['backend']} backend" if "backend" in ours else "")]
    for name, time in sorted(times.items(), key=lambda item: item[1]["ms"]):
        line = f"  {name:<16}{time['ms']:>10.3f} ms ±{time['noise']:>4.0%}{time['ms'] / ours['ms']:>8.2f}× m2a's time"
        for part in ("host", "device"):
            if (key := f"{part}_ms") in time:
                line += f"   {part}{time[key]:>8.3f} ms" + (f"{time[key] / ours[key]:>7.2f}×" if key in ours else "")
        lines.append(line + (f"   not captured: {time['not_captured']}" if "not_captured" in time else ""))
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
    lines = [f"One projection, forward and backward ({case}), on {describe(hardware(device))}. Less time is better:"]
    for name, time in rows.items():
        ratio = time["ms"] / times[OURS]["ms"]
        lead = f"{ratio:.2f}× faster" if ratio >= 1 else f"{1 / ratio:.2f}× slower"
        comparison = "" if time is times[OURS] else f"   the fused kernels are {lead}"
        lines.append(f"  {name:<26}{time['ms']:>8.2f} ms{comparison}")
    return "\n".join(lines)
