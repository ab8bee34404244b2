"""Each sample trains its own ids, however TRL lays the batch out."""

import subprocess
import sys

import datasets
import pytest
import torch
import trl
from support import trl_runs
from support.packed_calls import spied
from support.tiny_models import tiny_model
from support.trl_runs import CHOSEN, COLUMNS, EOS, PROMPTS, STEPS, ids, log_probs, named, spelled, tokenizer
from support.wrapped_models import assert_same, snapshot

import m2a

TEXTS = [[*prompt, *answer, EOS] for prompt, answer in zip(PROMPTS, CHOSEN, strict=True)]
# The samples have 7, 3, 6, 3, 10 and 6 tokens, so all packed rows fit one batch, and most need padding.
PACKED = {"packing": True, "max_length": 13, "per_device_train_batch_size": 6, "gradient_accumulation_steps": 1}
LAYOUTS = {
    "padded": {},
    "flat": {"padding_free": True, "max_length": None},
    "packed": PACKED,
    "packed and flat": PACKED | {"padding_free": True, "shuffle_dataset": True},
}


def answers(columns=COLUMNS):
    return datasets.Dataset.from_dict({"prompt": spelled(PROMPTS), "completion": spelled(CHOSEN), **columns})


def trainer_of(model, folder, data=None, given=None, **settings):
    arguments = trl.SFTConfig(folder, **STEPS | settings)
    data = answers() if data is None else data
    return m2a.trl.SFTTrainer(model, arguments, train_dataset=data, processing_class=tokenizer(), **given or {})


def loss_of(model, columns=COLUMNS):
    own = [log_probs(model, text, ids(i, columns))[len(PROMPTS[i]) - 1 :] for i, text in enumerate(TEXTS)]
    return -torch.cat(own).mean()


@pytest.mark.parametrize("fast", [False, True])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_training_and_evaluation_equal_a_loop_over_single_samples(layout, fast, tmp_path):
    def make(model):
        assert not fast or m2a.speed_up(model)["packing"].applied
        calls.reset_mock()
        return trainer_of(model, tmp_path, **LAYOUTS[layout])

    model = named()
    idle = model.tables.fine[0].weight[4].clone()
    with spied() as calls:
        trainer = trl_runs.assert_trains_like_a_loop(model, make, loss_of)
    assert calls.called == fast and torch.equal(model.tables.fine[0].weight[4], idle)
    assert len(trainer.train_dataset) == (3 if "packed" in layout else 6)
    loss = trainer.evaluate({"dev": answers()})["eval_dev_loss"]
    assert loss == pytest.approx(loss_of(model.eval()).item(), rel=1e-5)


@pytest.mark.parametrize("strategy", ["bfd", "bfd_split"])
def test_a_long_sample_is_cut_and_each_piece_keeps_its_ids(strategy, tmp_path):
    def expected(model):
        starts = [range(0, len(text) if strategy == "bfd_split" else 1, 4) for text in TEXTS]
        own = [log_probs(model, TEXTS[i][at : at + 4], ids(i)) for i in range(6) for at in starts[i]]
        return -torch.cat(own).mean()

    data = datasets.Dataset.from_dict({"input_ids": TEXTS, **COLUMNS})
    settings = PACKED | {"max_length": 4, "packing_strategy": strategy, "per_device_train_batch_size": 16}
    trl_runs.assert_trains_like_a_loop(named("gpt2"), lambda m: trainer_of(m, tmp_path, data, **settings), expected)


@pytest.mark.parametrize("kind", ["lists", "numbers", "stream"])
def test_other_kinds_of_data_are_packed(kind, tmp_path):
    lists = COLUMNS | {"item": [["x", "z"], [], ["y"], None, ["x", "y", "z"], ["new"]]}
    model = named(multi_valued=["item"], storage="projected")
    data = answers({"attribute_ids": model.encode_ids(**lists).tolist()} if kind == "numbers" else lists)
    data = data.to_iterable_dataset() if kind == "stream" else data
    trl_runs.assert_trains_like_a_loop(
        model, lambda model: trainer_of(model, tmp_path, data, **PACKED), lambda model: loss_of(model, lists)
    )


def test_a_row_that_the_user_packed_gives_its_ids_to_all_its_samples(tmp_path):
    rows = {"input_ids": [TEXTS[0] + TEXTS[1], TEXTS[2]], "seq_lengths": [[7, 3], [6]], "user": [3, 1], "item": [0, 2]}
    data = datasets.Dataset.from_dict(rows).with_format("torch")
    model = named(attributes={"user": [1, 3], "item": 3})
    trainer = trainer_of(model, tmp_path, data.with_format(None), train_sampling_strategy="sequential")
    expected = [[1, 0], [1, 0], [-1, -1], [0, 2], [-1, -1]]
    assert next(iter(trainer.get_train_dataloader()))["attribute_ids"].tolist() == expected
    assert trainer.data_collator(list(data))["attribute_ids"].tolist() == expected


