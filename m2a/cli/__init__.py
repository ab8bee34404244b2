"""The `m2a` command. Its modules import PyTorch, pandas and transformers only when they run."""

import argparse
import logging
import sys
from collections.abc import Sequence
from importlib import import_module

# Each is a module here, with add_arguments(parser) and run(args) -> int.
_COMMANDS = {
    "demo": "train on generated reviews, and show the accuracy and speed",
    "detect": "say which columns of a table deserve adapters",
    "train": "train per-id adapters on a table, and write a run folder",
    "evaluate": "score a run on a labelled table",
    "predict": "add a run's predictions to a table",
    "adapt": "add new ids to a run, and fit only their rows",
    "remove": "remove ids from a run",
    "transfer": "train several tasks together with Meta-DTL, and write a run folder for each",
    "check": "show the environment and the backends, and test the kernels",
    "bench": "time every available backend beside the baselines",
}


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="m2a", description="A private adapter for every user.")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    for name, summary in _COMMANDS.items():
        description = f"{summary[0].upper()}{summary[1:]}."
        # Abbreviated, `transfer --task` would mean --task-attribute, and any new flag could break a script.
        command = commands.add_parser(name, help=summary, description=description, allow_abbrev=False)
        import_module(f"{__name__}.{name}").add_arguments(command)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command line, and return its exit status."""
    args = _parser().parse_args(argv)
    notes = logging.StreamHandler(sys.stderr)
    notes.setFormatter(logging.Formatter("m2a: %(message)s"))
    logger = logging.getLogger("m2a")
    logger.addHandler(notes)
    try:
        return import_module(f"{__name__}.{args.command}").run(args)
    except (ValueError, OSError) as error:
        print(f"m2a {args.command}: error: {' '.join(str(error).split())}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print(f"m2a {args.command}: interrupted", file=sys.stderr)
        return 130
    finally:
        logger.removeHandler(notes)
