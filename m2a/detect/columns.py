"""A verdict on each column of a table."""

import logging
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from m2a.data.labels import Labels, is_labelled
from m2a.data.lists import warn_of_lists
from m2a.data.splits import common_note, row_groups, split_column, texts_of
from m2a.data.tables import column_key, find_column
from m2a.detect.baseline import FOLDS, Baseline, fit_baseline
from m2a.detect.gain import Gain, p_value, shuffles
from m2a.runs.embedding import FrozenEncoder
from m2a.runs.settings import Columns, Machine

logger = logging.getLogger(__name__)

LEVEL = 0.05
LEAST_GAIN = 0.001
MIN_TEXTS = 20
MAX_COLUMNS = 500
MAX_CLASSES = 100
REGRESSION_BINS = 5
_SHUFFLES = 999
_LEAK_ERRORS_LEFT = 0.1
_LEAK_LEAST_ERRORS = 10
# The share of the label's entropy that a column removes with no text. Real raters and items remove far less.
_NEAR_LEAK_EXPLAINS = 0.5
_MOST_ROWS = 0.5


def _determines(cause: np.ndarray, effect: np.ndarray) -> bool:
    """Whether knowing `cause` removes nearly all the errors of always guessing the commonest `effect`."""
    errors = len(effect) - np.bincount(effect).max()
    left = len(effect) - pd.DataFrame({"cause": cause, "effect": effect}).value_counts().groupby("cause").max().sum()
    return bool(errors >= _LEAK_LEAST_ERRORS and left <= _LEAK_ERRORS_LEFT * errors)


def _is_leak(ids: np.ndarray, targets: np.ndarray, recurring: np.ndarray) -> bool:
    """An id within one group determines its label trivially, so only `recurring` rows show that direction."""
    return _determines(targets, ids) or (
        recurring.mean() >= _MOST_ROWS and _determines(ids[recurring], targets[recurring])
    )


def _equivalent(first: np.ndarray, second: np.ndarray) -> bool:
    """Whether each column determines the other, as a user's number and name do. Ids of one row always would."""
    rows = (np.bincount(first)[first] > 1) | (np.bincount(second)[second] > 1)
    return _determines(first[rows], second[rows]) and _determines(second[rows], first[rows])


def _mark_duplicates(results: dict[str, dict[str, Any]], ids: dict[str, np.ndarray]) -> None:
    """Of equivalent useful columns, leave useful the one that gains most, or else the first."""
    kept: list[str] = []
    for name in sorted((name for name in ids if results[name]["useful"]), key=lambda name: -results[name]["gain"]):
        twin = next((other for other in kept if _equivalent(ids[name], ids[other])), None)
        if twin is None:
            kept.append(name)
        else:
            results[name] |= {"useful": False, "verdict": "duplicate", "same_as": twin}


def judge(candidates: Mapping[str, Sequence[str]], baseline: Baseline, *, seed: int) -> dict[str, dict[str, Any]]:
    """Return each column's figures and verdict. The columns that can be tested share one level (Bonferroni).

    An empty cell counts as one more id.
    """
    blind = baseline.without_text()
    gain, gain_alone = Gain(baseline), Gain(blind)
    results: dict[str, dict[str, Any]] = {}
    testable = {}
    for name, values in candidates.items():
        ids, names = pd.factorize(np.array(values, dtype=object))
        rows = np.bincount(ids)[names != ""]
        rows_per_id = float(np.median(rows)) if len(rows) else 0.0
        recurring = (pd.Series(baseline.groups).groupby(ids).nunique().to_numpy() > 1)[ids]
        leak = _is_leak(ids, baseline.targets, recurring)
        if len(names) == 1:
            verdict = "one value"
        elif rows_per_id > 1 and recurring[(names != "")[ids]].mean() < _MOST_ROWS:
            verdict = "needs a row split"
        else:
            verdict = "no gain" if recurring.any() else "no id recurs"
        results[name] = {
            "gain": 0.0,
            "p_value": 1.0,
            "useful": False,
            "leak": bool(leak),
            "verdict": "leak" if leak else verdict,
            "ids": len(rows),
            "rows_per_id": rows_per_id,
            "tested": len(names) > 1 and bool(recurring.any()),
            "explains": 0.0,
            "same_as": None,
        }
        if results[name]["tested"]:
            testable[name] = ids
    for name, ids in testable.items():
        result, level = results[name], LEVEL / len(testable)
        copies = shuffles(ids, baseline.groups, np.random.default_rng([seed, 1]))
        result["gain"], result["explains"] = gain(ids), max(0.0, gain_alone(ids) / blind.log_loss)
        result["p_value"] = p_value(result["gain"], map(gain, copies), max(_SHUFFLES, math.ceil(2 / level)))
        if result["gain"] < LEAST_GAIN or result["leak"]:
            continue
        if result["explains"] >= _NEAR_LEAK_EXPLAINS:
            result |= {"leak": True, "verdict": "near leak"}
        else:
            result["useful"] = result["p_value"] <= level
            result["verdict"] = "useful" if result["useful"] else "may be chance"
    _mark_duplicates(results, testable)
    return results


