"""Several ids of one attribute. A list must act as one id whose rows are the mean of its ids' rows."""

import numpy as np
import pandas as pd
import pytest
import torch
from support.tiny_models import tiny_model, tokens
from support.wrapped_models import LABELS, assert_same, gradients, wrapped
from transformers import Trainer, TrainingArguments

import m2a
from m2a.wrapper.ids import as_keys

ATTRIBUTES = {"genre": ["drama", "war", "comedy", "noir"], "user": ["ann", "bo"]}
NAMES = {"genre": [["war", "drama"], "comedy", [], ["noir", "war", "comedy"]], "user": ["bo", None, "ann", "bo"]}


def several(family="bert", task="classification", **settings):
    settings = {"attributes": ATTRIBUTES, "multi_valued": ["genre"], "logit_bias": task == "classification", **settings}
    return wrapped(family, task, **settings)


def one(model, genres, **kwargs):
    return model(tokens(1), attribute_ids={"genre": [genres], "user": ["ann"]}, **kwargs).logits


@pytest.mark.parametrize("storage", ["table", "projected"])
@pytest.mark.parametrize("by_row", [False, True])
def test_a_list_is_the_mean_of_its_rows_and_shares_the_gradient(storage, by_row):
    model, single = several(storage=storage).train(), several(storage=storage, multi_valued=[]).train()
    _optimizer = m2a.create_optimizer(model) if by_row else None
    shares = torch.tensor([[1 / 2, 1 / 2, 0, 0], [0, 0, 1, 0], [0, 0, 0, 0], [0, 1 / 3, 1 / 3, 1 / 3]])
    with torch.no_grad():
        for table in single.tables.of("genre"):
            table.weight.copy_(shares @ table.weight)
    actual = model(tokens(), attribute_ids=NAMES, labels=LABELS)
    expected = single(tokens(), attribute_ids=torch.tensor([[0, 1], [1, -1], [-1, 0], [3, 1]]), labels=LABELS)
    assert_same(actual.logits, expected.logits)
    (actual.loss + expected.loss).backward()
    grads = gradients(single)
    for name in ("tables.fine.0.weight", "tables.bias.0.weight"):
        grads[name] = shares.T @ grads[name]
    assert_same(gradients(model), grads, 1e-4)


def test_the_tensor_form():
    model = several()
    expected = [[[0, 1], [1, -1]], [[2, -1], [-1, -1]], [[-1, -1], [-1, -1]]]
    for genres in (
        [["war", "drama", "war"], "comedy", None],
        [{"war", "drama"}, ("comedy", "new", None), []],
        [{"war": 0.9, "drama": 0.1}.keys(), {1: "comedy"}.values(), range(0)],
        pd.Series([np.array(["drama", "war"]), ["comedy"], float("nan")]),
    ):
        assert model.encode_ids(genre=genres, user=["bo", "cy", None]).tolist() == expected
    assert model.encode_ids(user=["bo"]).tolist() == [[[-1], [1]]]
    assert model.encode_ids(genre=[]).shape == (0, 2, 1)
    counted = several(attributes={"genre": 5})
    assert counted.encode_ids(genre=[[4, 2.0], 3]).tolist() == [[[2, 4]], [[3, -1]]]
    assert counted.encode_ids(genre=torch.tensor([[4, 2], [-1, 3]])).tolist() == [[[2, 4]], [[3, -1]]]


def test_order_repeats_padding_and_unknown_or_removed_ids_change_nothing():
    model = several()
    expected = one(model, ["drama", "war"])
    assert not torch.allclose(expected, one(model, "war"))
    assert torch.equal(one(model, ["war", "new", "drama", "war"]), expected)
    untidy = torch.tensor([[[1, -1, 0, 1, 1], [-1, 0, -1, 0, -1]]])
    assert_same(model(tokens(1), attribute_ids=untidy).logits, expected, 1e-6)
    assert torch.equal(model(tokens(1), attribute_ids=torch.tensor([[1, 0]])).logits, one(model, ["war"]))
    ids = model.encode_ids(genre=[["drama", "war", "noir"]], user=["ann"])
    model.remove_ids(genre=["noir"])
    assert_same(model(tokens(1), attribute_ids=ids).logits, expected, 1e-6)


def test_only_a_list_without_a_known_id_is_unknown():
    model, single = several(), several(multi_valued=[])
    mixed = {"genre": [["drama", "war"], ["new"], ["war", "new"]], "user": ["ann"] * 3}
    text, pair = tokens(1).repeat(3, 1), one(model, ["drama", "war"])
    for unknown in ("general", "mean", "random"):
        model.unknown = single.unknown = unknown
        logits = model(text, attribute_ids=mixed).logits
        assert_same(logits[[0, 2]], torch.cat([pair, one(single, "war")]))
        choices = ATTRIBUTES["genre"] if unknown == "random" else [None]
        assert any(torch.allclose(logits[1], one(single, name), atol=1e-5) for name in choices)


def test_a_list_is_hidden_whole():
    model = several(attributes={"genre": 4})
    ids, text = torch.tensor([[[0, 1, 2]]]).expand(40, -1, -1), tokens(1).repeat(40, 1)
    torch.manual_seed(0)
    logits = model(text, attribute_ids=ids, hide_rate=0.5).logits
    shown, hidden = (
        torch.isclose(logits, model(text, attribute_ids=own).logits, atol=1e-5).all(1)
        for own in (ids, torch.full_like(ids, -1))
    )
    assert (shown ^ hidden).all()
    assert 10 < hidden.sum() < 30


