"""An export gives PEFT one combination of ids, exactly, and keeps the rules of the servers that read such folders."""

import json
import re

import peft
import pytest
import torch
from safetensors.torch import load_file
from support.saved_samples import shaken
from support.tiny_models import randomise, tiny_model, tokens, wrap
from support.wrapped_models import IDS, assert_same, wrapped
from transformers import AutoModelForSequenceClassification

import m2a

pytestmark = pytest.mark.filterwarnings("ignore::peft.utils.warning.PeftWarning", "ignore:the head has no bias")
ANN = {"user": [4], "item": [1]}
WIDE = {
    "llama": {"hidden_size": 96, "intermediate_size": 128},
    "bert": {"hidden_size": 96, "intermediate_size": 128},
    "gpt2": {"n_embd": 96},
}


def exported(model, folder, ids=ANN):
    model.export_peft(folder, attribute_ids=ids)
    return json.loads((folder / "adapter_config.json").read_text()), load_file(folder / "adapter_model.safetensors")


def assert_peft_agrees(model, backbone, folder, ids=ANN):
    """The bound is on each logit, and is not relative."""
    settings, _ = exported(model, folder, ids)
    with torch.no_grad(), model.use_ids(ids[None] if torch.is_tensor(ids) else ids):
        theirs, ours = peft.PeftModel.from_pretrained(backbone, folder)(tokens()).logits, model(tokens()).logits
    torch.testing.assert_close(theirs, ours, rtol=0, atol=1e-5)
    return settings


def wide(family, task, **settings):
    def backbone():
        return tiny_model(family, task, initializer_range=0.05, **WIDE[family])

    return randomise(m2a.get_m2a_model(backbone(), m2a.M2AConfig({"user": 5}, **settings))), backbone()


@pytest.mark.parametrize(
    ("family", "task", "rank"),
    [
        ("llama", "clm", 32),
        ("llama", "classification", 32),
        ("gpt2", "clm", 64),
        ("gpt2", "classification", 64),
        ("bert", "classification", 32),
    ],
)
def test_one_user_at_side_4(family, task, rank, tmp_path):
    model, backbone = wide(family, task, rank=16, kron_side=4, logit_bias=task != "clm")
    assert assert_peft_agrees(model, backbone, tmp_path, torch.tensor([3]))["r"] == rank
    mine, other = (model(tokens(), attribute_ids=torch.full((4, 1), user)).logits for user in (3, 2))
    assert (mine - other).abs().max() > 1e-2


@pytest.mark.parametrize(
    ("family", "task", "settings", "ids"),
    [
        ("bert", "classification", {"logit_bias": True, "storage": "projected"}, ANN),
        ("bert", "regression", {"logit_bias": True, "head_modules": []}, IDS[1]),
        ("bert", "classification", {"head_modules": ["pooler"], "coarse": "kron"}, {"item": [2]}),
        ("bert", "classification", {"logit_bias": True, "coarse_targets": ["dense", "classifier"]}, ANN),
        ("bert", "classification", {"logit_bias": True, "multi_valued": ["item"]}, {"user": [1], "item": [[0, 2]]}),
        ("roberta", "classification", {"logit_bias": True, "fine_kind": "lora"}, ANN),
        ("distilbert", "classification", {"logit_bias": True, "unknown": "mean"}, ANN),
        ("distilbert", "classification", {"logit_bias": True, "head_modules": []}, ANN),
        ("albert", "classification", {"without_attributes": ["item"], "unknown": "random"}, {"user": [0]}),
        ("gpt2", "clm", {"fine_kind": "lora"}, ANN),
        ("gpt2", "clm", {"head_modules": ["lm_head"], "kron_side": 2}, ANN),
        ("llama", "clm", {"fine_targets": "all-linear", "multi_valued": ["user"]}, torch.tensor([[0, 3], [1, -1]])),
    ],
)
def test_every_kind_of_model(family, task, settings, ids, tmp_path):
    assert_peft_agrees(shaken(wrapped(family, task, **settings)), tiny_model(family, task), tmp_path, ids)


