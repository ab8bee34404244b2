"""Projections of one input share a call, whether or not they have an adapter for each id."""

import copy

import pytest
import torch
from support.compiled_blocks import assert_same_step, batch, only, step
from support.tiny_models import randomise
from support.wrapped_models import assert_same, wrapped

from m2a.wrapper import shortcuts
from m2a_kernels import entry


@pytest.fixture
def calls(monkeypatch):
    """The number of projections in each call of the kernels."""
    seen, project = [], entry.project

    def spy(call, *args, **kwargs):
        seen.append(len(call.projections))
        return project(call, *args, **kwargs)

    monkeypatch.setattr(entry, "project", spy)
    return seen


def both(family="llama", task="clm", **settings):
    fast, plain = (wrapped(family, task, **{"coarse_targets": "all-linear", **settings}).train() for _ in range(2))
    assert only(fast, "projections")["projections"].applied
    return fast, plain


@pytest.mark.parametrize(
    ("family", "task", "settings", "expected"),
    [
        ("llama", "clm", {}, [3, 1, 2, 1]),
        ("llama", "clm", {"attributes": {}}, [3, 1, 2, 1]),
        ("llama", "clm", {"attributes": {}, "coarse": "kron"}, [3, 1, 2, 1]),
        ("llama", "clm", {"attributes": {}, "coarse_targets": ["v_proj", "up_proj"], "train_backbone": True}, [3, 2]),
        ("bert", "classification", {"attributes": {}}, [3, 1, 1, 1]),
    ],
)
def test_they_share_a_call_and_give_the_same(calls, family, task, settings, expected):
    fast, plain = both(family, task, **settings)
    found = step(fast, batch(fast))
    assert calls == 2 * expected
    assert_same(found, step(plain, batch(plain)))


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_with_dropout(reentrant):
    checkpointed, kept = (both(attributes={}, dropout=0.3)[0] for _ in range(2))
    checkpointed.gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert_same_step(checkpointed, kept)


def test_a_checkpoint_that_brings_no_frame_saves_the_same_tensors():
    fast, plain = both(attributes={})
    mlp = fast.backbone.model.layers[1].mlp
    mlp.forward = lambda x: torch.utils.checkpoint.checkpoint(type(mlp).forward, mlp, x, use_reentrant=False)
    assert_same_step(fast, plain)


def test_a_layer_that_is_hooked_later_leaves_its_group():
    models = both()
    for model in models:
        model.backbone.model.layers[0].mlp.up_proj.base.register_forward_hook(lambda module, args, y: 2 * y)
    assert_same_step(*models)


def test_an_input_that_is_changed_in_place_is_read_again():
    def gate_then_up(model):
        mlp, x = model.backbone.model.layers[0].mlp, torch.ones(2, 24)
        mlp.gate_proj(x)
        return mlp.up_proj(x.mul_(2))

    assert_same(*map(gate_then_up, both()))


def test_disabled_adapters_stay_out():
    fast, plain = both(attributes={}, coarse_targets=["v_proj", "up_proj"])
    with fast.disable_adapter(), plain.disable_adapter():
        assert torch.equal(fast(**batch(fast)).logits, plain(**batch(plain)).logits)


def test_a_copy_uses_its_own_layers_and_undoing_splits_the_calls(calls):
    fast, plain = (randomise(copy.deepcopy(model), seed=3) for model in both(attributes={}, coarse_targets=["up_proj"]))
    assert_same_step(fast, plain)
    shortcuts.undo(fast.backbone)
    assert_same_step(fast, plain)
    assert calls == [2, 2, 1, 1, 1, 1, 1, 1]
    assert type(fast.backbone.model.layers[0].mlp.gate_proj) is torch.nn.Linear


def test_it_says_when_there_is_nothing_to_share():
    assert "no adapted layer" in only(wrapped("gpt2", "clm"), "projections")["projections"].detail
    in_attention = wrapped("llama", "clm", coarse_targets=["q_proj", "v_proj"])
    assert "share a call already" in only(in_attention, "projections")["projections"].detail
    model = wrapped("llama", "clm", coarse_targets="all-linear")
    for block in model.backbone.model.layers:
        block.mlp.up_proj.register_forward_pre_hook(lambda module, args: None)
    assert "hooked" in only(model, "projections")["projections"].detail
