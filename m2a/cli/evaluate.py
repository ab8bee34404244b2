"""`m2a evaluate`."""

import argparse
from pathlib import Path

from m2a.cli import options
from m2a.runs.folder import as_json


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_run(parser)
    parser.add_argument("data", type=Path, help="a table with the run's columns, a .ss file or an FDU-MTL folder")
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    parser.add_argument("--by", metavar="COLUMN", help="also score each group of this column")
    options.add_encoding(parser)
    options.add_list_separator(parser)
    options.add_view(parser)
    options.add_machine(parser, training=False)


def run(args: argparse.Namespace) -> int:
    from m2a.data.corpora import read_rows

    trained, hidden = options.load_for_prediction(args)
    needed = [name for name in trained.columns.all if name not in hidden] + ([args.by] if args.by else [])
    table = read_rows(args.data, needed, encoding=args.encoding)
    result = trained.evaluate(table, hide=hidden, by=args.by, progress=args.progress)
    if args.json:
        print(as_json(result))
        return 0
    groups = {f"{args.by} = {name}": scores for name, scores in result.get("by", {}).items()}
    print(options.score_table({"all": result} | groups))
    if result["unlabelled_rows"]:
        print(f"{result['unlabelled_rows']} rows have no label, and are not scored.")
    for note in options.unknown_notes(result["unknown_ids"]):
        print(note)
    return 0