def test_whatever_else_has_trained_is_saved_whole(tmp_path):
    model = wrapped("gpt2", "clm")
    block = model.backbone.transformer.h[0]
    with torch.no_grad():
        for parameter in (block.ln_1.bias, block.attn.c_attn.bias):
            parameter.requires_grad_().add_(0.3)
    settings = assert_peft_agrees(model, tiny_model("gpt2", "clm"), tmp_path)
    assert settings["modules_to_save"] == ["transformer.h.0.ln_1", "transformer.h.0.attn.c_attn"]


@pytest.mark.parametrize(("labels", "head"), [(3, ["pooler"]), (24, ["pooler"]), (24, None)])
def test_the_logit_bias_finds_the_output_layer_whatever_trains_and_however_wide_it_is(labels, head, tmp_path):
    model = wrap(tiny_model("bert", num_labels=labels), logit_bias=True, head_modules=head)
    assert_peft_agrees(model, tiny_model("bert", num_labels=labels), tmp_path)
    with model.use_ids(ANN):
        assert_same(model.merge(ANN)(tokens()).logits, model(tokens()).logits)


@pytest.mark.filterwarnings("error:.*a LoRA cannot hold")
@pytest.mark.parametrize(("task", "saved"), [("mlm", ["bert.pooler.dense", "classifier"]), ("classification", None)])
def test_a_frozen_head_is_saved_if_the_checkpoint_lacks_it(task, saved, tmp_path):
    tiny_model("bert", task).save_pretrained(tmp_path / "backbone")
    first, second = (AutoModelForSequenceClassification.from_pretrained(tmp_path / "backbone") for _ in range(2))
    model = randomise(m2a.get_m2a_model(first, m2a.M2AConfig.independent({"user": 2})))
    assert assert_peft_agrees(model, second, tmp_path / "out", {"user": [1]})["modules_to_save"] == saved


def test_one_id_is_not_exported_beside_the_rows_of_all(tmp_path):
    model = wrapped()
    model.save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="with the rows of all its ids"):
        model.export_peft(tmp_path, ANN)
    assert not list(tmp_path.glob("adapter_*"))
    model.export_peft(tmp_path)  # Release 0.1.0 allowed this.


def test_a_half_precision_backbone_gives_the_same_factors(tmp_path):
    _, exact = exported(wrapped("llama", "clm"), tmp_path)
    assert_same(exported(wrapped("llama", "clm", dtype=torch.bfloat16), tmp_path)[1], exact, 0)


def test_the_rank_is_that_of_the_sum_and_not_of_its_parts(tmp_path):
    model, backbone = wide("llama", "clm", rank=16, kron_side=4)
    with torch.no_grad():
        model.tables.fine[0].weight[0] = 0
        model.tables.fine[0].weight[1] = 0.3  # Each D then has rank 1, and C has rank 4.
    assert exported(model, tmp_path, {"user": [0]})[0]["r"] == 16
    assert assert_peft_agrees(model, backbone, tmp_path, {"user": [1]})["r"] == 20


def test_an_untrained_export_can_be_trained_in_peft(tmp_path):
    wrapped("llama", "clm", fresh=True).export_peft(tmp_path)
    model = peft.PeftModel.from_pretrained(tiny_model("llama", "clm"), tmp_path, is_trainable=True)
    model(tokens(), labels=tokens()).loss.backward()
    assert all(each.grad.any() for name, each in model.named_parameters() if "lora_B" in name)


@pytest.mark.parametrize("settings", [{}, {"storage": "projected"}, {"fine_kind": "lora"}])
def test_an_export_holds_nothing_of_other_ids(settings, tmp_path):
    model = wrapped(attributes={"user": ["ann", "bo", "cy"]}, logit_bias=True, **settings)
    model.export_peft(tmp_path / "before", {"user": ["bo"]})
    model.remove_ids(user=["ann", "cy"])
    model.export_peft(tmp_path / "after", {"user": ["bo"]})
    before, after = ({path.name: path.read_bytes() for path in (tmp_path / n).iterdir()} for n in ("before", "after"))
    assert before == after and len(before) == 2


