"""`id_token`: a token that each id embeds in its own way."""

import warnings
from contextlib import nullcontext

import peft
import pytest
import torch
import transformers
from support.compiled_blocks import step, use_compiler
from support.packed_calls import padded, segments_seen, spied, with_labels
from support.tiny_models import VOCAB, randomise, tiny_model, tokens
from support.tiny_runs import spelling_tokenizer
from support.wrapped_models import ATTRIBUTES, IDS, assert_same, gradients, wrapped

import m2a
from experiments.tiny_architectures import build
from m2a.data.texts import TextEncoder
from m2a_kernels.dispatch import record_backends

TOKEN = 5
TEXTS = tokens().index_fill(1, torch.tensor([1]), TOKEN)
BATCHING = transformers.ContinuousBatchingConfig(num_blocks=8, max_batch_tokens=16)
ALONE = {"id_token": TOKEN, "fine_targets": [], "coarse_targets": [], "general": False}


@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_it_is_a_vector_for_each_known_id_added_to_that_tokens_embedding(family):
    model, bare = wrapped(family, "clm", **ALONE).train(), tiny_model(family, "clm").double()
    tables = [table.weight.detach().double().requires_grad_() for table in model.tables.fine]
    gains = [c.item() for c in model.get_input_embeddings().adapters[0].fine_c]
    vectors = sum(gain / 4 * t[ids] * (ids >= 0)[:, None] for gain, t, ids in zip(gains, tables, IDS.T, strict=True))
    embedded = bare.get_input_embeddings()(TEXTS) + (TEXTS == TOKEN)[..., None] * vectors[:, None]
    expected = bare(inputs_embeds=embedded, labels=TEXTS)
    expected.loss.backward()

    with record_backends() as ran:
        output = model(TEXTS, attribute_ids=IDS, labels=TEXTS)
    output.loss.backward()
    assert set(ran) == {"cpu"}
    assert_same(output.logits, expected.logits)
    for index, table in enumerate(tables):
        assert_same(gradients(model)[f"tables.fine.{index}.weight"], table.grad)


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize(
    "settings",
    [
        ALONE | {"general": True},
        {"id_token": TOKEN, "storage": "projected"},
        {"id_token": TOKEN, "head_modules": ["wte"]},
    ],
    ids=["alone", "beside adapters", "with embeddings that train"],
)
def test_it_is_saved_merged_and_exported(settings, tied, tmp_path):
    def backbone():
        return tiny_model("gpt2", "clm", tie_word_embeddings=tied)

    model = wrapped("gpt2", "clm", sizes={"tie_word_embeddings": tied}, **settings).eval()
    logits = model(TEXTS, attribute_ids=IDS).logits
    model.save_pretrained(tmp_path / "saved")
    loaded = m2a.M2AModel.from_pretrained(backbone(), tmp_path / "saved")
    assert torch.equal(loaded(TEXTS, attribute_ids=IDS).logits, logits)
    for row in (0, 1):
        assert_same(model.merge(IDS[row])(TEXTS).logits[row], logits[row])
        with pytest.warns(UserWarning, match="would change the head too") if tied else nullcontext():
            model.export_peft(tmp_path / str(row), IDS[row])
        exported = peft.PeftModel.from_pretrained(backbone(), tmp_path / str(row))
        assert_same(exported(TEXTS).logits[row], logits[row])
        if not tied:
            assert_same(exported.merge_and_unload()(TEXTS).logits[row], logits[row])


def test_each_prompt_generates_with_its_own():
    model = wrapped("llama", "clm", **ALONE).eval()
    prompts, settings = TEXTS[:1].expand(4, -1), {"max_new_tokens": 6, "do_sample": False}
    expected = [model.merge(ids).generate(prompts[:1], **settings)[0, 7:].tolist() for ids in IDS]
    assert len(set(map(tuple, expected))) > 1
    assert model.generate(prompts, attribute_ids=IDS, **settings)[:, 7:].tolist() == expected
    served = model.generate_batch(prompts.tolist(), None, BATCHING, attribute_ids=IDS, **settings)
    assert [each.generated_tokens for each in served.values()] == expected


def test_speed_up_changes_nothing(monkeypatch):
    use_compiler(monkeypatch, "m2a_counting")
    fast, plain = (wrapped("llama", "clm", id_token=TOKEN).train() for _ in range(2))
    report = m2a.speed_up(fast)
    assert report["blocks"].applied and report["loss"].applied
    batch = padded((7, 2, 5, 3))
    batch["input_ids"][:, 0] = TOKEN
    with spied() as attend:
        assert_same(step(fast, with_labels(batch)), step(plain, with_labels(batch)), 1e-4)
    assert segments_seen(attend) == (7, 2, 5, 3)


def test_embeddings_keep_their_dtype_under_autocast():
    model = wrapped("llama", "clm", id_token=TOKEN)
    with torch.autocast("cpu", torch.bfloat16):
        states = model(TEXTS, attribute_ids=IDS, output_hidden_states=True).hidden_states
    assert states[0].dtype == torch.float32


def test_a_model_whose_tokens_come_first_keeps_its_samples_apart():
    model = randomise(m2a.get_m2a_model(build("causal", "xlnet"), m2a.M2AConfig(ATTRIBUTES, id_token=TOKEN))).eval()
    square = TEXTS[:, :4]
    alone = [model(square[[row]], attribute_ids=IDS[[row]]).logits for row in range(4)]
    assert_same(model(square, attribute_ids=IDS).logits, torch.cat(alone), 1e-4)


