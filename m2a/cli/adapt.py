"""`m2a adapt`."""

import argparse
from pathlib import Path

from m2a.cli import flags, options
from m2a.runs.folder import claimed
from m2a.runs.settings import Settings

_OWN = {"epochs": "passes over the rows", "seed": "seed of their order"}
_INHERITED = dict.fromkeys(("table_lr", "bias_lr", "shrinkage"), "as in m2a train; the run's, unless given")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_run(parser)
    parser.add_argument("data", type=Path, help="labelled rows of the new ids, with the run's columns")
    options.add_destination(parser)
    options.add_encoding(parser)
    options.add_list_separator(parser)
    flags.add_settings(parser, Settings(), _OWN, reworded=_OWN)
    flags.add_settings(parser, Settings(), _INHERITED, reworded=_INHERITED, show_defaults=False)
    options.add_machine(parser, training=True)


def run(args: argparse.Namespace) -> int:
    with claimed(args.out, overwrite=args.overwrite):
        from m2a.data.corpora import read_rows
        from m2a.runs.adapt import adapt_run

        trained = options.load_run(args)
        writes = trained.settings.task == "lm"
        table = read_rows(args.data, trained.columns.all, encoding=args.encoding, part="train", keep_spaces=writes)
        changes = flags.given(args, Settings())
        changes.pop("model", None)  # This flag says where the run's own backbone is.
        reader = options.with_separator(trained, args.list_separator)
        report = adapt_run(reader, table, options.machine_from(args), **changes)
        trained.save(args.out, report)
    added = ", ".join(f"{count} of {options.printable(name)}" for name, count in report["added_ids"].items())
    print(f"Fitted new ids ({added}) on {report['rows']['train']} rows. Saved to {args.out}.")
    return 0
