"""One projection, and its adapters alone, over the grid of shapes."""

from dataclasses import replace
from functools import partial

import pytest
import torch

from m2a.bench.cases import GRID, ON_GPU, Case
from m2a.bench.contenders import OURS, Contenders
from m2a.bench.memory import peak_bytes, saved_bytes

FORWARD = ", forward"


@pytest.mark.parametrize("case", ON_GPU + GRID if torch.cuda.is_available() else GRID, ids=str)
def test_layer(case, device, in_turns, record):
    emulated = case.dtype == torch.bfloat16 and device.type == "cpu" and not torch.cpu._is_avx512_bf16_supported()
    if emulated and not (case.side or case.lora_each):  # Those two are also compared with our own shared LoRA.
        pytest.skip("this CPU has no bf16 instructions")
    contenders = Contenders(case, device)
    steps = contenders.steps()
    forwards = {name + FORWARD: step for name, step in contenders.steps(backward=False).items() if name != "dense"}
    times = in_turns(steps | (forwards if case.training else {}))
    parameters = [tensor for tensor in (*contenders.leaves[1:], contenders.weight) if tensor is not None]
    record(
        "layer",
        str(case),
        tokens=case.batch * case.seq,
        times={name: times[name] for name in steps},
        forward={name.removesuffix(FORWARD): time for name, time in times.items() if name.endswith(FORWARD)},
        peak_bytes={name: peak_bytes(step, device) for name, step in steps.items()},
        saved_bytes={name: saved_bytes(forward, parameters) for name, forward in contenders.forwards.items()},
    )


@pytest.mark.parametrize("longer", ["batch", "seq"])
def test_ten_times_the_tokens(longer, device, in_turns, record):
    small = Case(batch=8, seq=128)
    large = replace(small, **{longer: 10 * getattr(small, longer)})
    cases = {"large": large, "small": small}
    steps = {size: Contenders(case, device, quick=True).steps()[OURS] for size, case in cases.items()}
    peaks = dict(zip(steps, map(partial(peak_bytes, device=device), steps.values()), strict=True))
    record("growth", f"{small.batch}×{small.seq} to {large.batch}×{large.seq}", times=in_turns(steps), peak_bytes=peaks)
