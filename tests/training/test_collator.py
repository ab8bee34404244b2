import numpy as np
import pytest
import torch
from support.tiny_models import tiny_model
from support.tiny_runs import tiny_tokenizer
from transformers import TrainingArguments

from m2a import M2AConfig, M2ARecipe, M2ATrainer, get_m2a_model
from m2a.training import M2ACollator

GENRES = [["war", "farm"], "fun", [], None, np.array(["war", "new"])]
ROWS = [{"text": "good", "label": 1, "user": "bo", "genre": genre} for genre in GENRES]


@pytest.fixture
def model():
    config = M2AConfig({"user": ["ann", "bo"], "genre": ["farm", "fun", "war"]}, multi_valued=["genre"])
    return get_m2a_model(tiny_model("bert"), config)


def test_lists_of_names_and_of_numbers_are_padded_alike(model):
    collate = M2ACollator(tiny_tokenizer(), model)
    expected = [[[1, -1], own] for own in ([0, 2], [1, -1], [-1, -1], [-1, -1], [2, -1])]
    assert collate(ROWS)["attribute_ids"].tolist() == expected
    numbers = [[1, [0, 2]], np.array([1, 1]), [1, []], torch.tensor([[1], [-1]]), [[1], np.array([2])]]
    assert collate([{"text": "good", "attribute_ids": ids} for ids in numbers])["attribute_ids"].tolist() == expected


@pytest.mark.parametrize("label", [[0, 1], np.array([0, 1]), torch.tensor([0.0, 1.0])])
def test_a_list_is_no_label(model, label):
    with pytest.raises(ValueError, match="is a list"):
        M2ACollator(tiny_tokenizer(), model)([ROWS[0] | {"label": label}])


def test_both_views_train_on_lists_and_each_id_counts_its_rows(model, tmp_path):
    rows = ROWS[1:2] * 4096 + ROWS
    arguments = TrainingArguments(tmp_path, max_steps=1, save_strategy="no", use_cpu=True, report_to="none")
    recipe = M2ARecipe(general_weight=0.5, kl_weight=1.0, shrinkage=1.0)
    trainer = M2ATrainer(model, arguments, recipe=recipe, train_dataset=rows, processing_class=tiny_tokenizer())
    assert trainer._id_counts()["genre"].tolist() == [1, 4097, 2]
    trainer.train_dataset = ROWS[:1]
    trainer.train()
    assert model.tables.fine[1].weight.any(1).tolist() == [True, False, True]


def test_the_end_of_a_text_is_learned_though_it_is_the_padding_too():
    model = get_m2a_model(tiny_model("gpt2", "clm", pad_token_id=2), M2AConfig({"user": ["ann"]}))
    rows = [{"text": text, "user": "ann"} for text in ("good", "bad [SEP]", "good bad", "bad bad good good")]
    batch = M2ACollator(tiny_tokenizer("gpt2"), model, max_length=3, end_of_text=True)(rows)
    assert batch["input_ids"].tolist() == [[6, 2, 2], [5, 2, 2], [6, 5, 2], [5, 5, 6]]
    assert batch["labels"].tolist() == [[6, 2, -100], [5, 2, -100], [6, 5, 2], [5, 5, 6]]
    assert batch["attention_mask"].sum(1).tolist() == [2, 2, 3, 3] and batch["attribute_ids"].tolist() == [[0]] * 4
    released = M2ACollator(tiny_tokenizer("gpt2"), model)(rows[:1])
    assert released["input_ids"].tolist() == [[6]] and "labels" not in released
    with pytest.raises(ValueError, match="have 'input_ids'"):
        M2ACollator(tiny_tokenizer("gpt2"), model, end_of_text=True)([{"input_ids": [6], "user": "ann"}])


@pytest.mark.parametrize(("family", "task"), [("gpt2", "classification"), ("bert", "mlm")])
def test_only_a_causal_language_model_takes_an_end_of_text(family, task):
    with pytest.raises(ValueError, match="for causal language models"):
        M2ACollator(tiny_tokenizer(family), get_m2a_model(tiny_model(family, task), M2AConfig()), end_of_text=True)
