"""`m2a transfer`."""

import argparse
from dataclasses import asdict
from pathlib import Path
from typing import Any

from m2a.cli import flags, options
from m2a.runs.folder import claimed
from m2a.runs.settings import TRANSFER
from m2a.transfer.settings import PICTURE_FILE, REPORT_FILE, SHARED, TRAINING, Method, split_options

# The help of these flags in `m2a train` speaks of things that this command does not have.
_REWORDED = {
    "epochs": "most passes over each task alone",
    "rank": "rank of the LoRA",
    "coarse_scale": "scale of the LoRA",
    "fine_scale": "with --task-attribute, scale of a task's own adapter; unset is 0.5",
    "table_lr": "with --task-attribute, learning rate of a task's own adapter",
    "kron_side": "with --task-attribute, the square root of the rank of a task's own adapter; unset is the paper's",
    "fine_kind": "with --task-attribute, a task's own adapter: a Kronecker product, or a whole LoRA",
    "batch_size": "rows in a batch",
}
_FOR_EACH_TASK = {
    "text": "the text (default: text)",
    "text_pair": "a second text (default: text_pair, where a table has it)",
    "label": "what to predict (default: label)",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "tasks",
        nargs="+",
        metavar="[TASK=]PATH",
        help="a table, or a folder with a table called train and perhaps one called dev; it names the task by default",
    )
    parser.add_argument(
        "--dev", action="append", default=[], metavar="TASK=FILE", help="a task's dev rows (default: set aside)"
    )
    for name, text in _FOR_EACH_TASK.items():
        parser.add_argument(
            f"--{name.replace('_', '-')}", action="append", default=[], metavar="[TASK=]COLUMN", help=text
        )
    parser.add_argument(
        "--label-names", type=Path, metavar="FILE", help="a table of task, label and name: words that describe labels"
    )
    options.add_encoding(parser)
    parser.add_argument("--out", type=Path, required=True, metavar="FOLDER", help="gets a run folder for each task")
    parser.add_argument("--overwrite", action="store_true", help="replace runs that are already there")
    parser.add_argument("--no-pictures", dest="pictures", action="store_false", help="draw no pictures")
    flags.add_settings(parser, Method())
    flags.add_settings(parser, TRANSFER, TRAINING, reworded=_REWORDED)
    options.add_machine(parser, training=True)
    essentials = (
        "dev",
        "text",
        "label",
        "label_names",
        "out",
        "overwrite",
        "method",
        "task_attribute",
        "model",
        "epochs",
    )
    flags.shorten_help(parser, "[TASK=]PATH ... --out FOLDER", essentials)


def _table_in(folder: Path, part: str) -> Path | None:
    found = sorted(path for path in folder.iterdir() if path.name.lower().startswith(f"{part}."))
    if len(found) > 1:
        raise ValueError(f"{folder} has both {found[0].name} and {found[1].name}; name the file to use")
    return found[0] if found else None


def _sources(arguments: list[str]) -> dict[str, dict[str, Any]]:
    tasks: dict[str, dict[str, Any]] = {}
    for argument in arguments:
        name, _, rest = argument.partition("=")
        path = Path(rest)
        if not rest or Path(argument).exists():
            path = Path(argument)
            name = path.absolute().name.partition(".")[0]
        if name in tasks:
            raise ValueError(f"two tasks are called {name!r}; name them, as in first={path}")
        tasks[name] = {"train": path}
        if path.is_dir():
            tasks[name] = {part: _table_in(path, part) for part in ("train", "dev")}
            if tasks[name]["train"] is None:
                raise ValueError(f"{path} has no table called train, such as train.csv")
    return tasks


def _task(tasks: dict[str, dict[str, Any]], name: str, where: str) -> dict[str, Any]:
    for known, task in tasks.items():
        if known.casefold() == name.casefold():
            return task
    raise ValueError(f"{where}: there is no task {name!r}; the tasks are {list(tasks)}")


def _describe(args: argparse.Namespace) -> dict[str, dict[str, Any]]:
    """Return each task's arguments for `TransferTask`."""
    from m2a.data.tables import cells, place, read_table

    tasks = _sources(args.tasks)
    for key in ("dev", *_FOR_EACH_TASK):
        for given in getattr(args, key):
            name, named, value = given.partition("=")
            if named:
                _task(tasks, name, f"--{key.replace('_', '-')} {given}")[key] = value
            elif key == "dev":
                raise ValueError(f"--dev {given} does not say whose rows these are; write --dev TASK={given}")
            else:
                for task in tasks.values():
                    task.setdefault(key, given)
    if args.label_names is not None:
        columns = ("task", "label", "name")
        table = read_table(args.label_names, columns, encoding=args.encoding)
        for row, (name, label, words) in enumerate(zip(*(cells(table, column) for column in columns), strict=True)):
            names = _task(tasks, name, place(table, row)).setdefault("label_names", {})
            if names.setdefault(label, words) != words:
                raise ValueError(f"{place(table, row)}: the label {label!r} already has the name {names[label]!r}")
    return tasks


def run(args: argparse.Namespace) -> int:
    settings = flags.given(args, Method()) | flags.given(args, TRANSFER)
    split_options(settings)  # A bad value is refused before PyTorch loads.
    with claimed(args.out, overwrite=args.overwrite):
        described = _describe(args)

        from m2a.transfer import TransferTask, train_transfer

        tasks = [TransferTask(name, encoding=args.encoding, **task) for name, task in described.items()]
        settings |= asdict(options.machine_from(args))
        report = train_transfer(tasks, args.out, overwrite=True, pictures=args.pictures, **settings)
    print(options.score_table({f"dev, {name}": task["dev"] for name, task in report["tasks"].items()}))
    if len(report.get("trials", ())) > 1:
        print(f"The entropy weight {report['entropy_weight']:g} did best on dev.")
    files = " and ".join(name for name in (REPORT_FILE, PICTURE_FILE) if (args.out / name).exists())
    print(f"Saved a run folder for each task in {args.out}; see {files} there.")
    if args.task_attribute:
        print(f"{args.out / SHARED} is one model for all of them.")
    return 0
