"""All that a prediction depends on comes back, and another backbone is noticed."""

import copy
import json
import shutil
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from support.saved_samples import TEXT, logits, on_disk, shaken, small_bert
from support.tiny_models import VOCAB, randomise, tiny_model, tokens
from support.wrapped_models import ATTRIBUTES, IDS, assert_same, wrapped
from transformers import AutoModelForCausalLM, AutoModelForMaskedLM, AutoModelForSequenceClassification

import m2a
from m2a.wrapper import fingerprint, wrapping
from m2a.wrapper.weights import Slot

SAMPLES = Path(__file__).parent / "samples"
pytestmark = pytest.mark.filterwarnings("error:these adapters were trained on another backbone")


def wrap(backbone, **settings):
    return randomise(m2a.get_m2a_model(backbone, m2a.M2AConfig(ATTRIBUTES, rank=2, **settings))).eval()


def saved_tensors(folder):
    return load_file(next(folder.glob("m2a_weights-*")))


def frozen_shapes(folder):
    return {
        key.removeprefix("frozen.backbone."): list(t.shape)
        for key, t in saved_tensors(folder).items()
        if key.startswith("frozen.")
    }


def pretrained(folder, *args, **settings):
    tiny_model(*args, **settings).save_pretrained(folder / "base")
    return folder / "base"


def quantised(kind, folder, **settings):
    settings = transformers.BitsAndBytesConfig(**settings)
    return kind.from_pretrained(folder, device_map="cpu", quantization_config=settings)


def test_a_sample_of_format_2_gives_the_logits_that_it_gave_when_written():
    model = m2a.M2AModel.from_pretrained(small_bert(), SAMPLES / "format_2")
    expected = torch.tensor(json.loads((SAMPLES / "format_2" / "expected.json").read_text()))
    text = TEXT.masked_fill(TEXT == 63, VOCAB + 1)
    assert_same(model(text, attribute_ids={"user": ["c", "b", "a"], "item": [0, 1, None]}).logits, expected)
    assert (model.config.id2label[2], model.config.pad_token_id) == ("good", VOCAB)
    with pytest.warns(UserWarning, match="another backbone"):
        other = tiny_model("bert", num_hidden_layers=1, hidden_size=8, intermediate_size=8)
        m2a.M2AModel.from_pretrained(other, SAMPLES / "format_2")


def test_a_save_does_not_depend_on_the_defaults(tmp_path, monkeypatch):
    model = shaken(wrapped())
    model.save_pretrained(tmp_path)
    monkeypatch.setattr(wrapping, "find_targets", lambda *_: [])
    monkeypatch.setattr(wrapping, "find_head", lambda *_: ["bert.embeddings"])
    assert torch.equal(logits(m2a.M2AModel.from_pretrained(tiny_model("bert"), tmp_path)), logits(model))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"num_hidden_layers": 1}, r"has no bert\.encoder\.layer\.1"),
        ({"hidden_size": 16}, r"had the widths \(24, 24\)"),
    ],
)
def test_a_backbone_without_the_saved_layers_is_refused(settings, message, tmp_path):
    wrapped().save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=message):
        m2a.M2AModel.from_pretrained(tiny_model("bert", **settings), tmp_path)


@pytest.mark.parametrize(
    ("name", "mmap_notices"), [("tables.fine.0.weight", False), ("backbone.classifier.bias", True)]
)
def test_one_changed_bit_is_noticed_unless_it_is_in_a_mapped_table(name, mmap_notices, tmp_path):
    wrapped().save_pretrained(tmp_path)
    tensors = {key: tensor.clone() for key, tensor in saved_tensors(tmp_path).items()}
    tensors[name].view(-1).view(torch.int32)[-1] ^= 1
    save_file(tensors, next(tmp_path.glob("m2a_weights-*")))
    for mmap in (False, True)[: 1 + mmap_notices]:
        with pytest.raises(ValueError, match="checksum"):
            m2a.M2AModel.from_pretrained(tiny_model("bert"), tmp_path, mmap=mmap)
    if not mmap_notices:
        model = m2a.M2AModel.from_pretrained(tiny_model("bert"), tmp_path, mmap=True)
        assert torch.equal(model.tables.fine[0].weight, tensors[name])


