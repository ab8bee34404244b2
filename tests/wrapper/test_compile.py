"""torch.compile of the whole model, with checkpointing, bf16 and packing."""

import pytest
import torch
from support.tiny_models import tokens
from support.wrapped_models import IDS, LABELS, assert_same, gradients, wrapped

import m2a

POSITIONS = torch.tensor([[0, 1, 2, 0, 1, 0, 1, 2, 3, 0, 1]])


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def packed(ids):
    return {"input_ids": tokens(1, 11), "labels": tokens(1, 11), "position_ids": POSITIONS, "attribute_ids": ids}


def padded(ids):
    return {"input_ids": tokens(len(ids)), "labels": LABELS[: len(ids)], "attribute_ids": ids}


@pytest.mark.parametrize(
    ("family", "batch", "by_row", "checkpointed", "dtype", "compiler", "settings"),
    [
        ("bert", padded, False, False, torch.float32, "aot_eager", {"logit_bias": True}),
        ("gpt2", padded, True, "reentrant", torch.float32, "aot_eager", {}),
        ("llama", packed, True, True, torch.bfloat16, "aot_eager", {"storage": "projected"}),
        pytest.param("llama", packed, True, True, torch.float32, "inductor", {}, marks=pytest.mark.exhaustive),
    ],
)
def test_the_whole_model_is_one_graph(family, batch, by_row, checkpointed, dtype, compiler, settings):
    task = "clm" if batch is packed else "classification"
    model, eager = (wrapped(family, task, dtype=dtype, **settings).train() for _ in range(2))
    # transformers would set this in the first call, and so compile twice.
    model.config.problem_type = "single_label_classification"
    _optimizer = m2a.create_optimizer(model) if by_row else None
    if checkpointed:
        model.gradient_checkpointing_enable({"use_reentrant": checkpointed == "reentrant"})
    compiled = torch.compile(model, fullgraph=True, backend=compiler)
    compiled(**batch(IDS)).loss.backward()
    with torch.compiler.set_stance("fail_on_recompile"):
        compiled(**batch(IDS.flip(0))).loss.backward()
        with pytest.raises(ValueError, match="is 5, but attribute 'user'"):
            compiled(**batch(IDS + torch.tensor([1, 0])))
    for ids in (IDS, IDS.flip(0)):
        eager(**batch(ids)).loss.backward()
    assert {grad.dtype for grad in gradients(model).values()} == {torch.float32}
    assert_same(gradients(model), gradients(eager), 1e-4)


def test_a_new_batch_size_does_not_recompile():
    model = wrapped("distilbert", hide_rate=0.5, coarse_targets=[], fine_targets=["layer.0.attention.q_lin"]).train()
    optimizer = m2a.create_optimizer(model)
    compiled = torch.compile(model, fullgraph=True, dynamic=True, backend="aot_eager")

    def step(batch, length):
        ids = IDS.repeat(3, 1)[:batch].clone()
        compiled(tokens(batch, length), attribute_ids=ids).logits.sum().backward()
        optimizer.step()
        optimizer.zero_grad()

    torch.manual_seed(0)
    before = model.tables.fine[0].weight.clone()
    step(9, 7)
    with torch.compiler.set_stance("fail_on_recompile"):
        step(11, 10)
    assert (model.tables.fine[0].weight != before).any(1).tolist() == [False, True, False, False, True]


@pytest.mark.parametrize("family", ["bert", "gpt2", "llama"])
@pytest.mark.parametrize("autocast", [False, True])
def test_a_bf16_base_trains_fp32_adapters_and_head(family, autocast):
    model, exact = wrapped(family, dtype=torch.bfloat16).train(), wrapped(family).train()
    with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
        output = model(**padded(IDS))
    output.loss.backward()
    exact(**padded(IDS)).loss.backward()
    assert {p.dtype for p in model.parameters() if not p.requires_grad} == {torch.bfloat16}
    assert {grad.dtype for grad in gradients(model).values()} == {torch.float32}
    # bf16 keeps 8 bits, and the gradient passes through some twenty roundings and two softmaxes.
    assert_same(*(torch.cat([g.flatten() for g in gradients(each).values()]) for each in (model, exact)), 0.1)
