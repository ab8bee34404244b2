"""A language model's whole training step after `speed_up`, with all linear layers adapted, beside PEFT's."""

import copy
import time
from functools import partial

import pytest
import torch

import m2a
from benchmarks.language_models import (
    IDS,
    LLAMA_1B,
    LLAMA_8B,
    SMOLLM,
    chunked_loss,
    compile_blocks,
    llama,
    with_ids,
    with_peft,
)
from m2a.bench.memory import peak_bytes
from m2a.bench.steps import draw_ids, stepper
from m2a.runs.backbone import DTYPES
from m2a.speed.parts import PARTS

TWO_LAYERS = LLAMA_8B | {"num_hidden_layers": 2}
CASES = [
    ("SmolLM2-135M", SMOLLM, 8, 64),
    ("SmolLM2-135M", SMOLLM, 2, 512),
    ("Two layers of Llama-8B", TWO_LAYERS, 4, 512),
]
ON_GPU = [("Llama-1B", LLAMA_1B, 8, 512), ("Llama-8B", LLAMA_8B, 4, 512)]


def twin(backbone):
    """Return a copy with the same frozen weights, in the same memory."""
    shared = {id(weight): torch.nn.Parameter(weight.data, requires_grad=False) for weight in backbone.parameters()}
    return copy.deepcopy(backbone, shared)


def ours(backbone, tokens, *, attributes=None, without=()):
    attributes = {"user": IDS} if attributes is None else attributes
    model = with_ids(twin(backbone), attributes)
    report = m2a.speed_up(model, without=without)
    assert [name for name in PARTS if not report[name].applied] == [name for name in PARTS if name in without], report

    def passes(model):
        ids = {"attribute_ids": draw_ids(attributes, len(tokens))} if attributes else {}
        yield model(tokens, labels=tokens, **ids).loss

    return stepper(model, m2a.create_optimizer(model, lr=1e-4), passes)


def rival(backbone, tokens, *, attention="sdpa", compiled=False, liger=False):
    backbone = twin(backbone)
    backbone.set_attn_implementation(attention)
    if liger:
        from liger_kernel.transformers import _apply_liger_kernel_to_instance

        _apply_liger_kernel_to_instance(backbone)
    model = with_peft(backbone)

    def stock_loss(model, tokens):
        return model(tokens, labels=tokens, use_cache=False).loss

    if compiled:
        with torch.no_grad():
            few = tokens[:2, :8]
            torch.testing.assert_close(chunked_loss(model, few), stock_loss(model, few), rtol=1e-2, atol=0)
        compile_blocks(model, dynamic=False)
    loss = chunked_loss if compiled else stock_loss
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=1e-4, fused=True)
    return stepper(model, optimizer, lambda model: [loss(model, tokens)])


def measure(steps, device, in_turns, rounds):
    """A first step's time includes compiling, with whatever PyTorch's cache holds."""
    first = {}
    for name, step in steps.items():
        start = time.perf_counter()
        step()
        first[name] = round(time.perf_counter() - start, 1)
    times = in_turns(steps, at_least=rounds)
    peaks = {name: peak_bytes(step, device) for name, step in steps.items()}
    for name, each in times.items():
        print(f"\n{name}: {each}, {peaks[name] / 1e6:.0f} MB, first step {first[name]} s", end="")
    return {"times": times, "peak_bytes": peaks}


@pytest.fixture(autouse=True)
def fresh_compiler():
    """Each contender compiles the same block's code, and together they would reach the limit on its versions."""
    torch.compiler.reset()
    with torch._dynamo.config.patch(recompile_limit=64, fail_on_recompile_limit_hit=True):
        yield


@pytest.mark.parametrize(
    ("name", "sizes", "rows", "length"),
    [pytest.param(*case, id=f"{case[0]} {case[2]}x{case[3]}") for case in CASES + ON_GPU * torch.cuda.is_available()],
)
def test_step(name, sizes, rows, length, precision, device, in_turns, record):
    given = llama(sizes, device, DTYPES[precision]), torch.randint(1000, 30000, (rows, length), device=device)
    steps = {"m2a": ours(*given), "peft": rival(*given), "peft, compiled": rival(*given, compiled=True)}
    if device.type == "cuda":
        steps["peft, Liger"] = rival(*given, liger=True)
    else:
        steps["peft, compiled, eager attention"] = rival(*given, compiled=True, attention="eager")
    results = measure(steps, device, in_turns, 5 if sizes is TWO_LAYERS else 21)
    record("speed_up", f"{name}, {rows}×{length}, {precision}", **results)


def test_parts(precision, device, in_turns, record):
    build = partial(ours, llama(SMOLLM, device, DTYPES[precision]), torch.randint(1000, 30000, (8, 64), device=device))
    steps = {"m2a": build()} | {f"Without `{name}`": build(without=[name]) for name in PARTS}
    steps |= {"Without `speed_up`": build(without=list(PARTS)), "With no ids": build(attributes={})}
    record("parts", f"SmolLM2-135M, 8×64, {precision}", **measure(steps, device, in_turns, 21))


def test_ten_times_the_tokens(precision, device, in_turns, record):
    backbone = llama(TWO_LAYERS, device, DTYPES[precision])
    rows = {"large": 10, "small": 1}
    steps = {size: ours(backbone, torch.randint(1000, 30000, (n, 256), device=device)) for size, n in rows.items()}
    record(
        "growth", f"a step of two layers of Llama-8B, 256 to 10×256, {precision}", **measure(steps, device, in_turns, 3)
    )
