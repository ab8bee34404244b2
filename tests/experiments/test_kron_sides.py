import json

import numpy as np
import pytest
import torch
from support.tiny_runs import reviews, save_backbone

from experiments import kron_sides, side_trials
from m2a import M2AConfig, get_m2a_model


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sides")
    for name, columns in {"commits": {"user": "author"}, "critics": {"user": "critic", "item": "movie"}}.items():
        (folder / name).mkdir()
        for seed, part in enumerate(("train", "dev")):
            reviews(40, seed=seed).rename(columns=columns).to_csv(folder / name / f"{part}.csv")
    for family in ("gpt2", "bert"):
        save_backbone(folder / family, family)
    return folder


def test_a_run_cut_short_has_a_whole_comparison_and_goes_on_from_there(folder, capsys):
    flags = f"--data {folder} --models {folder}/gpt2 {folder}/bert --out {folder}/out --precision fp32".split()
    for count in ("6", "11"):
        assert kron_sides.main([*flags, "--trials", count]) == 0
    results = list(map(json.loads, (folder / "out" / kron_sides.RESULTS_FILE).read_text().splitlines()))
    assert [tuple(result["trial"]) for result in results] == list(kron_sides.trials())[:11]
    assert len({tuple(result["losses"]) for result in results}) == 9  # At this width the paper's side is 4.
    kron_sides.main([*flags, "--report"])
    table = capsys.readouterr().out
    assert table.count("\n|") == 2 * (2 + 5) and "nan" not in table


def test_the_report_pairs_rows_and_seeds(tmp_path, capsys):
    losses = {("paper", 0): [1, 1, 3], ("paper", 1): [2, 2, 4], (4, 0): [1, 1, 6], (4, 1): [2, 2, 13], (4, 2): [9] * 3}
    lines = (
        json.dumps({"trial": ["commits", side, 3e-3, seed], "rows": [None, 1], "losses": own, "groups": [0, 1, 2]})
        for (side, seed), own in losses.items()
    )
    (tmp_path / kron_sides.RESULTS_FILE).write_text("\n".join(lines))
    kron_sides.main(["--out", str(tmp_path), "--report"])
    assert "| 4 | 0.003 | 2 | 64.50 | 4.167 | +2.000 ± 2.000 | +1.000 to +3.000 |" in capsys.readouterr().out


def test_a_rows_loss_is_the_language_models_own(folder):
    task = side_trials.Task("commits", folder, str(folder / "gpt2"), "fp32", 9, 1)
    rows = [task.tokenizer(f"[SEP] {text} [SEP]", return_tensors="pt").input_ids for text in task.dev_texts]
    with torch.no_grad():
        sums = [task.backbone(row, labels=row).loss.item() * (row.numel() - 1) for row in rows]
    losses = task.score(get_m2a_model(task.backbone, M2AConfig()))["losses"]
    assert losses == pytest.approx(np.array(sums) / np.mean([row.numel() - 1 for row in rows]), abs=1e-4)


def test_every_second_author_keeps_all_of_their_rows(folder):
    whole, half = (side_trials.Task("commits", folder, str(folder / "gpt2"), "fp32", None, every) for every in (1, 2))
    assert half.names["author"] == whole.names["author"][::2]
    assert len(half.train.ids) == int((whole.train.ids % 2 == 0).sum()) < len(whole.train.ids)
