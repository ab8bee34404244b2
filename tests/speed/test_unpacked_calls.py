"""A call whose result packing could change takes the ordinary path."""

import copy
import functools
import logging

import pytest
import torch
import torch.nn.functional as F
import transformers
from support.packed_calls import (
    LENGTHS,
    ORDINARY,
    POSITIONS,
    assert_agree,
    models,
    pack,
    padded,
    pair,
    segments_seen,
    spied,
)
from support.tiny_models import randomise, seeded, tiny_llava, tiny_model, tokens, wrap
from support.wrapped_models import IDS, assert_same, wrapped

import m2a
from experiments.architectures import use_flash_stand_in
from m2a.speed.packing import part


@pytest.mark.parametrize("name", ORDINARY)
def test_a_call_that_packing_could_change_takes_the_ordinary_path(name):
    assert_agree(*models(), ORDINARY[name], None)


def test_the_reason_is_logged_once(caplog):
    fast, _ = pair(wrapped("llama", "clm"))
    with caplog.at_level(logging.INFO, "m2a"):
        fast(**ORDINARY["a hole"]), fast(**ORDINARY["a hole"])
    assert caplog.text.count("has a hole") == 1


def test_a_call_without_a_kernel_takes_the_ordinary_path(monkeypatch):
    monkeypatch.setattr(part, "refusal", lambda device, dtype, size, dropout: "no dropout" if dropout else None)
    model = wrap(tiny_model("bert", attention_probs_dropout_prob=0.1))
    assert "not as the model is now: no dropout" in pack(model).detail
    for training, segments in ((True, None), (False, LENGTHS)):
        with spied() as attend:
            model.train(training)(**padded())
        assert segments_seen(attend) == segments


def test_attention_that_someone_has_replaced_is_kept(monkeypatch):
    fast, plain = pair(wrapped("llama", "clm"))
    with monkeypatch.context() as patch:
        patch.setattr(F, "scaled_dot_product_attention", functools.partial(F.scaled_dot_product_attention))
        assert_agree(fast, plain, padded(), None)
    use_flash_stand_in(fast.backbone), use_flash_stand_in(plain.backbone)
    assert_agree(fast, plain, padded(), None)


@pytest.mark.parametrize("path", ["bert.embeddings", "bert.encoder.layer.0.attention.self.value.base"])
def test_a_hook_inside_the_layers_gets_the_rows_of_the_batch(path):
    def steer(module, args, y):
        return y + (torch.arange(y.shape[1]) == 0)[:, None]

    fast, plain = copy.deepcopy(models("bert", "mlm"))
    handles = [model.backbone.get_submodule(path).register_forward_hook(steer) for model in (fast, plain)]
    assert_agree(fast, plain, padded(), None)
    for handle in handles:
        handle.remove()
    assert_agree(fast, plain, padded(), LENGTHS)


def test_a_mask_may_be_cast_on_its_way_to_the_layers_but_not_changed():
    fast, plain = copy.deepcopy(models())

    def passing(change):
        def hook(module, args, kwargs):
            return args, kwargs | {"attention_mask": change(kwargs["attention_mask"])}

        return fast.backbone.register_forward_pre_hook(hook, with_kwargs=True)

    with passing(torch.Tensor.bool):
        assert_agree(fast, plain, padded(), LENGTHS)
    for change in (lambda mask: mask * (torch.arange(7) != 3), lambda mask: mask[:, None, None], lambda mask: None):
        with passing(change), pytest.raises(ValueError, match="another attention_mask"):
            fast(**padded())


def test_a_decoder_that_is_made_bidirectional_later_no_longer_follows_positions():
    fast, plain = copy.deepcopy(models())
    fast.config.is_causal = plain.config.is_causal = False
    batch = {"input_ids": tokens(1, 15), "position_ids": POSITIONS}
    assert_agree(fast, plain, batch | {"attribute_ids": IDS[:1]}, None)
    with pytest.raises(ValueError, match="attend to each other"):
        plain(**batch, attribute_ids=IDS)


def test_flash_attention_reads_a_jump_in_positions_by_its_own_rule(monkeypatch):
    fast, plain = copy.deepcopy(models())
    use_flash_stand_in(fast.backbone), use_flash_stand_in(plain.backbone)
    monkeypatch.setattr(part, "foreign_code", lambda stack: None)
    batch = {"input_ids": tokens(), "attribute_ids": IDS}
    assert_agree(fast, plain, batch | {"position_ids": torch.arange(7)[None]}, (7,) * 4)
    assert_agree(fast, plain, batch | {"position_ids": torch.tensor([[0, 1, 2, 9, 10, 11, 12]])}, None)