def assert_servers_rules(settings, tensors, backbone):
    """The rules of vLLM's `peft_helper.py` and `lora_model.py`, and of SGLang's `lora.py`."""
    assert settings["peft_type"] == "LORA" and isinstance(settings["target_modules"], list)
    assert 0 < settings["r"] <= 512
    assert not any(settings.get(name) for name in ("use_dora", "lora_bias", "bias", "modules_to_save"))
    # SGLang, and vLLM before it read the patterns, scale all layers by lora_alpha / r.
    assert not any(settings.get(name) for name in ("rank_pattern", "alpha_pattern", "use_rslora"))
    leaves = {}
    for key, tensor in tensors.items():
        path, leaf, side = re.fullmatch(
            r"base_model\.model\.(.*layers\.\d+\..*)\.(\w+)\.lora_([AB])\.weight", key
        ).groups()
        layer = backbone.get_submodule(f"{path}.{leaf}")
        assert tensor.shape == ((settings["r"], layer.in_features), (layer.out_features, settings["r"]))[side == "B"]
        assert f"{path}.{leaf}" in settings["target_modules"]
        leaves.setdefault(path, set()).add(leaf)
    for own in leaves.values():  # SGLang stacks these, and fills in only a missing key or up.
        assert not own & {"q_proj", "k_proj", "v_proj"} or own >= {"q_proj", "v_proj"}
        assert "up_proj" not in own or "gate_proj" in own


@pytest.mark.parametrize(
    "settings",
    [{"kron_side": 4}, {"fine_kind": "lora"}, {"kron_side": 4, "fine_targets": ["k_proj"], "coarse_targets": []}],
)
def test_a_language_model_keeps_the_servers_rules(settings, tmp_path):
    model, backbone = wide("llama", "clm", **settings)
    assert_servers_rules(*exported(model, tmp_path, {"user": [1]}), backbone)
    assert_peft_agrees(model, backbone, tmp_path, {"user": [1]})


def test_what_vllm_refuses_is_said(tmp_path):
    backbone = tiny_model("llama", "clm", hidden_size=576, num_hidden_layers=1)
    model = randomise(m2a.get_m2a_model(backbone, m2a.M2AConfig({"user": 1})))
    with pytest.warns(UserWarning, match=r"rank 576.*vLLM takes at most 512.*kron_side=4"):
        model.export_peft(tmp_path, {"user": [0]})
    with pytest.warns(UserWarning, match="the head has no bias.*vLLM refuses it"):
        wrapped("llama", logit_bias=True).export_peft(tmp_path, ANN)


@pytest.mark.parametrize(
    ("settings", "ids", "message"),
    [
        ({}, {"user": ["Ann"]}, "attribute 'user' has no id 'Ann'"),
        ({}, {"user": ["gone"]}, "attribute 'user' has no id 'gone'"),
        ({}, torch.tensor([2]), "id 2 of attribute 'user' was removed"),
        ({}, {"author": ["ann"]}, "the attribute is 'author'"),
        ({}, {"user": ["ann", "bo"]}, "2 rows"),
        ({"multi_valued": ["user"]}, {"user": [["ann", "b"]]}, "has no id 'b'"),
        ({"unknown": "mean"}, None, "other ids' adapters would stand in"),
        ({"unknown": "random"}, torch.tensor([-1]), "other ids' adapters would stand in"),
        ({"train_backbone": True}, {"user": ["ann"]}, "not a LoRA"),
        ({"coarse_targets": [], "general": False}, None, "no LoRA to export"),
    ],
)
def test_refusals_write_nothing(settings, ids, message, tmp_path):
    model = wrapped(attributes={"user": ["ann", "bo", "gone"]}, **settings)
    model.remove_ids(user=["gone"])
    with pytest.raises(ValueError, match=message):
        model.export_peft(tmp_path / "out", ids)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("table", ["fine", "bias"])
def test_values_that_are_not_finite_are_refused(table, tmp_path):
    model = wrapped(logit_bias=True)
    getattr(model.tables, table)[0].weight.data[4, 0] = torch.nan
    with pytest.raises(ValueError, match="not finite"):
        model.export_peft(tmp_path, ANN)
