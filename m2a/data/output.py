"""Write a table so that it reads back as it was: every row, every digit, and text as text."""

import gzip
import io
import json
import logging
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from m2a.data.files import is_gzipped, table_format
from m2a.data.limits import MAX_COLUMNS, MAX_SHEET_ROWS
from m2a.data.writing import replacing

logger = logging.getLogger(__name__)

MAX_SHEET_CELL_CHARACTERS = 32_767
_FORMULA = re.compile(r"(?![+-][\d.,]*+(?:[eE][+-]?\d++)? *+\Z)\s*+[=+\-@].", re.DOTALL)
# XML has no control characters and turns a carriage return into a line feed. A workbook spells them _x000D_.
_NOT_FOR_XML = re.compile(r"[\x00-\x08\x0b-\x1f\ufffe\uffff]|_(?=x[0-9A-Fa-f]{4})")
# Valid in JSON, but many readers of JSON Lines end a line there.
_LINE_BREAKS = re.compile("[\x85\u2028\u2029]")


def _rows(table: pd.DataFrame) -> Iterator[Sequence[Any]]:
    """Yield rows of Python's own strings and numbers, whose `repr` has every digit."""
    return zip(*(column.tolist() for _, column in table.items()), strict=True)


def _sheet_text(text: str) -> str:
    return _NOT_FOR_XML.sub(lambda match: f"_x{ord(match[0]):04X}_", text)


def check_output(table: pd.DataFrame, path: Path, added: Sequence[str] = ()) -> None:
    """Raise if the format of `path` cannot hold the table with these `added` columns, before they are computed."""
    kind, names = table_format(path), [*table.columns, *added]
    if kind in ("json", "jsonl", "parquet"):
        name, count = Counter(names).most_common(1)[0]
        if count > 1:
            raise ValueError(f"{path} cannot hold {count} columns called {name[:60]!r}; rename them, or write a .csv")
    if kind == "xlsx":
        texts = (cell for row in (names, *_rows(table)) for cell in row if isinstance(cell, str))
        longest = max(len(_sheet_text(text)) for text in texts)
        for size, limit, what in (
            (len(table) + 1, MAX_SHEET_ROWS, "rows"),
            (len(names), MAX_COLUMNS, "columns"),
            (longest, MAX_SHEET_CELL_CHARACTERS, "characters in a cell"),
        ):
            if size > limit:
                raise ValueError(f"{path} would have {size:,} {what}, and a sheet holds {limit:,}; write a .csv")


def _delimited(table: pd.DataFrame, separator: str) -> bytes:
    # Python's csv module leaves a carriage return unquoted unless lines end in one, and a leading space always.
    needs_quotes = re.compile(f'[{separator}"\r\n]|^ ').search
    guarded = []

    def spelled(cell: Any) -> str:
        if not isinstance(cell, str):
            return repr(cell)
        if _FORMULA.match(cell):
            guarded.append(cell)
            cell = f"'{cell}"
        return '"' + cell.replace('"', '""') + '"' if needs_quotes(cell) else cell

    content = b"".join(f"{separator.join(map(spelled, row))}\n".encode() for row in (table.columns, *_rows(table)))
    if guarded:
        logger.warning(
            "%d cells, such as %r, get an apostrophe before them so that a spreadsheet does not run them; "
            "to keep them as they are, write .xlsx, .jsonl or .parquet",
            len(guarded),
            guarded[0][:40],
        )
    return content


def _objects(table: pd.DataFrame) -> Iterator[bytes]:
    names, encoder = list(table.columns), json.JSONEncoder(ensure_ascii=False, allow_nan=False, separators=(",", ":"))
    for row in _rows(table):
        text = encoder.encode(dict(zip(names, row, strict=True)))
        yield _LINE_BREAKS.sub(lambda match: f"\\u{ord(match[0]):04x}", text).encode()


def _workbook(table: pd.DataFrame) -> bytes:
    from openpyxl import Workbook
    from openpyxl.cell import WriteOnlyCell

    workbook, buffer = Workbook(write_only=True), io.BytesIO()
    sheet = workbook.create_sheet("predictions")

    def cell(value: Any) -> Any:
        # Left to itself, openpyxl takes =1+1 for a formula and #N/A for an error, and drops a number's last digit.
        result = WriteOnlyCell(sheet, _sheet_text(value) if isinstance(value, str) else repr(value))
        result.data_type = "s" if isinstance(value, str) else "n"
        return result

    for row in (table.columns, *_rows(table)):
        sheet.append([None if value == "" else cell(value) for value in row])
    workbook.save(buffer)
    return buffer.getvalue()


def _content(table: pd.DataFrame, kind: str) -> bytes:
    if kind == "parquet":
        return bytes(table.to_parquet(index=False))
    if kind == "xlsx":
        return _workbook(table)
    if kind == "json":
        return b"[\n" + b",\n".join(_objects(table)) + b"\n]\n"
    if kind == "jsonl":
        return b"".join(line + b"\n" for line in _objects(table))
    return _delimited(table, "\t" if kind == "tsv" else ",")


def write_table(table: pd.DataFrame, path: str | Path, *, checked: bool = False) -> None:
    """Write texts and numbers in the format that the name says. The file appears whole or not at all.

    Args:
        checked: `check_output` has passed already.
    """
    path = Path(path)
    if not checked:
        check_output(table, path)
    for name, numbers in table.select_dtypes("number").items():
        if len(bad := np.flatnonzero(~np.isfinite(numbers))):
            raise ValueError(f"{path} is not written: row {bad[0] + 1} has {numbers.iloc[bad[0]]} for {name!r}")
    with replacing(path) as draft:
        content = _content(table, table_format(path))
        draft.write_bytes(gzip.compress(content, mtime=0) if is_gzipped(path) else content)
