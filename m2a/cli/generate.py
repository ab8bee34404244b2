"""`m2a generate`."""

import argparse
from pathlib import Path

from m2a.cli import flags, options
from m2a.runs.settings import Decoding

COLUMN = "generated"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_run(parser)
    parser.add_argument("data", type=Path, help="a table with the run's id columns, and a prompt in each row")
    options.add_table_out(parser)
    parser.add_argument("--prompt", metavar="COLUMN", help="the prompts (default: the run's own column, or prompt)")
    options.add_encoding(parser)
    options.add_list_separator(parser)
    flags.add_settings(parser, Decoding())
    options.add_view(parser)
    options.add_machine(parser, training=False)


def run(args: argparse.Namespace) -> int:
    from m2a.data.corpora import read_either
    from m2a.data.output import check_output, write_table
    from m2a.runs.generating import generate, prompt_columns
    from m2a.runs.language import LanguageRun

    decoding = Decoding(**flags.given(args, Decoding()))
    options.check_table_out(args)
    trained, hidden = options.load_for_prediction(args)
    if not isinstance(trained, LanguageRun):
        raise ValueError(f"{args.run} was not trained with --task lm, so it writes no text; use m2a predict")
    ids = [name for name in trained.columns.attributes if name not in hidden]
    names = [args.prompt] if args.prompt else prompt_columns(trained)
    choices: list[tuple[str, ...]] = [(name,) for name in names]
    choices += [()] if trained.is_plain and not args.prompt else []
    table, found = read_either(args.data, choices, ids, encoding=args.encoding, keep_spaces=True)
    options.refuse_columns(table, args.data, [COLUMN])
    check_output(table, args.out, [COLUMN])
    result = generate(trained, table, found[0] if found else None, decoding, hide=hidden, progress=args.progress)
    write_table(table.assign(**{COLUMN: result.texts}), args.out)
    source = f"after the prompts in {found[0]!r}" if found else f"with no prompt, as there is no column {names[0]!r}"
    print(f"Wrote {len(table)} rows to {args.out}, {source}.")
    if result.unfinished:
        hint = "" if decoding.temperature else " If they repeat themselves, try --temperature 0.8."
        print(f"{result.unfinished} texts had not ended at --max-new-tokens, or at the backbone's longest input.{hint}")
    for note in options.unknown_notes(result.unknown_ids):
        print(note)
    return 0
