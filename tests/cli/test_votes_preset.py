"""`--preset votes`, on two camps of voters whose votes no bias and no text can tell."""

import json

import pandas as pd
import pytest
from support.tiny_runs import m2a, weights

from m2a import load

QUIET = ("--no-progress", "--precision", "fp32")


def votes(voters):
    cells = [(f"v{voter}", f"s{item}", "good", (voter + item) % 2) for voter in voters for item in range(12)]
    return pd.DataFrame(cells, columns=["voter", "statement", "text", "label"])


@pytest.fixture
def train(backbone, tmp_path):
    votes(range(24)).to_csv(tmp_path / "votes.csv", index=False)
    usual = [tmp_path / "votes.csv", "--model", backbone, "--preset", "votes", "--no-speed-up", "--split-by", "row"]
    return lambda flags: m2a("train", *usual, "--attribute", "voter", "--out", tmp_path / "run", *QUIET, *flags.split())


def accuracy(run, table, capsys):
    capsys.readouterr()
    assert m2a("evaluate", run, table, "--json") == 0
    return json.loads(capsys.readouterr().out)["accuracy"]


def test_the_factors_find_the_camps_and_place_a_new_voter(train, tmp_path, capsys):
    assert train("--attribute statement --batch-size 32 --shrinkage 2 --evals-per-epoch 1") == 0
    assert accuracy(tmp_path / "run", tmp_path / "votes.csv", capsys) == 1
    votes([50, 51]).to_csv(tmp_path / "new.csv", index=False)
    assert m2a("adapt", tmp_path / "run", tmp_path / "new.csv", "--out", tmp_path / "more", *QUIET) == 0
    assert accuracy(tmp_path / "more", tmp_path / "new.csv", capsys) == 1
    after = weights(tmp_path / "more")
    assert all(after[name][: len(own)].equal(own) for name, own in weights(tmp_path / "run").items())


def test_one_attribute_has_no_pair(train, tmp_path, capsys):
    assert train("--logit-factors 4") == 1 and "needs two of --attribute" in capsys.readouterr().err
    assert train("--epochs 1") == 0 and load(tmp_path / "run").m2a_config.logit_factors == 0
