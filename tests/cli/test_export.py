"""`m2a export`."""

import json

import pandas as pd
import peft
import pytest
import torch
from support.tiny_runs import m2a, reviews, save_backbone, train_arguments
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from m2a.cli import export


def assert_predicts_alike(run, folder, table, tmp_path, *flags):
    """The export and its notes give what `m2a predict` does."""
    table.to_json(tmp_path / "rows.jsonl", orient="records", lines=True)
    assert m2a("predict", run, tmp_path / "rows.jsonl", "--out", tmp_path / "rows.csv", *flags) == 0
    expected, notes = pd.read_csv(tmp_path / "rows.csv"), json.loads((folder / "m2a_export.json").read_text())
    name, classes = peft.PeftConfig.from_pretrained(folder).base_model_name_or_path, notes.get("labels", [])
    backbone = AutoModelForSequenceClassification.from_pretrained(name, num_labels=len(classes) or 1)
    model, tokenizer = peft.PeftModel.from_pretrained(backbone, folder), AutoTokenizer.from_pretrained(name)
    with torch.no_grad():
        logits = torch.cat([model(**tokenizer(text, return_tensors="pt")).logits for text in table["text"]]).double()
    found = logits.softmax(1) if classes else logits * notes["spread"] + notes["mean"]
    columns = [f"p_{label}" for label in classes] or ["prediction"]
    torch.testing.assert_close(found, torch.tensor(expected[columns].to_numpy()), rtol=0, atol=1e-5)


@pytest.mark.parametrize(
    ("flags", "ids"),
    [
        (["--id", "user=007", "--id", "item=b"], {"user": "007", "item": "b"}),
        (["--id", "user=7"], {"user": "7", "item": ""}),
        (["--general"], {"user": "", "item": ""}),
    ],
)
def test_peft_predicts_as_the_run_does(flags, ids, run, tmp_path, capsys):
    assert m2a("export", run, *flags, "--out", tmp_path / "out") == 0
    said = capsys.readouterr().out
    assert "Exported a LoRA of rank" in said and ("No --id names item" in said) == (len(flags) == 2)
    names = ["adapter_config.json", "adapter_model.safetensors", "m2a_export.json"]
    assert sorted(path.name for path in (tmp_path / "out").iterdir()) == names
    assert all(b'"1e5"' not in (tmp_path / "out" / name).read_bytes() for name in names)
    assert_predicts_alike(run, tmp_path / "out", reviews(3).assign(**ids), tmp_path)


@pytest.mark.exhaustive
@pytest.mark.filterwarnings("ignore::peft.utils.warning.PeftWarning")
def test_a_decoders_regression_with_lists_of_ids(tmp_path, capsys):
    table = reviews(40).assign(item=[["a", "b"], ["c"]] * 20)
    table.to_json(tmp_path / "train.jsonl", orient="records", lines=True)
    backbone, run = save_backbone(tmp_path / "llama", "llama"), tmp_path / "run"
    more = ("--epochs", 1, "--task", "regression", "--multi-valued", "item")
    assert m2a(*train_arguments(tmp_path / "train.jsonl", backbone, run, *more)) == 0
    assert m2a("export", run, "--id", "user=7", "--id", "item=a", "--id", "item=c", "--out", tmp_path / "out") == 0
    assert "the head has no bias" in capsys.readouterr().err
    assert_predicts_alike(run, tmp_path / "out", reviews(3).assign(user="7", item=[["a", "c"]] * 3), tmp_path)


@pytest.mark.exhaustive
def test_a_transferred_task_keeps_its_own_id(backbone, data, tmp_path):
    tasks = [f"{name}={data}/small.csv" for name in "ab"]
    flags = ["--label", "stars", "--method", "multi-task", "--shared-epochs", 1, "--precision", "fp32"]
    assert m2a("transfer", *tasks, *flags, "--task-attribute", "--model", backbone, "--out", tmp_path / "runs") == 0
    assert m2a("export", tmp_path / "runs/b", "--general", "--out", tmp_path / "out") == 0
    assert_predicts_alike(tmp_path / "runs/b", tmp_path / "out", reviews(3), tmp_path)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--id", "user=07"], "attribute 'user' has no id '07'"),
        (["--id", "user="], "attribute 'user' has no id ''"),
        (["--id", "author=7"], "with one of the run's attributes ['user', 'item']"),
        (["--id", "7"], "expected ATTRIBUTE=ID"),
        (["--id", "user=7", "--id", "user=007"], "names 'user' twice"),
    ],
)
def test_refusals_leave_no_folder(flags, message, run, tmp_path, capsys):
    assert m2a("export", run, *flags, "--out", tmp_path / "out") == 1
    assert message in capsys.readouterr().err and not list(tmp_path.iterdir())


def test_an_export_replaces_another_only_when_asked_and_never_joins_a_run(run, tmp_path, capsys):
    assert m2a("export", run, "--id", "user=7", "--out", tmp_path) == 0
    assert m2a("export", run, "--id", "user=NA", "--out", tmp_path) == 1
    assert m2a("export", run, "--id", "user=NA", "--out", tmp_path, "--overwrite") == 0
    assert json.loads((tmp_path / "m2a_export.json").read_text())["ids"] == {"user": ["NA"]}
    assert m2a("export", run, "--id", "user=7", "--out", run, "--overwrite") == 1
    errors = capsys.readouterr().err
    assert "add --overwrite" in errors and "holds a saved model, with the rows of all its ids" in errors


def test_names_may_hold_equals_signs():
    assert export._chosen(["a=b=c=", "a=x=y"], ["a", "a=b"], []) == {"a=b": ["c="], "a": ["x=y"]}
