"""`run.json`: what is needed to apply a saved model to a table."""

import hashlib
import json
import math
from dataclasses import asdict, dataclass
from pathlib import Path

from m2a.data.labels import Labels
from m2a.runs.folder import CHECKPOINTS, RUN_FILE, TOKENIZER, write_json
from m2a.runs.settings import LATER_COLUMNS, LATER_SETTINGS, Columns, Settings

FORMAT_VERSION = 2


def tokenizer_checksums(folder: Path) -> dict[str, str]:
    files = sorted(path for path in (folder / TOKENIZER).glob("*") if path.is_file())
    # Git may change the line ends of a folder that is checked out on Windows.
    return {path.name: hashlib.sha256(path.read_bytes().replace(b"\r\n", b"\n")).hexdigest() for path in files}


@dataclass(frozen=True)
class RunDescription:
    """`tokenizer` has the checksums of the tokenizer's files. The first release wrote none."""

    columns: Columns
    labels: Labels
    settings: Settings
    tokenizer: dict[str, str]

    def write(self, folder: Path) -> None:
        """Write format 1 if it can hold the run, so that a program that reads this file sees no change."""
        parts, version = asdict(self) | {"settings": self.settings.flat()}, 1
        if self.settings.task == "lm":
            version = FORMAT_VERSION
        for part, later in (("columns", LATER_COLUMNS), ("settings", LATER_SETTINGS)):
            for name, value in later.items():
                if parts[part][name] == value:
                    del parts[part][name]
                else:
                    version = FORMAT_VERSION
        write_json(folder / RUN_FILE, {"format_version": version} | parts)

    @classmethod
    def read(cls, folder: Path) -> "RunDescription":
        path = folder / RUN_FILE
        if not path.is_file():
            if (folder / CHECKPOINTS).is_dir():
                raise ValueError(f"{folder} holds an unfinished run; repeat its m2a train command with --resume")
            raise ValueError(f"{folder} is not a run folder: it has no {RUN_FILE}")
        try:
            saved = json.loads(path.read_text(encoding="utf-8"))
            if (found := saved["format_version"]) in (1, FORMAT_VERSION):
                columns = LATER_COLUMNS | saved["columns"]
                return cls(
                    Columns(**columns | {name: tuple(columns[name]) for name in ("attributes", "multi_valued")}),
                    Labels(**saved["labels"] | {"names": tuple(saved["labels"]["names"])}),
                    Settings().changed(**LATER_SETTINGS | saved["settings"]),
                    dict(saved.get("tokenizer", {})),
                )._checked()
        except (ValueError, KeyError, TypeError, RecursionError) as error:
            cause = f"it has no entry {error}" if isinstance(error, KeyError) else error
            raise ValueError(f"{path} is damaged: {cause}") from None
        raise ValueError(f"{path} has format {found}; this m2a reads formats 1 to {FORMAT_VERSION}")

    def _checked(self) -> "RunDescription":
        labels = self.labels
        for name in (*self.columns.all, *labels.names, self.settings.model):
            if not isinstance(name, str):
                raise ValueError(f"it has {name!r} where a name belongs")
        if (self.settings.task == "lm") == bool(self.columns.label):
            raise ValueError(f"the task is {self.settings.task!r} and the label's column is {self.columns.label!r}")
        if len(set(labels.names)) < len(labels.names):
            raise ValueError("two classes have the same name")
        if not (math.isfinite(labels.mean) and 0 < labels.spread < math.inf):
            raise ValueError(f"the labels' mean is {labels.mean} and their spread is {labels.spread}")
        return self

    def check_tokenizer(self, folder: Path) -> None:
        if not (found := tokenizer_checksums(folder)):
            raise ValueError(f"{folder / TOKENIZER} is missing or empty, so the run is not whole")
        for name, checksum in self.tokenizer.items():
            if found.get(name) != checksum:
                state = "is not the file that the run was trained with" if name in found else "is missing"
                raise ValueError(f"{folder / TOKENIZER / name} {state}")
