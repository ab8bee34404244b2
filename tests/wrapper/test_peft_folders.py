"""PEFT's folders become the ids of one attribute."""

import json

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file
from support.saved_samples import shaken
from support.tiny_models import tiny_model, tokens
from support.wrapped_models import assert_same

import m2a

pytestmark = pytest.mark.filterwarnings("ignore:.*(fan_in_fan_out|save_embedding_layers|tie_word_embeddings)")
LORAS = {
    "llama": {
        "ann": {"r": 2, "lora_alpha": 8},
        "bo": {"r": 5, "lora_alpha": 3, "use_rslora": True, "target_modules": "all-linear", "lora_dropout": 0.1},
        "cy": {"r": 3, "rank_pattern": {"0.self_attn.q_proj": 7}, "alpha_pattern": {r"v_\w+": 1}},
        7: {"r": 1, "target_modules": ["k_proj", "down_proj"], "layers_to_transform": [1]},
        "head": {"r": 2, "target_modules": ["lm_head"]},
    },
    "gpt2": {"ann": {"r": 2}, "bo": {"r": 4, "target_modules": r".*mlp\.c_.*"}},
    "bert": {"ann": {"r": 2}, "bo": {"r": 4, "target_modules": ["key", "output.dense"]}},
}


def backbone(family="llama", **settings):
    return tiny_model(family, "mlm" if family == "bert" else "clm", **settings)


def save(folder, family="llama", **settings):
    """Return PEFT's logits."""
    model = shaken(peft.get_peft_model(backbone(family), peft.LoraConfig(**settings))).eval()
    model.save_pretrained(folder)
    return model(tokens()).logits


def edit(folder, **changes):
    path = folder / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def load(folder, model=None, **options):
    return m2a.M2AModel.from_peft(backbone() if model is None else model, {"user": {"ann": folder}}, **options)


@pytest.mark.parametrize("family", LORAS)
def test_each_id_gives_pefts_logits_and_comes_back_out(family, tmp_path):
    expected = {name: save(tmp_path / str(name), family, **settings) for name, settings in LORAS[family].items()}
    model = m2a.M2AModel.from_peft(backbone(family), {"user": {name: tmp_path / str(name) for name in expected}})
    assert not model.training and model.m2a_config.fine_rank == (7 if family == "llama" else 4)
    expected[None] = backbone(family)(tokens()).logits
    batch = {
        "input_ids": tokens().repeat(len(expected), 1),
        "attribute_ids": {"user": [n for n in expected for _ in "1234"]},
    }
    assert_same(dict(zip(expected, model(**batch).logits.split(4), strict=True)), expected, 1e-5)

    model.save_pretrained(tmp_path / "all")
    assert torch.equal(
        m2a.M2AModel.from_pretrained(backbone(family), tmp_path / "all")(**batch).logits, model(**batch).logits
    )
    model.export_peft(tmp_path / "out", {"user": ["ann"]})
    back = peft.PeftModel.from_pretrained(backbone(family), tmp_path / "out")
    assert back.peft_config["default"].r == 2
    assert_same(back(tokens()).logits, expected["ann"], 1e-5)


def test_all_linear_may_be_saved_as_that_word(tmp_path):
    expected = save(tmp_path, target_modules="all-linear")
    edit(tmp_path, target_modules="all-linear")
    assert_same(load(tmp_path)(tokens(), attribute_ids={"user": ["ann"] * 4}).logits, expected, 1e-5)


def test_settings_change_no_logit(tmp_path):
    expected = save(tmp_path, r=2)
    model = load(tmp_path, fine_rank=4, fine_scale=3.0, fine_targets="all-linear", coarse_targets=["up_proj"])
    assert_same(model(tokens(), attribute_ids={"user": ["ann"] * 4}).logits, expected, 1e-5)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"use_dora": True}, "use_dora=True, and DoRA rescales"),
        ({"modules_to_save": ["norm"]}, "modules_to_save=.*all ids share the head"),
        ({"bias": "all"}, "bias='all'"),
        ({"lora_bias": True}, "lora_bias=True"),
        ({"init_lora_weights": "pissa"}, "changes the backbone's weights"),
        ({"alora_invocation_tokens": [5], "task_type": "CAUSAL_LM"}, "alora_invocation_tokens"),
        ({"target_modules": ["embed_tokens"]}, "holds model.embed_tokens"),
    ],
)
@pytest.mark.filterwarnings("ignore::peft.utils.warning.PeftWarning")
def test_what_is_more_than_a_lora_is_refused(settings, message, tmp_path):
    save(tmp_path, **settings)
    with pytest.raises(ValueError, match=f"cannot load {tmp_path} as the LoRA of 'ann': .*{message}"):
        load(tmp_path)


