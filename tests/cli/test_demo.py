import re

from support.tiny_runs import m2a


def test_the_demo_shows_what_ids_add(backbone, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("m2a.bench.headline", lambda: "the speed table")
    assert m2a("demo", "--model", backbone, "--rows", 800, "--precision", "fp32", "--out", tmp_path / "run") == 0
    output = capsys.readouterr().out
    without, with_ids = (float(loss) for loss in re.findall(r"(?:ids|rater)(?: +[\d.]+){2} +([\d.]+)", output))
    assert with_ids < without
    assert "generated" in output and output.endswith("the speed table\n")
    assert (tmp_path / "run" / "run.json").is_file()
