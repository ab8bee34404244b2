"""`m2a train`."""

import argparse
import logging
from dataclasses import replace
from pathlib import Path
from typing import Any

from m2a.cli import flags, options
from m2a.data.headers import column_key, count_found
from m2a.runs.folder import METRICS_FILE, PICTURE_FILE, claimed
from m2a.runs.settings import LM, PRESETS, SPED_UP_PRESETS, Columns, Settings, check_lists, refuse_idle

logger = logging.getLogger(__name__)

FDU_DEV_ROWS = 200
# What `--task lm` looks for if no flag names its columns, as fields of `Columns`.
_USUAL_TEXTS: dict[tuple[str, ...], dict[str, Any]] = {
    ("text",): {},
    ("messages",): {"text": "messages", "chat": True},
    ("prompt", "completion"): {"prompt": "prompt", "text": "completion"},
}
_ESSENTIALS = (
    *("text", "label", "attribute", "dev", "split_by", "out", "overwrite", "resume"),
    *("model", "task", "max_length", "epochs", "batch_size"),
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "data", type=Path, help="a table (CSV, TSV, .xlsx, JSON, Parquet), a .ss file or an FDU-MTL folder"
    )
    parser.add_argument("--dev", type=Path, help="rows that pick the best state (default: set aside from the data)")
    parser.add_argument("--unlabelled", type=Path, help="more rows, for the LM loss alone")
    options.add_columns(parser)
    group = parser.add_argument_group("--task lm, in place of --text")
    group.add_argument("--prompt", metavar="COLUMN", help="what the model reads, and does not learn to write")
    group.add_argument("--completion", metavar="COLUMN", help="what it learns to write after that")
    group.add_argument("--messages", metavar="COLUMN", help="conversations, of which it learns the assistant's part")
    parser.add_argument(
        "--attribute",
        action="append",
        default=[],
        metavar="COLUMN",
        help="ids that get adapters; may be repeated. For lists of ids, use --multi-valued",
    )
    parser.add_argument(
        "--multi-valued",
        action="append",
        default=[],
        metavar="COLUMN",
        help="an attribute of which a row has a list of ids, such as genres; may be repeated",
    )
    options.add_list_separator(parser, "none, for lists in JSON or Parquet")
    options.add_encoding(parser)
    options.add_destination(parser)
    parser.add_argument("--resume", action="store_true", help="go on with an unfinished run")
    parser.add_argument("--preset", choices=tuple(PRESETS), default="default", help="the values of flags not given")
    flags.add_settings(parser, PRESETS["default"], presets=PRESETS | {"--task lm": LM})
    options.add_machine(parser, training=True)
    flags.shorten_help(parser, "DATA --out FOLDER", _ESSENTIALS)


def _columns(args: argparse.Namespace) -> Columns:
    """A multi-valued column is an attribute, whether or not `--attribute` names it too."""
    listed = {column_key(name): name for name in args.multi_valued}
    named = set(map(column_key, args.attribute))
    attributes = (*args.attribute, *(name for key, name in listed.items() if key not in named))
    multi_valued = tuple(name for name in attributes if column_key(name) in listed)
    columns = Columns(args.text, args.label, attributes, args.text_pair, multi_valued, args.list_separator)
    if args.task == "lm":
        return replace(columns, label="", **_texts_to_write(args))
    if args.prompt or args.completion or args.messages:
        raise ValueError("--prompt, --completion and --messages are what a language model learns from: add --task lm")
    return columns


def _texts_to_write(args: argparse.Namespace) -> dict[str, Any]:
    """Return the fields of `Columns` that the flags give a language model."""
    for flag, value in (
        ("--label", args.label != Columns.label),
        ("--text-pair", args.text_pair),
        ("--unlabelled", args.unlabelled),
    ):
        if value:
            raise ValueError(
                f"{flag} is for a classifier; --task lm reads --text, --prompt and --completion, or --messages"
            )
    paired = bool(args.prompt or args.completion)
    if (args.text != Columns.text) + paired + bool(args.messages) > 1:
        raise ValueError("--task lm learns from one of these: --text, --prompt with --completion, or --messages")
    if paired:
        return {"prompt": args.prompt or "prompt", "text": args.completion or "completion"}
    return {"text": args.messages, "chat": True} if args.messages else {}


def _settings(args: argparse.Namespace, columns: Columns) -> Settings:
    writes = args.task == "lm"
    if writes and args.preset not in ("default", "fast"):
        raise ValueError(f"--preset {args.preset} is a recipe for classifiers; leave it out with --task lm")
    preset = LM if writes else PRESETS[args.preset]
    changes = flags.given(args, preset)
    if writes and "kl_weight" in changes:
        changes["token_kl_weight"] = changes.pop("kl_weight")
    settings = preset.changed(**changes)
    refuse_idle(settings, changes, None if columns.attributes else "--attribute")
    if changes.get("logit_factors") and not settings.joins(columns.attributes):
        raise ValueError("--logit-factors joins two ids' biases, so it needs two of --attribute, and --logit-bias")
    check_lists(columns, settings)
    return settings


def run(args: argparse.Namespace) -> int:
    if args.resume and args.overwrite:
        raise ValueError("--resume goes on with a run and --overwrite starts again: give one of them")
    if args.speed_up is None:
        args.speed_up = args.preset in SPED_UP_PRESETS or args.task == "lm"
    columns = _columns(args)
    settings = _settings(args, columns)
    with claimed(args.out, overwrite=args.overwrite, resume=args.resume):
        report = _train(args, columns, settings)
    if report is not None:
        from m2a.cli.summary import training_summary

        print(training_summary(report))
        print(f"Saved to {args.out}; see {METRICS_FILE} and {PICTURE_FILE} there.")
    return 0


def _train(args: argparse.Namespace, columns: Columns, settings: Settings) -> dict[str, Any] | None:
    from m2a.data.corpora import read_either, read_rows
    from m2a.data.splits import set_aside_in_each

    reading: dict[str, Any] = {"encoding": args.encoding, "keep_spaces": settings.task == "lm"}
    if settings.task == "lm" and columns.texts == (Columns.text,) and not columns.chat:
        train, found = read_either(args.data, [*_USUAL_TEXTS], columns.attributes, part="train", **reading)
        columns = replace(columns, **_USUAL_TEXTS[found])
        for other in _USUAL_TEXTS:
            if other != found and count_found(other, train.columns) == len(other):
                flag = other[-1]
                logger.warning(
                    "learning from column %r, and not from %r; for that, give --%s %s", found[0], *[flag] * 3
                )
    else:
        train = read_rows(args.data, columns.all, part="train", **reading)
    dev = unlabelled = None
    if args.dev is not None:
        if args.dev.is_dir():
            raise ValueError(f"--dev {args.dev} is a folder; FDU-MTL has no dev files, so leave --dev out")
        dev = read_rows(args.dev, columns.all, **reading)
    elif args.data.is_dir() and settings.split_by is None:
        aside = set_aside_in_each(train["domain"].tolist(), train["text"].tolist(), FDU_DEV_ROWS, seed=settings.seed)
        train, dev = train[~aside], train[aside]
    if args.unlabelled is not None:
        needed = (*columns.texts, *columns.attributes)
        unlabelled = read_rows(args.unlabelled, needed, encoding=args.encoding, part="unlabel")

    import torch.distributed

    from m2a.runs.fit import train_run

    machine = options.machine_from(args)
    _, report = train_run(train, dev, columns, settings, machine, args.out, unlabelled=unlabelled, resume=args.resume)
    if torch.distributed.is_initialized():
        torch.distributed.destroy_process_group()
    return report
