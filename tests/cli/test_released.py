"""Scripts and unfinished runs of the first release keep working. Never remake the files in released/."""

import json
import shutil
from dataclasses import asdict
from pathlib import Path

import pytest
from support.command_interface import flags, json_keys, training
from support.saved_samples import fixed_weights
from support.tiny_models import tiny_model
from support.tiny_runs import m2a, tiny_tokenizer

from m2a.runs.settings import PRESETS, TRANSFER
from m2a.training import M2ATrainer
from m2a.transfer.settings import Method

SAVED = Path(__file__).parent / "released"
RELEASED = json.loads((SAVED / "interface.json").read_text())


@pytest.fixture
def unfinished(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    fixed_weights(tiny_model("bert").base_model).save_pretrained("backbone")
    tiny_tokenizer().save_pretrained("backbone")
    started = shutil.copytree(SAVED / "unfinished", tmp_path / "run") / "m2a-checkpoints/started.json"
    started.write_text(json.dumps(json.loads(started.read_text()) | {"model": str(Path("backbone").resolve())}))
    return tmp_path / "run"


def log_loss(folder):
    return json.loads((folder / "metrics.json").read_text())["dev"]["personal"]["log_loss"]


def test_every_flag_is_read_as_it_was():
    now = flags()
    now["train --preset"] = now["train --preset"].replace(" fast", "").replace(" votes", "")  # They break nothing.
    now["train --task"] = now["train --task"].replace(" lm", "")
    assert {flag: now.get(flag) for flag in RELEASED["flags"]} == RELEASED["flags"]


def test_every_default_is_as_it_was():
    now = {name: preset.flat() for name, preset in PRESETS.items()} | {"transfer": TRANSFER.flat() | asdict(Method())}
    for name, values in RELEASED["defaults"].items():
        assert json.loads(json.dumps({key: now[name][key] for key in values})) == values


def test_an_unfinished_run_resumes_to_its_result_and_every_json_key_stays(unfinished, monkeypatch):
    steps, step = [], M2ATrainer.training_step
    monkeypatch.setattr(M2ATrainer, "training_step", lambda s, *a: steps.append(s.state.global_step) or step(s, *a))
    assert m2a(*training("run", "--resume")) == 0
    assert steps == [2, 3, 4, 5] and log_loss(unfinished) == pytest.approx(RELEASED["log_loss"], 1e-3)
    assert not set(RELEASED["keys"]) - set(json_keys())


def test_a_run_that_was_killed_while_it_deleted_its_checkpoints_trains_again(unfinished):
    next(unfinished.rglob("optimizer.safetensors")).unlink()
    assert m2a(*training("run", "--resume")) == 0
    assert not (unfinished / "m2a-checkpoints").exists() and log_loss(unfinished) < 1.2
