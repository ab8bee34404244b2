"""Add ids to a finished run, and fit only their rows."""

import logging
import tempfile
from dataclasses import replace
from itertools import compress
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from m2a.data.labels import is_labelled
from m2a.runs.fit import make_trainer
from m2a.runs.ids import strangers, warn_of_undeclared_lists, warn_of_unsplit
from m2a.runs.run import Run
from m2a.runs.settings import Machine, Settings
from m2a.training.recipe import M2ARecipe
from m2a.wrapper.rates import QUICK_TABLE_LR
from m2a_kernels.dispatch import record_backends

logger = logging.getLogger(__name__)

_STEPS_AN_EPOCH = 100


def adapt_run(run: Run, table: pd.DataFrame, machine: Machine, **changes: Any) -> dict[str, Any]:
    """Fit the ids in `table` that `run` does not have, in place, and return a report.

    Args:
        changes: Settings for this fit, such as `epochs`. The defaults are those of `m2a train`'s default preset.
    """
    if not run.columns.attributes:
        raise ValueError("this run was trained without --attribute, so it has no ids to add to")
    targets = run.targets(table)
    labelled, keep = is_labelled(targets), np.zeros(len(table), dtype=bool)
    warn_of_undeclared_lists(table, run.columns)
    new: dict[str, list[str]] = {}
    for attribute, names in run.names(table).items():
        if fresh := set(strangers(run.model, attribute, compress(names, labelled))):
            new[attribute] = sorted(fresh)
            keep |= labelled & [not fresh.isdisjoint(own) for own in names]
            warn_of_unsplit(run.model, attribute, new[attribute])
    if not new:
        kind = "labelled" if run.columns.label else "usable"
        raise ValueError(f"no {kind} row has an id that is new to this run, in {list(run.columns.attributes)}")
    if not keep.all():
        logger.warning(
            "%d rows have no new id or no %s, and are not used",
            (~keep).sum(),
            "label" if run.columns.label else "text to learn",
        )

    run.check_finite()
    run.model.add_ids(**new)
    run.model.train_only_ids(**new)
    rows = run.rows(table[keep], run.ids(table[keep]), targets[keep])
    trained = run.settings.recipe
    if not trained.row_wise:  # Plain AdamW leaves no row-wise rates to inherit.
        rate = None if run.settings.fine_kind == "lora" else QUICK_TABLE_LR[run.settings.storage]
        trained = replace(Settings().recipe, table_lr=rate)
    recipe = M2ARecipe(hide_rate=0.0, table_lr=trained.table_lr, bias_lr=trained.bias_lr, shrinkage=trained.shrinkage)
    # A row takes one step for each batch that it is in, so a few new ids need small batches to move as far as they
    # would have in training.
    batch_size = min(run.settings.batch_size, max(*map(len, new.values()), len(rows) // _STEPS_AN_EPOCH))
    settings = Settings(recipe=recipe, batch_size=batch_size, group_by_length=run.settings.group_by_length)
    settings = settings.changed(**changes)
    with tempfile.TemporaryDirectory() as scratch, record_backends() as backends:
        make_trainer(replace(run, settings=settings), machine, Path(scratch), rows, None).train()
    run.model.train_all()
    replace(run, weights_file=None).check_finite()  # With no dev set, nothing else would see that it diverged.
    return {
        "backend": ", ".join(sorted(set(backends))),
        "precision": run.precision,
        "rows": {"train": int(keep.sum()), "unused": int((~keep).sum())},
        "added_ids": {attribute: len(names) for attribute, names in new.items()},
    }
