import numpy as np

from m2a.data.splits import set_aside, set_aside_in_each


def test_a_tenth_is_set_aside_with_equal_texts_together():
    texts = np.array([f"t{i % 100}" for i in range(500)])
    aside = set_aside(texts, seed=0)
    assert aside.sum() == 50
    assert not set(texts[aside]) & set(texts[~aside])
    assert (aside == set_aside(texts, seed=0)).all()
    assert (aside != set_aside(texts, seed=1)).any()


def test_each_group_gives_its_share():
    groups = np.array(["a"] * 100 + ["b"] * 20)
    aside = set_aside_in_each(groups, [f"t{i}" for i in range(120)], 10, seed=0)
    assert groups[aside].tolist() == ["a"] * 10 + ["b"] * 5
