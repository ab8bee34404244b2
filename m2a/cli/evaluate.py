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
    from m2a.runs.metrics import VIEW_NAMES

    trained, hidden = options.load_for_prediction(args)
    needed = [name for name in trained.columns.all if name not in hidden] + ([args.by] if args.by else [])
    table = read_rows(args.data, needed, encoding=args.encoding, keep_spaces=trained.settings.task == "lm")
    result = trained.evaluate(table, hide=hidden, by=args.by, progress=args.progress)
    if args.json:
        print(as_json(result))
        return 0
    groups = {f"{args.by} = {name}": scores for name, scores in result.get("by", {}).items()}
    lines = {}
    for title, scores in ({"all": result} | groups).items():
        if scores.get("ids_hidden") is None:
            lines[title] = scores
            continue
        if set(trained.columns.attributes) - set(hidden):
            lines[f"{title}, {VIEW_NAMES['personal']}"] = scores
        lines[f"{title}, {VIEW_NAMES['general']}"] = scores["ids_hidden"]
    print(options.score_table(lines))
    if result["unlabelled_rows"]:
        lacking = "label" if trained.columns.label else "answer" if trained.columns.chat else "text"
        print(f"{result['unlabelled_rows']} rows have no {lacking}, and are not scored.")
    for note in options.unknown_notes(result["unknown_ids"]):
        print(note)
    return 0
