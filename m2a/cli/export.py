"""`m2a export`."""

import argparse
import json
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from m2a.cli import options
from m2a.data.writing import replacing_files, writing_to
from m2a.runs.folder import claimed, is_writer, write_json

if TYPE_CHECKING:
    from m2a.runs.run import Run

# What a user of the LoRA needs, and a LoRA's own files have no place for.
NOTES_FILE = "m2a_export.json"
FORMAT_VERSION = 1


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "It holds these ids' adapters, summed with the shared modules, and no other id's name or rows."
    options.add_run(parser)
    whose = parser.add_mutually_exclusive_group(required=True)
    whose.add_argument(
        "--id",
        action="append",
        default=[],
        dest="ids",
        metavar="ATTRIBUTE=ID",
        help="an id to export, such as author=ann; repeat it for other attributes, or for a multi-valued one",
    )
    whose.add_argument("--general", action="store_true", help="export what serves unknown ids")
    parser.add_argument("--out", type=Path, required=True, metavar="FOLDER", help="the PEFT folder to write")
    parser.add_argument("--overwrite", action="store_true", help="replace an export that is already there")
    parser.set_defaults(precision="fp32")


def run(args: argparse.Namespace) -> int:
    from m2a.wrapper.to_peft import CONFIG_NAME, check_folder

    check_folder(args.out)
    with claimed(args.out, overwrite=args.overwrite):
        trained = options.load_run(args, mmap=True)
        chosen = _chosen(args.ids, trained.columns.attributes, trained.model.m2a_config.multi_valued)
        if not is_writer():
            return 0
        with replacing_files(args.out) as draft, writing_to(args.out):
            trained.model.export_peft(draft, attribute_ids=_row(trained, chosen))
            write_json(draft / NOTES_FILE, _notes(trained, chosen))
            rank = json.loads((draft / CONFIG_NAME).read_bytes())["r"]
    for name in trained.columns.attributes:
        if chosen and name not in chosen:
            print(f"No --id names {options.printable(name)}, so it is exported as unknown.")
    print(f"Exported a LoRA of rank {rank}. Saved to {args.out}.")
    return 0


def _chosen(flags: list[str], attributes: Sequence[str], multi_valued: Sequence[str]) -> dict[str, list[str]]:
    """Return the ids by attribute. A column's name and an id may both hold an equals sign."""
    chosen: dict[str, list[str]] = {}
    for flag in dict.fromkeys(flags):
        attribute = max((name for name in attributes if flag.startswith(f"{name}=")), key=len, default=None)
        if attribute is None:
            raise ValueError(f"--id {flag}: expected ATTRIBUTE=ID, with one of the run's attributes {list(attributes)}")
        if attribute in chosen and attribute not in multi_valued:
            raise ValueError(f"--id names {attribute!r} twice, but a LoRA serves one of its ids; export each alone")
        chosen.setdefault(attribute, []).append(flag.removeprefix(f"{attribute}="))
    return chosen


def _row(trained: "Run", chosen: dict[str, list[str]]) -> Any:
    config = trained.model.m2a_config
    if config.attributes and not trained.columns.attributes:  # A run of `m2a transfer` has its task as a fixed id.
        import torch

        return torch.zeros(len(config.attributes), dtype=torch.int64)
    return {name: [ids] if name in config.multi_valued else ids for name, ids in chosen.items()} or None


def _notes(trained: "Run", chosen: dict[str, list[str]]) -> dict[str, Any]:
    from m2a.runs.language import LanguageRun

    if isinstance(trained, LanguageRun):
        encoder = trained.encoder
        prefix = [] if trained.columns.chat else encoder.before(whole=trained.is_plain)[len(encoder.opening) :]
        usage = {"prefix": trained.tokenizer.decode(prefix), "chat": trained.columns.chat}
        usage |= {"eos_token_id": trained.stop_tokens, "load_in_4bit": trained.settings.load_in_4bit}
        return {"format_version": FORMAT_VERSION, "ids": chosen, **usage}
    labels = trained.labels
    meaning = {"labels": list(labels.names)} if labels.names else {"mean": labels.mean, "spread": labels.spread}
    inputs = {"max_length": trained.settings.max_length, "pad_token_id": trained.model.config.pad_token_id}
    return {"format_version": FORMAT_VERSION, "ids": chosen, **meaning, **inputs}
