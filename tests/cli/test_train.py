import json
import os
import re
import shutil
import socket
import subprocess
import sys

import matplotlib.image
import pandas as pd
import pytest
import torch
from support.tiny_runs import m2a, reviews, save_backbone, train_arguments, weights
from support.wrapped_models import assert_same

from m2a.runs.settings import Settings
from m2a.training import M2ATrainer


def report(folder):
    return json.loads((folder / "metrics.json").read_text())


@pytest.fixture
def train(backbone, data, tmp_path):
    def train(*flags, out="run", file=data / "small.csv", model=backbone):
        assert m2a(*train_arguments(file, model, tmp_path / out, "--epochs", 1, *flags)) == 0
        return tmp_path / out

    return train


def test_help_imports_nothing_heavy():
    code = (
        "import sys, m2a.cli; m2a.cli._parser(); print({'torch', 'pandas', 'transformers', 'numpy'} & set(sys.modules))"
    )
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout == "set()\n"


@pytest.mark.parametrize("command", ["train", "evaluate", "predict", "adapt", "remove", "demo"])
def test_help(command, capsys):
    with pytest.raises(SystemExit, match="0"):
        m2a(command, "--help")
    assert f"usage: m2a {command}" in capsys.readouterr().out


def test_the_short_help_has_the_essentials_and_the_long_one_all(capsys):
    shown = []
    for flag in ("--help", "--help-all"):
        with pytest.raises(SystemExit, match="0"):
            m2a("train", flag)
        shown.append(set(re.findall(r"^  (--[a-z0-9-]+)", capsys.readouterr().out, re.MULTILINE)))
    assert {"--attribute", "--split-by", "--help-all"} < shown[0] < shown[1] and len(shown[0]) < 15
    assert {f"--{name.replace('_', '-')}" for name in Settings().flat()} - shown[1] == {"--token-kl-weight"}


def test_a_flag_is_not_taken_for_a_longer_one(tmp_path, capsys):
    with pytest.raises(SystemExit, match="2"):
        m2a("train", tmp_path / "a.csv", "--out", tmp_path / "run", "--hide", 0)
    assert "unrecognized arguments: --hide" in capsys.readouterr().err


def test_a_run_learns_from_ids_and_reports(run):
    metrics = report(run)
    assert metrics["dev"]["personal"]["accuracy"] > 0.9 > 0.75 > metrics["dev"]["general"]["accuracy"]
    assert metrics["ids"] == {"user": 4, "item": 2}
    assert metrics["rows"]["train"] + metrics["rows"]["dev"] == 400
    assert sum(map(sum, metrics["confusion"])) == metrics["rows"]["dev"]
    assert metrics["dev"]["personal"]["log_loss"] == min(e["personal"]["log_loss"] for e in metrics["history"])
    assert matplotlib.image.imread(run / "metrics.png").std() > 0.1
    assert not list(run.glob("*checkpoint*"))


def test_the_report_names_the_backend_and_a_bf16_run_predicts_in_fp32(train, data, capsys):
    folder = train("--backend", "reference", "--precision", "bf16", "--dev", data / "test.csv")
    assert (report(folder)["backend"], report(folder)["precision"]) == ("reference", "bf16")
    capsys.readouterr()
    assert m2a("evaluate", folder, data / "test.csv", "--json", "--precision", "fp32") == 0
    expected = report(folder)["dev"]["personal"]["log_loss"]
    assert json.loads(capsys.readouterr().out)["log_loss"] == pytest.approx(expected, abs=0.02)


def test_a_run_is_overwritten_only_on_request_and_other_files_stay(run, backbone, data, tmp_path, capsys):
    folder = shutil.copytree(run, tmp_path / "run")
    (folder / "notes.txt").write_text("mine")
    arguments = train_arguments(data / "small.csv", backbone, folder)
    for flags in ([], ["--resume"], ["--overwrite", "--label", "absent"]):
        assert m2a(*arguments, *flags) == 1
        assert report(folder) == report(run)
    assert "add --overwrite" in capsys.readouterr().err
    assert m2a(*arguments, "--overwrite") == 0
    assert report(folder) != report(run)
    assert (folder / "notes.txt").read_text() == "mine"


