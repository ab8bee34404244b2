"""What can be predicted without reading the text: the scores that a model has to beat."""

import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np
from scipy.sparse import csr_matrix, hstack
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression, Ridge

from m2a.runs.ids import Members, members
from m2a.runs.metrics import row_losses

# The variance of the ids' biases under their prior: scikit-learn's C, or 1 / alpha.
_VARIANCES = (0.005, 0.02, 0.08, 0.3, 1.25, 5.0, 20.0)
# These keep the fit under a gigabyte: L-BFGS holds some 25 copies of the biases, and the loss a few of the logits.
_MAX_BIASES = 2_000_000
_MAX_LOGITS = 10_000_000


def class_probabilities(model: LogisticRegression, x: Any, y: np.ndarray, new: Any, classes: int) -> np.ndarray:
    """Fit `model` to `x` and `y`, and return [rows of `new`, classes]."""
    probabilities = np.zeros((new.shape[0], classes))
    seen = np.unique(y)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ConvergenceWarning)  # A fit is judged by its held-out loss.
        probabilities[:, seen] = model.fit(x, y).predict_proba(new) if len(seen) > 1 else 1.0
    # One imagined row of each class keeps the loss finite for a class that `y` lacks.
    return (len(y) * probabilities + 1) / (len(y) + classes)


def constant(targets: np.ndarray, classes: int, rows: int) -> np.ndarray:
    """Return `rows` equal outputs: the logarithms of the classes' shares or, with no classes, the mean."""
    if not classes:
        return np.full((rows, 1), targets.mean())
    return np.tile(np.log((np.bincount(targets, minlength=classes) + 1) / (len(targets) + classes)), (rows, 1))


def _fits(x: Any, targets: np.ndarray, new: Any, classes: int) -> Iterator[np.ndarray]:
    logistic = LogisticRegression(warm_start=True, max_iter=200)
    for variance in _VARIANCES:
        if classes:
            yield np.log(class_probabilities(logistic.set_params(C=variance), x, targets, new, classes))
        else:
            yield Ridge(alpha=1 / variance).fit(x, targets).predict(new)[:, None]


def _features(own: Members, kept: np.ndarray) -> Any:
    """Return [rows, kept]: each id's share of its row."""
    there = np.isin(own.numbers, kept)
    places = own.rows[there], np.searchsorted(kept, own.numbers[there])
    return csr_matrix((own.shares[there], places), shape=(own.rows[-1] + 1, len(kept)))


def ids_alone(
    ids: np.ndarray, targets: np.ndarray, dev_ids: np.ndarray, dev_targets: np.ndarray, classes: int
) -> np.ndarray:
    """Return the dev outputs of a model that only adds up a bias for each id, or the mean of a list's.

    The dev rows choose how far the biases shrink, as they choose the real model's checkpoint. There is no term for
    a pair of ids, such as one voter's taste in one statement, so a factor model may do better.

    Args:
        ids, dev_ids: From `Run.ids`. An unknown id, −1, gets the bias that training's empty cells earned.
        classes: 0 for regression.
    """
    width = classes or 1
    rows = np.random.default_rng(0).permutation(len(ids))[: _MAX_LOGITS // width]
    attributes, parts = members(ids[rows]), []
    for own, dev_own in zip(attributes, members(dev_ids), strict=True):
        values, counts = np.unique(own.numbers, return_counts=True)
        wanted_first = np.lexsort((-counts, ~np.isin(values, dev_own.numbers)))
        kept = np.sort(values[wanted_first[: _MAX_BIASES // (width * len(attributes))]])
        parts.append((_features(own, kept), _features(dev_own, kept)))
    x, dev_x = (hstack(side, format="csr") for side in zip(*parts, strict=True))
    best = constant(targets, classes, len(dev_ids))
    least, previous = row_losses(best, dev_targets).mean(), np.inf
    for outputs in _fits(x, targets[rows], dev_x, classes):
        loss = row_losses(outputs, dev_targets).mean()
        if loss < least:
            best, least = outputs, loss
        if loss > previous:
            break
        previous = loss
    return best
