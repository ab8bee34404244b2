"""The trainers with compiled blocks, and in two processes."""

import math
import os
import subprocess
import sys
from pathlib import Path

import pytest
from safetensors.torch import load_file
from support import compiled_blocks, trl_ranks
from support.trl_runs import named
from support.wrapped_models import assert_same

import m2a


@pytest.mark.exhaustive
def test_compiled_blocks_change_nothing(tmp_path, monkeypatch):
    compiled_blocks.use_compiler(monkeypatch, "m2a_counting")
    fast = named()
    assert m2a.speed_up(fast)["blocks"].applied
    found = trl_ranks.train(fast, tmp_path / "fast", 1)
    assert compiled_blocks.graphs
    assert_same(found, trl_ranks.train(named(), tmp_path / "plain", 1), 3e-3)


@pytest.mark.exhaustive
def test_two_ranks_equal_one_process(tmp_path):
    environment = os.environ | {
        "OMP_NUM_THREADS": "1",
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
        "PYTHONPATH": os.pathsep.join([str(Path(__file__).parents[1]), str(Path(m2a.__file__).parents[1])]),
    }
    command = [sys.executable, "-m", "support.trl_ranks"]
    ranks = [subprocess.Popen([*command, rank, str(tmp_path)], env=environment) for rank in "01"]
    try:
        assert [rank.wait(timeout=200) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
    first, second = (load_file(tmp_path / f"rank{rank}.safetensors") for rank in "01")
    assert_same(first, second, 0)
    assert_same(first, trl_ranks.train(named(), tmp_path / "one", 1), 3e-3)
    assert first["losses"][0] == pytest.approx(math.log(2))
