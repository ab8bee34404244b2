import copy
import json

import numpy as np
import pandas as pd
import pytest
import torch
import torch.nn.functional as F
from matplotlib.image import imread
from safetensors.torch import load_file
from support.tiny_runs import m2a, reviews, save_backbone
from support.wrapped_models import assert_same

from experiments import transfer as experiment
from m2a import M2AConfig, M2AModel, get_m2a_model
from m2a.runs.backbone import load_classifier
from m2a.runs.run import Run
from m2a.runs.settings import Machine
from m2a.training import M2ATrainer
from m2a.transfer import TransferTask, stages, train_transfer

QUICK = {"rank": 2, "lr": 1e-2, "precision": "fp32", "progress": False, "pictures": False, "epochs": 1}


def tables(rows=48, seed=0):
    """Two classes from single texts, and three from pairs."""
    texts = reviews(rows, seed=seed)["text"]
    good = texts.str.contains("good")
    second = np.random.default_rng(seed).choice(["w30 w30 w30", "w31 w31 w31"], rows)
    mood = pd.DataFrame({"text": texts, "label": np.where(good, "up", "down")})
    stars = pd.DataFrame({"text": texts, "text_pair": second, "label": np.where(second < "w31", 1 + good, 3)})
    return {"mood": mood, "stars": stars}


def tasks():
    return [TransferTask(name, table, dev=tables(16, 1)[name]) for name, table in tables().items()]


def weights_in(folder):
    return load_file(next(folder.glob("*.safetensors")))


@pytest.fixture(scope="module")
def backbone(tmp_path_factory):
    return save_backbone(tmp_path_factory.mktemp("backbone"))


@pytest.fixture
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "stars").mkdir()
    tables(128)["mood"].rename(columns={"label": "Feeling"}).to_csv("mood.csv", sep=";", index=False)
    tables(128)["stars"].to_csv("stars/train.csv", index=False)
    tables(24, 1)["stars"].to_csv("stars/dev.tsv", sep="\t", index=False)
    return tmp_path


@pytest.mark.parametrize(("family", "flag"), [("bert", "--task-attribute"), ("albert", "--no-task-attribute")])
@pytest.mark.renders
def test_each_task_learns_and_gets_a_folder_for_evaluate_and_predict(files, capsys, family, flag):
    backbone = save_backbone(files / "model", family)
    (files / "names.csv").write_text("Task,Label,Name\nstars,1.0,bad\nMood,UP,$\\nosuch{$ good\n")
    flags = "--label mood=feeling --label-names names.csv --entropy-weight 0.1 --rank 4 --lr 1e-2 --shared-epochs 6"
    flags += f" --epochs 2 --precision fp32 {flag} --out out"
    assert m2a("transfer", "mood.csv", "stars", "--model", backbone, *flags.split()) == 0
    report = json.loads((files / "out/transfer.json").read_text())["tasks"]
    assert report["stars"]["label_names"] == ["bad", "2", "3"] and report["stars"]["rows"]["dev"] == 24
    assert imread(files / "out/transfer.png").std() > 0 and (files / "out/mood/metrics.png").is_file()
    capsys.readouterr()
    assert m2a("evaluate", "out/stars", "stars/dev.tsv", "--json") == 0
    scores = json.loads(capsys.readouterr().out)
    assert scores["accuracy"] > 0.8 and scores["log_loss"] == pytest.approx(report["stars"]["dev"]["log_loss"], 1e-4)
    new = tables(20, 2)["mood"]
    new[["text"]].to_csv("new.csv", index=False)
    assert m2a("predict", "out/mood", "new.csv", "--out", "predicted.csv") == 0
    assert (pd.read_csv("predicted.csv")["prediction"] == new["label"]).mean() > 0.8
    if flag == "--task-attribute":
        shared = M2AModel.from_pretrained(load_classifier(backbone, 5, torch.float32), "out/shared")
        assert shared.m2a_config.attributes == {"task": ["mood", "stars"]}