def test_vmap_takes_the_ordinary_path():
    backbone, batch = tiny_model("llama", attn_implementation="eager"), padded()
    fast, plain = pair(randomise(m2a.get_m2a_model(backbone, m2a.M2AConfig(rank=2), backend="reference")))
    inputs = batch["input_ids"], batch["attention_mask"]
    actual = torch.vmap(lambda row, mask: fast(row[None], mask[None]).logits[0])(*inputs)
    assert_same(actual, plain(*inputs).logits)


def test_heads_that_pool_keep_the_padding_that_they_would_read():
    encoder, decoder = models("bert", "classification"), models("llama", "classification")
    assert_agree(*encoder, padded(left=True), None)
    assert_agree(*encoder, padded() | {"input_ids": tokens()}, LENGTHS)
    assert_agree(*decoder, padded(left=True), LENGTHS)
    assert_agree(*decoder, padded() | {"input_ids": tokens()}, None)


def test_question_answering_keeps_its_padding():
    backbone = seeded(transformers.AutoModelForQuestionAnswering.from_config, tiny_model("bert", num_labels=2).config)
    fast, plain = pair(wrap(backbone))
    assert_agree(fast, plain, padded(), None)
    assert_agree(fast, plain, padded([5] * 4), (5,) * 4)


def test_cross_attention_takes_the_ordinary_path():
    fast, plain = pair(wrap(tiny_model("gpt2", "clm", add_cross_attention=True)))
    assert_agree(fast, plain, padded() | {"encoder_hidden_states": torch.ones(4, 3, 24)}, None)
    assert_agree(fast, plain, padded(), LENGTHS)


def test_a_window_that_only_the_mask_knows_is_found_though_it_is_long():
    backbone = tiny_model("qwen2", "clm", num_key_value_heads=2, use_sliding_window=True, max_window_layers=0)
    backbone.model.layers[1].self_attn.sliding_window = None
    assert "within the window that it names" in pack(wrap(backbone)).detail


def test_rotations_that_depend_on_the_padded_length_keep_it():
    rope = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 1e4}
    fast, plain = pair(wrap(tiny_model("llama", "clm", rope_parameters=rope, max_position_embeddings=8)))
    batch = padded([12, 9, 4, 2])
    assert_agree(fast, plain, batch, (12, 9, 4, 2))
    batch["attention_mask"][0, 10:] = 0
    assert_agree(fast, plain, batch, None)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_probe_finds_a_block_that_mixes_tokens_outside_attention(dtype):
    backbone = tiny_model("llama", "clm").to(dtype)
    backbone.model.layers[1].mlp.register_forward_hook(lambda module, args, y: y + F.pad(y, (0, 0, 1, -1)))
    model = wrap(backbone)
    assert pack(model) == (False, "its logits would change")
    assert model.model.layers[0].self_attn.config is model.config and not model.model._forward_pre_hooks


def test_models_that_cannot_be_tried_say_so():
    assert "text alone" in pack(wrap(tiny_llava())).detail
    assert "a trial raised" in pack(wrapped("bert", "choice")).detail
    assert "no weights yet" in pack(wrapped().to("meta")).detail


def test_attentions_caches_and_generation_are_the_ordinary_ones():
    fast, plain = (model.eval() for model in pair(wrap(tiny_model("llama", "clm", attn_implementation="eager"))))
    with spied() as attend:
        actual, expected = (model(**padded(), output_attentions=True, use_cache=False) for model in (fast, plain))
        assert torch.equal(actual.attentions[1], expected.attentions[1])
        assert fast(**padded()).past_key_values.get_seq_length() == 7
        assert torch.equal(*(model.generate(**padded(left=True), max_new_tokens=2) for model in (fast, plain)))
    assert not attend.called
    assert_agree(fast, plain, padded() | {"use_cache": False}, LENGTHS)


@pytest.mark.exhaustive
def test_a_model_that_is_compiled_whole_takes_the_ordinary_path():
    assert "compiled whole" in pack(wrap(torch.compile(tiny_model("bert"), backend="eager"))).detail
    fast, plain = models()
    with torch.no_grad():
        actual = torch.compile(fast, backend="eager", fullgraph=True)(**padded()).logits
        assert_same(actual, plain(**padded()).logits)
