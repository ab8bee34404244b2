"""What the experiments share: their flags, results kept in files, paired differences, and Markdown tables."""

import argparse
import hashlib
import json
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import transformers

from m2a.runs.folder import METRICS_FILE, RUN_FILE, write_json
from m2a.runs.metrics import log_probabilities, score
from m2a.runs.run import Run
from m2a.runs.settings import Machine


def _parser(description: str | None, precision: str) -> argparse.ArgumentParser:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--precision", default=precision, help="as in m2a train (default: %(default)s)")
    return parser


def make_parser(description: str | None, model: str) -> argparse.ArgumentParser:
    parser = _parser(description, "auto")
    parser.add_argument("data", type=Path, help="the folder that holds critics/, politeness/ and fdu-mtl/")
    parser.add_argument("--results", type=Path, default=Path("runs"), help="keeps finished runs (default: runs)")
    parser.add_argument("--model", default=model, help="the backbone (default: %(default)s)")
    parser.add_argument("--backend", default="auto", help="as in m2a train")
    parser.add_argument("--set", type=parse_changes, default={}, metavar="NAME=VALUE,…", help="settings for every run")
    return parser


def make_trial_parser(description: str | None, name: str) -> argparse.ArgumentParser:
    """For a script whose results are kept in `experiments/results/`. A trial found there is not run again."""
    parser = _parser(description, "fp32")
    parser.add_argument("data", type=Path, nargs="?", help="the folder that holds the data sets")
    default = Path(__file__).parent / "results" / f"{name}.jsonl"
    parser.add_argument("--results", type=Path, default=default, help="name a new file to repeat runs with any flags")
    return parser


class Results:
    """A file with a line of JSON for each finished trial. Several processes may add to it."""

    def __init__(self, path: Path) -> None:
        self.path = path

    def all(self) -> list[dict[str, Any]]:
        return list(map(json.loads, self.path.read_text().splitlines())) if self.path.is_file() else []

    def get(self, trial: Any) -> dict[str, Any] | None:
        return next((result for result in self.all() if result["trial"] == trial), None)

    def add(self, trial: Any, result: dict[str, Any]) -> None:
        self.path.parent.mkdir(parents=True, exist_ok=True)
        with self.path.open("ab", buffering=0) as file:  # One write, so that lines cannot interleave.
            file.write(json.dumps({"trial": trial} | result, separators=(",", ":")).encode() + b"\n")


def parse_changes(text: str) -> dict[str, Any]:
    """Read `lr=3e-3,storage=projected,fine=false`."""
    pairs = (item.split("=", 1) for item in text.split(",") if item)
    return {
        name: value if value[0].isalpha() and value not in ("true", "false", "null") else json.loads(value)
        for name, value in pairs
    }


def machine_from(args: argparse.Namespace) -> Machine:
    return Machine(backend=args.backend, precision=args.precision, progress=sys.stderr.isatty())


def folder_for(results: Path, name: str, description: Any) -> Path:
    """Name a run's folder after all that decides its result, so that a changed setting is never taken as finished."""
    digest = hashlib.sha256(json.dumps(description, sort_keys=True, default=str).encode()).hexdigest()
    return results / f"{name}-{digest[:10]}"


def trained(folder: Path, machine: Machine, train: Callable[[], Any]) -> Run:
    """Return the run in `folder`, calling `train` if it is not finished."""
    if (folder / RUN_FILE).is_file():
        return Run.load(folder, machine)
    print(f"training {folder}", file=sys.stderr, flush=True)
    return train()[0]


def report(folder: Path) -> dict[str, Any]:
    return json.loads((folder / METRICS_FILE).read_text())


def kept(path: Path, compute: Callable[[], Any]) -> Any:
    """Return the JSON in `path`, computing it first if it is not there."""
    if not path.is_file():
        write_json(path, compute())
    return json.loads(path.read_text())


def measure(run: Run, table: pd.DataFrame, hide: tuple[str, ...] = ()) -> dict[str, Any]:
    """Return the scores, and each row's log-loss and hit for paired comparisons."""
    targets = run.labels.encode(table, run.columns.label)
    logits, _ = run.apply(table, hide=hide)
    losses = -log_probabilities(logits)[np.arange(len(targets)), targets]
    hits = (logits.argmax(1) == targets).astype(int)
    return score(logits, targets, run.labels) | {"losses": losses.round(6).tolist(), "hits": hits.tolist()}


def mean_and_error(values: Any, groups: Sequence[str] | None = None) -> tuple[float, float]:
    """Return the mean and its standard error. Rows of one group, such as ratings of one text, are not independent."""
    values = np.asarray(values, dtype=np.float64)
    sums = (
        pd.Series(values - values.mean()).groupby(np.arange(len(values)) if groups is None else np.array(groups)).sum()
    )
    return float(values.mean()), float(np.sqrt((sums**2).sum() * len(sums) / max(1, len(sums) - 1)) / len(values))


def percent(hits: Any, groups: Sequence[str] | None = None, sign: str = "") -> str:
    mean, error = mean_and_error(hits, groups)
    return f"{100 * mean:{sign}.1f} ± {100 * error:.1f}"


def paired(result: dict[str, Any], rival: dict[str, Any], groups: Sequence[str] | None = None) -> str:
    """Return the mean difference in log-loss, with its standard error."""
    if result is rival:
        return ""
    mean, error = mean_and_error(np.subtract(result["losses"], rival["losses"]), groups)
    return f"{mean:+.3f} ± {error:.3f}"


def print_table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    for row in (header, ["---"] * len(header), *rows):
        print(f"| {' | '.join(row)} |")
    print(flush=True)
