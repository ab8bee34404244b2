"""Run folders of format version 1 keep their meaning. Those in format_1/ stand for users' files: never remake them."""

import json
import zlib
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from safetensors.torch import load_file
from support.tiny_models import tiny_model
from support.tiny_runs import m2a
from support.wrapped_models import assert_same

from m2a.training.run import Run
from m2a.training.settings import Machine

SAVED = Path(__file__).parent / "format_1"
RUNS = {"bert": "projected", "gpt2": "table"}


def fixed_backbone(family, folder):
    """The weights depend on their names alone, and not on how a release of transformers draws them."""
    model = tiny_model(family).base_model
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            values = np.random.RandomState(zlib.crc32(name.encode())).uniform(-0.4, 0.4, parameter.shape)
            parameter.copy_(torch.from_numpy(values) + (parameter.ndim == 1 and name.endswith("weight")))
    model.save_pretrained(folder)
    return str(folder)


def contents(folder):
    """Return the two JSON files, without what differs from one save to the next, and the tensors."""
    run, config = (json.loads((folder / name).read_text()) for name in ("run.json", "m2a_config.json"))
    del run["settings"]["model"], config["backbone"]
    return run, config, load_file(folder / config.pop("weights"))


@pytest.mark.parametrize("family", RUNS)
def test_a_saved_run_gives_the_predictions_that_it_gave_when_written(family, tmp_path):
    folder, backbone = SAVED / f"{family}-{RUNS[family]}", fixed_backbone(family, tmp_path / "backbone")
    expected = pd.read_csv(folder / "expected.csv", dtype={"user": str}, keep_default_na=False)
    expected[["user", "item", "text"]].to_csv(tmp_path / "in.csv", index=False)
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