def test_the_dtype_is_the_backbones_though_the_embeddings_train():
    assert (
        wrapped("llama", "clm", dtype=torch.bfloat16, head_modules=["embed_tokens"], id_token=TOKEN).dtype
        == torch.bfloat16
    )


@pytest.mark.parametrize("place", [None, 4, 6], ids=["nowhere", "last", "padding"])
def test_training_on_a_text_that_cannot_use_it_warns(place):
    texts, mask = tokens().index_fill(1, torch.tensor([0]), 1), torch.ones(4, 7).long()
    model, mask[2, 5:] = wrapped("llama", "clm", id_token=1).train(), 0
    with warnings.catch_warnings(action="error"):
        model(texts, mask, attribute_ids=IDS)
    texts[2, 0] = 9
    if place is not None:
        texts[2, place] = 1
    with pytest.warns(UserWarning, match="lacks id_token"):
        model(texts, mask, attribute_ids=IDS)


@pytest.mark.parametrize(
    "marks",
    [
        {"position_ids": torch.tensor([[0, 1, 2, 0, 1, 2, 0, 1]])},
        {"cu_seq_lens_q": torch.tensor([0, 3, 6, 8]).int()},
    ],
)
def test_each_packed_sample_with_a_known_id_needs_it_before_its_end(marks):
    model, marks = (
        wrapped("llama", "clm", id_token=1).train(),
        marks | {"attribute_ids": torch.tensor([[0, 0], [1, 1], [-1, -1]])},
    )
    with warnings.catch_warnings(action="error"):
        model(torch.tensor([[1, 7, 1, 1, 7, 1, 7, 7]]), **marks)
    with pytest.warns(UserWarning, match="lacks id_token"):
        model(torch.tensor([[1, 7, 1, 7, 7, 1, 7, 7]]), **marks)


def test_the_ends_of_one_ids_packed_texts_do_not_count():
    model = wrapped("llama", "clm", id_token=1).train()
    with pytest.warns(UserWarning, match="lacks id_token"):
        model(torch.tensor([[7, 1, 7, 1]]), position_ids=torch.tensor([[0, 1, 0, 1]]), attribute_ids=IDS[:1])


def test_other_calls_that_would_miss_it_are_told():
    model = wrapped("llama", "clm", id_token=1).eval()
    with pytest.warns(UserWarning, match="lacks id_token"):
        model.generate(tokens(), attribute_ids=IDS, max_new_tokens=1)
    with pytest.warns(UserWarning, match="lacks id_token"):
        model.generate_batch([[1, 5], [5]], None, BATCHING, attribute_ids=IDS[:2], max_new_tokens=1)
    with pytest.raises(ValueError, match="pass input_ids"):
        model(inputs_embeds=torch.zeros(4, 7, model.config.hidden_size), attribute_ids=IDS)
    model.set_input_embeddings(torch.nn.Embedding(VOCAB, model.config.hidden_size))
    with pytest.raises(ValueError, match="have been replaced"):
        model(tokens(), attribute_ids=IDS)


def test_the_collator_puts_it_before_each_text_as_the_tokenizer_would_read_it():
    tokenizer = spelling_tokenizer()
    model = wrapped("llama", "clm", attributes={"user": ["ann"]}, id_token=tokenizer.eos_token_id)
    batch = m2a.M2ACollator(tokenizer, model, end_of_text=True)([{"text": "ab", "user": "ann"}])
    assert batch["input_ids"].tolist() == [tokenizer("</s></s>ab</s>").input_ids]
    assert batch["labels"][0, :2].tolist() == [-100, -100]


def test_it_stays_when_the_middle_of_a_long_context_is_cut():
    context = [*[3] * 20, 1, *[4] * 20]
    example = TextEncoder(spelling_tokenizer(), 12, id_token=1).answered(context, [5] * 3)
    assert 1 in example["input_ids"] and len(example["input_ids"]) == 12
    assert example["labels"][-5:].tolist() == [-100, 5, 5, 5, spelling_tokenizer().eos_token_id]


def test_an_export_that_peft_could_not_load_is_refused(tmp_path):
    model = wrapped("llama", "classification", id_token=TOKEN, logit_bias=True)
    with pytest.raises(ValueError, match="cannot load id_token together with the logit bias"):
        model.export_peft(tmp_path, IDS[0])


def test_a_checkpoint_for_another_token_is_refused(tmp_path):
    wrapped("llama", "clm", id_token=1).save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="id_token is 1, and this model's is 2"):
        wrapped("llama", "clm", id_token=2).load_weights(tmp_path)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"id_token": -1}, "id_token is -1"),
        ({"id_token": "<s>"}, "id_token is '<s>'"),
        ({"id_token": VOCAB}, f"only {VOCAB} tokens"),
        ({"id_token": 1, "attributes": {}}, "needs an attribute"),
        ({"id_token": 1, "fine_kind": "lora"}, "fine_kind='lora'"),
    ],
)
def test_what_is_refused(settings, message):
    with pytest.raises(ValueError, match=message):
        wrapped("llama", "clm", **settings)


@pytest.mark.parametrize(("kind", "name"), [("causal", "gemma3_text"), ("seq2seq", "t5")])
def test_embeddings_that_are_scaled_or_several_are_refused(kind, name):
    with pytest.raises(ValueError, match="needs one plain"):
        m2a.get_m2a_model(build(kind, name), m2a.M2AConfig(ATTRIBUTES, id_token=1))