def test_an_interrupted_run_resumes_to_the_same_weights(train, backbone, data, tmp_path, monkeypatch, capsys):
    arguments = train_arguments(data / "small.csv", backbone, tmp_path / "cut", "--epochs", 2)
    step = M2ATrainer.training_step

    def interrupted(self, *args):
        if self.state.global_step == 5:
            raise KeyboardInterrupt
        return step(self, *args)

    with monkeypatch.context() as patch:
        patch.setattr(M2ATrainer, "training_step", interrupted)
        assert m2a(*arguments) == 130
    assert m2a(*arguments) == 1
    assert "add --resume" in capsys.readouterr().err
    assert m2a(*arguments, "--resume", "--lr", "0.5") == 1
    assert "lr was 0.01 and is now 0.5" in capsys.readouterr().err
    assert m2a(*arguments, "--resume") == 0
    whole = train("--epochs", 2)
    assert_same(weights(tmp_path / "cut"), weights(whole), 0)
    assert report(tmp_path / "cut")["history"] == report(whole)["history"]


def test_gradient_checkpointing_recomputes_and_changes_nothing(train, monkeypatch):
    from transformers.models.bert.modeling_bert import BertIntermediate

    calls, forward = [], BertIntermediate.forward
    monkeypatch.setattr(
        BertIntermediate, "forward", lambda *args, **kwargs: calls.append(1) or forward(*args, **kwargs)
    )
    plain, plain_calls = weights(train(out="plain")), len(calls)
    assert_same(weights(train("--gradient-checkpointing")), plain, 1e-4)
    assert len(calls) > 2 * plain_calls


def test_the_paper_preset_and_each_ablation_train_something_different(train, data):
    paper = ["--preset", "paper", "--separation-epochs", 1, "--evals-per-epoch", 1]
    full = train(*paper, out="paper")
    assert report(full)["lm_loss"]
    assert [entry["phase"] for entry in report(full)["history"]] == ["joint", "separation"]
    ablations = [
        *("--coarse none", "--coarse kron", "--no-fine", "--without-attribute item", "--train-backbone"),
        *("--lm-weight 0", "--lm-weight 0 --mask-rate 0.15", "--kl-weight 0", "--general-weight 0"),
        f"--lm-rows unlabelled --unlabelled {data / 'test.csv'}",
    ]
    paper += ["--separation-epochs", 0]
    folders = [train(*paper, *flags.split(), out=str(index)) for index, flags in enumerate(["", *ablations])]
    assert len({report(folder)["dev"]["general"]["log_loss"] for folder in folders}) == len(folders)


@pytest.mark.renders
def test_regression_on_pairs_with_a_decoder(train, tmp_path, capsys):
    table = reviews(300)
    table.assign(stars=1000 + 100 * table["stars"], text="w1", more=table["text"]).to_parquet(tmp_path / "a.parquet")
    model = save_backbone(tmp_path / "gpt2", "gpt2", pad_token_id=None)
    flags = ["--task", "regression", "--text-pair", "more", "--storage", "table", "--epochs", 3]
    folder = train(*flags, file=tmp_path / "a.parquet", model=model)
    assert m2a("predict", folder, tmp_path / "a.parquet", "--out", tmp_path / "p.csv") == 0
    predicted = pd.read_csv(tmp_path / "p.csv")
    rmse = ((predicted["prediction"] - predicted["stars"]) ** 2).mean() ** 0.5
    assert rmse < 35  # The text alone, or the user alone, leaves 50.
    capsys.readouterr()
    assert m2a("evaluate", folder, tmp_path / "a.parquet", "--json") == 0
    scores = json.loads(capsys.readouterr().out)
    assert (scores["accuracy"], scores["rmse"]) == (None, pytest.approx(rmse, rel=1e-4))


