"""The checkpoints of an unfinished run, and the record that keeps `--resume` to the same data and settings."""

import hashlib
import json
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from safetensors import SafetensorError

from m2a.runs.folder import as_json, is_writer, write_json
from m2a.runs.settings import LATER_COLUMNS, LATER_SETTINGS
from m2a.training.trainer_state import has_progress, is_whole, last_whole_checkpoint

_STARTED = "started.json"


def digests(table: pd.DataFrame, rows: list[dict[str, Any]]) -> dict[str, str]:
    """Return what changes with the table, and what changes with the tokenizer."""
    data, tokens = hashlib.sha256(pd.util.hash_pandas_object(table, index=False).to_numpy().tobytes()), hashlib.sha256()
    for row in rows:
        tokens.update(np.array(row["input_ids"], dtype=np.int64).tobytes())
    return {"data": data.hexdigest()[:16], "tokens": tokens.hexdigest()[:16]}


def can_resume(checkpoints: Path, started: dict[str, Any]) -> bool:
    """Tell whether there is anything to go on from, and raise if that was another training."""
    path, last = checkpoints / _STARTED, last_whole_checkpoint(checkpoints)
    if not path.is_file() or last is None or not has_progress(last):
        return False
    lacking = LATER_COLUMNS | LATER_SETTINGS | {"tokens": started["tokens"]}  # The first release kept no "tokens".
    try:
        before = json.loads(as_json(lacking)) | json.loads(path.read_text())
    except (ValueError, TypeError) as error:
        raise ValueError(f"{path} is damaged ({error}); --overwrite starts again") from None
    for name, value in json.loads(as_json(started)).items():
        if before.get(name) != value:
            raise ValueError(
                f"--resume needs the same data and settings, but {name} was {before.get(name)} and is now {value}"
            )
    return True


def start_afresh(checkpoints: Path, started: dict[str, Any]) -> None:
    # The record goes first: without it, nothing that a kill leaves here is resumed.
    (checkpoints / _STARTED).unlink(missing_ok=True)
    shutil.rmtree(checkpoints)
    checkpoints.mkdir()
    write_json(checkpoints / _STARTED, started)


@contextmanager
def saving_to(checkpoints: Path) -> Iterator[None]:
    """If training fails, leave only whole checkpoints."""
    try:
        yield
    except BaseException as error:
        for path in list(checkpoints.rglob("checkpoint-*")) if is_writer() else ():
            if not is_whole(path):
                shutil.rmtree(path, ignore_errors=True)
        if isinstance(error, OSError | SafetensorError):
            raise OSError(f"cannot write {checkpoints}: {error}; mend that, and go on with --resume") from error
        raise
