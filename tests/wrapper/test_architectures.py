"""A sample of the sweep over architectures, with one of each kind of layout."""

import pytest

from experiments import architectures
from m2a.wrapper import structure

SAMPLE = [
    ("causal", "phi3", "positions, mask, flash"),
    ("causal", "gpt_neox", "positions, mask, flash"),
    ("causal", "mistral", "positions, mask, flash"),
    ("causal", "gpt_bigcode", "positions, mask, flash"),
    ("causal", "deepseek_v3", "positions, mask, flash"),
    ("causal", "bloom", ""),
    ("causal", "mamba", ""),
    ("causal", "lfm2", ""),
    ("masked", "mpnet", "mask"),
    ("masked", "deberta-v2", ""),
    ("masked", "longformer", ""),
    ("seq2seq", "t5", ""),
    ("seq2seq", "bart", ""),
    ("seq2seq", "fsmt", ""),
    ("seq2seq", "switch_transformers", ""),
]


@pytest.mark.parametrize(("kind", "name", "packed"), SAMPLE)
def test_a_mixed_batch_equals_each_users_merged_model(kind, name, packed):
    result = architectures.check(kind, name)
    assert result["verdict"] == "right", result
    assert result["packed"] == packed
    assert result.get("generate") == (None if kind == "masked" else "beams")


def test_the_sweep_sees_tokens_taken_for_samples(monkeypatch):
    monkeypatch.setattr(structure, "is_time_major", lambda *_: False)
    assert architectures.check("masked", "longformer")["verdict"] == "wrong"


def test_the_table_counts_what_could_be_built():
    right = {"verdict": "right", "fine": "q v", "coarse": "wi", "packed": ""}
    others = {"masked/c": {"verdict": "refused", "reason": "why"}, "causal/d": {"verdict": "not built"}}
    text = architectures.table({"seq2seq/a": right, "seq2seq/b": right, **others})
    assert "2 of 3 are right (66.7%), 1 refused" in text
    assert "| seq2seq | none | a, b |" in text and "wrapped (1): masked/c." in text and "(1): causal/d." in text