def test_one_model_serves_a_mixed_batch_as_the_tasks_own_runs_do(backbone, tmp_path):
    mood, stars = tables()["mood"], tables()["stars"].drop(columns="text_pair")
    both = [TransferTask("mood", mood), TransferTask("stars", stars)]
    train_transfer(both, tmp_path, model=backbone, task_attribute=True, shared_epochs=1, entropy_weight=0.1, **QUICK)
    runs = {name: Run.load(tmp_path / name, Machine(precision="fp32")) for name in ("mood", "stars", "shared")}
    mixed = mood.assign(task=["mood", "stars"] * 24)
    served = runs["shared"].prediction_columns(runs["shared"].apply(mixed)[0])
    for name in ("mood", "stars"):
        alone, rows = runs[name].prediction_columns(runs[name].apply(mood)[0]), (mixed["task"] == name).to_numpy()
        for label in runs[name].labels.names:
            assert served[f"p_{name}:{label}"][rows] == pytest.approx(alone[f"p_{label}"][rows], abs=1e-5)
            assert not served[f"p_{name}:{label}"][~rows].any()
    first, second = weights_in(tmp_path / "mood"), weights_in(tmp_path / "stars")
    differing = {name for name in first if not torch.equal(first[name], second[name])}
    assert differing == {"backbone.classifier.weight", "backbone.classifier.bias", "tables.fine.0.weight"}


def test_the_trainer_minimises_the_weighted_loss_of_each_rows_own_head(backbone, tmp_path, monkeypatch):
    seen, compute_loss = [], M2ATrainer.compute_loss

    def checked(self, model, inputs, **kwargs):
        loss = compute_loss(self, model, inputs, **kwargs)
        if "weight" in inputs:
            logits = model(**{k: v for k, v in inputs.items() if k not in ("labels", "weight")}).logits.detach()
            terms = []
            for row, label, m in zip(logits.double(), inputs["labels"].tolist(), inputs["weight"], strict=True):
                log_p, label = (row[:2].log_softmax(0), label) if label < 2 else (row[2:].log_softmax(0), label - 2)
                terms.append(float(m * -log_p[label] + 0.4 * m * -log_p.mean()))
                seen.append((len(log_p), float(m)))
            assert loss.item() == pytest.approx(np.mean(terms), 1e-5)
        return loss

    monkeypatch.setattr(M2ATrainer, "compute_loss", checked)
    report = train_transfer(tasks(), tmp_path, model=backbone, shared_epochs=1, entropy_weight=0.4, **QUICK)
    for classes, task in zip((2, 3), report["tasks"].values(), strict=True):
        used = [m for count, m in seen if count == classes]
        assert len(used) == 48 and min(used) < max(used)
        assert {"min": min(used), "mean": np.mean(used), "max": max(used)} == pytest.approx(task["weights"])


def test_without_its_three_additions_meta_dtl_is_multi_task_training(backbone, tmp_path):
    common = QUICK | {"model": backbone, "shared_epochs": 1}
    plain = train_transfer(tasks(), tmp_path / "plain", method="multi-task", **common)
    # The first step of a warm-up has a learning rate of 0, so this stage 3 changes nothing.
    train_transfer(tasks(), tmp_path / "bare", weighting="none", entropy_weight=0, **common | {"epochs": 0.01})
    for name in ("mood", "stars"):
        torch.testing.assert_close(weights_in(tmp_path / "bare" / name), weights_in(tmp_path / "plain" / name))
    scores = Run.load(tmp_path / "plain/stars", Machine(precision="fp32")).evaluate(tables(16, 1)["stars"].astype(str))
    assert scores["log_loss"] == pytest.approx(plain["tasks"]["stars"]["dev"]["log_loss"], 1e-4)


