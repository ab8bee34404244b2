import accelerate
import pytest
import torch
from safetensors import safe_open
from support.tiny_models import randomise, tiny_model, tokens
from support.tiny_runs import USERS, reviews, save_backbone, tiny_tokenizer
from support.wrapped_models import assert_same, snapshot, wrapped
from transformers import (
    AutoModelForSequenceClassification,
    DataCollatorWithPadding,
    TrainerCallback,
    TrainingArguments,
    set_seed,
)

import m2a
from m2a.training import M2ACollator, M2ARecipe, M2ATrainer
from m2a.training.collator import SimilarLengths

ATTRIBUTES = {"user": USERS, "item": ["a", "b"]}
KEEP_BEST = {"eval_strategy": "steps", "eval_steps": 2, "save_steps": 2, "load_best_model_at_end": True}


@pytest.fixture(scope="module")
def backbones(tmp_path_factory):
    return {family: save_backbone(tmp_path_factory.mktemp(family), family) for family in ("bert", "gpt2")}


def rows(count, seed=0):
    table = reviews(count, seed=seed)
    return table.assign(label=table["stars"] - 1).to_dict("records")


def classifier(folder, **settings):
    set_seed(0)
    backbone = AutoModelForSequenceClassification.from_pretrained(folder)
    return m2a.get_m2a_model(backbone, m2a.M2AConfig(attributes=ATTRIBUTES, rank=2, **settings))


def make(model, folder, recipe=None, *, train=None, dev=None, family="bert", callbacks=None, **options):
    defaults = {
        "per_device_train_batch_size": 8,
        "learning_rate": 1e-2,
        "num_train_epochs": 2,
        "save_strategy": "steps",
    }
    args = TrainingArguments(str(folder), use_cpu=True, disable_tqdm=True, report_to="none", **defaults | options)
    data = {"train_dataset": rows(24) if train is None else train, "eval_dataset": dev or rows(8, seed=1)}
    return M2ATrainer(model, args, recipe=recipe, processing_class=tiny_tokenizer(family), callbacks=callbacks, **data)


class Killed(Exception):
    pass


class KillAt(TrainerCallback):
    """Counts steps over both phases."""

    def __init__(self, step):
        self.left = step

    def on_step_begin(self, *args, **kwargs):
        self.left -= 1
        if self.left < 0:
            raise Killed


@pytest.mark.parametrize(
    ("step", "sampling", "row_wise"),
    [
        (3, "group_by_length", True),
        (5, "random", False),
        pytest.param(7, "group_by_length", True, marks=pytest.mark.exhaustive),
        (9, "random", True),
    ],
)
def test_resuming_gives_the_unbroken_result_without_a_pickle(
    backbones, tmp_path, monkeypatch, step, sampling, row_wise
):
    recipe = M2ARecipe.paper(separation_epochs=2, hide_rate=0.2, row_wise=row_wise, shrinkage=float(row_wise))
    options = KEEP_BEST | {"train_sampling_strategy": sampling, "save_total_limit": 2}

    def trainer(name, **more):
        return make(classifier(backbones["bert"], dropout=0.1), tmp_path / name, recipe, **options, **more)

    unbroken = trainer("whole")
    unbroken.train()
    with pytest.raises(Killed):
        trainer("killed", callbacks=[KillAt(step)]).train()
    assert {path.suffix for path in (tmp_path / "killed").rglob("*") if path.is_file()} == {".json", ".safetensors"}
    cut_short = tmp_path / "killed" / "checkpoint-99"
    cut_short.mkdir()
    (cut_short / "trainer_state.json").write_text('{"global_st')
    monkeypatch.delattr(torch, "load")
    # Steps that a checkpoint holds must not be taken again.
    resumed = trainer("killed", callbacks=[KillAt(12 - step + 1)])
    resumed.train(resume_from_checkpoint=True)
    assert_same(snapshot(resumed.model), snapshot(unbroken.model), 0)