@pytest.mark.parametrize(
    ("settings", "message"),
    [({"rank": 10**9}, "its rank is"), ({"attributes": [{"name": "user", "ids": 5, "removed": [5]}]}, "removed id")],
)
def test_settings_that_contradict_the_save_are_refused(settings, message, tmp_path):
    wrapped().save_pretrained(tmp_path)
    saved = json.loads((tmp_path / "m2a_config.json").read_text())
    (tmp_path / "m2a_config.json").write_text(json.dumps(saved | {"config": saved["config"] | settings}))
    with pytest.raises(ValueError, match=message):
        m2a.M2AModel.from_pretrained(tiny_model("bert"), tmp_path)


@pytest.mark.parametrize("resized", ["before wrapping", "after wrapping"])
@pytest.mark.parametrize(("family", "task", "tensors"), [("llama", "clm", 2), ("gpt2", "clm", 1), ("bert", "mlm", 2)])
def test_added_tokens_come_back(family, task, tensors, resized, tmp_path):
    kind, base = AutoModelForMaskedLM if task == "mlm" else AutoModelForCausalLM, pretrained(tmp_path, family, task)
    backbone = kind.from_pretrained(base)
    model = wrap(backbone) if resized == "after wrapping" else None
    backbone.resize_token_embeddings(VOCAB + 3, mean_resizing=False)
    model = wrap(backbone) if model is None else model
    model.save_pretrained(tmp_path / "first")
    assert [shape[0] for shape in frozen_shapes(tmp_path / "first").values()] == [3] * tensors

    again = kind.from_pretrained(base)
    again.resize_token_embeddings(VOCAB + 3, mean_resizing=False)
    m2a.M2AModel.from_pretrained(again, tmp_path / "first").save_pretrained(tmp_path / "second")
    text = tokens().index_fill(1, torch.tensor(2), VOCAB + 1)
    assert torch.equal(
        m2a.load(tmp_path / "second")(text, attribute_ids=IDS).logits, model(text, attribute_ids=IDS).logits
    )


def test_a_reserved_token_that_was_set_by_hand_comes_back_in_a_shortened_vocabulary(tmp_path):
    backbone = AutoModelForCausalLM.from_pretrained(pretrained(tmp_path, "gpt2", "clm", vocab_size=VOCAB + 8))
    backbone.resize_token_embeddings(VOCAB)
    backbone.get_input_embeddings().weight.data[7] = 1
    model = wrap(backbone)
    model.save_pretrained(tmp_path)
    assert frozen_shapes(tmp_path) == {"transformer.wte.weight": [1, 24]}
    with pytest.warns(UserWarning, match=r"wte\.weight is not as in the backbone's checkpoint"):
        model.export_peft(tmp_path / "lora")
    assert torch.equal(logits(m2a.load(tmp_path)), logits(model))


@pytest.mark.parametrize("prepare", [lambda model: model, copy.deepcopy], ids=["loaded", "copied"])
def test_a_part_that_the_checkpoint_lacked_comes_back(prepare, tmp_path):
    backbone = AutoModelForSequenceClassification.from_pretrained(pretrained(tmp_path, "bert", "mlm"))
    model = wrap(prepare(backbone), head_modules=["classifier"])
    model.save_pretrained(tmp_path)
    assert frozen_shapes(tmp_path).keys() == {"bert.pooler.dense.weight", "bert.pooler.dense.bias"}
    assert not any("pooler" in key for key in model.state_dict())
    model.export_peft(tmp_path / "lora")
    exported = load_file(tmp_path / "lora" / "adapter_model.safetensors")
    assert torch.equal(exported["base_model.model.bert.pooler.dense.weight"], backbone.bert.pooler.dense.weight)
    assert torch.equal(logits(m2a.load(tmp_path)), logits(model))