@pytest.mark.parametrize("task_lr", [None, 3e-3])
def test_with_weights_of_1_and_no_entropy_it_is_a_loop_over_all_tasks_and_then_over_each(backbone, tmp_path, task_lr):
    """Whole batches, so that the order of rows does not matter, and one evaluation, so that the last state is kept."""
    options = {"batch_size": 96, "epochs": 4, "shared_epochs": 4, "evals_per_epoch": 0.25, "warmup": 0, "clip": 0}
    options |= {"schedule": "constant", "weighting": "none", "entropy_weight": 0, "model": backbone}
    train_transfer(tasks(), tmp_path, task_lr=task_lr, **QUICK | options)
    runs = {name: Run.load(tmp_path / name, Machine(precision="fp32")) for name in ("mood", "stars")}
    spans, batches = {"mood": slice(0, 2), "stars": slice(2, 5)}, {}
    for name, table in tables().items():
        texts = (table[column].tolist() for column in runs[name].columns.texts)
        labels = torch.tensor([runs[name].labels.names.index(str(label)) for label in table["label"]])
        batches[name] = runs[name].tokenizer(*texts, padding=True, return_tensors="pt"), labels

    def trained(model, names, lr=None):
        optimizer = torch.optim.Adam([p for p in model.parameters() if p.requires_grad], lr or QUICK["lr"])
        for _ in range(4):
            losses = [F.cross_entropy(model(**batches[n][0]).logits[:, spans[n]], batches[n][1]) for n in names]
            optimizer.zero_grad()
            torch.stack(losses).mean().backward()
            optimizer.step()
        return model

    torch.manual_seed(0)
    shared = get_m2a_model(load_classifier(backbone, 5, torch.float32), M2AConfig(rank=2), backend="reference").eval()
    trained(shared, list(runs))
    for name, run in runs.items():
        before, after = (
            model(**batches[name][0]).logits[:, spans[name]]
            for model in (shared, trained(copy.deepcopy(shared), [name], task_lr))
        )
        assert_same(run.model(**batches[name][0]).logits, after, 1e-3)
        assert (after - before).norm() > 0.1 * after.norm()


@pytest.mark.parametrize("changes", [{}, {"table_lr": None}, {"fine_kind": "lora"}])
def test_task_lr_slows_a_tasks_own_adapter_too(backbone, tmp_path, monkeypatch, changes):
    rates, train = [], M2ATrainer.train

    def noting_rates(self):
        train(self)
        rates.append([group["initial_lr"] for group in self.optimizer.param_groups])

    monkeypatch.setattr(M2ATrainer, "train", noting_rates)
    options = QUICK | changes | {"model": backbone, "shared_epochs": 0.2, "epochs": 0.2, "entropy_weight": 0}
    report = train_transfer(tasks(), tmp_path, task_attribute=True, task_lr=1e-4, **options)
    shared, *own = rates
    assert report["shared_lr"] == max(shared) == QUICK["lr"]
    assert own == [pytest.approx([rate / 100 for rate in shared])] * 2


def test_a_trained_backbone_is_saved_and_overwriting_leaves_no_old_shared_model(backbone, tmp_path):
    common = QUICK | {"model": backbone, "shared_epochs": 1, "entropy_weight": 0.1, "train_backbone": True}
    for attribute in (True, False):
        report = train_transfer(
            tasks(), tmp_path, overwrite=True, task_attribute=attribute, gradient_checkpointing=True, **common
        )
        scores = Run.load(tmp_path / "mood", Machine(precision="fp32")).evaluate(tables(16, 1)["mood"])
        assert scores["log_loss"] == pytest.approx(report["tasks"]["mood"]["dev"]["log_loss"], 1e-4)
        assert (tmp_path / "shared").exists() == attribute
    first, second = (weights_in(tmp_path / name) for name in ("mood", "stars"))
    assert not torch.equal(*(weights["backbone.bert.embeddings.word_embeddings.weight"] for weights in (first, second)))


def test_a_task_alone_does_not_depend_on_the_others(backbone, tmp_path):
    train_transfer(tasks(), tmp_path / "both", method="single", model=backbone, **QUICK)
    train_transfer(tasks()[1:], tmp_path / "one", method="single", model=backbone, **QUICK)
    torch.testing.assert_close(weights_in(tmp_path / "both/stars"), weights_in(tmp_path / "one/stars"))


