"""Scores for a classifier's logits, a regressor's outputs, or a language model's losses."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from m2a.data.labels import Labels, is_labelled

SCORES = ("accuracy", "macro_f1", "log_loss", "rmse")
# A language model's scores have this one too.
ALL_SCORES = (*SCORES, "perplexity")
# What the terminal and the picture call the keys of `dev` and of `baselines` in metrics.json.
VIEW_NAMES = {"personal": "with ids", "general": "ids hidden"}
BASELINE_NAMES = {
    "ids_alone": "ids alone, no text",
    "majority": "majority class",
    "mean": "mean label",
    "pretrained": "before training",
}
# Lower edges of the groups in "accuracy by how often an id was seen".
_SEEN_EDGES = (0, 1, 5, 10, 20, 50, 100, 500)


def log_probabilities(logits: np.ndarray) -> np.ndarray:
    logits = logits.astype(np.float64)
    return logits - np.logaddexp.reduce(logits, axis=1, keepdims=True)


def row_losses(outputs: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """Return each row's log-loss or, for one output, its squared error.

    scikit-learn's `log_loss` clips probabilities, and so would hide how wrong a confident model is.
    """
    if outputs.shape[1] == 1:
        return (outputs[:, 0] - targets) ** 2
    return -log_probabilities(outputs)[np.arange(len(targets)), targets]


def score(outputs: np.ndarray, targets: np.ndarray, labels: Labels) -> dict[str, Any]:
    """Score the labelled rows. A figure that does not apply to the task is None.

    Macro-F1 averages over the classes that occur or are predicted. For classes that are numbers, RMSE compares
    the most likely class with the label.

    Args:
        outputs: [rows, classes] logits, or [rows, 1] in standardised units.
        targets: [rows], from `labels.encode`.
    """
    from sklearn import metrics  # It takes seconds to load, and `m2a predict` has no use for it.

    keep = is_labelled(targets)
    outputs, targets = outputs[keep], targets[keep]
    scores: dict[str, Any] = dict.fromkeys(SCORES) | {"rows": len(targets)}
    if not len(targets):
        return scores
    loss = float(row_losses(outputs, targets).mean())
    if not labels.names:
        return scores | {"rmse": loss**0.5 * labels.spread}
    predicted = outputs.argmax(1)
    scores["accuracy"] = float(metrics.accuracy_score(targets, predicted))
    scores["macro_f1"] = float(metrics.f1_score(targets, predicted, average="macro"))
    scores["log_loss"] = loss
    if (values := labels.values) is not None:
        scores["rmse"] = float(metrics.root_mean_squared_error(values[targets], values[predicted]))
    return scores


def text_score(losses: np.ndarray) -> dict[str, Any]:
    """Score `losses` [rows, 2]: each row's summed log-loss, and its tokens. Every token weighs the same."""
    total, tokens = losses.sum(0, dtype=np.float64).tolist()
    with np.errstate(over="ignore"):
        scores = {"log_loss": total / tokens, "perplexity": float(np.exp(total / tokens))}
    return dict.fromkeys(SCORES) | scores | {"tokens": int(tokens), "rows": len(losses)}


def text_lead(losses: np.ndarray, rival: np.ndarray) -> dict[str, float]:
    """Return by how much `losses` are lower a token, with the standard error of that ratio over paired rows."""
    gains, tokens = rival[:, 0] - losses[:, 0], losses[:, 1]
    lead = float(gains.sum() / tokens.sum())
    return {"lead": lead, "lead_error": math.sqrt(np.square(gains - lead * tokens).sum()) / float(tokens.sum())}


def confusion_matrix(logits: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """Return counts, [true class, predicted class]."""
    from sklearn import metrics

    return metrics.confusion_matrix(targets, logits.argmax(1), labels=np.arange(logits.shape[1]))


def score_by_times_seen(
    outputs: np.ndarray, targets: np.ndarray, scorer: Callable[..., dict[str, Any]], seen: np.ndarray
) -> dict[str, dict[str, Any]]:
    """Score rows in groups by `seen`, the number of training rows that have each row's id."""
    groups = {}
    for low, high in zip(_SEEN_EDGES, (*_SEEN_EDGES[1:], np.inf), strict=True):
        rows = (seen >= low) & (seen < high)
        if rows.any():
            name = "0" if high == 1 else f"{low}+" if high == np.inf else f"{low}–{high - 1}"
            groups[name] = scorer(outputs[rows], targets[rows])
    return groups
