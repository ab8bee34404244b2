import json
import shutil

import numpy as np
import pandas as pd
import pytest
from support.tiny_runs import m2a, reviews

from m2a.data.tables import read_table

PROBABILITIES = ["p_1", "p_2", "p_3"]


@pytest.fixture
def predict(run, tmp_path):
    def predict(table, *flags, folder=run, **saving):
        table.to_csv(tmp_path / "in.csv", index=False, **saving)
        assert m2a("predict", folder, tmp_path / "in.csv", "--out", tmp_path / "out.csv", *flags) == 0
        return pd.read_csv(tmp_path / "out.csv", dtype={"user": str}, keep_default_na=False)

    return predict


def test_predict_keeps_the_rows_and_agrees_with_evaluate(run, predict, tmp_path, capsys):
    table = reviews(50, seed=5)
    table.loc[:6, "user"] = "stranger"
    predicted = predict(table)
    assert list(predicted) == [*table, "prediction", *PROBABILITIES]
    assert predicted[list(table)].to_numpy().tolist() == table.to_numpy().tolist()
    assert "7 rows have an unknown user" in capsys.readouterr().out
    assert m2a("evaluate", run, tmp_path / "in.csv", "--json", "--by", "item") == 0
    scores = json.loads(capsys.readouterr().out)
    hits = predicted["prediction"] == table["stars"]
    assert scores["accuracy"] == hits.mean() > 0.8
    assert scores["by"]["a"]["accuracy"] == hits[table["item"] == "a"].mean()
    of_truth = predicted[PROBABILITIES].to_numpy()[np.arange(50), table["stars"] - 1]
    assert scores["log_loss"] == pytest.approx(-np.log(of_truth).mean())
    assert scores["unknown_ids"] == {"user": 7, "item": 0}
    assert m2a("evaluate", run, tmp_path / "in.csv") == 0
    assert f"{hits.mean():.4f}" in capsys.readouterr().out


def test_hidden_ids_need_no_column_and_equal_unknown_ones(predict):
    table = reviews(10)
    general = predict(table[["text"]], "--general")[PROBABILITIES]
    assert general.equals(predict(table.assign(user="new", item=""))[PROBABILITIES])
    without_item = predict(table.drop(columns="item"), "--hide", "item")[PROBABILITIES]
    assert without_item.equals(predict(table.assign(item="new"))[PROBABILITIES])
    for other in (without_item, *(predict(table, "--general", "--unknown", way) for way in ("mean", "random"))):
        assert not other[PROBABILITIES].equals(general)


def test_a_spreadsheets_export_gives_the_same_predictions(predict):
    table = reviews(10)
    exported = table.rename(columns=lambda name: f" {name.upper()}")
    messy = predict(exported, "--encoding", "utf-16", sep=";", encoding="utf-16", lineterminator="\r\n")
    assert messy[PROBABILITIES].equals(predict(table)[PROBABILITIES])


def test_every_format_in_and_out_gives_the_same_rows_and_numbers(run, tmp_path):
    table = reviews(6).astype(str).assign(note=["a\r=1+1", "007", "12345678901234567891", " b", "", "c\r\nd"])
    table.to_json(tmp_path / "in.json", orient="records")
    table.drop(columns="note").to_excel(tmp_path / "in.xlsx", index=False, startrow=2)
    results = []
    for suffix in ("csv", "tsv", "json", "jsonl", "parquet", "xlsx"):
        assert m2a("predict", run, tmp_path / "in.json", "--out", tmp_path / f"out.{suffix}") == 0
        back = read_table(tmp_path / f"out.{suffix}")
        assert back[list(table)].to_numpy().tolist() == table.to_numpy().tolist()
        results.append(back)
    assert m2a("predict", run, tmp_path / "in.xlsx", "--out", tmp_path / "sheet.csv") == 0
    results.append(read_table(tmp_path / "sheet.csv"))
    assert len({tuple(map(float, back[["prediction", *PROBABILITIES]].to_numpy().flat)) for back in results}) == 1


def test_an_id_that_was_respelled_is_unknown_and_the_user_is_told_why(predict, capsys):
    predict(reviews(3).assign(user=["7.0", "7", "stranger"]))
    printed = capsys.readouterr()
    assert "2 rows have an unknown user" in printed.out
    assert "1 unknown ids in column 'user' resemble known ones, as '7.0' does" in printed.err


def test_a_run_and_its_backbone_can_move(run, backbone, predict, tmp_path):
    moved, model = shutil.copytree(run, tmp_path / "moved"), shutil.copytree(backbone, tmp_path / "model")
    description = json.loads((moved / "run.json").read_text())
    description["settings"]["model"] = str(tmp_path / "gone")
    (moved / "run.json").write_text(json.dumps(description))
    assert predict(reviews(5), "--model", model, folder=moved).equals(predict(reviews(5)))


def test_errors(run, data, predict, tmp_path, capsys):
    predict(reviews(5))
    future = shutil.copytree(run, tmp_path / "future")
    (future / "run.json").write_text('{"format_version": 3}')
    reviews(5).assign(stars=9).to_csv(tmp_path / "nine.csv", index=False)
    for arguments, message in [
        (["evaluate", tmp_path, data / "test.csv"], "not a run folder"),
        (["evaluate", future, data / "test.csv"], "has format 3"),
        (["evaluate", run, tmp_path / "nine.csv"], "line 2: the label '9'"),
        (["evaluate", run, data / "test.csv", "--hide", "film"], "the run's attributes are"),
        (["predict", run, tmp_path / "in.csv", "--out", tmp_path / "in.csv"], "is the input"),
        (["predict", run, tmp_path / "out.csv", "--out", tmp_path / "x.csv"], "already has a column 'prediction'"),
    ]:
        assert m2a(*arguments) == 1
        assert message in capsys.readouterr().err


def test_predictions_replace_no_file_of_a_run_or_a_backbone(run, backbone, data, tmp_path, capsys):
    folder, model = shutil.copytree(run, tmp_path / "run"), shutil.copytree(backbone, tmp_path / "model")
    files = {path: path.read_bytes() for path in tmp_path.rglob("*.json")}
    assert {folder / "run.json", folder / "tokenizer/tokenizer.json", model / "config.json"} < set(files)
    for path, content in files.items():
        assert m2a("predict", folder, data / "small.csv", "--out", path) == 1
        assert "would replace a file of a run" in capsys.readouterr().err and path.read_bytes() == content
    for path in (folder / "predictions.json", tmp_path / "run.json"):
        assert m2a("predict", folder, data / "small.csv", "--out", path) == 0
