"""Run folders keep their meaning. Those in format_1/ and format_2/ stand for users' files: never remake them."""

import json
from pathlib import Path

import pandas as pd
import pytest
from safetensors.torch import load_file
from support.saved_samples import fixed_weights
from support.tiny_models import tiny_model
from support.tiny_runs import m2a
from support.wrapped_models import assert_same

from m2a import load
from m2a.runs.description import RunDescription
from m2a.runs.run import Run
from m2a.runs.settings import Machine

SAVED = Path(__file__).parent / "format_1"
RUNS = {"bert": "projected", "gpt2": "table"}


def fixed_backbone(family, folder):
    fixed_weights(tiny_model(family).base_model).save_pretrained(folder)
    return str(folder)


def contents(folder):
    """Return what format 1 has in the two JSON files and is the same in every save, and the tensors."""
    run, config = (json.loads((folder / name).read_text()) for name in ("run.json", "m2a_config.json"))
    del run["settings"]["model"]
    assert run["settings"].pop("split_by", None) is None
    run.pop("tokenizer", None)
    later = {"kron_side": None, "fine_kind": "kron", "fine_rank": 8, "multi_valued": [], "logit_factors": 0}
    later |= {"id_token": None}
    for name, default in later.items():
        assert config["config"].pop(name, default) == default
    return run, len(config["labels"]), config["config"], load_file(folder / config["weights"])


@pytest.mark.parametrize("sample", ["1/bert-projected", "1/gpt2-table", "2/bert-lists", "2/bert-lora"])
def test_a_saved_run_gives_the_predictions_that_it_gave_when_written(sample, tmp_path):
    folder = SAVED.parent / f"format_{sample}"
    backbone = fixed_backbone(folder.name.split("-")[0], tmp_path / "backbone")
    expected = pd.read_csv(folder / "expected.csv", dtype={"user": str}, keep_default_na=False)
    expected.filter(["user", "item", "text", "genre"]).to_csv(tmp_path / "in.csv", index=False)
    assert m2a("predict", folder, tmp_path / "in.csv", "--model", backbone, "--out", tmp_path / "out.csv") == 0
    actual = pd.read_csv(tmp_path / "out.csv", dtype={"user": str}, keep_default_na=False)
    pd.testing.assert_frame_equal(actual, expected, rtol=0, atol=1e-4)


@pytest.mark.parametrize("family", RUNS)
def test_saving_it_again_writes_the_same_keys_and_tensors(family, tmp_path):
    folder, backbone = SAVED / f"{family}-{RUNS[family]}", fixed_backbone(family, tmp_path / "backbone")
    Run.load(folder, Machine(precision="fp32"), backbone=backbone).save(tmp_path / "again", {})
    (*actual, tensors), (*expected, saved) = contents(tmp_path / "again"), contents(folder)
    assert actual == expected
    assert_same(tensors, saved, 0)


@pytest.mark.parametrize("name", ["bert-lists", "bert-lora"])
def test_a_description_of_format_2_is_written_again_as_it_was(name, tmp_path):
    folder = SAVED.parent / "format_2" / name
    RunDescription.read(folder).write(tmp_path)
    again, saved = (json.loads((each / "run.json").read_text()) for each in (tmp_path, folder))
    assert again == saved and saved["format_version"] == 2


def test_it_loads_in_python_with_the_class_names_that_only_its_description_has(tmp_path):
    folder = SAVED / "bert-projected"
    model = load(folder, backbone=fixed_backbone("bert", tmp_path))
    assert model.config.id2label == dict(enumerate(json.loads((folder / "run.json").read_text())["labels"]["names"]))