def test_merging_saving_and_use_ids(tmp_path):
    several().save_pretrained(tmp_path)
    model = m2a.M2AModel.from_pretrained(tiny_model("bert"), tmp_path)
    ids = model.encode_ids(**NAMES)
    logits = several()(tokens(), attribute_ids=NAMES).logits
    assert torch.equal(model(tokens(), attribute_ids=ids).logits, logits)
    first = {"genre": [["drama", "war"]], "user": ["bo"]}
    for given in (ids[0], ids[:1], first):
        assert_same(model.merge(given)(tokens()).logits[0], logits[0])
    with model.use_ids(first):
        assert_same(model(tokens()).logits[0], logits[0])
    with pytest.raises(ValueError, match="a list in a list"):
        model.merge({"genre": ["drama", "war"]})


def test_packed_and_with_beams():
    model = several("llama", "clm", fine_targets=["v_proj"], coarse_targets=[])
    ids = model.encode_ids(**NAMES)
    logits = model(tokens(), attribute_ids=ids).logits
    packed = {"input_ids": tokens().view(1, -1), "position_ids": torch.arange(7).repeat(4)[None]}
    assert_same(model(**packed, attribute_ids=ids).logits.view_as(logits), logits)
    with model.use_ids(ids):
        assert_same(model.backbone(tokens()).logits, logits)

    settings = {"max_new_tokens": 3, "min_new_tokens": 3, "num_beams": 2}
    together = model.generate(tokens(), attribute_ids=ids, **settings)
    for row in (0, 3):
        assert torch.equal(together[row], model.merge(ids[row]).generate(tokens()[row, None], **settings)[0])


@pytest.mark.exhaustive
def test_a_compiled_model_trains_on_lists_of_any_length():
    model = several("llama", "clm", fine_targets=["layers.0.self_attn.v_proj"], coarse_targets=[]).train()
    optimizer, compiled = m2a.create_optimizer(model), torch.compile(model, fullgraph=True, backend="aot_eager")
    ids, results = model.encode_ids(**NAMES), []
    for given in (ids.flip(2), ids[:, :, :2].contiguous()):
        for runner in (compiled, model):
            optimizer.zero_grad()
            runner(tokens(), attribute_ids=given, labels=tokens()).loss.backward()
            results.append(gradients(model))
        assert_same(*results[-2:], 1e-4)


def test_the_stock_trainer_takes_lists(tmp_path):
    model, rows = several(), [{"row": row} for row in range(4)]

    def collate(batch):
        own = [each["row"] for each in batch]
        names = {name: [values[row] for row in own] for name, values in NAMES.items()}
        return {"input_ids": tokens()[own], "labels": LABELS[own], "attribute_ids": model.encode_ids(**names)}

    options = {"per_device_train_batch_size": 2, "per_device_eval_batch_size": 2, "remove_unused_columns": False}
    args = TrainingArguments(tmp_path, use_cpu=True, report_to=[], disable_tqdm=True, save_strategy="no", **options)
    before, trainer = model.tables.fine[0].weight.clone(), Trainer(model, args, collate, rows)
    trainer.train()
    assert (model.tables.fine[0].weight != before).any(1).all()
    assert_same(torch.tensor(trainer.predict(rows).predictions), model(tokens(), attribute_ids=NAMES).logits)


def test_a_cache_belongs_to_a_set_of_ids():
    model = several("llama", "clm")
    cache = model(tokens(1), attribute_ids=torch.tensor([[[0, 2, -1], [0, -1, -1]]])).past_key_values
    one(model, ["comedy", "drama", "drama"], past_key_values=cache)
    for other in (["comedy"], ["comedy", "war"], ["comedy", "drama", "war"]):
        with pytest.raises(ValueError, match="filled under other attribute_ids"):
            one(model, other, past_key_values=cache)
    sets = torch.combinations(torch.arange(39, -2, -1), 4)
    assert len(as_keys(sets[:, None]).unique()) == len(sets)


def test_bad_lists_are_refused():
    model = several()
    for ids, error, message in [
        ({"user": [["ann", "bo"]]}, TypeError, "multi_valued"),
        ({"genre": [[["war"]]]}, TypeError, "each of its ids on its own"),
        ({"genre": [map(str.strip, ["war "])]}, TypeError, "each of its ids on its own"),
        (torch.tensor([[[0, 1], [0, 1]]]), ValueError, "several ids of 'user'"),
        (torch.tensor([[[0, 4], [0, -1]]]), ValueError, r"attribute_ids\[0, 0, 1\] is 4"),
        (torch.zeros(1, 2, 0, dtype=torch.int64), ValueError, "slots"),
    ]:
        with pytest.raises(error, match=message):
            model(tokens(1), attribute_ids=ids)
    with pytest.raises(ValueError, match="need M2AConfig"):
        several(multi_valued=[])(tokens(1), attribute_ids=torch.zeros(1, 2, 2, dtype=torch.int64))
    with pytest.raises(ValueError, match="at most 1,024"):
        several(attributes={"genre": 2000}).encode_ids(genre=[list(range(1025))])
    with pytest.raises(TypeError, match="each of its ids on its own"):
        model.add_ids(genre=[["western", "war"]])
    with pytest.raises(TypeError, match="each of its ids on its own"):
        m2a.M2AConfig({"genre": [["drama", "war"], ["war"]]}, multi_valued="genre")
    with pytest.raises(ValueError, match="an entry of multi_valued is 'genres'"):
        m2a.M2AConfig(ATTRIBUTES, multi_valued=["genres"])
