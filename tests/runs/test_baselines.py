import numpy as np
import pytest

from m2a.runs import baselines
from m2a.runs.baselines import constant, ids_alone
from m2a.runs.metrics import row_losses


def test_the_constant_is_the_training_rows_shares_or_mean():
    np.testing.assert_allclose(np.exp(constant(np.array([1, 1, 1, 0]), 3, 2)), [[2 / 7, 4 / 7, 1 / 7]] * 2)
    assert constant(np.array([1.0, 2.0, 6.0]), 0, 2).tolist() == [[3], [3]]


@pytest.mark.parametrize("classes", [0, 3])
def test_the_ids_alone_come_near_the_biases_that_made_the_labels(classes):
    rng = np.random.default_rng(0)
    ids = rng.integers(20, size=(5_000, 2))
    truth = sum(rng.normal(size=(20, classes or 1))[column] for column in ids.T)
    targets = (truth + rng.gumbel(size=truth.shape)).argmax(1) if classes else truth[:, 0] + rng.normal(size=5_000)
    outputs = ids_alone(ids[1_000:], targets[1_000:], ids[:1_000], targets[:1_000], classes)
    assert row_losses(outputs, targets[:1_000]).mean() == pytest.approx(
        row_losses(truth[:1_000], targets[:1_000]).mean(), abs=0.02
    )


def test_useless_or_unknown_ids_and_a_class_that_training_lacks_score_as_the_constant_does():
    rng = np.random.default_rng(0)
    ids, targets = rng.integers(300, size=(1_500, 1)), rng.integers(2, size=1_500)
    targets[0] = 2
    expected = row_losses(constant(targets[500:], 3, 500), targets[:500]).mean()
    for dev_ids in (ids[:500], np.full((500, 1), -1)):
        outputs = ids_alone(ids[500:], targets[500:], dev_ids, targets[:500], 3)
        assert row_losses(outputs, targets[:500]).mean() == pytest.approx(expected, abs=0.005)


def test_past_the_limit_the_dev_sets_ids_keep_their_biases(monkeypatch):
    monkeypatch.setattr(baselines, "_MAX_BIASES", 4)
    ids = np.repeat(np.arange(6), [50, 50, 50, 50, 10, 10])[:, None]
    outputs = ids_alone(ids, ids[:, 0] % 2, np.array([[4], [5]]), np.array([0, 1]), 2)
    assert np.exp(outputs).diagonal().min() > 0.9


def test_a_list_gets_the_mean_of_its_ids_biases():
    rng = np.random.default_rng(0)
    biases, ids = rng.normal(size=6), np.empty(600, dtype=object)
    for row in range(600):
        ids[row] = np.append(rng.permutation(6)[: rng.integers(1, 4)], [-1] * (row % 2)).astype(int)[None]
    targets = np.array([biases[own[own >= 0]].mean() for own in ids])
    outputs = ids_alone(ids[100:], targets[100:], ids[:100], targets[:100], 0)
    np.testing.assert_allclose(outputs[:, 0], targets[:100], atol=0.01)
