"""`m2a predict`."""

import argparse
from pathlib import Path

from m2a.cli import options
from m2a.runs.folder import is_model_file


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_run(parser)
    parser.add_argument("data", type=Path, help="a table with the run's text and id columns")
    parser.add_argument(
        "--out",
        type=Path,
        required=True,
        metavar="FILE",
        help="the table to write: .csv, .tsv, .json, .jsonl, .parquet or .xlsx",
    )
    options.add_encoding(parser)
    options.add_list_separator(parser)
    options.add_view(parser)
    options.add_machine(parser, training=False)


def run(args: argparse.Namespace) -> int:
    import pandas as pd

    from m2a.data.corpora import read_rows
    from m2a.data.files import table_format
    from m2a.data.output import check_output, write_table

    table_format(args.out)
    if args.out.resolve() == args.data.resolve():
        raise ValueError(f"--out {args.out} is the input; name another file")
    if args.out.is_dir():
        raise ValueError(f"--out {args.out} is a folder; expected a file")
    if is_model_file(args.out):
        raise ValueError(f"--out {args.out} would replace a file of a run or a backbone; name another file")
    trained, hidden = options.load_for_prediction(args)
    needed = [name for name in (*trained.columns.texts, *trained.columns.attributes) if name not in hidden]
    table = read_rows(args.data, needed, encoding=args.encoding)
    names = ["prediction", *(f"p_{label}" for label in trained.labels.names)]
    for name in names:
        if name in table.columns:
            raise ValueError(f"{args.data} already has a column {name!r}; rename or remove it")
    check_output(table, args.out, names)
    outputs, unknown = trained.apply(table, hide=hidden, progress=args.progress)
    added = pd.DataFrame(trained.prediction_columns(outputs))
    write_table(pd.concat([table.reset_index(drop=True), added], axis=1), args.out, checked=True)
    print("\n".join([f"Wrote {len(table)} rows to {args.out}.", *options.unknown_notes(unknown)]))
    return 0
