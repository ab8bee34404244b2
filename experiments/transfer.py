"""Meta-DTL's ingredients, added one at a time to plain multi-task training.

Every method has the defaults of `m2a transfer`, and keeps its best state on dev rows. Each finished run is added to the
results file, and skipped the next time. Without DATA, this only prints the table.
"""

import argparse
import tempfile
import time
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import pandas as pd

from experiments import records
from m2a.data.tables import read_table
from m2a.runs.run import Run
from m2a.runs.settings import DEFAULT_MODEL, Machine
from m2a.transfer import TransferTask, models, train_transfer
from m2a.transfer.tasks import Task

TASKS = ("sst5", "amazon", "imdb")
LABEL_NAMES = {"sst5": {1: "very negative", 2: "negative", 3: "neutral", 4: "positive", 5: "very positive"}}
RIVAL = "Multi-task"
METHODS: dict[str, dict[str, Any]] = {
    "Each task alone": {"method": "single"},
    RIVAL: {"method": "multi-task"},
    "Then fine-tuning": {"weighting": "none", "entropy_weight": 0},
    "And the rows' weights": {"entropy_weight": 0},
    "And the entropy term: Meta-DTL": {"entropy_weight": 0.1},
    "And the task as an attribute": {"entropy_weight": 0.1, "task_attribute": True},
    "Meta-DTL with `--task-lr 1e-4`": {"entropy_weight": 0.1, "task_lr": 1e-4},
}
MAX_LENGTH, DEV_ROWS = 48, 300


def sample(data: Path, task: str, part: str, rows: int | None, seed: int = 0) -> pd.DataFrame:
    """Return random rows, which include every class."""
    table = read_table(data / "transfer" / task / f"{part}.csv", ["text", "label"]).sample(frac=1, random_state=seed)
    return table.iloc[np.argsort(table["label"].duplicated().to_numpy(), kind="stable")[:rows]]


def run(args: argparse.Namespace, method: str, seed: int) -> dict[str, Any]:
    """The seed draws the training rows too. Dev and test rows are fixed."""
    tasks = [
        TransferTask(
            name,
            sample(args.data, name, "train", args.train, seed),
            dev=sample(args.data, name, "dev", DEV_ROWS),
            label_names=LABEL_NAMES.get(name, {}),
        )
        for name in args.tasks
    ]
    machine, start = Machine(precision=args.precision, progress=False), time.monotonic()
    settings = {"model": args.model, "max_length": MAX_LENGTH, "seed": seed} | METHODS[method] | args.set
    start_from, before = models.start_from, {}

    def scores(own: Run, task: str) -> dict[str, Any]:
        dev, test = (
            records.measure(own, sample(args.data, task, *part)) for part in (("dev", DEV_ROWS), ("test", None))
        )
        dev = {key: dev[key] for key in ("accuracy", "log_loss")}
        return {"dev": dev, "log_loss": test["log_loss"], "hits": "".join(map(str, test["hits"]))}

    def start_and_score(shared: Run, own: Run, task: Task, index: int) -> None:
        start_from(shared, own, task, index)
        if method != RIVAL:
            before[task.name] = scores(own, task.name)

    with tempfile.TemporaryDirectory() as scratch, mock.patch.object(models, "start_from", start_and_score):
        report = train_transfer(tasks, scratch, pictures=False, **settings, **asdict(machine))
        result: dict[str, Any] = {"shared_dev_accuracy": report.get("trials", [{}])[0].get("dev_accuracy"), "tasks": {}}
        for name, own in report["tasks"].items():
            extras = {"weights": own.get("weights"), "before_fine_tuning": before.get(name)}
            result["tasks"][name] = scores(Run.load(Path(scratch, name), machine), name) | extras
    return result | {"seconds": round(time.monotonic() - start)}


def _hits(results: Sequence[dict[str, Any]], task: str) -> np.ndarray:
    """Return [seeds, test rows]."""
    return np.array([list(result["tasks"][task]["hits"]) for result in results], dtype=float)


def _log_loss(scores: Sequence[Any]) -> str:
    return f"{np.mean([own['log_loss'] for own in scores]):.3f}" if all(scores) else ""


def print_table(found: dict[str, list[dict[str, Any]]], tasks: Sequence[str]) -> None:
    """A difference's standard error is over test rows, after averaging each row over the seeds."""
    rows = []
    for method, results in found.items():
        accuracies = [100 * _hits(results, task).mean() for task in tasks]
        leads = [100 * (_hits(results, task) - _hits(found[RIVAL], task)) for task in tasks]
        means, errors = np.array([records.mean_and_error(lead.mean(0)) for lead in leads]).T
        by_seed = np.mean([lead.mean(1) for lead in leads], axis=0)
        lead = [f"{means.mean():+.1f} ± {np.linalg.norm(errors) / len(tasks):.1f}"]
        lead.append(", ".join(f"{value:+.1f}" for value in by_seed))
        figures = [f"{value:.1f}" for value in (*accuracies, np.mean(accuracies))]
        scores = [result["tasks"][task] for result in results for task in tasks]
        losses = [_log_loss([own.get("before_fine_tuning") for own in scores]), _log_loss(scores)]
        rows.append([method, *figures, *(["", ""] if method == RIVAL else lead), *losses])
    header = ["Test accuracy (%)", *tasks, "Mean", "Minus multi-task", "Seed by seed"]
    records.print_table([*header, "Log-loss before fine-tuning", "At the end"], rows)


def main(argv: Sequence[str] | None = None) -> None:
    parser = records.make_trial_parser(__doc__, "transfer")
    parser.add_argument("--model", default=DEFAULT_MODEL, help="the backbone (default: %(default)s)")
    parser.add_argument("--tasks", nargs="+", default=list(TASKS), help="folders under DATA/transfer")
    parser.add_argument("--methods", nargs="+", choices=tuple(METHODS), default=list(METHODS), help="those to train")
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--train", type=int, default=1000, help="most rows of a task (default: %(default)s)")
    parser.add_argument("--set", type=records.parse_changes, default={}, metavar="NAME=VALUE,…", help="for every run")
    args = parser.parse_args(argv)

    def trial(method: str, seed: int) -> dict[str, Any]:
        names = {"method": method, "seed": seed, "train": args.train, "tasks": args.tasks}
        return names | {"model": args.model, "set": args.set}

    results = records.Results(args.results)
    for seed in args.seeds if args.data else ():
        for method in args.methods:
            if results.get(trial(method, seed)) is None:
                results.add(trial(method, seed), run(args, method, seed))
    found = {method: [results.get(trial(method, seed)) for seed in args.seeds] for method in METHODS}
    if missing := [method for method, own in found.items() if not all(own)]:
        print(f"Not run for every seed: {'; '.join(missing)}\n")
    if all(found[RIVAL]):
        print_table({method: own for method, own in found.items() if all(own)}, args.tasks)


if __name__ == "__main__":
    main()
