import json
import random
import shutil

import numpy as np
import pandas as pd
import pytest
import torch
from support.tiny_runs import m2a, reviews, tiny_tokenizer, train_arguments, weights

from m2a import load
from m2a.data.limits import MAX_IDS_A_CELL

QUICK = ("--epochs", 1, "--evals-per-epoch", 1, "--no-progress")


def films(rows, seed=0, genres=("dull", "farm", "fun", "war")):
    """Only the genres decide: a film with the last but one of them has two stars."""
    rng = random.Random(seed)
    lists = [rng.sample(genres, rng.randint(0, 3)) for _ in range(rows)]
    return reviews(rows, seed=seed).assign(genre=lists, stars=[1 + (genres[-2] in own) for own in lists])


def saved(table, path, separator=" | "):
    if path.suffix == ".jsonl":
        table.to_json(path, orient="records", lines=True)
    else:
        table.assign(genre=table["genre"].map(separator.join)).to_csv(path, index=False)
    return path


@pytest.fixture(scope="module")
def listed(backbone, tmp_path_factory):
    folder = tmp_path_factory.mktemp("lists")
    dev = films(60, 1)
    dev.at[0, "genre"], dev.at[1, "genre"] = ["new"], ["new", "fun"]
    flags = ["--multi-valued", "genre", "--list-separator", "|", "--dev", saved(dev, folder / "dev.jsonl")]
    train = saved(films(320), folder / "train.csv")
    assert m2a(*train_arguments(train, backbone, folder / "run", *QUICK, *flags, "--shrinkage", 1)) == 0
    return folder / "run"


def scores(capsys, *arguments):
    capsys.readouterr()
    assert m2a("evaluate", *arguments, "--json") == 0
    output, notes = capsys.readouterr()
    return json.loads(output), notes


def test_the_report_and_evaluate_count_lists(listed, capsys):
    report, dev = json.loads((listed / "metrics.json").read_text()), listed.parent / "dev.jsonl"
    lists = pd.read_json(dev, lines=True)["genre"]
    unknown = sum(not set(own) - {"new"} for own in lists)
    assert report["ids"]["genre"] == 4 and report["dev_unknown_ids"] == {"user": 0, "item": 0, "genre": unknown}
    assert {name: own["rows"] for name, own in report["by_times_seen"]["genre"]["personal"].items()} == {
        "0": unknown,
        "100–499": 60 - unknown,
    }
    assert report["baselines"]["ids_alone"]["accuracy"] > 0.95
    assert report["dev"]["personal"]["log_loss"] < report["dev"]["general"]["log_loss"] - 0.05

    result, notes = scores(capsys, listed, dev, "--by", "Genre")
    assert result["log_loss"] == pytest.approx(report["dev"]["personal"]["log_loss"], abs=1e-5)
    assert result["unknown_ids"] == report["dev_unknown_ids"] and "1 rows have an unknown 'genre'" in notes
    assert {name: own["rows"] for name, own in result["by"].items()} == dict(lists.explode().fillna("").value_counts())
    general = scores(capsys, listed, dev, "--general")[0]["log_loss"]
    assert general == pytest.approx(report["dev"]["general"]["log_loss"], abs=1e-5)


def test_predict_gives_the_models_own_answer_from_any_spelling(listed, tmp_path, capsys):
    table = films(12, 2)
    batch = tiny_tokenizer()(list(table["text"]), padding=True, return_tensors="pt")
    ids = {name: list(table[name]) for name in ("user", "item", "genre")}
    with torch.no_grad():
        expected = load(listed).eval()(**batch, attribute_ids=ids).logits.softmax(1)[:, 1]
    other = saved(table, tmp_path / "b.csv", ";")
    for arguments in ([saved(table, tmp_path / "a.csv")], [other, "--list-separator", ";"]):
        assert m2a("predict", listed, *arguments, "--out", tmp_path / "out.csv") == 0
        np.testing.assert_allclose(pd.read_csv(tmp_path / "out.csv")["p_2"], expected, atol=1e-5)
    for unsplit in (other, saved(table.assign(genre=[["new", "fun"]] * 12), tmp_path / "c.csv", ";")):
        assert "--list-separator ';'" in scores(capsys, listed, unsplit)[1]


def test_adapt_adds_a_lists_new_ids_and_remove_takes_one_out_of_its_lists(listed, tmp_path, capsys):
    table = films(40, 3, ("dull", "farm", "new", "war"))
    table.at[0, "genre"] = [f"tag{n}" for n in range(MAX_IDS_A_CELL)]
    path, adapted = saved(table, tmp_path / "new.csv", ";"), tmp_path / "adapted"
    assert m2a("adapt", listed, path, "--out", adapted, "--precision", "fp32", "--list-separator", ";") == 0
    assert json.loads((adapted / "run.json").read_text())["columns"]["list_separator"] == "|"
    report = json.loads((adapted / "metrics.json").read_text())
    assert report["added_ids"] == {"genre": 1 + MAX_IDS_A_CELL}
    assert report["rows"]["train"] == 1 + sum("new" in own for own in table["genre"])
    after = weights(adapted)
    assert all(torch.equal(after[name][: len(tensor)], tensor) for name, tensor in weights(listed).items())
    path = saved(table[1:], path)
    before = scores(capsys, listed, path)[0]["log_loss"]
    assert scores(capsys, adapted, path)[0]["log_loss"] < before
    assert m2a("remove", adapted, "genre", "new", "--out", tmp_path / "less") == 0
    assert scores(capsys, tmp_path / "less", path)[0]["log_loss"] == pytest.approx(before, abs=1e-6)


def test_an_undeclared_list_is_one_id(backbone, tmp_path, capsys):
    table = reviews(40).assign(item=[["farm", "housing"], ["farm"]] * 20)
    assert m2a(*train_arguments(saved(table, tmp_path / "a.jsonl"), backbone, tmp_path / "run", *QUICK)) == 0
    assert capsys.readouterr().err.count("--multi-valued 'item'") == 1
    assert load(tmp_path / "run").m2a_config.attributes["item"] == ['["farm", "housing"]', '["farm"]']
    result, notes = scores(capsys, tmp_path / "run", tmp_path / "a.jsonl")
    assert result["unknown_ids"]["item"] == 0 and "--multi-valued" in notes


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--multi-valued genre", "give --list-separator '|'"),
        ("--list-separator |", "--multi-valued; there is none"),
        ("--multi-valued genre --list-separator=", "expected some text"),
        ("--multi-valued genre --list-separator | --fine-kind lora", "leave out --fine-kind lora"),
        ("--multi-valued genre --list-separator | --split-by Genre", "cannot hold out whole ids"),
        ("--multi-valued stars", "a column of their own"),
    ],
)
def test_what_cannot_work_is_refused_before_a_model_loads(flags, cause, tmp_path, capsys):
    path = saved(films(20), tmp_path / "a.csv")
    assert m2a(*train_arguments(path, "no-such-backbone", tmp_path / "run", *flags.split())) == 1
    assert cause in capsys.readouterr().err


def test_a_description_that_lost_its_lists_is_refused(listed, tmp_path, capsys):
    path = shutil.copytree(listed, tmp_path / "run") / "run.json"
    description = json.loads(path.read_text())
    assert description["format_version"] == 2
    del description["columns"]["multi_valued"], description["columns"]["list_separator"]
    path.write_text(json.dumps(description))
    assert m2a("evaluate", path.parent, listed.parent / "dev.jsonl") == 1
    assert "other attributes" in capsys.readouterr().err
