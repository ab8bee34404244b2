import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.linear_model import LogisticRegression
from support.tiny_runs import reviews, save_backbone

from experiments import factors, records, rivals, sets, trials
from m2a.runs.settings import LM as LM_DEFAULTS
from m2a.runs.settings import PRESETS

LM = rivals.BASES["lm"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("rivals")
    for name in ("commits", "polis-nz"):
        (folder / name).mkdir()
    for seed, part in enumerate(sets.PARTS):
        table = reviews(40, users=list("abcdef"), seed=seed)
        table.rename(columns={"user": "author"}).to_csv(folder / "commits" / f"{part}.csv")
        votes = table.assign(voter=table["user"], statement=table["item"], vote=table["text"].str.contains("good"))
        votes.to_csv(folder / "polis-nz" / f"{part}.csv")
    for family in ("gpt2", "bert"):
        save_backbone(folder / family, family)
    return folder


@pytest.fixture(scope="module")
def task(folder):
    return trials.Task(sets.SETS["commits"].read(folder), ["author"], None, str(folder / "gpt2"), "fp32", 64)


@pytest.fixture
def tiny(folder, tmp_path, monkeypatch):
    for kind, family in (("lm", "gpt2"), ("labels", "bert")):
        monkeypatch.setitem(rivals.BASES, kind, rivals.BASES[kind].changed(model=str(folder / family), epochs=1))
    return ["--results", str(tmp_path / "results.jsonl")]


def test_every_final_model_runs_once_and_gets_a_row(folder, tiny, capsys, monkeypatch):
    for name in ("commits", "votes", "new-statements"):
        rivals.main([str(folder), *tiny, "--set", name])
        table = capsys.readouterr().out
        assert table.count("\n|") == 1 + len(rivals.FINALS[name]) and "nan" not in table
        with monkeypatch.context() as patch:
            patch.setattr(rivals, "run", None)
            rivals.main([str(folder), *tiny, "--set", name])
        assert capsys.readouterr().out == table


def test_tuning_scores_no_test_row(folder, tiny, capsys):
    rivals.main([str(folder), *tiny, "--set", "commits-tuning", "--trials", "quick=true,hide_rate=0.1", "ids=false"])
    assert capsys.readouterr().out.count("\n| `") == 2
    assert all("test" not in result for result in records.Results(folder / tiny[1]).all())


def test_only_final_runs_see_test_rows_and_factors_only_two_classes(folder, tiny, capsys):
    with pytest.raises(SystemExit):
        rivals.main([str(folder), *tiny, "--set", "votes", "--trials", "factors=1"])
    assert "only final runs may see" in capsys.readouterr().err
    with pytest.raises(ValueError, match="two classes, and 'stars' has 3"):
        factors.trial({"train": pd.DataFrame({"stars": [1, 2, 3]})}, [], "stars", factors=0)


def test_the_table_pairs_rows_and_texts(capsys):
    rival, ours = ({"losses": own, "hits": [1, 1, 1, 0], "groups": [0, 0, 1, 1]} for own in ([2, 2, 5, 5], [1] * 4))
    rivals.print_finals("new-statements", {"A": {"test": rival, "numbers": 1}, "M2A": {"test": ours, "numbers": 2}})
    assert "| A | 1 | 75.0 | 3.500 | +2.500 ± 0.866 | +2.500 ± 1.500 |" in capsys.readouterr().out


def test_a_rows_loss_is_the_language_models_own(task):
    rows = [
        task.tokenizer(f"[SEP] {text} [SEP]", return_tensors="pt").input_ids for text in task.tables["test"]["text"]
    ]
    with torch.no_grad():
        sums = [task.backbone(row, labels=row).loss.item() * (row.numel() - 1) for row in rows]
    losses = task.trial(LM.changed(epochs=0.01), trials.Design())["test"]["losses"]  # Its one step has a rate of 0.
    assert losses == pytest.approx(np.array(sums) / np.mean([row.numel() - 1 for row in rows]), abs=2e-4)


@pytest.mark.parametrize("own", [{"token_lr": 0.1}, {"token_lr": 0.1, "second_token": True}, {"head_lr": 0.1}])
def test_a_vector_learns_its_author(task, own):
    """The first token of each text tells who wrote it, so only the id can predict it."""
    tables = {
        part: table.assign(text="w" + table["author"].map(lambda name: str(ord(name) - 96)))
        for part, table in task.tables.items()
    }
    marked = trials.Task(tables, ["author"], None, task.backbone.name_or_path, "fp32", 64)
    settings = LM.changed(epochs=12, batch_size=8, lr=1e-2, evals_per_epoch=0.1)
    without, with_ids = (marked.trial(settings, trials.Design(ids=False, **each)) for each in ({}, own))
    assert with_ids["numbers"] == task.backbone.config.hidden_size and without["numbers"] == 0
    assert np.mean(with_ids["test"]["losses"]) < np.mean(without["test"]["losses"]) - 0.1


def test_the_state_with_the_least_dev_loss_is_the_one_tested(task):
    same = trials.Task(
        {**task.tables, "test": task.tables["dev"]}, ["author"], None, task.backbone.name_or_path, "fp32", 64
    )
    result = same.trial(LM.changed(epochs=10, batch_size=8, lr=3e-2, table_lr=0.1), trials.Design())
    assert min(result["history"]) < result["history"][-1] and result["test"] == result["dev"]


def test_a_split_by_statement_keeps_every_vote_and_parts_the_texts(folder):
    parts = sets.SETS["new-statements"].read(folder)
    assert sum(map(len, parts.values())) == 120
    assert sum(table["text"].nunique() for table in parts.values()) == pd.concat(parts.values())["text"].nunique()


def test_every_third_author_keeps_all_of_their_rows(folder):
    whole, third = (sets.SETS[name].read(folder)["train"] for name in ("commits", "commits-tuning"))
    assert third.equals(whole[whole["author"].isin(["a", "d"])])


def test_biases_are_scikit_learns_and_factors_find_two_camps():
    rng = np.random.default_rng(0)
    ids = torch.from_numpy(rng.integers(8, size=(600, 2)))
    votes = (ids[:, 0] % 2 == ids[:, 1] % 2) ^ torch.from_numpy(rng.random(600) < 0.1)
    features = np.eye(8)[ids].reshape(600, 16)
    expected = LogisticRegression(C=0.5, tol=1e-8).fit(features, votes).decision_function(features)
    biases, camps = (factors.Factors(ids, votes, rank, (2, 2)) for rank in (0, 1))
    assert biases.logits(ids).tolist() == pytest.approx(expected, abs=1e-3)
    assert np.mean(camps.score(ids, votes)["hits"]) > 0.85 > 0.65 > np.mean(biases.score(ids, votes)["hits"])
    assert camps.logits(torch.tensor([[-1, -1]])).item() == pytest.approx(camps.mean.item(), abs=1e-3)


def test_the_final_runs_have_the_settings_that_users_get_on_a_smaller_backbone():
    trial, design = rivals.parse(list(rivals.FINALS["commits"].values())[-1], rivals.BASES["lm"])
    own = {"id_dim": LM_DEFAULTS.id_dim, "max_length": LM_DEFAULTS.max_length, "model": LM_DEFAULTS.model}
    assert trial.changed(**own, evals_per_epoch=2) == LM_DEFAULTS and design == trials.Design()
    assert rivals.parse(list(rivals.FINALS["votes"].values())[-1], rivals.BASES["labels"])[0] == PRESETS["votes"]