def test_unlabelled_rows_are_counted_and_odd_names_stay_text(train, tmp_path, capsys):
    table = reviews(40)
    table["stars"] = table["stars"].map({1: "$\\bad{$", 2: "=1+1", 3: "好"})
    table.loc[:4, "stars"] = ""
    table.to_csv(tmp_path / "odd.csv", index=False)
    assert report(train(file=tmp_path / "odd.csv"))["rows"]["unused"] == 5
    assert "5 training rows have no label" in capsys.readouterr().err


def test_an_fdu_mtl_folder(backbone, tmp_path, capsys):
    for domain in ("books", "MR"):
        for seed, part in enumerate(("train", "test", "unlabel")):
            table = reviews(20, seed=seed + len(domain))[["text"] if part == "unlabel" else ["stars", "text"]]
            table.to_csv(tmp_path / f"{domain}.task.{part}", sep="\t", header=False, index=False)
    flags = ["--attribute", "domain", "--unlabelled", tmp_path, "--lm-weight", 0.5, "--precision", "fp32"]
    assert m2a("train", tmp_path, "--model", backbone, "--out", tmp_path / "run", *flags) == 0
    rows = report(tmp_path / "run")["rows"]
    assert rows["train"] + rows["dev"] == 80
    capsys.readouterr()
    assert m2a("evaluate", tmp_path / "run", tmp_path, "--by", "domain", "--json") == 0
    assert list(json.loads(capsys.readouterr().out)["by"]) == ["MR", "books"]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--text body", "no column 'body'; its columns are 'user', 'item', 'stars', 'text'"),
        ("--attribute Stars", "a column of their own"),
        ("--dev nowhere.csv", "nowhere.csv does not exist"),
        ("--epochs 0", "--epochs is 0"),
        ("--hide-rate 2", "hide_rate is 2"),
        ("--model {tmp}", "cannot load the backbone"),
        pytest.param("--backend cuda", "cuda", marks=pytest.mark.skipif(torch.cuda.is_available(), reason="has a GPU")),
        ("--lr 1e30", "diverged"),
    ],
)
def test_a_users_error_is_one_line(backbone, data, tmp_path, capsys, flags, message):
    flags = ["--no-progress", *flags.format(tmp=tmp_path).split()]
    assert m2a(*train_arguments(data / "small.csv", backbone, tmp_path / "run", *flags)) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line


@pytest.mark.parametrize("task", ["classification", "regression"])
def test_a_row_of_totals_is_named(backbone, data, tmp_path, capsys, task):
    (tmp_path / "a.csv").write_text((data / "small.csv").read_text() + "Total,,81,\n")
    assert m2a(*train_arguments(tmp_path / "a.csv", backbone, tmp_path / "run", "--task", task)) == 1
    assert "line 42 has no text" in capsys.readouterr().err


def test_two_processes_equal_one_with_twice_the_batch(train, backbone, data, tmp_path):
    reviews(64).to_csv(tmp_path / "even.csv", index=False)
    flags = ["--dev", data / "test.csv", "--hide-rate", 0, "--general-weight", 0.5, "--separation-epochs", 1]
    one = train(*flags, file=tmp_path / "even.csv")
    arguments = train_arguments(
        tmp_path / "even.csv", backbone, tmp_path / "two", "--epochs", 1, "--batch-size", 8, *flags
    )
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    launch = f"-m torch.distributed.run --nproc-per-node 2 --master-addr 127.0.0.1 --master-port {port} -m m2a".split()
    loopback = os.environ | {
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
        "CUDA_VISIBLE_DEVICES": "",
    }
    done = subprocess.run(
        [sys.executable, *launch, *arguments], capture_output=True, text=True, timeout=600, env=loopback
    )
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("Saved to") == 1
    assert report(tmp_path / "two")["processes"] == 2
    assert_same(weights(tmp_path / "two"), weights(one), 2e-3)