def _classes(table: pd.DataFrame, label: str, task: str) -> tuple[np.ndarray, np.ndarray]:
    """Return which rows are labelled, and those rows' classes."""
    labels = Labels.fit(table, label, task)
    if len(labels.names) > MAX_CLASSES:
        raise ValueError(
            f"column {label!r} has {len(labels.names):,} different labels; the limit is {MAX_CLASSES} classes "
            "(for a quantity, use --task regression)"
        )
    targets = labels.encode(table, label)
    labelled = is_labelled(targets)
    targets = targets[labelled]
    if task == "regression" and len(np.unique(targets)) > REGRESSION_BINS:
        targets = np.floor(REGRESSION_BINS * (pd.Series(targets).rank().to_numpy() - 0.5) / len(targets))
    return labelled, np.unique(targets, return_inverse=True)[1]


def text_baseline(
    table: pd.DataFrame,
    columns: Columns,
    machine: Machine,
    *,
    model: str,
    max_length: int,
    task: str,
    seed: int,
    split_by: str | None = None,
) -> tuple[pd.DataFrame, Baseline]:
    """Return the labelled rows, and what their texts say. Each different text is embedded once."""
    by = split_column(table, columns.texts, columns.label, split_by)
    labelled, targets = _classes(table, columns.label, task)
    if not labelled.all():
        logger.warning("%d rows have no label, and are not used", (~labelled).sum())
    table = table[labelled]
    rows, groups = texts_of(table, columns.texts), row_groups(table, columns.texts, by)
    numbers: dict[tuple[str, ...], int] = {}
    texts = np.array([numbers.setdefault(row, len(numbers)) for row in rows])
    if by is None and len(numbers) < MIN_TEXTS:
        raise ValueError(
            f"there are {len(numbers)} different labelled texts; at least {MIN_TEXTS} are needed to hold texts out. "
            "If many raters judge each, use --split-by row"
        )
    if (count := groups.max() + 1) < FOLDS:
        raise ValueError(f"--split-by {split_by} makes {count} groups of labelled rows; the folds need {FOLDS}")
    if empty := sum(not row[0] for row in rows):
        logger.warning("%d rows have an empty text, and are kept", empty)
    if by is None and (note := common_note(rows)):
        logger.warning("%s", note)
    vectors = FrozenEncoder(model, max_length, machine).embed(*zip(*numbers, strict=True))
    return table, fit_baseline(vectors, texts, targets, seed=seed, groups=groups)


def candidate_columns(table: pd.DataFrame, columns: Columns) -> list[str]:
    """Return the table's spellings of `columns.attributes` or, with none, of all but the texts and the label."""
    if len({column_key(name) for name in columns.all}) < len(columns.all):
        raise ValueError(f"the text, the label and each --column need a column of their own, got {list(columns.all)}")
    taken = {find_column(table, name) for name in (*columns.texts, columns.label)}
    names = columns.attributes or [name for name in table.columns if name not in taken]
    if not names:
        raise ValueError("the table has no column but the text and the label, so there is nothing to test")
    if len(names) > MAX_COLUMNS:
        raise ValueError(f"there are {len(names):,} columns to test; the limit is {MAX_COLUMNS}: choose with --column")
    for name in names:
        warn_of_lists(table, name)
    return [find_column(table, name) for name in names]
