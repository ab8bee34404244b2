"""Compare Kronecker factors of side 2, 4 and 8 with the paper's, and with no ids. The test sets are never opened.

    python -m experiments.kron_sides --data DATA --out runs/sides --workers 10
    python -m experiments.kron_sides --out runs/sides --report

The trials that make a whole comparison come first, and each is kept as it ends. A second call does the rest.
"""

import argparse
import json
import math
import multiprocessing
import os
import sys
import time
import traceback
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

MODELS = {"commits": "distilbert/distilgpt2", "critics": "sentence-transformers/all-MiniLM-L6-v2"}
# The tables' rates: the default of each set's storage, three times it, and a third of it.
RATES = {"commits": (3e-3, 1e-2, 1e-3), "critics": (3e-2, 1e-1, 1e-2)}
SIDES = ("paper", 8, 4, 2)
NO_IDS = "no ids"
SEEDS = (0, 1, 2)
RESULTS_FILE = "kron_sides.jsonl"


class Trial(NamedTuple):
    name: str
    side: int | str
    rate: float | None
    seed: int


def trials() -> Iterator[Trial]:
    for choice in range(3):
        for seed in SEEDS:
            for name, rates in RATES.items():
                yield from (Trial(name, side, rates[choice], seed) for side in SIDES)
                if choice == 0:
                    yield Trial(name, NO_IDS, None, seed)


def _finished(args: argparse.Namespace) -> dict[Trial, dict[str, Any]]:
    path = args.out / RESULTS_FILE
    results = map(json.loads, path.read_text().splitlines() if path.is_file() else ())
    return {Trial(*result["trial"]): result for result in results if result["rows"] == [args.limit, args.every]}


def _work(args: argparse.Namespace, trial: Trial) -> tuple[Trial, dict[str, Any] | str]:
    """Return a trial's result or its traceback: one that fails must not cost the others their time."""
    try:
        from experiments.side_trials import loaded  # Only the workers wait for PyTorch to load.

        model = dict(zip(MODELS, args.models, strict=True))[trial.name]
        task = loaded(trial.name, args.data, model, args.precision, args.limit, args.every)
        return trial, task.trial(trial.side, trial.rate, trial.seed, args.backend)
    except Exception:
        return trial, traceback.format_exc()


def _results(args: argparse.Namespace, waiting: list[Trial]) -> Iterator[tuple[Trial, dict[str, Any] | str]]:
    """Yield results as they come, until the time is up."""
    deadline = time.monotonic() + args.seconds
    if not args.workers:
        yield from (_work(args, trial) for trial in waiting if time.monotonic() < deadline)
        return
    os.environ.update(OMP_NUM_THREADS="1", MKL_NUM_THREADS="1", TOKENIZERS_PARALLELISM="false")
    with multiprocessing.get_context("spawn").Pool(args.workers) as pool:
        results = pool.imap_unordered(partial(_work, args), waiting)
        for _ in waiting:
            try:
                yield results.next(max(0, deadline - time.monotonic()))
            except multiprocessing.TimeoutError:
                return


def run(args: argparse.Namespace) -> int:
    finished, start, failed = _finished(args), time.monotonic(), 0
    waiting = [trial for trial in list(trials())[: args.trials] if trial not in finished]
    left = len(waiting)
    args.out.mkdir(parents=True, exist_ok=True)
    for trial, result in _results(args, waiting):
        left -= 1
        if isinstance(result, str):
            note = result if not failed else result.splitlines()[-1]
            failed += 1
        else:
            with (args.out / RESULTS_FILE).open("a") as file:
                line = {"trial": trial, "rows": [args.limit, args.every]} | result
                print(json.dumps(line, separators=(",", ":")), file=file)
            losses = ", ".join(f"{loss:.4f}" for loss in result["loss_by_epoch"])
            note = f"dev loss {losses}; {result['seconds']} s on {result['backend']}"
        print(f"{time.monotonic() - start:4.0f} s", *trial, note, file=sys.stderr, flush=True)
    print(f"{failed} trials failed, and {left} are left", file=sys.stderr)
    return int(failed > 0)


def _averaged(seeds: Sequence[dict[str, Any]]) -> dict[str, Any]:
    return {key: np.mean([seed[key] for seed in seeds], 0) for key in ("losses", "hits") if key in seeds[0]}


def report(args: argparse.Namespace) -> None:
    """Each dev row's loss is averaged over the seeds that both a line's trials and the paper's have finished.

    The standard error is over rows, so it misses a seed's luck on all of them. The last column shows that.
    """
    from experiments import records

    finished = _finished(args)
    for name, rates in RATES.items():
        rows, groups, usual = [], [], ("paper", rates[0])
        for key in [(NO_IDS, None), *((side, rate) for rate in sorted(rates) for side in SIDES)]:
            seeds = [seed for seed in SEEDS if all(Trial(name, *each, seed) in finished for each in (key, usual))]
            if not seeds:
                continue
            own, rival = ([finished[Trial(name, *each, seed)] for seed in seeds] for each in (key, usual))
            mean, groups = _averaged(own), own[0]["groups"]
            loss = mean["losses"].mean()
            leads = [np.mean(a["losses"]) - np.mean(b["losses"]) for a, b in zip(own, rival, strict=True)]
            figure = records.percent(mean["hits"], groups) if "hits" in mean else f"{math.exp(loss):.2f}"
            lead = "" if key == usual else records.paired(mean, _averaged(rival), groups)
            spread = f"{min(leads):+.3f} to {max(leads):+.3f}" if lead and len(seeds) > 1 else ""
            rows.append([str(key[0]), f"{key[1] or ''}", str(len(seeds)), figure, f"{loss:.3f}", lead, spread])
        print(f"`{name}`, {len(groups):,} dev rows\n")
        figure = "Perplexity" if name == "commits" else "Accuracy (%)"
        header = ["Side", "Tables' rate", "Seeds", figure, "Log-loss", f"Minus the paper's at {rates[0]}"]
        records.print_table([*header, "The same, seed by seed"], rows)


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", type=Path, help="the folder that holds commits/ and critics/")
    parser.add_argument("--models", nargs=2, default=tuple(MODELS.values()), help="a GPT-2, and an encoder")
    parser.add_argument("--out", type=Path, required=True, help=f"the folder that keeps {RESULTS_FILE}")
    parser.add_argument("--workers", type=int, default=0, help="processes that share the GPU; 0 is this one alone")
    parser.add_argument("--seconds", type=float, default=1e6, help="stop after this long")
    parser.add_argument("--trials", type=int, help="only the first so many; 10 are one whole comparison")
    parser.add_argument("--limit", type=int, help="only the first so many rows of each file")
    parser.add_argument("--every", type=int, default=1, help="3 keeps every third author of commits")
    parser.add_argument("--precision", default="auto", help="as in m2a train")
    parser.add_argument("--backend", default="auto", help="as in m2a train")
    parser.add_argument("--report", action="store_true", help="print the tables, and train nothing")
    args = parser.parse_args(argv)
    if args.report:
        report(args)
        return 0
    if args.data is None:
        parser.error("--data is needed to train")
    return run(args)


if __name__ == "__main__":
    sys.exit(main())