def test_a_packed_run_resumes_and_its_save_loads(tmp_path):
    settings = PACKED | {"per_device_train_batch_size": 1, "max_steps": 3, "save_strategy": "steps", "save_steps": 1}
    model, resumed = named(hide_rate=0.3), named(hide_rate=0.3)
    trainer = trainer_of(model, tmp_path, **settings)
    trainer.train()
    trainer.save_model(tmp_path / "final")
    trainer_of(resumed, tmp_path, **settings).train(str(tmp_path / "checkpoint-1"))
    assert_same(snapshot(resumed), snapshot(model), 1e-6)
    loaded = m2a.M2AModel.from_pretrained(tiny_model("llama", "clm"), tmp_path / "final")
    assert loss_of(loaded).item() == loss_of(model.eval()).item() < loss_of(named()).item()


def test_a_chosen_optimiser_and_a_collators_own_ids_are_kept(tmp_path):
    pad = trl.trainer.sft_trainer.DataCollatorForLanguageModeling(pad_token_id=0)
    given = {"data_collator": lambda rows: pad(rows) | {"attribute_ids": torch.tensor([[4, 0]] * len(rows))}}
    model = named()
    before = model.tables.fine[0].weight.clone()
    trainer = trainer_of(model, tmp_path, answers({}), given, optim="sgd")
    trainer.train()
    assert type(trainer.optimizer.optimizer) is torch.optim.SGD
    assert (model.tables.fine[0].weight != before).any(1).tolist() == [False] * 4 + [True]


def test_a_model_without_attributes_is_packed_by_trl(tmp_path):
    model = named(attributes={})
    trainer = trainer_of(model, tmp_path, answers({}), **PACKED)
    assert trainer.evaluate(answers({}))["eval_loss"] == pytest.approx(loss_of(model, {}).item(), rel=1e-5)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"data": answers({"user": COLUMNS["user"]})}, "no column 'item'.*'completion', 'user'"),
        ({"data": answers({}), **PACKED}, "no column 'user'"),
        ({**PACKED, "packing_strategy": "wrapped"}, "attend to another's"),
        ({**PACKED, "max_length": None}, "max_length is None"),
        ({"given": {"peft_config": object()}}, "has its adapters already"),
    ],
)
def test_what_cannot_be_done_right_is_refused_at_once(change, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        trainer_of(named(), tmp_path, **change)


@pytest.mark.parametrize("layout", ["padded", "packed"])
def test_a_column_with_no_known_id_is_named(layout, tmp_path, caplog):
    trainer_of(named(), tmp_path, answers({"user": [None] * 6, "item": ["new"] * 5 + ["x"]}), **LAYOUTS[layout])
    assert "knows no id" not in caplog.text
    trainer_of(named(), tmp_path, answers().class_encode_column("item"), **LAYOUTS[layout])
    assert caplog.text.count("knows no id") == 1 and "column 'item'" in caplog.text


def test_a_borrowed_template_may_not_end_on_a_token_that_cannot_train(tmp_path):
    source = tokenizer()
    source.chat_template = "{% for m in messages %}{{ m.content }} {{ eos_token }}{% endfor %}"
    source.save_pretrained(tmp_path / "known")
    source.add_special_tokens({"eos_token": "<end>"})
    source.save_pretrained(tmp_path / "new")
    trainer_of(named(), tmp_path, chat_template_path=str(tmp_path / "known"))
    trainer_of(named(train_backbone=True), tmp_path, chat_template_path=str(tmp_path / "new"))
    with pytest.raises(ValueError, match="adds the end token '<end>'"):
        trainer_of(named(), tmp_path, chat_template_path=str(tmp_path / "new"))


def test_sharding_and_a_plain_model_are_refused(tmp_path, monkeypatch):
    with pytest.raises(TypeError, match="get_m2a_model"):
        trainer_of(tiny_model("llama", "clm"), tmp_path)
    sharded = {"is_fsdp_enabled": True}
    monkeypatch.setattr("transformers.Trainer.create_accelerator_and_postprocess", lambda t: vars(t).update(sharded))
    with pytest.raises(ValueError, match="do not shard"):
        trainer_of(named(), tmp_path)


def test_trls_check_of_unprepared_data_still_runs(tmp_path):
    data = datasets.Dataset.from_dict({"input_ids": TEXTS, **COLUMNS})
    trainer = trainer_of(named(), tmp_path, data, dataset_kwargs={"skip_prepare_dataset": True})
    with pytest.raises(ValueError, match="skip_prepare_dataset"):
        trainer.evaluate(data.add_column("completion_mask", TEXTS))


def test_an_adapted_output_layer_is_refused_since_trl_would_skip_it(tmp_path):
    with pytest.raises(RuntimeError, match="TRL uses the weight of lm_head"):
        trainer_of(named(coarse_targets=["lm_head"]), tmp_path).train()


def test_trl_is_optional():
    code = "import sys, m2a; m2a.trl.__all__; assert not {'trl', 'torch'} & set(sys.modules)\n"
    code += "sys.modules['trl'] = None; import m2a.trl.compat"
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert "ModuleNotFoundError: m2a.trl needs TRL" in result.stderr