def rewrite(folder, change):
    path = folder / "adapter_model.safetensors"
    save_file({key: each.clone() for key, each in change(load_file(path)).items()}, path)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda folder: (folder / "adapter_config.json").unlink(), "there is no adapter_config.json"),
        (lambda folder: (folder / "adapter_config.json").write_text("{"), "Expecting"),
        (lambda folder: (folder / "adapter_model.safetensors").rename(folder / "adapter_model.bin"), "is a pickle"),
        (lambda folder: (folder / "adapter_model.safetensors").write_text("cut"), "header"),
        (lambda folder: edit(folder, peft_type="IA3"), "its peft_type is 'IA3'"),
        (lambda folder: edit(folder, use_a_later_variant=True), "use_a_later_variant=True"),
        (lambda folder: edit(folder, r=4), "its settings and this backbone need"),
        (lambda folder: edit(folder, lora_alpha=None), "its lora_alpha for .* is None"),
        (lambda folder: edit(folder, target_modules=["q_proj"]), "v_proj, which PEFT .* its target_modules"),
        (lambda folder: edit(folder, exclude_modules=["v_proj"]), "v_proj, which PEFT .* its exclude_modules"),
        (lambda folder: edit(folder, layers_to_transform=0), r"layers\.1\..* its layers_to_transform"),
        (lambda folder: rewrite(folder, lambda all_: dict(list(all_.items())[1:])), r"are \[None, "),
        (lambda folder: rewrite(folder, lambda all_: {key: each / 0 for key, each in all_.items()}), "not finite"),
    ],
)
def test_a_damaged_folder_is_refused_and_the_backbone_stays_as_it_was(damage, message, tmp_path):
    save(tmp_path)
    damage(tmp_path)
    model = backbone()
    with pytest.raises(ValueError, match=message):
        load(tmp_path, model)
    assert list(map(type, model.modules())) == list(map(type, backbone().modules()))


def test_another_backbone_is_refused(tmp_path):
    save(tmp_path / "head", target_modules=["lm_head"])
    with pytest.raises(ValueError, match=r"holds lm_head\.base_layer\.weight"):
        load(tmp_path / "head", backbone(seed=1))
    save(tmp_path)
    with pytest.raises(ValueError, match="has no such linear layer"):
        load(tmp_path, backbone(num_hidden_layers=1))
    with pytest.raises(ValueError, match="this backbone need"):
        load(tmp_path, backbone(hidden_size=32))

    edit(tmp_path, base_model_name_or_path="maker/base")
    edit(tmp_path / "head", base_model_name_or_path="maker/chat")
    with pytest.raises(ValueError, match=r"trained on 'maker/base', and .* on 'maker/chat'"):
        m2a.M2AModel.from_peft(backbone(), {"user": {"ann": tmp_path, "bo": tmp_path / "head"}})
    with pytest.raises(ValueError, match=r"the backbone is 'maker/chat'.*allow_other_backbone=True"):
        load(tmp_path, backbone(name_or_path="maker/chat"))
    load(tmp_path, backbone(name_or_path="maker/base"))
    load(tmp_path, backbone(name_or_path="mirror/base"), allow_other_backbone=True)


@pytest.mark.parametrize("folders", [{"ann": "loras/ann"}, ["loras/ann"], {"user": {}}, {"a": {}, "b": {}}])
def test_the_form_of_the_argument_is_explained(folders):
    with pytest.raises((TypeError, ValueError), match=r"expected one attribute's|one or more folders"):
        m2a.M2AModel.from_peft(backbone(), folders)
