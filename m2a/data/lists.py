"""Cells that hold a list. Every reader gives text, so a list of JSON or Parquet comes as its JSON."""

import ast
import json
import logging
import re
import unicodedata
import warnings
from typing import Any

import pandas as pd

from m2a.data.limits import MAX_IDS_A_CELL
from m2a.data.tables import cells, place
from m2a.data.values import as_text

logger = logging.getLogger(__name__)

Names = tuple[str, ...]
USUAL_SEPARATOR = re.compile("[,;|]")
_PYTHON_CHARACTERS = 65_536  # Python's parser takes hundreds of bytes for each.
# A bracket and a quote, or several things in one pair of brackets. `[deleted]` and `(no genres listed)` are ids.
_LIKE_A_LIST = re.compile(
    r"""(?:[\[{]|c?\()\s*+['"] | \[\[
    | [\[{] [^\[\]{},;|\s]*+ [,;|\s] [^\[\]{}]*+ [\]}] \Z
    | c?\( [^(),]*+ , [^()]*+ \) \Z  # A tuple, or a vector of R.
    """,
    re.VERBOSE,
)


def as_items(cell: str) -> list[Any] | None:
    """Return the items of a list in JSON, or exactly as pandas writes one into a CSV file. For other text, None."""
    if not (cell.startswith("[") and cell.endswith("]")):
        return None
    try:
        return list(json.loads(cell))
    except (ValueError, RecursionError):
        if len(cell) > _PYTHON_CHARACTERS:
            return None
    try:
        with warnings.catch_warnings(action="ignore"):  # Of an odd backslash.
            items = ast.literal_eval(cell)
        # Python would read NumPy's ['a' 'b'] as ['ab'].
        return items if isinstance(items, list) and repr(items) == cell else None
    except (ValueError, TypeError, SyntaxError, MemoryError, RecursionError):
        return None


def _names(cell: str, separator: str | None) -> Names:
    items = as_items(cell)
    if items is None:
        if _LIKE_A_LIST.match(cell):
            raise ValueError('looks like a list, but cannot be read as one; write it as JSON, such as ["a", "b"]')
        items = cell.split(separator) if separator else [cell]
    if any(isinstance(item, list | tuple | set | dict) for item in items):
        raise ValueError("has a list or an object inside its list; expected only names and numbers")
    names = {unicodedata.normalize("NFC", as_text(item)).strip() for item in items} - {""}
    if len(names) > MAX_IDS_A_CELL:
        raise ValueError(f"has {len(names):,} ids; the limit is {MAX_IDS_A_CELL:,}")
    return tuple(sorted(names))


def id_lists(table: pd.DataFrame, column: str, separator: str | None) -> list[Names]:
    """Return each cell's distinct ids. `separator` splits the cells that are not written as a list."""
    values, lists = cells(table, column), {}
    for cell in dict.fromkeys(values):
        try:
            lists[cell] = _names(cell, separator)
        except ValueError as error:
            raise ValueError(f"{place(table, values.index(cell))}: the {column!r} {cell[:60]!r} {error}") from None
    return [lists[cell] for cell in values]


def check_separator(table: pd.DataFrame, column: str, separator: str | None) -> None:
    """Notice a column of lists that was not split, in which each combination would train as an id of its own."""
    lists = id_lists(table, column, separator)
    several = any(len(names) > 1 for names in lists)
    for row, cell in enumerate(() if several and separator else cells(table, column)):
        if (mark := USUAL_SEPARATOR.search(cell)) and lists[row] == (cell,):
            found = f"{place(table, row)}: the {column!r} {cell[:60]!r} is read as one id"
            advice = f"give --list-separator {mark[0]!r}"
            if not several:
                raise ValueError(f"{found}, and no row has more; {advice}, or leave out --multi-valued")
            logger.warning("%s; if it is a list, %s", found, advice)
            return
    if not several:
        logger.warning("no row has more than one %r; if its cells hold several, give their --list-separator", column)


def warn_of_lists(table: pd.DataFrame, column: str) -> None:
    """For a column in which a whole cell is one id."""
    for cell in dict.fromkeys(cells(table, column)):
        if as_items(cell) is not None:
            logger.warning(
                "column %r has lists, such as %r, and each is taken as one id; for its items to be the ids, "
                "train with --multi-valued %r",
                *(column, cell[:60], column),
            )
            return
