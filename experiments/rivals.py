"""Per-id adapters against cheap rivals, for language models and for votes.

    python -m experiments.rivals DATA                  # the final run of every model on every set
    python -m experiments.rivals DATA --set commits-tuning --trials quick=true,table_lr=1e-2 ids=false
    python -m experiments.rivals [--set SET]           # only print the results

A trial changes the settings of `m2a train` or of `trials.Design`, starting from BASES. One with `factors=RANK` reads no
text. Each finished trial is added to the results file, and skipped the next time. Sets for tuning score no test row.
The two splits of the votes cut across each other, so what is tuned on one has seen test rows of the other.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from experiments import factors, records
from experiments.finals import FINALS
from experiments.sets import SETS
from experiments.trials import Design, Task
from m2a.runs.settings import Settings

# The kept results are named by their changes to these, so they do not follow the defaults of the commands.
BASES = {
    "lm": Settings(
        task="lm", model="distilbert/distilgpt2", lr=2e-3, storage="table", kron_side=4, logit_bias=False
    ).changed(hide_rate=0.0, evals_per_epoch=1),
    "labels": Settings(kron_side=4),
}


def parse(text: str, base: Settings) -> tuple[Settings, Design]:
    """Lists are joined by +, as in `fine_targets=query-value+task-head`."""
    changes = records.parse_changes(text)
    own = {field.name: changes.pop(field.name) for field in dataclasses.fields(Design) if field.name in changes}
    for name in changes.keys() & {"fine_targets", "coarse_targets", "without_attribute"}:
        changes[name] = changes[name].split("+")
    return base.changed(**changes), Design(**own)


def run(args: Any, name: str, trial: str) -> dict[str, Any]:
    own, changes = SETS[name], records.parse_changes(trial)
    tables = own.read(args.data)
    if own.label and "factors" in changes:
        result = factors.trial(tables, own.attributes, own.label, **changes)
    else:
        settings, design = parse(trial, BASES["labels" if own.label else "lm"])
        task = Task(tables, own.attributes, own.label, settings.model, args.precision, settings.max_length)
        result = task.trial(settings, design)
    if not own.for_tuning:
        # Votes on one new text are not independent. Texts that are known from training are no source of chance.
        texts = np.unique(tables["test"]["text"].str.casefold(), return_inverse=True)[1]
        result["test"] |= {"groups": texts.tolist()} if own.new_texts else {}
    for part in ("dev_ids_hidden", *(() if own.for_tuning else ("dev",))):
        if part in result:
            result[part] = {"losses": [round(float(np.mean(result[part]["losses"])), 5)]}
    return result


def _figure(name: str, scores: dict[str, Any]) -> str:
    loss = np.mean(scores["losses"])
    return f"{loss:.3f}" if SETS[name].label else f"{math.exp(loss):.2f}"


def print_trials(name: str, results: list[dict[str, Any]]) -> None:
    best = min(results, key=lambda result: np.mean(result["dev"]["losses"]))["dev"]
    rows = []
    for result in results:
        hidden = _figure(name, result["dev_ids_hidden"]) if "dev_ids_hidden" in result else ""
        scores = [_figure(name, result["dev"]), hidden, records.paired(result["dev"], best)]
        rows.append([f"`{result['trial'][1]}`", f"{result['numbers']:,}", *scores])
    figure = "log-loss" if SETS[name].label else "perplexity"
    records.print_table([f"`{name}`", "Numbers an id", f"Dev {figure}", "Ids hidden", "Log-loss, minus the best"], rows)


def print_finals(name: str, found: dict[str, dict[str, Any]]) -> None:
    """The last model is M2A."""
    ours, rows = list(found.values())[-1]["test"], []
    for title, result in found.items():
        test = result["test"]
        accuracy = [f"{100 * np.mean(test['hits']):.1f}"] if "hits" in test else []
        by_text = [records.paired(test, ours, test["groups"])] if "groups" in test else []
        rows.append(
            [title, f"{result['numbers']:,}", *accuracy, _figure(name, test), records.paired(test, ours), *by_text]
        )
    header = ["Accuracy (%)", "Log-loss", "Minus M2A's"] if "hits" in ours else ["Perplexity", "Log-loss, minus M2A's"]
    header += ["The same, ± over texts"] if "groups" in ours else []
    records.print_table([f"`{name}`, {len(ours['losses']):,} test rows", "Numbers an id", *header], rows)


def main(argv: Sequence[str] | None = None) -> None:
    parser = records.make_trial_parser(__doc__, "rivals")
    parser.add_argument("--set", choices=tuple(SETS), help="default: each set that has final runs")
    parser.add_argument("--trials", nargs="+", metavar="NAME=VALUE,…", help="default: the set's final runs")
    args = parser.parse_args(argv)
    if args.trials and not args.set:
        parser.error("--trials needs --set")
    if args.trials and args.set in FINALS and not set(args.trials) <= set(FINALS[args.set].values()):
        parser.error(f"{args.set} scores test rows, which only final runs may see; tune on a set that ends in -tuning")
    results = records.Results(args.results)
    for name in [args.set] if args.set else FINALS:
        finals = FINALS.get(name, {})
        for trial in (args.trials or finals.values()) if args.data else ():
            if results.get([name, trial]) is None:
                results.add([name, trial], run(args, name, trial))
        found = {title: result for title, trial in finals.items() if (result := results.get([name, trial]))}
        if finals and len(found) == len(finals):
            print_finals(name, found)
        elif finals:
            print(f"`{name}` has not been run for: {', '.join(title for title in finals if title not in found)}\n")
        elif own := [result for result in results.all() if result["trial"][0] == name]:
            print_trials(name, own)


if __name__ == "__main__":
    main()