def test_the_entropy_weight_that_is_best_on_dev_is_the_one_kept(backbone, tmp_path, monkeypatch):
    train_shared = stages._train_shared

    def right_only_at_one_weight(run, prepared, weights, value, *rest):
        train_shared(run, prepared, weights, value, *rest)
        return [np.eye(len(t.labels.names))[t.targets(t.dev)] * (1 if value == 2 else -1) for t in prepared]

    monkeypatch.setattr(stages, "_train_shared", right_only_at_one_weight)
    common = QUICK | {"model": backbone, "shared_epochs": 0.5}
    report = train_transfer(tasks(), tmp_path / "three", entropy_weight=[0, 2, 0.5], **common)
    assert report["entropy_weight"] == 2 and [trial["dev_accuracy"] for trial in report["trials"]] == [0, 1, 0]
    train_transfer(tasks(), tmp_path / "one", entropy_weight=2, **common)
    torch.testing.assert_close(weights_in(tmp_path / "three/mood"), weights_in(tmp_path / "one/mood"))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("stars", "needs 2 or more tasks"),
        ("stars stars/train.csv stars", "two tasks are called 'stars'"),
        ("stars Stars=stars", "is taken"),
        ("stars shared=stars", "is taken"),
        ("stars ../up=stars", "cannot name a task's folder"),
        ("stars mood.csv", "task 'mood': mood.csv has no column 'label'"),
        ("stars gone.csv", "gone.csv does not exist"),
        ("stars all=.", "no table called train"),
        ("stars b=stars --dev stars/dev.tsv", "whose rows"),
        ("stars b=stars --label c=label", "there is no task 'c'"),
        ("stars b=stars --label text", "a column of their own"),
        ("stars b=stars --label-names names.csv", "task 'b': '7' is given a name"),
        ("stars b=stars --entropy-weight nan", "expected finite numbers"),
        ("stars b=stars --task-lr 0", "task_lr is 0.0; expected more than 0"),
        ("stars b=stars --method multi-task --task-lr 1e-4", "task_lr does not apply"),
        ("stars b=stars --method single --task-attribute", "shares nothing"),
        ("stars b=stars --out stars", "is not empty"),
    ],
)
def test_bad_input_is_refused_with_its_cause_before_anything_is_written(files, capsys, arguments, message):
    (files / "names.csv").write_text("task,label,name\nb,7,seven\n")
    assert m2a("transfer", "--out", "out", "--model", "stars", *arguments.split()) == 1
    assert message in capsys.readouterr().err and not (files / "out").exists()


def test_a_row_of_totals_does_not_become_a_class(tmp_path):
    stars = tables()["stars"]
    stars.loc[len(stars)] = ["", "", stars["label"].sum()]
    with pytest.raises(ValueError, match="row 49 has no text"):
        train_transfer([tasks()[0], TransferTask("stars", stars)], tmp_path, model=str(tmp_path))


@pytest.mark.skipif(torch.cuda.is_available(), reason="has a GPU")
def test_a_backend_that_cannot_run_is_refused_before_a_model_loads(tmp_path):
    with pytest.raises(ValueError, match="--backend cuda cannot run here"):
        train_transfer(tasks(), tmp_path, model=str(tmp_path), backend="cuda")


def test_a_setting_that_does_not_apply_is_refused(tmp_path):
    with pytest.raises(TypeError, match="no setting 'lm_weight'"):
        train_transfer(tasks(), tmp_path, lm_weight=0.5)


def test_the_experiment_prints_its_table_and_never_trains_twice(backbone, tmp_path, capsys, monkeypatch):
    for name, table in tables(8).items():
        (tmp_path / "transfer" / name).mkdir(parents=True)
        for part in ("train", "dev", "test"):
            table.to_csv(tmp_path / "transfer" / name / f"{part}.csv", index=False)
    flags = f"--results {tmp_path}/results.jsonl --model {backbone} --tasks mood stars --seeds 0"
    arguments = f"{flags} --set rank=2,epochs=1,shared_epochs=1".split()
    experiment.main([str(tmp_path), *arguments])
    table = capsys.readouterr().out
    assert table.count("\n|") == 1 + len(experiment.METHODS) and "nan" not in table
    monkeypatch.setattr(M2ATrainer, "train", None)
    for data in ([str(tmp_path)], []):
        experiment.main([*data, *arguments])
        assert capsys.readouterr().out == table


def test_the_experiments_table_pairs_rows_and_seeds(capsys):
    def seeds(*hits):
        b = {"hits": "1111", "log_loss": 0.5, "before_fine_tuning": {"log_loss": 0.25}}
        return [{"tasks": {"a": b | {"hits": own, "log_loss": 1.0}, "b": b}} for own in hits]

    experiment.print_table({experiment.RIVAL: seeds("1000", "1000"), "New": seeds("1100", "1110")}, ["a", "b"])
    # Task a's rows gain 0, 100, 50 and 0 points, whose mean has a standard error of 23.9. Task b's gain nothing.
    assert "| New | 62.5 | 100.0 | 81.2 | +18.8 ± 12.0 | +12.5, +25.0 | 0.250 | 0.750 |" in capsys.readouterr().out