def test_buffers_and_frozen_weights_that_changed_come_back_and_no_others(tmp_path):
    def backbone():
        model = tiny_model("bert")
        model.bert.pooler.activation = torch.nn.BatchNorm1d(24, affine=False)
        model.register_buffer("constant", torch.rand(5, generator=torch.Generator().manual_seed(0)))
        return model

    model = wrap(backbone()).bfloat16().float()
    logits(model.train())
    model.backbone.bert.embeddings.LayerNorm.weight.data += 1e-4
    model.eval().save_pretrained(tmp_path)
    statistics = {f"bert.pooler.activation.{name}" for name in ("running_mean", "running_var", "num_batches_tracked")}
    assert frozen_shapes(tmp_path).keys() == statistics | {"bert.embeddings.LayerNorm.weight"}
    assert torch.equal(logits(m2a.M2AModel.from_pretrained(backbone().bfloat16().float(), tmp_path)), logits(model))


EDITS = {
    "one number": lambda weight: weight[3, 11].mul_(1.0001),
    "a row's sign": lambda weight: weight[3].neg_(),
    "two columns swapped": lambda weight: weight[3, :2].copy_(weight[3, :2].flip(0)),
}


@pytest.mark.parametrize("edit", EDITS)
@pytest.mark.parametrize("when", ["before wrapping", "after wrapping", "with no checkpoint"])
def test_the_least_edit_to_a_frozen_weight_comes_back(edit, when, tmp_path):
    def backbone():
        built = tiny_model("llama", "clm", hidden_size=256, num_hidden_layers=1)
        return built if when == "with no checkpoint" else AutoModelForCausalLM.from_pretrained(base)

    base = pretrained(tmp_path, "llama", "clm", hidden_size=256, num_hidden_layers=1)
    edited = backbone()
    model = None if when == "before wrapping" else wrap(edited)
    for layer in (edited.model.layers[0].self_attn.o_proj, edited.lm_head):
        EDITS[edit](layer.weight.data)
    model = wrap(edited) if model is None else model
    model.save_pretrained(tmp_path)
    assert frozen_shapes(tmp_path) == {"model.layers.0.self_attn.o_proj.weight": [256, 256], "lm_head.weight": [1, 256]}
    assert torch.equal(logits(m2a.M2AModel.from_pretrained(backbone(), tmp_path)), logits(model))


@pytest.mark.parametrize("named", [True, False])
def test_a_merged_model_that_is_wrapped_again_comes_back(named, tmp_path):
    def backbone():
        return AutoModelForCausalLM.from_pretrained(base) if named else tiny_model("llama", "clm")

    base = pretrained(tmp_path, "llama", "clm")
    model = wrap(wrap(backbone(), coarse_scale=1e-3, fine_scale=1e-3).merge(IDS[0]))
    model.save_pretrained(tmp_path)
    assert {name.split(".")[4] for name in frozen_shapes(tmp_path)} == {"q_proj", "v_proj", "up_proj"}
    loaded = m2a.load(tmp_path) if named else m2a.M2AModel.from_pretrained(backbone(), tmp_path)
    assert torch.equal(logits(loaded), logits(model))


def test_a_save_says_that_the_backbones_checkpoint_is_gone(tmp_path):
    model = wrap(AutoModelForCausalLM.from_pretrained(pretrained(tmp_path, "llama", "clm")))
    shutil.move(tmp_path / "base", tmp_path / "moved")
    with pytest.warns(UserWarning, match="checkpoint is gone"):
        model.save_pretrained(tmp_path)
    assert torch.equal(logits(m2a.load(tmp_path, backbone=tmp_path / "moved")), logits(model))


@pytest.mark.filterwarnings("error::UserWarning")
def test_a_variant_beside_the_checkpoint_is_not_taken_for_it(tmp_path):
    base = pretrained(tmp_path, "llama", "clm")
    AutoModelForCausalLM.from_pretrained(base).half().save_pretrained(base, variant="fp16")
    for options in ({"dtype": torch.float32}, {"variant": "fp16"}):
        wrap(AutoModelForCausalLM.from_pretrained(base, **options)).save_pretrained(tmp_path)
        assert not frozen_shapes(tmp_path)


def test_a_save_says_that_it_holds_much_of_the_backbone(tmp_path):
    config = transformers.AutoConfig.from_pretrained(pretrained(tmp_path, "llama", "clm"))
    model = wrap(AutoModelForCausalLM.from_config(config))
    with pytest.warns(UserWarning, match="every save holds it"):
        model.save_pretrained(tmp_path)
    assert torch.equal(logits(m2a.load(tmp_path)), logits(model))


