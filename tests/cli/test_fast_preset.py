import functools

import pytest
from support.packed_calls import spied
from support.tiny_runs import m2a, train_arguments, weights
from support.wrapped_models import assert_same

from m2a import load, speed_up


@pytest.fixture
def train(backbone, data, tmp_path, monkeypatch):
    """Return a function that trains, and gives the folder and `speed_up`'s reports. Nothing is compiled."""

    @functools.cache
    def run(flags):
        folder, reports = tmp_path / str(run.cache_info().misses), []

        def recorded(model):
            reports.append(speed_up(model, without="blocks"))
            return reports[-1]

        monkeypatch.setattr("m2a.runs.fit.speed_up", recorded)
        usual = ["--no-progress", "--epochs", 1, "--evals-per-epoch", 1, "--lr", 1e-3]
        assert m2a(*train_arguments(data / "small.csv", backbone, folder, *usual, *flags.split())) == 0
        return folder, reports

    return run


def test_the_preset_speeds_up_and_trains_the_same_narrow_factors(train, capsys):
    with spied() as attend:
        (quick, (report,)), (ordinary, none) = train("--preset fast --progress"), train("--preset fast --no-speed-up")
    assert attend.called and not none and str(report) in capsys.readouterr().err
    assert load(quick).m2a_config.kron_side == 4
    assert_same(weights(quick), weights(ordinary), 1e-3)


@pytest.mark.parametrize(
    ("flags", "calls", "side"),
    [("", 0, None), ("--speed-up", 1, None), ("--preset fast --fine-kind lora", 1, None)],
)
def test_the_flag_and_the_side_are_apart(train, flags, calls, side):
    folder, reports = train(flags)
    assert (len(reports), load(folder).m2a_config.kron_side) == (calls, side)
