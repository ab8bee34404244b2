import numpy as np
import pytest
from support.tiny_runs import reviews, save_backbone

from experiments import fdu_mtl, new_raters, ratings, records
from m2a.training import M2ATrainer


@pytest.fixture
def arguments(tmp_path):
    for name in ("critics", "politeness", "fdu-mtl"):
        (tmp_path / name).mkdir()
    for seed, part in enumerate(("train", "dev", "test")):
        table = reviews(40, users=["r0", "r1", "r2", "r3"], seed=seed)
        table.rename(columns={"user": "critic", "item": "movie"}).to_csv(tmp_path / "critics" / f"{part}.csv")
        table.rename(columns={"user": "rater", "stars": "politeness"}).to_csv(tmp_path / "politeness" / f"{part}.csv")
        for domain in ("a", "b"):
            columns, suffix = (["text"], "unlabel") if part == "dev" else (["stars", "text"], part)
            table[columns].to_csv(tmp_path / "fdu-mtl" / f"{domain}.task.{suffix}", sep="\t", header=False, index=False)
    model = save_backbone(tmp_path / "model")
    return f"{tmp_path} --model {model} --results {tmp_path}/runs --precision fp32 --set epochs=1,rank=2".split()


@pytest.mark.parametrize(
    ("script", "flags", "rows"),
    [
        (ratings, "--sets critics", 8),
        (fdu_mtl, "--domains a b --train 20 --dev 5 --unlabelled 20", 4),
        (new_raters, "--rows 4", 2),
    ],
)
def test_a_script_prints_its_table_and_never_trains_twice(arguments, script, flags, rows, capsys, monkeypatch):
    script.main([*arguments, *flags.split()])
    table = capsys.readouterr().out
    assert table.count("\n|") == rows + 2 and "nan" not in table
    monkeypatch.setattr(M2ATrainer, "train", None)
    script.main([*arguments, *flags.split()])
    assert capsys.readouterr().out == table


def test_tuning_never_opens_the_test_set(arguments, tmp_path, capsys):
    (tmp_path / "politeness" / "test.csv").unlink()
    ratings.main([*arguments, "--sets", "politeness", "--tune", "table_lr=0.1,storage=projected", "ids=false"])
    assert capsys.readouterr().out.count("\n| `") == 2


def test_repeating_a_text_does_not_shrink_the_standard_error():
    values = np.array([1.0, 4.0, 2.0, 9.0])
    expected = (4.0, values.std(ddof=1) / 2)
    assert records.mean_and_error(values) == pytest.approx(expected)
    assert records.mean_and_error(np.tile(values, 5), list("abcd") * 5) == pytest.approx(expected)
