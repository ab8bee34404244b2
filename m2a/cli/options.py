"""Flags and output that several commands share."""

import argparse
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from m2a.cli import flags
from m2a.runs.folder import is_model_file
from m2a.runs.settings import Columns, Machine

if TYPE_CHECKING:
    import pandas as pd

    from m2a.runs.run import Run


def add_encoding(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--encoding", default="utf-8", help="of the text files, such as cp1252 (default: utf-8)")


def add_list_separator(parser: argparse.ArgumentParser, default: str = "the run's") -> None:
    parser.add_argument(
        "--list-separator", metavar="TEXT", help=f"between a multi-valued cell's ids, such as '|' (default: {default})"
    )


def add_columns(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--text", default=Columns.text, metavar="COLUMN", help="the text (default: %(default)s)")
    parser.add_argument("--text-pair", metavar="COLUMN", help="a second text")
    parser.add_argument(
        "--label", default=Columns.label, metavar="COLUMN", help="what to predict (default: %(default)s)"
    )


def add_run(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", type=Path, help="a folder that m2a train wrote")
    parser.add_argument("--model", help="where the run's pretrained backbone is now, if it has moved")
    parser.add_argument(
        "--allow-other-backbone", action="store_true", help="go on though its weights are not those of training"
    )


def add_destination(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--out", type=Path, required=True, metavar="FOLDER", help="the run folder to write")
    parser.add_argument("--overwrite", action="store_true", help="replace a run that is already there")


def add_table_out(parser: argparse.ArgumentParser) -> None:
    formats = ".csv, .tsv, .json, .jsonl, .parquet or .xlsx"
    parser.add_argument("--out", type=Path, required=True, metavar="FILE", help=f"the table to write: {formats}")


def check_table_out(args: argparse.Namespace) -> None:
    from m2a.data.files import table_format

    table_format(args.out)
    if args.out.resolve() == args.data.resolve():
        raise ValueError(f"--out {args.out} is the input; name another file")
    if args.out.is_dir():
        raise ValueError(f"--out {args.out} is a folder; expected a file")
    if is_model_file(args.out):
        raise ValueError(f"--out {args.out} would replace a file of a run or a backbone; name another file")


def refuse_columns(table: "pd.DataFrame", path: Path, added: Sequence[str]) -> None:
    for name in added:
        if name in table.columns:
            raise ValueError(f"{path} already has a column {name!r}; rename or remove it")


def add_view(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("ids")
    group.add_argument("--general", action="store_true", help="hide all ids; their columns need not exist")
    group.add_argument("--hide", action="append", default=[], metavar="ATTRIBUTE", help="hide one attribute's ids")
    group.add_argument(
        "--unknown",
        choices=("general", "mean", "random"),
        default="general",
        help="what stands in for an unknown id: the trained fallback (default), the mean of all ids, or a random id",
    )


def add_machine(parser: argparse.ArgumentParser, *, training: bool) -> None:
    defaults = Machine() if training else Machine(precision="fp32")
    names = tuple(vars(defaults)) if training else ("backend", "precision", "progress")
    flags.add_with_defaults(parser, defaults, names)


def machine_from(args: argparse.Namespace) -> Machine:
    """Return the machine's settings, and silence transformers' notes on the head that every run adds."""
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    return Machine(**flags.given(args, Machine()))


def load_run(args: argparse.Namespace, *, mmap: bool = False) -> "Run":
    """Return the run that `add_run` describes."""
    from m2a.runs.run import Run

    allowed = args.allow_other_backbone
    return Run.load(args.run, machine_from(args), backbone=args.model, mmap=mmap, allow_other_backbone=allowed)


def with_separator(run: "Run", separator: str | None) -> "Run":
    """Return a run with the same model, for a file that has another separator. `run` keeps its own."""
    return run if separator is None else replace(run, columns=replace(run.columns, list_separator=separator))


def load_for_prediction(args: argparse.Namespace) -> tuple["Run", tuple[str, ...]]:
    """Return the run that `add_run` and `add_view` describe, and the attributes to hide."""
    import torch

    run = with_separator(load_run(args, mmap=True), args.list_separator)
    for name in args.hide:
        if name not in run.columns.attributes:
            raise ValueError(f"--hide {name}: the run's attributes are {list(run.columns.attributes)}")
    run.model.unknown = args.unknown
    torch.manual_seed(run.settings.seed)  # For --unknown random.
    return run, run.columns.attributes if args.general else tuple(dict.fromkeys(args.hide))


def printable(text: str) -> str:
    """Return a user's text with control characters spelled out, so that it cannot steer a terminal."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)


def score_table(scores: dict[str, dict[str, Any]]) -> str:
    """Lay out results of `score`, one a line."""
    from m2a.runs.metrics import ALL_SCORES

    names = [name for name in ALL_SCORES if any(values.get(name) is not None for values in scores.values())]
    sizes = {name: max(10, len(name) + 2) for name in (*names, "rows")}
    width = max(len(printable(title)) for title in scores)
    lines = [" " * width + "".join(name.rjust(size) for name, size in sizes.items())]
    for title, values in scores.items():
        figures = "".join((" -" if values[n] is None else f" {values[n]:.4f}").rjust(sizes[n]) for n in names)
        lines.append(f"{printable(title):<{width}}{figures}{values['rows']:>10}")
    return "\n".join(lines)


def unknown_notes(counts: dict[str, int]) -> list[str]:
    return [f"{count} rows have an unknown {printable(name)}." for name, count in counts.items() if count]