def test_accumulation_with_uneven_labels_and_tokens_equals_one_large_batch(backbones, tmp_path):
    data = [row | {"label": None} if index in (0, 1, 2, 3, 5, 11) else row for index, row in enumerate(rows(24))]
    results = []
    for size in (12, 4):
        options = {"per_device_train_batch_size": size, "gradient_accumulation_steps": 12 // size, "logging_steps": 1}
        options |= {"train_sampling_strategy": "sequential", "max_grad_norm": 0.1, "adam_epsilon": 1e-4}
        recipe = M2ARecipe.paper(separation_epochs=0, row_wise=True)
        trainer = make(classifier(backbones["gpt2"]), tmp_path, recipe, train=data, family="gpt2", **options)
        trainer.train()
        losses = torch.tensor([entry["loss"] for entry in trainer.state.log_history if "loss" in entry])
        results.append(snapshot(trainer.model) | {"losses": losses})
    assert_same(*results, 1e-3)


def test_separation_moves_only_the_general_module_and_helps_the_general_view(backbones, tmp_path):
    trainers = [
        make(classifier(backbones["bert"]), tmp_path / str(epochs), M2ARecipe(separation_epochs=epochs), dev=rows(24))
        for epochs in (0, 4)
    ]
    for trainer in trainers:
        trainer.train()
    before, after = (snapshot(trainer.model) for trainer in trainers)
    moved = {name for name in before if not torch.equal(before[name], after[name])}
    assert moved == {name for name in before if "general" in name}
    before, after = (trainer.evaluate() for trainer in trainers)
    assert after["eval_loss"] == before["eval_loss"]
    assert after["eval_general_loss"] < before["eval_general_loss"]
    assert all(parameter.requires_grad for parameter in trainers[1].model.tables.parameters())


@pytest.mark.parametrize("settings", [{"without_attributes": list(ATTRIBUTES)}, {"fine_targets": []}])
def test_separation_is_skipped_aloud_without_a_general_module(backbones, tmp_path, caplog, settings):
    make(classifier(backbones["bert"], **settings), tmp_path, M2ARecipe(separation_epochs=1), max_steps=1).train()
    assert "the separation phase is skipped" in caplog.text


def test_training_stops_early_and_restores_the_best_state(backbones, tmp_path):
    contrary = [row | {"label": 2 - row["label"]} for row in rows(24) if row["label"] != 1]
    options = KEEP_BEST | {"num_train_epochs": 30}
    trainer = make(classifier(backbones["bert"]), tmp_path, M2ARecipe(patience=2), dev=contrary, **options)
    trainer.train()
    losses = [entry["eval_loss"] for entry in trainer.state.log_history if "eval_loss" in entry]
    assert trainer.state.global_step < 90
    assert losses[-3] == min(losses) < losses[-1]
    assert trainer.evaluate()["eval_loss"] == pytest.approx(min(losses))
    (weights,) = (tmp_path / f"checkpoint-{trainer.state.global_step}").glob("m2a*.safetensors")
    with safe_open(weights, "pt") as file:
        assert not [name for name in file.keys() if "embeddings" in name]  # noqa: SIM118


@pytest.mark.parametrize(("family", "task"), [("roberta", "mlm"), ("llama", "clm")])
def test_language_models_learn_from_a_datasets_table_of_texts(tmp_path, family, task):
    datasets = pytest.importorskip("datasets")
    data = datasets.Dataset.from_pandas(reviews(64))
    model = wrapped(family, task, fresh=True, attributes=ATTRIBUTES)
    trainer = make(model, tmp_path, train=data, dev=data, family=family, train_sampling_strategy="group_by_length")
    before = trainer.evaluate()["eval_loss"]
    assert trainer.evaluate()["eval_loss"] == before
    trainer.train()
    after = trainer.evaluate()
    assert after["eval_loss"] < min(before - 0.1, after["eval_general_loss"])


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("mixtral", {}),
        ("mixtral", {"output_router_logits": True, "router_aux_loss_coef": 1.0}),
        ("jetmoe", {"output_router_logits": True, "aux_loss_coef": 1.0, "kv_channels": 6}),
    ],
)
def test_a_language_models_loss_is_its_own_with_what_it_adds(tmp_path, family, settings):
    backbone = tiny_model(family, "clm", num_key_value_heads=2, **settings)
    config = m2a.M2AConfig({"user": 4}, rank=2, coarse_targets=[], fine_targets=["layers.0.self_attn.v_proj"])
    if family == "jetmoe":
        config = m2a.M2AConfig({"user": 4}, rank=2, coarse_targets=["kv_proj"], fine_targets=[])
    model = randomise(m2a.get_m2a_model(backbone, config)).train()
    batch = {"input_ids": tokens(), "labels": tokens(), "attribute_ids": torch.arange(4)[:, None]}
    trainer = make(model, tmp_path, M2ARecipe(hide_rate=0.0), family="llama")
    losses = trainer.compute_loss(model, batch), model(**batch).loss
    first = next(p for p in backbone.parameters() if p.requires_grad)
    assert_same(*losses)
    assert_same(*(torch.autograd.grad(loss, first)[0] for loss in losses))


