"""The `m2a` command. Its modules import PyTorch, pandas and transformers only when they run."""

import argparse
import logging
import os
import sys
import warnings
from collections.abc import Sequence
from importlib import import_module

from m2a.cli.options import printable

_DEBUG = "M2A_DEBUG"
# Each is a module here, with add_arguments(parser) and run(args) -> int.
_COMMANDS = {
    "demo": "train on generated reviews, and show the accuracy and speed",
    "detect": "say which columns of a table deserve adapters",
    "train": "train per-id adapters on a table, and write a run folder",
    "evaluate": "score a run on a table of labelled rows, or of texts",
    "predict": "add a run's predictions to a table",
    "generate": "add a language model's texts to a table of prompts",
    "adapt": "add new ids to a run, and fit only their rows",
    "remove": "remove ids from a run",
    "export": "write one id's adapters as a plain PEFT LoRA",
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


def _cause(error: BaseException) -> str:
    """Our own errors, and the system's, explain themselves. Any other may be a fault of ours."""
    if isinstance(error, ValueError | OSError):
        text = str(error)
    elif "MemoryError" in type(error).__name__ or "allocate memory" in str(error):
        text = f"out of memory; try fewer rows, or a smaller --batch-size or --max-length. {error}"
    else:
        text = f"{type(error).__name__}: {error} (set {_DEBUG}=1 to see where)"
    return printable(" ".join(text.split()))


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command line, and return its exit status."""
    args = _parser().parse_args(argv)
    notes = logging.StreamHandler(sys.stderr)
    notes.setFormatter(logging.Formatter("m2a: %(message)s"))
    logger = logging.getLogger("m2a")
    logger.addHandler(notes)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: logger.warning("%s", message)
            status = import_module(f"{__name__}.{args.command}").run(args)
        sys.stdout.flush()
        return status
    except KeyboardInterrupt:
        print(f"m2a {args.command}: interrupted", file=sys.stderr)
        return 130
    except SystemExit:
        raise
    except BaseException as error:  # A panic in tokenizers or safetensors is no Exception.
        if os.environ.get(_DEBUG):
            raise
        print(f"m2a {args.command}: error: {_cause(error)}", file=sys.stderr)
        try:
            sys.stdout.flush()
        except OSError:  # A closed pipe or a full disk, which Python would report again as it exits.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    finally:
        logger.removeHandler(notes)
