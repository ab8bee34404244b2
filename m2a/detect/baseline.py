"""What the text alone says about the label, out of fold."""

import warnings
from dataclasses import dataclass

import numpy as np
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression

FOLDS = 5
# scikit-learn's C, for vectors of unit mean square length. Tried in this order, until the loss rises.
_INVERSE_PENALTIES = (0.1, 0.5, 2.5, 12.5, 62.5)


@dataclass(frozen=True)
class Baseline:
    """For each row: its class, its text's number, its fold, and [classes] probabilities from the other folds."""

    targets: np.ndarray
    texts: np.ndarray
    folds: np.ndarray
    probabilities: np.ndarray

    @property
    def log_loss(self) -> float:
        return float(-np.log(self.probabilities[np.arange(len(self.targets)), self.targets]).mean())


def _predict(model: LogisticRegression, x: np.ndarray, y: np.ndarray, new: np.ndarray, classes: int) -> np.ndarray:
    probabilities = np.zeros((len(new), classes))
    seen = np.unique(y)
    probabilities[:, seen] = model.fit(x, y).predict_proba(new) if len(seen) > 1 else 1.0
    # One imagined row of each class keeps the loss finite for a class that these folds lack.
    return (len(y) * probabilities + 1) / (len(y) + classes)


def fit_baseline(vectors: np.ndarray, texts: np.ndarray, targets: np.ndarray, *, seed: int) -> Baseline:
    """Cross-validate a logistic regression, with equal texts in one fold.

    Args:
        vectors: [different texts, width]
        texts: [rows], each row's place in `vectors`
        targets: [rows], class indices
    """
    folds = (np.random.default_rng(seed).permutation(len(vectors)) % FOLDS)[texts]
    centred = vectors - vectors.mean(0)
    x = (centred / (np.sqrt(np.square(centred).sum(1).mean()) or 1))[texts]
    classes = int(targets.max()) + 1
    models = [LogisticRegression(warm_start=True, max_iter=200) for _ in range(FOLDS)]
    tried: list[Baseline] = []
    for inverse_penalty in _INVERSE_PENALTIES:
        probabilities = np.empty((len(targets), classes))
        for fold, model in enumerate(models):
            held = folds == fold
            model.set_params(C=inverse_penalty)
            with warnings.catch_warnings():
                warnings.simplefilter("ignore", ConvergenceWarning)  # A fit is judged by its held-out loss.
                probabilities[held] = _predict(model, x[~held], targets[~held], x[held], classes)
        tried.append(Baseline(targets, texts, folds, probabilities))
        if len(tried) > 1 and tried[-1].log_loss > tried[-2].log_loss:
            break
    return min(tried, key=lambda baseline: baseline.log_loss)