@pytest.mark.parametrize(("task", "recipe"), [("clm", {}), ("classification", {"lm_weight": 0.5})])
def test_a_model_with_a_device_map_trains_like_a_plain_one(backbones, tmp_path, monkeypatch, caplog, task, recipe):
    monkeypatch.setattr(TrainingArguments, "n_gpu", property(lambda args: args._n_gpu or 2))
    results = []
    for spread in (True, False):
        backbone = tiny_model("gpt2", task)
        backbone.name_or_path = str(backbones["gpt2"])
        if spread:
            places = {f"transformer.{name}": "cpu" for name in ("wte", "wpe", "drop", "h.0", "ln_f")}
            places |= {
                "transformer.h.1": "disk",
                "lm_head" if task == "clm" else "score": "cpu" if task == "clm" else "disk",
            }
            accelerate.dispatch_model(backbone, places, offload_dir=tmp_path / "offloaded")
        set_seed(0)
        model = m2a.get_m2a_model(backbone, m2a.M2AConfig(ATTRIBUTES, rank=2))
        before = snapshot(model)
        trainer = make(model, tmp_path, M2ARecipe(**recipe), family="gpt2", max_steps=3, adam_epsilon=0.01)
        trainer.train()
        results.append({name: tensor - before[name] for name, tensor in snapshot(model).items()})
        assert ("2 GPUs are visible, and only one is used" in caplog.text) != spread
        assert (trainer.args.n_gpu, trainer.args.train_batch_size) == (1, 8)
    assert_same(*results, 1e-3)


def test_without_a_pretrained_head_the_lm_loss_is_skipped_aloud(tmp_path, caplog):
    folder, results = save_backbone(tmp_path / "bare", lm_head=False), []
    for weight in (0.5, 0.0):
        trainer = make(classifier(folder), tmp_path, M2ARecipe(lm_weight=weight))
        trainer.train()
        results.append(snapshot(trainer.model))
    assert caplog.text.count("no pretrained LM head") == 1
    assert_same(*results, 0)


def test_ids_are_never_dropped_silently(backbones, tmp_path):
    tokenizer = tiny_tokenizer()
    data = [{"input_ids": tokenizer(row["text"])["input_ids"], "label": row["label"]} for row in rows(8)]
    trainer = make(classifier(backbones["bert"]), tmp_path, train=data)
    with pytest.raises(ValueError, match="no column 'user'"):
        trainer.train()
    trainer.data_collator = DataCollatorWithPadding(tokenizer)
    with pytest.raises(ValueError, match="attribute_ids is missing"):
        trainer.train()
    trainer.train_dataset = [row | {"attribute_ids": [1, -1]} for row in data]
    trainer.train()
    (table,) = trainer.model.tables.of("user")
    assert table.weight.flatten(1).any(1).tolist() == [False, True, False, False]


@pytest.mark.parametrize("pad_token", [None, "[MASK]"])
def test_a_decoder_finds_each_rows_last_token_whatever_the_tokenizer_pads_with(backbones, tmp_path, pad_token):
    model, data = classifier(backbones["gpt2"]), rows(8)
    trainer = make(model, tmp_path, family="gpt2", max_steps=1)
    trainer.processing_class.pad_token = pad_token
    trainer.train()
    model.eval()
    alone = torch.cat([model(**trainer.data_collator([row])).logits for row in data])
    assert_same(model(**trainer.data_collator(data)).logits, alone)


def test_predictions_keep_the_rows_order(tmp_path):
    model, data = wrapped(attributes=ATTRIBUTES), rows(20)
    batch = M2ACollator(tiny_tokenizer(), model)(data)
    trainer = make(model, tmp_path, train_sampling_strategy="group_by_length")
    assert_same(torch.tensor(trainer.predict(data).predictions), model(**batch).logits)


@pytest.mark.parametrize("label", [3, "1", 0.5])
def test_the_collator_refuses_a_label_that_is_no_class(label):
    with pytest.raises(ValueError, match="not a class index from 0 to 2"):
        M2ACollator(tiny_tokenizer(), wrapped())([{"text": "good", "user": 0, "item": 0, "label": label}])


def test_batches_hold_similar_lengths_and_every_row_once():
    lengths = torch.randint(1, 100, (403,), generator=torch.Generator().manual_seed(0))
    first, second = (list(SimilarLengths(lengths.tolist(), 8, 0, lambda e=epoch: e)) for epoch in (0, 1))
    assert sorted(first) == list(range(403))
    assert first != second
    batches = lengths[first[:400]].view(-1, 8)
    assert batches.amax(1).sum() * 8 < 1.05 * batches.sum()
