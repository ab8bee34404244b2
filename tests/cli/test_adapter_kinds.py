import json

import pytest
import torch
from support.tiny_runs import m2a, reviews, train_arguments, weights

from m2a import load
from m2a.training import M2ATrainer

KINDS = {
    "narrow": ("--kron-side 2", {"kron_side": 2, "storage": "projected"}),
    "lora": ("--fine-kind lora --fine-rank 3", {"fine_kind": "lora", "fine_rank": 3, "storage": "table"}),
    "lists": ("--multi-valued item --list-separator a", {"multi_valued": ["item"]}),
}


@pytest.mark.parametrize(
    "kind", ["lora", *(pytest.param(k, marks=pytest.mark.exhaustive) for k in ("narrow", "lists"))]
)
def test_a_kind_goes_through_every_command(kind, backbone, data, tmp_path, monkeypatch, capsys):
    flags, settings = KINDS[kind]
    whole, broken, adapted, less = (tmp_path / name for name in ("whole", "broken", "adapted", "less"))

    def train(folder, *more):
        usual = ["--no-progress", "--no-logit-bias", "--evals-per-epoch", 1]
        return m2a(*train_arguments(data / "small.csv", backbone, folder, *usual, *more))

    def loss(folder):
        capsys.readouterr()
        assert m2a("evaluate", folder, tmp_path / "new.csv", "--json") == 0
        return json.loads(capsys.readouterr().out)["log_loss"]

    def interrupted(self, *arguments, step=M2ATrainer.training_step):
        if self.state.global_step == 4:
            raise KeyboardInterrupt
        return step(self, *arguments)

    assert train(whole, *flags.split()) == 0
    assert {name: getattr(load(whole).m2a_config, name) for name in settings} == settings
    with monkeypatch.context() as patch:
        patch.setattr(M2ATrainer, "training_step", interrupted)
        assert train(broken, *flags.split()) == 130
    assert train(broken, "--resume") == 1 and "the same data and settings" in capsys.readouterr().err
    assert train(broken, "--resume", *flags.split()) == 0
    torch.testing.assert_close(weights(broken), weights(whole), rtol=0, atol=0)

    reviews(8, users=["new"]).assign(stars=1).to_csv(tmp_path / "new.csv", index=False)
    assert m2a("adapt", whole, tmp_path / "new.csv", "--out", adapted, "--precision", "fp32") == 0
    assert m2a("remove", adapted, "user", "new", "--out", less) == 0
    assert loss(adapted) < loss(whole) == pytest.approx(loss(less), abs=1e-6)
    assert m2a("predict", adapted, tmp_path / "new.csv", "--out", tmp_path / "a.csv", "--unknown", "mean") == (
        kind == "lora"
    )


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--kron-side 0", "--kron-side is 0"),
        ("--fine-kind lora --fine-rank 0", "--fine-rank is 0"),
        ("--fine-rank 4", "needs --fine-kind lora"),
        ("--attribute user --fine-kind lora --kron-side 4", "--fine-kind lora has none"),
        ("--attribute user --fine-kind lora --id-dim 4", "--id-dim is the size"),
        ("--attribute user --kron-side 4 --no-fine", "leave out --no-fine"),
        ("--kron-side 4", "it needs --attribute"),
        ("--fine-kind lora --fine-rank 64", "it needs --attribute"),
        ("--fine-kind lora --storage projected", "needs --storage table"),
    ],
)
def test_a_flag_that_cannot_act_is_refused(flags, cause, tmp_path, capsys):
    assert m2a("train", "no.csv", "--out", tmp_path / "run", *flags.split()) == 1
    assert cause in capsys.readouterr().err


@pytest.mark.exhaustive
@pytest.mark.parametrize("kind", ["narrow", "lora"])
def test_transfer_gives_each_task_that_kind(kind, backbone, data, tmp_path, capsys):
    flags, settings = KINDS[kind]
    short = "--label stars --shared-epochs 1 --epochs 1 --entropy-weight 0.1 --no-pictures --precision fp32"
    tasks = [f"a={data}/small.csv", f"b={data}/test.csv"]
    command = ["transfer", *tasks, "--model", backbone, "--out", tmp_path / "out", *short.split(), *flags.split()]
    assert m2a(*command) == 1 and "needs --task-attribute" in capsys.readouterr().err
    assert m2a(*command, "--task-attribute") == 0
    shared, own = (load(tmp_path / "out" / name).eval() for name in ("shared", "b"))
    assert {name: getattr(shared.m2a_config, name) for name in settings} == settings | {"storage": "table"}
    logits = [model(torch.tensor([[1, 5, 9, 2]]), attribute_ids={"task": ["b"]}).logits for model in (shared, own)]
    torch.testing.assert_close(logits[0][:, 3:], logits[1])
