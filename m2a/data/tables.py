"""Tables of text, and the choice of a reader for a file.

Every cell is read as text, so that ids such as `007`, `1e5` and `NA` stay as they were typed.
"""

import re
import unicodedata
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd

from m2a.data.delimited import read_delimited
from m2a.data.files import parsing, table_format
from m2a.data.headers import Rows, column_key
from m2a.data.limits import MAX_CELL_CHARACTERS, Allowance, FileError
from m2a.data.records import read_json_array, read_json_lines
from m2a.data.values import as_text

# JSON can hold half of an emoji, from a text that was cut short. No tokenizer takes one.
_HALF_A_CHARACTER = re.compile(r"[\ud800-\udfff]")
_EXPECTED = {"parquet": "a Parquet file", "xlsx": "an .xlsx workbook"}


class MissingColumnError(FileError):
    def __init__(self, source: object, name: str, header: Sequence[str]) -> None:
        names = ", ".join(repr(column[:60]) for column in header[:100])
        super().__init__(f"{source} has no column {name!r}; its columns are {names}")


def _find(header: Sequence[str], name: str, source: object) -> str:
    key = column_key(name)
    matches = [column for column in header if column_key(column) == key]
    if matches.count(name) == 1:
        return name
    if len(matches) == 1:
        return matches[0]
    if matches:
        raise FileError(f"{source} has {len(matches)} columns called {name!r}; rename all but one")
    raise MissingColumnError(source, name, header)


def find_column(table: pd.DataFrame, name: str) -> str:
    """Return the table's own spelling of the column `name`."""
    return _find(list(table.columns), name, table.attrs.get("source", "the table"))


def verbatim(table: pd.DataFrame, name: str) -> list[str]:
    """Return a column's cells with all their spaces, which a language model must see."""
    values: list[str] = table[find_column(table, name)].tolist()
    if table.attrs.get("delimited"):
        # Whatever converts a CSV file's line ends converts those in its cells, and must not change an id or a token.
        values = [cell.replace("\r\n", "\n").replace("\r", "\n") for cell in values]
    return values


def cells(table: pd.DataFrame, name: str) -> list[str]:
    """Return a column's cells without surrounding spaces, and with accents in their composed form."""
    return [unicodedata.normalize("NFC", cell).strip() for cell in verbatim(table, name)]


def place(table: pd.DataFrame, position: int) -> str:
    """Say where a row came from, for a message."""
    return f"{table.attrs.get('source', 'the table')}, {table.index.name or 'row'} {table.index[position]}"


def _check_row(row: Sequence[str], where: str, number: int | str) -> None:
    if (longest := max(map(len, row), default=0)) > MAX_CELL_CHARACTERS:
        raise FileError(f"{where} {number}: a cell has {longest:,} characters; the limit is {MAX_CELL_CHARACTERS:,}")
    for cell in row:
        if not cell.isascii() and (half := _HALF_A_CHARACTER.search(cell)):
            raise FileError(f"{where} {number}: {half[0]!r} is half of a character; remove it")


def make_table(
    rows: Rows, columns: Sequence[str], source: object, unit: str = "line", allowance: Allowance | None = None
) -> pd.DataFrame:
    """Return a table whose index says where in `source` each row is. Each row is checked as it comes."""
    _check_row(columns, f"{source}, the", "header")
    numbers: list[int] = []
    values: list[str] = []
    where = f"{source}, {unit}"
    for number, row in rows:
        if allowance:
            allowance.spend(sum(map(str.__sizeof__, row)))
        _check_row(row, where, number)
        numbers.append(number)
        values += row
    if not values:
        raise FileError(f"{source} has no rows")
    grid = np.array(values, dtype=object).reshape(len(numbers), len(columns))
    table = pd.DataFrame(grid, columns=columns, index=pd.Index(numbers, name=unit), dtype=object)
    table.attrs["source"] = str(source)
    return table


def from_frame(frame: pd.DataFrame, name: str) -> pd.DataFrame:
    """Return a user's own DataFrame as a table of text. Messages call it `name`."""
    values = frame.astype(object).where(frame.notna(), None).itertuples(index=False)
    # pandas reads a list of Parquet as an array.
    rows = ([as_text(cell.tolist() if isinstance(cell, np.ndarray) else cell) for cell in row] for row in values)
    return make_table(enumerate(rows, 1), [str(column) for column in frame.columns], name, "row")


def _read(path: Path, kind: str, columns: Sequence[str], encoding: str, keep_spaces: bool) -> tuple[list[str], Rows]:
    if kind == "parquet":
        from m2a.data.parquet import read_parquet

        return read_parquet(path)
    if kind == "xlsx":
        from m2a.data.workbook import read_workbook

        return read_workbook(path, columns)
    if kind == "json":
        return read_json_array(path, columns, encoding)
    if kind == "jsonl":
        return read_json_lines(path, columns, encoding)
    return read_delimited(path, columns, encoding, keep_spaces)


def read_table(
    path: str | Path, columns: Sequence[str] = (), *, encoding: str = "utf-8", keep_spaces: bool = False
) -> pd.DataFrame:
    """Return all of a file's columns as text, with "" for an empty cell. Only wholly empty rows are left out.

    Args:
        columns: Names that must exist. They also tell the header from a title above it, and settle the separator or
            the sheet.
        keep_spaces: In CSV, an unquoted cell keeps the spaces that it starts with, as pandas and spreadsheets mean it.
    """
    path = Path(path)
    kind = table_format(path)
    with parsing(path, _EXPECTED.get(kind, f"a {kind.upper()} file")):
        header, rows = _read(path, kind, columns, encoding, keep_spaces)
        for name in columns if header else ():
            _find(header, name, path)
        unit = "line" if kind in ("csv", "tsv", "jsonl") else "row"
        table = make_table(rows, header, path, unit, Allowance(path))
    table.attrs["delimited"] = kind in ("csv", "tsv")
    return table