def test_a_backbone_with_no_more_than_an_empty_config_saves_and_loads(tmp_path):
    class Model(torch.nn.Module):
        config = None

        def __init__(self):
            super().__init__()
            self.query = torch.nn.Linear(6, 6)

        def forward(self, inputs_embeds):
            return self.query(inputs_embeds)

    backbone, x = Model(), torch.randn(4, 3, 6)
    model = wrap(copy.deepcopy(backbone))
    model.save_pretrained(tmp_path)
    assert torch.equal(
        m2a.M2AModel.from_pretrained(backbone, tmp_path)(x, attribute_ids=IDS), model(x, attribute_ids=IDS)
    )


def test_state_dict_is_whole_only_while_accelerate_prepares_fsdp():
    from accelerate.utils import fsdp2_prepare_model as real

    def fsdp2_prepare_model(model):
        return model.state_dict()

    model = wrapped()
    assert fsdp2_prepare_model.__name__ == real.__code__.co_name
    assert fsdp2_prepare_model(model).keys() == torch.nn.Module.state_dict(model).keys() > model.state_dict().keys()


def test_settings_come_back_unless_the_user_has_chosen_others(tmp_path):
    base = pretrained(tmp_path, "gpt2", "clm", pad_token_id=None)
    model = wrap(AutoModelForCausalLM.from_pretrained(base, layer_norm_epsilon=0.5))
    model.config.pad_token_id, model.generation_config.eos_token_id = 9, [2, 5]
    model.save_pretrained(tmp_path)
    loaded = m2a.load(tmp_path)
    assert (loaded.config.pad_token_id, loaded.generation_config.eos_token_id) == (9, [2, 5])
    assert torch.equal(logits(loaded), logits(model))
    for given, expected in (({}, 9), ({"pad_token_id": 4}, 4)):
        with pytest.warns(UserWarning, match=r"config\.layer_norm_epsilon is 1e-05, and was 0\.5"):
            loaded = m2a.M2AModel.from_pretrained(AutoModelForCausalLM.from_pretrained(base, **given), tmp_path)
        assert loaded.config.pad_token_id == expected


def test_load_builds_the_class_that_was_saved_with_its_labels_and_dtype(tmp_path):
    base, labels = pretrained(tmp_path, "bert", "mlm"), dict(enumerate("OBIE"))
    model = wrap(transformers.BertForTokenClassification.from_pretrained(base, id2label=labels, dtype=torch.float64))
    model.save_pretrained(tmp_path / "saved")
    shutil.move(base, tmp_path / "moved")
    with pytest.raises(FileNotFoundError, match="backbone="):
        m2a.load(tmp_path / "saved")
    loaded = m2a.load(tmp_path / "saved", backbone=tmp_path / "moved")
    assert loaded.config.id2label == labels
    assert torch.equal(logits(loaded), logits(model))


def test_load_refuses_what_it_cannot_build(tmp_path):
    class Mine(transformers.BertForMaskedLM):
        pass

    wrapped().save_pretrained(tmp_path / "unnamed")
    with pytest.raises(ValueError, match="not loaded by name"):
        m2a.load(tmp_path / "unnamed")
    wrap(Mine.from_pretrained(pretrained(tmp_path, "bert", "mlm"))).save_pretrained(tmp_path / "own")
    with pytest.raises(ValueError, match="'Mine' is not one of transformers'"):
        m2a.load(tmp_path / "own")


