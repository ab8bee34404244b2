"""Training with and without `speed_up`, on padded batches whose shapes keep changing, beside float64 on the CPU."""

import pytest
import torch
from support.compiled_blocks import compiled_calls, use_compiler
from support.tiny_models import tokens
from support.wrapped_models import gradients, wrapped

import m2a
from m2a_kernels.dispatch import record_backends

STEPS = 100
TASKS = {"llama": "clm", "gpt2": "clm", "bert": "classification"}

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
# A GPU packs only heads whose size is a multiple of 8.
SIZES = {"llama": {"hidden_size": 32}, "gpt2": {"n_embd": 32}, "bert": {"hidden_size": 32}}
NARROW = {"coarse_targets": "all-linear", "storage": "projected", "kron_side": 2}


def batches(task, device):
    generator, pool = torch.Generator().manual_seed(0), tokens(12, 12)
    for _ in range(STEPS):
        rows = torch.randperm(12, generator=generator)[: int(torch.randint(3, 6, (), generator=generator))]
        lengths = 3 + rows % 10
        mask = torch.arange(lengths.max()) < lengths[:, None]
        texts = pool[rows, : mask.shape[1]] * mask
        labels = texts.masked_fill(~mask, -100) if task == "clm" else rows % 3
        ids = torch.stack([rows % 6 - 1, rows % 3], 1)
        batch = {"input_ids": texts, "attention_mask": mask.long(), "labels": labels, "attribute_ids": ids}
        yield {name: tensor.to(device) for name, tensor in batch.items()}


def prepared(family, dtype, without, **settings):
    """Return a model and its batches. If `without` is None, it is not sped up."""
    task, device = TASKS[family], "cpu" if dtype == torch.float64 else DEVICE
    model, start = (wrapped(family, task, dtype=d, sizes=SIZES[family], **settings) for d in (dtype, torch.bfloat16))
    with torch.no_grad():  # A seed draws other numbers in float64. These are exact in every dtype.
        for own, given in zip(model.train().parameters(), start.parameters(), strict=True):
            own.copy_(given)
    model.to(device)
    if without is not None:
        left_out = {name for name, outcome in m2a.speed_up(model, without=without).items() if not outcome.applied}
        assert left_out - {"projections"} == {*without, *["loss"] * (task != "clm")}
    return model, batches(task, device)


def curve(family, dtype, without=None):
    model, given = prepared(family, dtype, without, fresh=True, **NARROW)
    optimizer, losses = m2a.create_optimizer(model, lr=3e-3), []
    for batch in given:
        loss = model(**batch).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    assert bool(compiled_calls(lambda: model(**batch))) == (without == [])
    return torch.tensor(losses, dtype=torch.float64)


@pytest.mark.parametrize("family", [pytest.param(f, marks=[pytest.mark.exhaustive] * (f != "llama")) for f in TASKS])
@pytest.mark.parametrize(
    ("dtype", "without"),
    [
        pytest.param(torch.float32, ["blocks"], id="fp32"),
        pytest.param(torch.float32, [], id="fp32, compiled", marks=pytest.mark.exhaustive),
        pytest.param(torch.bfloat16, [], id="bf16, compiled", marks=pytest.mark.exhaustive),
    ],
)
def test_the_curve_is_as_near_to_float64_as_the_ordinary_one(monkeypatch, caplog, family, dtype, without):
    use_compiler(monkeypatch, "inductor")
    exact = curve(family, torch.float64)
    assert exact[-10:].mean() < exact[:10].mean() - 0.2
    ordinary, quick = ((curve(family, dtype, each) - exact).abs().mean() for each in (None, without))
    print(f"{family}, {dtype}: mean distance from float64 {ordinary:.1e} without, {quick:.1e} with")
    assert "without compiling" not in caplog.text
    assert ordinary <= max(1e-5, torch.finfo(dtype).eps), "the runs differ by more than rounding"
    assert quick <= 2 * ordinary + 2 * torch.finfo(torch.float32).eps  # The loss itself is rounded to fp32.


@pytest.mark.skipif(DEVICE == "cpu", reason="needs a GPU")
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize(
    ("family", "settings"),
    [("llama", NARROW), ("gpt2", {"fine_kind": "lora", "fine_rank": 2}), ("bert", {})],
    ids=["llama, narrow", "gpt2, a LoRA each", "bert, the paper's"],
)
def test_a_gpus_gradients_are_as_near_to_float64_as_plain_pytorchs(monkeypatch, caplog, family, settings, dtype):
    def solve(dtype, without=None, backend="auto"):
        model, given = prepared(family, dtype, without, backend=backend, **settings)
        with record_backends() as used:
            model(**next(given)).loss.backward()
        return torch.cat([each.double().cpu().flatten() for each in gradients(model).values()]), set(used)

    use_compiler(monkeypatch, "inductor")
    exact, plain = solve(torch.float64)[0], solve(dtype, backend="reference")[0]
    assert (plain - exact).norm() < 0.1 * exact.norm()
    for without in (None, []):
        ours, used = solve(dtype, without)
        assert "triton" in used and "reference" not in used
        assert (ours - exact).norm() <= 2 * (plain - exact).norm()
    assert "without compiling" not in caplog.text
