"""`m2a predict`."""

import argparse
from pathlib import Path

from m2a.cli import options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_run(parser)
    parser.add_argument("data", type=Path, help="a table with the run's text and id columns")
    options.add_table_out(parser)
    options.add_encoding(parser)
    options.add_list_separator(parser)
    options.add_view(parser)
    options.add_machine(parser, training=False)


def run(args: argparse.Namespace) -> int:
    import pandas as pd

    from m2a.data.corpora import read_rows
    from m2a.data.output import check_output, write_table

    options.check_table_out(args)
    trained, hidden = options.load_for_prediction(args)
    if trained.settings.task == "lm":
        raise ValueError(f"{args.run} is a language model, and has no label to predict; use m2a generate or evaluate")
    needed = [name for name in (*trained.columns.texts, *trained.columns.attributes) if name not in hidden]
    table = read_rows(args.data, needed, encoding=args.encoding)
    names = ["prediction", *(f"p_{label}" for label in trained.labels.names)]
    options.refuse_columns(table, args.data, names)
    check_output(table, args.out, names)
    outputs, unknown = trained.apply(table, hide=hidden, progress=args.progress)
    added = pd.DataFrame(trained.prediction_columns(outputs))
    write_table(pd.concat([table.reset_index(drop=True), added], axis=1), args.out, checked=True)
    print("\n".join([f"Wrote {len(table)} rows to {args.out}.", *options.unknown_notes(unknown)]))
    return 0
