"""The dev set that `m2a train` sets aside, and what it says of the result."""

import json

import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure
from support.tiny_runs import m2a, reviews

from m2a.cli.summary import training_summary
from m2a.data.labels import Labels
from m2a.runs.picture import draw_run, kept_evaluation
from m2a.runs.preparing import split_rows
from m2a.runs.settings import Columns


def votes():
    """The tiny tokenizer knows none of these texts, so only a statement's id says how it is voted on."""
    rng = np.random.default_rng(0)
    statement, voter = np.divmod(np.arange(600), 30)
    vote = (rng.random(600) < np.where(statement % 2, 0.9, 0.15)).astype(int)
    return pd.DataFrame({"text": [f"s{i}" for i in statement], "statement": statement, "voter": voter, "vote": vote})


@pytest.fixture
def train(backbone, tmp_path, capsys):
    def train(table, flags):
        table.to_csv(tmp_path / "a.csv", index=False)
        usual = ["--model", backbone, "--out", tmp_path / "run", "--overwrite", "--precision", "fp32", "--no-progress"]
        assert m2a("train", tmp_path / "a.csv", *usual, "--epochs", 0.1, "--rank", 1, *flags.split()) == 0
        return json.loads((tmp_path / "run" / "metrics.json").read_text()), *capsys.readouterr()

    return train


def test_a_split_by_text_warns_of_unknown_ids_and_one_by_row_shows_that_the_ids_alone_win(train):
    flags = "--label vote --attribute statement --attribute voter"
    report, output, notes = train(votes(), flags)
    assert report["dev_unknown_ids"] == {"statement": 60, "voter": 0}
    assert "60 of 60 dev rows" in notes and "--split-by row" in notes and "60 of 60 rows have an unknown" in output

    report, output, notes = train(votes(), flags + " --split-by row")
    assert report["dev_unknown_ids"] == {"statement": 0, "voter": 0} and "--split-by" not in notes + output
    alone = report["baselines"]["ids_alone"]
    assert alone["accuracy"] > 0.8 > 0.65 > report["baselines"]["majority"]["accuracy"]
    assert alone["lead"] == pytest.approx(alone["log_loss"] - report["dev"]["personal"]["log_loss"])
    assert "does not beat the ids alone" in output and "with ids" in output and "ids hidden" in output


def test_regression_is_compared_with_the_mean_and_empty_texts_are_counted(train, tmp_path):
    table, dev = reviews(100), reviews(30, seed=1)
    table.loc[:39, "text"] = dev.loc[:1, "text"] = ""
    dev.to_csv(tmp_path / "dev.csv", index=False)
    report, output, _ = train(table, f"--label stars --task regression --dev {tmp_path / 'dev.csv'}")
    mean, rmse = report["baselines"].pop("mean"), report["dev"]["personal"]["rmse"]
    assert mean["rmse"] == pytest.approx(((dev["stars"] - table["stars"].mean()) ** 2).mean() ** 0.5)
    assert mean["lead"] == pytest.approx(mean["rmse"] ** 2 - rmse**2) and not report["baselines"]
    assert report["empty_texts"] == {"train": 40, "dev": 2} and "empty in 40 training rows and 2 dev rows" in output


def test_any_column_can_be_held_out_whole_without_a_warning_about_itself(caplog):
    table = votes().astype(str)
    labels = Labels.fit(table, "vote", "classification")
    for attributes in (("statement",), ("Voter",)):
        columns = Columns("text", "vote", attributes)
        train, dev = split_rows(table, None, columns, labels, 0, "voter")
        assert len(dev) == 60 and not set(table["voter"][train.index]) & set(table["voter"][dev.index])
    assert not caplog.records
    with pytest.raises(ValueError, match="leave one of them out"):
        split_rows(table, table, columns, labels, 0, "row")
    with pytest.raises(ValueError, match="two or more different values"):
        split_rows(table.assign(site="a"), None, columns, labels, 0, "site")


@pytest.mark.parametrize(
    ("change", "sentence"),
    [
        ({}, "The model beats the ids alone and the majority class."),
        ({"accuracy": 1.0}, "The model does not beat the ids alone in accuracy."),
        ({"lead": -0.1}, "The model does not beat the ids alone in log-loss."),
        ({"lead": 0.1, "lead_error": 0.06}, "The model's lead over the ids alone may be chance"),
    ],
)
def test_the_summary_says_whether_the_model_wins(run, change, sentence):
    report = json.loads((run / "metrics.json").read_text())
    report["baselines"]["ids_alone"] |= change
    summary = training_summary(report)
    assert sentence in summary and ("beats the ids alone" in summary) == (not change)


def test_the_picture_has_the_baselines_and_rings_the_kept_checkpoint(run, monkeypatch):
    report = json.loads((run / "metrics.json").read_text())
    kept = report["history"][1]
    report["best_step"] = kept["step"]
    figures = []
    monkeypatch.setattr(Figure, "savefig", lambda figure, *args, **kwargs: figures.append(figure))
    draw_run(report, None)
    for axes, metric in zip(figures[0].axes, ("accuracy", "log_loss"), strict=False):
        lines = {line.get_label(): line.get_xydata() for line in axes.lines}
        assert lines["ids alone, no text"][0, 1] == report["baselines"]["ids_alone"][metric]
        assert lines["majority class"][0, 1] == report["baselines"]["majority"][metric]
        assert lines["kept checkpoint"].tolist() == [[kept["epoch"], kept[view][metric]] for view in report["dev"]]


@pytest.mark.parametrize(("saved", "epoch"), [(0.5, 1), (0.4, 3)])
def test_separation_moves_the_kept_general_view_only_if_the_saved_model_is_its(saved, epoch):
    history = [{"epoch": 1, "step": 5}, {"epoch": 2, "step": 10}, {"epoch": 3}, {"epoch": 4}]
    history = [entry | {"general": {"rmse": rmse}} for entry, rmse in zip(history, (0.5, 0.4, 0.41, 0.6), strict=True)]
    report = {"classes": [], "best_step": 5, "history": history, "dev": {"general": {"rmse": saved}}}
    assert kept_evaluation(report, "general")["epoch"] == epoch
