from functools import partial

import numpy as np
import pytest
import sklearn.metrics

from m2a.data.labels import NO_LABEL, Labels
from m2a.runs.metrics import confusion_matrix, score, score_by_times_seen, text_lead, text_score

LABELS = Labels(("1", "2", "5", "9"))


def test_scores_equal_scikit_learns():
    rng = np.random.default_rng(0)
    logits, targets = rng.normal(size=(60, 4)) - [0, 0, 0, 9], rng.integers(3, size=60)
    predicted, values = logits.argmax(1), np.array([1, 2, 5, 9])
    probabilities = np.exp(logits) / np.exp(logits).sum(1, keepdims=True)
    assert score(np.vstack([logits, logits[:1]]), np.append(targets, NO_LABEL), LABELS) == pytest.approx(
        {
            "accuracy": sklearn.metrics.accuracy_score(targets, predicted),
            "macro_f1": sklearn.metrics.f1_score(targets, predicted, average="macro"),
            "log_loss": sklearn.metrics.log_loss(targets, probabilities, labels=range(4)),
            "rmse": sklearn.metrics.root_mean_squared_error(values[targets], values[predicted]),
            "rows": 60,
        }
    )
    expected = sklearn.metrics.confusion_matrix(targets, predicted, labels=range(4))
    np.testing.assert_array_equal(confusion_matrix(logits, targets), expected)


def test_rmse_is_in_the_labels_units_and_absent_for_words():
    assert score(np.array([[1.0], [0.0]]), np.array([0.5, np.nan]), Labels(mean=7, spread=10))["rmse"] == 5
    assert score(np.eye(2), np.arange(2), Labels(("a", "b")))["rmse"] is None


def test_groups_by_times_seen():
    groups = score_by_times_seen(
        np.eye(4), np.array([0, 1, 0, 0]), partial(score, labels=LABELS), np.array([0, 1, 4, 900])
    )
    assert {name: scores["accuracy"] for name, scores in groups.items()} == {"0": 1, "1–4": 0.5, "500+": 0}


def test_perplexity_weighs_tokens_and_the_error_of_a_lead_is_the_bootstraps():
    assert text_score(np.array([[1.0, 1], [9.0, 3]]))["perplexity"] == pytest.approx(np.exp(2.5))
    rng = np.random.default_rng(0)
    tokens = rng.integers(1, 30, 400)
    own = np.stack([3.0 * tokens, tokens], 1)
    rival = np.stack([tokens * rng.normal(3.1, 0.3, 400), tokens], 1)
    leads = [text_lead(own[rows], rival[rows])["lead"] for rows in rng.integers(0, 400, (500, 400))]
    result = text_lead(own, rival)
    assert result["lead"] == pytest.approx(text_score(rival)["log_loss"] - 3)
    assert result["lead_error"] == pytest.approx(np.std(leads), rel=0.15)
