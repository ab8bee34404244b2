"""Readers for the M2A paper's data sets, and the choice of reader for a path."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from m2a.data.files import read_lines
from m2a.data.limits import MAX_CELL_CHARACTERS
from m2a.data.tables import MissingColumnError, find_column, make_table, read_table

# The number of a table's first row, if its header is the file's first.
_BELOW_THE_TOP = 2


def read_fdu_mtl(folder: str | Path, part: str, *, encoding: str = "utf-8") -> pd.DataFrame:
    """Return the columns domain, label and text from a folder of `<domain>.task.<part>` files.

    Args:
        part: "train", "test", or "unlabel", whose rows get an empty label.
    """
    folder = Path(folder)
    files = sorted(folder.glob(f"*.task.{part}"))
    if not files:
        raise ValueError(f"{folder} is a folder with no FDU-MTL files (<domain>.task.{part}); name a table's file")
    rows = []
    for path in files:
        domain = path.name.removesuffix(f".task.{part}")
        for number, line in enumerate(read_lines(path, encoding), 1):
            if not line.strip():
                continue
            label, _, text = ("", "", line) if part == "unlabel" else line.partition("\t")
            if part != "unlabel" and not label.strip().isdigit():
                raise ValueError(f"{path}, line {number}: expected a label, a tab and a text, got {line[:40]!r}")
            rows.append([domain, label.strip(), text.strip()])
    return make_table(enumerate(rows, 1), ["domain", "label", "text"], folder, "row")


def read_tang(path: str | Path, *, encoding: str = "utf-8") -> pd.DataFrame:
    """Return the columns user, product, label and text from one of Tang, Qin and Liu's IMDB or Yelp files."""
    path = Path(path)
    rows = {}
    for number, line in enumerate(read_lines(path, encoding), 1):
        if not line.strip():
            continue
        fields = line.split("\t\t", 3)
        if len(fields) != 4:
            raise ValueError(
                f"{path}, line {number}: expected user, product, rating and text with two tabs between them, "
                f"got {len(fields)} fields"
            )
        text = fields[3].replace("<sssss>", " ")
        # A text past the limit is refused below, and is not split into millions of words first.
        rows[number] = [*fields[:3], text if len(text) > MAX_CELL_CHARACTERS else " ".join(text.split())]
    return make_table(rows.items(), ["user", "product", "label", "text"], path)


def read_rows(
    path: str | Path,
    columns: Sequence[str] = (),
    *,
    encoding: str = "utf-8",
    part: str = "test",
    keep_spaces: bool = False,
) -> pd.DataFrame:
    """Read an FDU-MTL folder's `part`, a Tang file (`.ss`) or an ordinary table."""
    path = Path(path)
    if not path.exists():
        raise FileNotFoundError(f"{path} does not exist")
    if path.is_dir():
        table = read_fdu_mtl(path, part, encoding=encoding)
    elif path.name.lower().removesuffix(".gz").endswith(".ss"):
        table = read_tang(path, encoding=encoding)
    else:
        return read_table(path, columns, encoding=encoding, keep_spaces=keep_spaces)
    for name in columns:
        find_column(table, name)
    return table


def read_either(
    path: str | Path, choices: Sequence[tuple[str, ...]], columns: Sequence[str], **options: Any
) -> tuple[pd.DataFrame, tuple[str, ...]]:
    """Return the rows, and the first of `choices` that they have beside `columns`. `options` are `read_rows`'s.

    A row with a cell such as "text" passes for a header below a title, so the highest header wins. An empty choice is
    the last resort.
    """
    found: list[tuple[pd.DataFrame, tuple[str, ...]]] = []
    errors = []
    for choice in choices:
        if found and (not choice or found[-1][0].index[0] <= _BELOW_THE_TOP):
            break
        try:
            found.append((read_rows(path, (*columns, *choice), **options), choice))
        except MissingColumnError as error:
            errors.append(error)
    if not found:
        raise errors[0]
    return min(found, key=lambda each: each[0].index[0])
