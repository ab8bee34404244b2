"""`m2a detect`."""

import argparse
import os
import shlex
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from m2a.cli import flags, options
from m2a.runs.folder import as_json
from m2a.runs.settings import DEFAULT_MODEL, LABEL_TASKS, Columns, Machine, Settings

MAX_LENGTH = 64
_SETTINGS = ("model", "max_length", "task", "seed", "split_by")
_REWORDED = {
    "task": "a regression label is cut into five classes",
    "seed": "seed of the folds and shuffles",
    "split_by": "what a fold holds out whole: single rows, or a column's values; unset is texts",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("data", type=Path, help="a table, as m2a train takes")
    options.add_columns(parser)
    parser.add_argument("--column", action="append", default=[], help="test only this column; may be repeated")
    parser.add_argument("--json", action="store_true", help="print one JSON object, keyed by column")
    options.add_encoding(parser)
    flags.add_with_defaults(
        parser, Settings(max_length=MAX_LENGTH), _SETTINGS, reworded=_REWORDED, narrowed={"task": LABEL_TASKS}
    )
    flags.add_with_defaults(parser, Machine(), ("precision", "progress"))


def _quoted(word: str) -> str:
    """Quote for a shell. `$'…'` spells out the characters that could steer a terminal."""
    if word.isprintable():
        return shlex.quote(word)
    plain = (chr(byte) if chr(byte).isalnum() and byte < 128 else f"\\{byte:03o}" for byte in os.fsencode(word))
    return f"$'{''.join(plain)}'"


def _train_command(args: argparse.Namespace, attributes: list[str]) -> str:
    given = [("text", args.text), ("text-pair", args.text_pair), ("label", args.label)]
    given += [("attribute", name) for name in attributes]
    usual = {"task": "classification", "model": DEFAULT_MODEL, "encoding": "utf-8", "split_by": None}
    given += [
        (name.replace("_", "-"), getattr(args, name)) for name, value in usual.items() if getattr(args, name) != value
    ]
    words = ["m2a", "train", f"./{args.data}" if str(args.data).startswith("-") else str(args.data)]
    for name, value in given:
        if value is not None:
            words += [f"--{name}={value}"] if value.startswith("-") else [f"--{name}", value]
    return " ".join(map(_quoted, [*words, "--out", "run"]))


def _table(results: dict[str, dict[str, Any]]) -> str:
    """Show only the figures that a verdict rests on: none for an untested column, and no p for a gain too small."""
    from m2a.detect.columns import LEAST_GAIN

    width = max(len(options.printable(name)) for name in ("column", *results))
    lines = [f"{'column':<{width}}{'gain':>9}{'p':>9}{'ids':>9}{'rows/id':>9}  verdict"]
    for name, r in sorted(results.items(), key=lambda item: -item[1]["gain"]):
        gain, p = f"{r['gain']:.4f}", f"{r['p_value']:.4f}"
        if r["gain"] < LEAST_GAIN:
            gain, p = f"<{LEAST_GAIN}" if r["tested"] and r["verdict"] != "needs a row split" else "-", "-"
        figures = f"{gain:>9}{p:>9}{r['ids']:>9}{r['rows_per_id']:>9g}"
        lines.append(f"{options.printable(name):<{width}}{figures}  {r['verdict']}")
    return "\n".join(lines)


def _notes(results: dict[str, dict[str, Any]]) -> Iterator[str]:
    """Say why each column that looks promising is not in the command."""
    from m2a.detect.columns import LEVEL

    tested = sum(r["tested"] for r in results.values())
    for name, r in results.items():
        note = {
            "leak": "restates the label, and is left out: would it be known for a new text?",
            "near leak": f"nearly restates the label: with no text, it removes {r['explains']:.0%} of the log-loss. "
            "It is left out; add it only if it is known before the label is.",
            "duplicate": f"groups the rows as {options.printable(r['same_as'] or '')} does, so one of them is enough.",
            "may be chance": f"needs a p of at most {LEVEL / max(tested, 1):.2g}: {LEVEL} over the {tested} tested.",
            "needs a row split": "cannot be judged here, since most of its ids have all their rows held out together. "
            "If you will predict for these same ids, use --split-by row.",
        }.get(r["verdict"])
        if note:
            yield f"{options.printable(name)} {note}"


def run(args: argparse.Namespace) -> int:
    Settings(seed=args.seed, max_length=args.max_length)  # Checks both.
    columns = Columns(args.text, args.label, tuple(args.column), args.text_pair)

    from m2a.data.corpora import read_rows
    from m2a.data.tables import cells

    table = read_rows(args.data, columns.all, encoding=args.encoding, part="train")

    from m2a.detect.columns import candidate_columns, judge, text_baseline

    names = candidate_columns(table, columns)
    settings = {name: getattr(args, name) for name in _SETTINGS}
    table, baseline = text_baseline(table, columns, options.machine_from(args), **settings)
    results = judge({name: cells(table, name) for name in names}, baseline, seed=args.seed)
    if args.json:
        print(as_json(results))
        return 0
    print(f"On {len(table)} rows, the text alone has a log-loss of {baseline.log_loss:.4f}. A gain lowers it.\n")
    print(_table(results), end="\n\n")
    for note in _notes(results):
        print(note)
    useful = [name for name, result in results.items() if result["useful"]]
    print("To train:" if useful else "No column is shown to deserve adapters. To train without:")
    print(_train_command(args, useful))
    return 0
