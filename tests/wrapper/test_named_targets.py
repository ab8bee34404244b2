"""`query-value` and `task-head`, which name layers in any architecture."""

import peft
import pytest
import torch
from support.merged_models import assert_each_gets_its_own
from support.packed_calls import spied
from support.tiny_models import FAMILIES, tiny_model, tokens
from support.wrapped_models import ATTRIBUTES, IDS, LABELS, assert_same, gradients, wrapped

import m2a
from m2a.wrapper.targets import find_targets
from m2a_kernels.dispatch import record_backends

BOTH = {"fine_targets": ["query-value", "task-head"], "kron_side": 4}


def shapes(model, **settings):
    return {t.name: t.shape for t in find_targets(model, m2a.M2AConfig(ATTRIBUTES, **settings)) if t.fine}


@pytest.mark.parametrize("family", FAMILIES)
def test_query_value_is_the_default(family):
    assert shapes(tiny_model(family), fine_targets="query-value") == shapes(tiny_model(family))


@pytest.mark.parametrize(
    ("family", "hidden", "output"),
    [
        ("bert", ["bert.pooler.dense"], "classifier"),
        ("albert", ["albert.pooler"], "classifier"),
        ("roberta", ["classifier.dense"], "classifier.out_proj"),
        ("distilbert", ["pre_classifier"], "classifier"),
        ("llama", [], "score"),
    ],
)
def test_an_id_weighs_many_features_for_each_output(family, hidden, output):
    found = shapes(tiny_model(family), fine_targets="task-head", kron_side=4)
    assert found == dict.fromkeys(hidden, (6, 4, 4, 6)) | {output: (2, 12, 1, 3)}


def test_a_layer_that_is_named_or_given_a_shape_keeps_its_own():
    assert shapes(tiny_model("bert"), fine_targets="classifier") == {"classifier": (24, 1, 1, 3)}
    given = shapes(tiny_model("bert"), fine_targets="task-head", factor_shapes={"classifier": (8, 3, 3, 1)})
    assert given["classifier"] == (8, 3, 3, 1)


def test_a_language_model_has_no_task_head():
    with pytest.raises(ValueError, match="'task-head', but LlamaForCausalLM has no such layer"):
        wrapped("llama", "clm", **BOTH)


@pytest.mark.parametrize(
    ("family", "task", "settings"),
    [
        ("bert", "classification", {"storage": "projected", "logit_bias": True}),
        ("roberta", "regression", {}),
        ("gpt2", "classification", {}),
        ("distilbert", "classification", {"fine_kind": "lora", "fine_rank": 2}),
    ],
)
def test_each_id_gets_its_own_head_when_merged_saved_and_exported(family, task, settings, tmp_path):
    model = wrapped(family, task, **BOTH | settings)
    logits = assert_each_gets_its_own(model, input_ids=tokens())
    model.save_pretrained(tmp_path / "saved")
    loaded = m2a.M2AModel.from_pretrained(tiny_model(family, task), tmp_path / "saved")
    assert torch.equal(loaded(tokens(), attribute_ids=IDS).logits, logits)
    model.export_peft(tmp_path / "one", IDS[0])
    assert_same(
        peft.PeftModel.from_pretrained(tiny_model(family, task), tmp_path / "one")(tokens()).logits[0], logits[0]
    )


@pytest.mark.parametrize("family", ["bert", "llama"])
def test_the_kernels_gradients_on_a_padded_batch_are_float64s_with_speed_up_too(family):
    mask = torch.arange(7) < torch.tensor([7, 3, 5, 2])[:, None]
    batch = {"input_ids": tokens() * mask, "attention_mask": mask, "attribute_ids": IDS, "labels": LABELS}
    exact, quick = (wrapped(family, **BOTH).train() for _ in range(2))
    exact.double().backend = "reference"
    exact(**batch).loss.backward()
    m2a.speed_up(quick, without="blocks")
    with record_backends() as backends, spied() as attend:
        quick(**batch).loss.backward()
    assert set(backends) == {"cpu"} and attend.called
    assert_same(gradients(quick), gradients(exact), 1e-4)
