"""CSV and TSV, as people and programs save them."""

import csv
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path

from m2a.data.files import read_lines, table_format
from m2a.data.headers import MAX_TITLE_LINES, Rows, body, column_key, header_of
from m2a.data.limits import MAX_COLUMNS, MAX_LINE_CHARACTERS, FileError, check_width

SEPARATORS = ",;\t|"
_SEARCHED_CHARACTERS = 1_000_000
Record = tuple[int, list[str]]


def _find_header(lines: list[str], columns: Sequence[str], usual: str) -> tuple[int, str]:
    """Return the line and separator that give the most wanted names and, among those, the most names.

    A header of one name shows no separator, and gets the `usual` one.
    """
    wanted = {column_key(name) for name in columns}
    best, best_score, room = (0, ","), (0, 0), _SEARCHED_CHARACTERS
    for number, whole in enumerate(lines[:MAX_TITLE_LINES]):
        line = whole[:room].rstrip("\r\n")
        room -= len(line)
        for separator in dict.fromkeys(usual + SEPARATORS):
            row = next(csv.reader([line], delimiter=separator, skipinitialspace=True))
            names = {column_key(name) for name in row[:MAX_COLUMNS]} - {""}
            # With no wanted name to go by, the first line that splits at all is the header.
            found = len(wanted & names)
            score = (found, len(names) if found or number == best[0] else min(len(names), 2))
            if score[0] > best_score[0] or (score > best_score and (number == best[0] or best_score[1] < 2)):
                best, best_score = (number, separator), score
        if wanted and best_score[0] == len(wanted):
            break
    return best


def _unquoted(cell: str) -> str:
    """Return what is inside a cell whose quotes pair up, and any other cell as it is."""
    if len(cell) > 1 and cell[0] == cell[-1] == '"' and '"' not in cell[1:-1].replace('""', ""):
        return cell[1:-1].replace('""', '"')
    return cell


def _with_spaces(row: list[str], lines: list[str], separator: str) -> list[str]:
    """Give a record's unquoted cells their leading spaces back. Spaces before a quote stay out."""
    literal = next(csv.reader(lines, delimiter=separator))
    if len(literal) != len(row):
        return row
    return [own if own.lstrip(" ") == cell else cell for cell, own in zip(row, literal, strict=True)]


def _records(path: Path, lines: list[str], start: int, separator: str, keep_spaces: bool) -> Iterator[Record]:
    """Yield each record with the number of its first line."""
    tabs = lines[start].count("\t") if separator == "\t" else 0
    if tabs and all(line.count("\t") == tabs for line in islice(lines, start, None) if line.strip()):
        # One record a line. Such files are often written with no quoting, so a text may open a quote and not close it.
        for number, line in enumerate(islice(lines, start, None), start + 1):
            yield number, [_unquoted(cell) for cell in line.rstrip("\r\n").split("\t")]
        return
    reader = csv.reader(islice(lines, start, None), delimiter=separator, skipinitialspace=True, strict=True)
    number = start + 1
    try:
        for row in reader:
            end = start + reader.line_num
            yield number, _with_spaces(row, lines[number - 1 : end], separator) if keep_spaces else row
            number = end + 1
    except csv.Error as error:
        raise FileError(
            f"{path}, line {number}: a cell's quotes do not pair up ({error}); quote it and double those inside"
        ) from None


def read_delimited(path: Path, columns: Sequence[str], encoding: str, keep_spaces: bool) -> tuple[list[str], Rows]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE_CHARACTERS))
    lines = list(read_lines(path, encoding)) or [""]
    start, separator = _find_header(lines, columns, "\t" if table_format(path) == "tsv" else ",")
    # A header with spaces after its separators shows that they are only layout.
    records = _records(path, lines, start, separator, keep_spaces and f"{separator} " not in lines[start])
    names = next(records)[1]
    check_width(len(names), path)
    if not (header := header_of(names)):
        raise FileError(f"{path} has no header row")

    def rows() -> Rows:
        for number, row in body(records, header, f"{path}, line"):
            if len(row) < len(header) or any(map(str.strip, islice(row, len(header), None))):
                raise FileError(
                    f"{path}, line {number}: {len(row)} cells, but the header on line {start + 1} has {len(header)}; "
                    f"give every row all its cells, and quote a cell that holds {separator!r} or a line break"
                )
            yield number, row[: len(header)]

    return header, rows()
