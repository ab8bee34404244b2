"""What a run's `metrics.json` says of its training and its dev set."""

from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from m2a.data.labels import is_labelled
from m2a.runs.baselines import constant, ids_alone
from m2a.runs.ids import members
from m2a.runs.metrics import ALL_SCORES, SCORES, confusion_matrix, row_losses, score, score_by_times_seen, text_lead
from m2a.runs.run import Run

VIEW_PREFIXES = {"personal": "eval_", "general": "eval_general_"}


class Encoded(NamedTuple):
    """A table with its rows' `Run.ids` and targets."""

    table: pd.DataFrame
    ids: np.ndarray
    targets: np.ndarray


def history_of(log: list[dict[str, Any]]) -> list[dict[str, Any]]:
    history: list[dict[str, Any]] = []
    joint_epochs = 0.0
    for entry in log:
        views = {
            view: {name: entry.get(prefix + name) for name in ALL_SCORES if name in SCORES or prefix + name in entry}
            for view, prefix in VIEW_PREFIXES.items()
            if prefix + "loss" in entry
        }
        if views and entry.get("separation"):
            history.append({"phase": "separation", "epoch": joint_epochs + entry["epoch"], **views})
        elif views:
            joint_epochs = entry["epoch"]
            history.append({"phase": "joint", "epoch": joint_epochs, "step": entry["step"], **views})
    return history


def _by_times_seen(run: Run, outputs: dict[str, np.ndarray], train: Encoded, dev: Encoded) -> dict[str, Any]:
    """A row with several known ids goes by the mean of their counts."""
    results = {}
    for attribute, trained, own in zip(run.columns.attributes, members(train.ids), members(dev.ids), strict=True):
        counts = np.bincount(trained.numbers + 1)
        counts[0] = 0  # The unknown id.
        seen = np.bincount(own.rows, counts[own.numbers + 1]) // np.bincount(own.rows)
        results[attribute] = {
            view: score_by_times_seen(out, dev.targets, run.score, seen) for view, out in outputs.items()
        }
    return results


def _baselines(run: Run, outputs: np.ndarray, train: Encoded, dev: Encoded) -> dict[str, dict[str, Any]]:
    """Score each baseline on the dev rows, with the model's lead in mean loss and that lead's standard error."""
    labelled, classes, targets = is_labelled(train.targets), len(run.labels.names), dev.targets
    rivals = {}
    if run.columns.attributes:
        rivals["ids_alone"] = ids_alone(train.ids[labelled], train.targets[labelled], dev.ids, targets, classes)
    rivals["majority" if classes else "mean"] = constant(train.targets[labelled], classes, len(targets))
    results = {}
    for name, rival in rivals.items():
        leads = (row_losses(rival, targets) - row_losses(outputs, targets)) * run.labels.spread**2
        margin = {"lead": float(leads.mean()), "lead_error": float(leads.std() / len(leads) ** 0.5)}
        results[name] = score(rival, targets, run.labels) | margin
    return results


def dev_results(run: Run, outputs: dict[str, np.ndarray], train: Encoded, dev: Encoded) -> dict[str, Any]:
    """Return the report's part on the dev set, from each view's `outputs` for its rows.

    A language model's may have those of the "pretrained" backbone too, which is its baseline.
    """
    scores = {name: run.score(out, dev.targets) for name, out in outputs.items()}
    if run.settings.task == "lm":
        for name in outputs.keys() - {"personal"}:
            scores[name] |= text_lead(outputs["personal"], outputs[name])
        baselines = {name: scores.pop(name) for name in outputs if name not in VIEW_PREFIXES}
        outputs = {view: outputs[view] for view in scores}
    else:
        baselines = _baselines(run, outputs["personal"], train, dev)
    return {
        "dev": scores,
        "baselines": baselines,
        "dev_unknown_ids": run.unknown_ids(dev.ids),
        "classes": list(run.labels.names),
        "confusion": confusion_matrix(outputs["personal"], dev.targets).tolist() if run.labels.names else None,
        "by_times_seen": _by_times_seen(run, outputs, train, dev),
        "empty_texts": {
            name: int((part.table[run.columns.text] == "").sum()) for name, part in (("train", train), ("dev", dev))
        },
    }