@pytest.mark.parametrize(
    "form",
    [
        torch.bfloat16,
        torch.float16,
        {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True},
        {"load_in_4bit": True, "bnb_4bit_quant_type": "fp4", "bnb_4bit_quant_storage": torch.bfloat16},
        {"load_in_8bit": True},
    ],
    ids=["bf16", "fp16", "nf4", "fp4", "int8"],
)
def test_the_fingerprint_survives_rounding_and_still_sees_one_other_layer(form, tmp_path):
    def rounded():
        if isinstance(form, dict):
            return quantised(AutoModelForCausalLM, base, **form)
        return AutoModelForCausalLM.from_pretrained(base, dtype=form)

    base = pretrained(tmp_path, "llama", "clm", hidden_size=64, intermediate_size=64)
    plain, layer = AutoModelForCausalLM.from_pretrained(base), "model.layers.1.mlp.down_proj"
    exact = fingerprint.sample(Slot(plain.get_submodule(layer), "weight"))
    wrap(plain).save_pretrained(tmp_path / "exact")
    model = m2a.M2AModel.from_pretrained(rounded(), tmp_path / "exact")
    assert_same(fingerprint.sample(Slot(model.backbone.get_submodule(layer), "weight")), exact, 0.2)
    model.save_pretrained(tmp_path / "rounded")
    assert not frozen_shapes(tmp_path / "rounded")
    m2a.M2AModel.from_pretrained(AutoModelForCausalLM.from_pretrained(base), tmp_path / "rounded")

    other = AutoModelForCausalLM.from_pretrained(base)
    other.get_submodule(layer).weight.data.normal_(std=0.2)
    with pytest.warns(UserWarning, match=rf"1 of \d+ frozen tensors differ, such as backbone\.{layer}"):
        m2a.M2AModel.from_pretrained(other, tmp_path / "rounded")


def test_a_lightly_tuned_backbone_warns(tmp_path):
    wrapped().save_pretrained(tmp_path)
    other = tiny_model("bert")
    for parameter in other.parameters():
        parameter.data *= 1 + 0.03 * torch.randn(parameter.shape, generator=torch.Generator().manual_seed(0))
    with pytest.warns(UserWarning, match="another backbone"):
        m2a.M2AModel.from_pretrained(other, tmp_path)


def test_format_1_from_a_quantised_classifier_lacks_a_weight_of_the_head_and_loads(tmp_path):
    base = pretrained(tmp_path, "bert", hidden_size=64)
    model = wrap(quantised(AutoModelForSequenceClassification, base, load_in_4bit=True))
    model.save_pretrained(tmp_path)
    path, tensors = tmp_path / "m2a_config.json", {key: t.clone() for key, t in saved_tensors(tmp_path).items()}
    saved = json.loads(path.read_text())
    del tensors["backbone.bert.pooler.dense.weight"]
    save_file(tensors, tmp_path / saved["weights"])
    path.write_text(
        json.dumps({key: saved[key] for key in ("weights", "backbone", "labels", "config")} | {"format_version": 1})
    )
    loaded = m2a.load(
        tmp_path, device_map="cpu", quantization_config=transformers.BitsAndBytesConfig(load_in_4bit=True)
    )
    assert torch.equal(logits(loaded), logits(model))


@pytest.mark.parametrize("train_backbone", [False, True])
def test_a_save_with_added_tokens_goes_to_an_offloaded_backbone_and_back(train_backbone, tmp_path):
    base = pretrained(tmp_path, "llama", "clm", tie_word_embeddings=True)
    backbone = AutoModelForCausalLM.from_pretrained(base)
    backbone.resize_token_embeddings(VOCAB + 3, mean_resizing=False)
    model = shaken(wrap(backbone, train_backbone=train_backbone))
    model.save_pretrained(tmp_path / "first")
    offloaded = on_disk(AutoModelForCausalLM, base, "model.embed_tokens", "model.layers.1", "lm_head")
    loaded = m2a.M2AModel.from_pretrained(offloaded, tmp_path / "first")
    assert_same(logits(loaded), logits(model))
    loaded.save_pretrained(tmp_path / "second")
    assert torch.equal(logits(m2a.load(tmp_path / "second")), logits(model))


def test_an_offloaded_backbone_saves_nothing_frozen_and_keeps_its_fingerprint(tmp_path):
    base = pretrained(tmp_path, "llama", "clm", tie_word_embeddings=True)
    model = wrap(on_disk(AutoModelForCausalLM, base, "model.embed_tokens", "model.layers.1", "lm_head"))
    model.save_pretrained(tmp_path)
    assert not frozen_shapes(tmp_path)
    assert_same(logits(m2a.load(tmp_path)), logits(model))
    other = AutoModelForCausalLM.from_pretrained(base)
    other.model.layers[1].mlp.down_proj.weight.data.neg_()
    with pytest.warns(UserWarning, match="down_proj"):
        m2a.M2AModel.from_pretrained(other, tmp_path)
