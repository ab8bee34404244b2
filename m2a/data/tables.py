"""Read and write tables: CSV, TSV, JSON Lines and Parquet, gzipped or not.

Every cell is read as text, so that ids such as `007`, `1e5` and `NA` stay as they were typed.
"""

import csv
import gzip
import io
import json
import logging
import re
import unicodedata
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path

import pandas as pd

logger = logging.getLogger(__name__)

MAX_CELL_CHARACTERS = 1_000_000
MAX_TITLE_LINES = 50
SEPARATORS = ",;\t|"
_FORMATS = {".csv": "csv", ".txt": "csv", ".tsv": "tsv", ".jsonl": "jsonl", ".ndjson": "jsonl", ".parquet": "parquet"}
_FORMULA = re.compile(r"(?![+-][\d.,]*(?:[eE][+-]?\d+)?\Z)\s*[=+\-@].", re.DOTALL)
# JSON can hold half of an emoji, from a text that was cut short. No tokenizer takes one.
_HALF_A_CHARACTER = re.compile(r"[\ud800-\udfff]")
_QUOTED = re.compile(r'"((?:[^"]|"")*)"')


def table_format(path: Path) -> str:
    """Return "csv", "tsv", "jsonl" or "parquet", from the file's name."""
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    if suffix not in _FORMATS:
        raise ValueError(f"{path}: expected a name that ends in {', '.join(_FORMATS)}, with or without .gz")
    return _FORMATS[suffix]


def _read_bytes(path: Path) -> bytes:
    try:
        return gzip.decompress(path.read_bytes()) if path.suffix.lower() == ".gz" else path.read_bytes()
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise ValueError(f"{path} is not a whole gzip file: {error}") from None


def read_text(path: Path, encoding: str) -> str:
    """Return a file's text, with no byte-order mark and with Unix line ends."""
    content = _read_bytes(path)
    try:
        text = content.decode(encoding)
    except LookupError:
        raise ValueError(f"--encoding {encoding!r} is not an encoding; try utf-8, cp1252 or utf-16") from None
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise ValueError(
            f"{path}, line {line}: not {encoding} text; name its encoding, such as --encoding cp1252, latin-1 or utf-16"
        ) from None
    return text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")


def column_key(name: str) -> str:
    """Return what is compared when columns are matched: not letter case, and not spaces against underscores."""
    return re.sub(r"[\s_]+", " ", unicodedata.normalize("NFC", name)).strip().casefold()


def find_column(table: pd.DataFrame, name: str) -> str:
    """Return the table's own spelling of the column `name`."""
    matches = [column for column in table.columns if column_key(column) == column_key(name)]
    if matches.count(name) == 1:
        return name
    if len(matches) == 1:
        return matches[0]
    source = table.attrs.get("source", "the table")
    if matches:
        raise ValueError(f"{source} has {len(matches)} columns called {name!r}; rename all but one")
    names = ", ".join(repr(column[:60]) for column in table.columns[:100])
    raise ValueError(f"{source} has no column {name!r}; its columns are {names}")


def cells(table: pd.DataFrame, name: str) -> list[str]:
    """Return a column's cells without surrounding spaces, and with accents in their composed form."""
    return [unicodedata.normalize("NFC", cell).strip() for cell in table[find_column(table, name)].tolist()]


def place(table: pd.DataFrame, position: int) -> str:
    """Say where a row came from, for a message."""
    return f"{table.attrs.get('source', 'the table')}, {table.index.name or 'row'} {table.index[position]}"


def make_table(rows: dict[int, list[str]], columns: Sequence[str], source: Path, unit: str = "line") -> pd.DataFrame:
    """Return a table whose index says where in `source` each row is."""
    if not rows:
        raise ValueError(f"{source} has no rows")
    for number, row in rows.items():
        if (longest := max(map(len, row))) > MAX_CELL_CHARACTERS:
            raise ValueError(
                f"{source}, {unit} {number}: a cell has {longest:,} characters; the limit is {MAX_CELL_CHARACTERS:,}"
            )
    table = pd.DataFrame(list(rows.values()), columns=columns, index=pd.Index(list(rows), name=unit), dtype=object)
    table.attrs["source"] = str(source)
    return table


def read_table(path: str | Path, columns: Sequence[str] = (), *, encoding: str = "utf-8") -> pd.DataFrame:
    """Return all of a file's columns as text, with "" for an empty cell. Only wholly empty rows are left out.

    Args:
        columns: Names that must exist. They also tell the header from a title above it, and settle the separator.
    """
    path = Path(path)
    kind = table_format(path)
    if kind == "parquet":
        table = _read_parquet(path)
    elif kind == "jsonl":
        table = _read_json_lines(path, read_text(path, encoding))
    else:
        table = _read_delimited(path, read_text(path, encoding), columns)
    for name in columns:
        find_column(table, name)
    return table


def _find_header(lines: list[str], columns: Sequence[str], usual: str) -> tuple[int, str]:
    """Return the line and separator that give the most wanted names and, among those, the most names.

    A header of one name shows no separator, and gets the `usual` one.
    """
    wanted = {column_key(name) for name in columns}
    best, best_score = (0, ","), (0, 0)
    for number, line in enumerate(lines[:MAX_TITLE_LINES]):
        for separator in dict.fromkeys(usual + SEPARATORS):
            names = {column_key(name) for name in next(csv.reader([line], delimiter=separator, skipinitialspace=True))}
            names.discard("")
            # With no wanted name to go by, the first line that splits at all is the header.
            found = len(wanted & names)
            score = (found, len(names) if found or number == best[0] else min(len(names), 2))
            if score[0] > best_score[0] or (score > best_score and (number == best[0] or best_score[1] < 2)):
                best, best_score = (number, separator), score
        if wanted and best_score[0] == len(wanted):
            break
    return best


def _records(path: Path, lines: list[str], start: int, separator: str) -> Iterator[tuple[int, list[str]]]:
    """Yield each record with the number of its first line."""
    tabs = lines[start].count("\t") if separator == "\t" else 0
    if tabs and all(line.count("\t") == tabs for line in lines[start:] if line.strip()):
        # One record a line. Such files are often written with no quoting, so a text may open a quote and not close it.
        for number, line in enumerate(lines[start:], start + 1):
            row = line.split("\t")
            yield number, [m[1].replace('""', '"') if (m := _QUOTED.fullmatch(cell)) else cell for cell in row]
        return
    reader = csv.reader(
        (line + "\n" for line in lines[start:]), delimiter=separator, skipinitialspace=True, strict=True
    )
    number = start + 1
    try:
        for row in reader:
            yield number, row
            number = start + reader.line_num + 1
    except csv.Error as error:
        raise ValueError(
            f"{path}, line {number}: a cell's quotes do not pair up ({error}); quote it and double those inside"
        ) from None


def _read_delimited(path: Path, text: str, columns: Sequence[str]) -> pd.DataFrame:
    csv.field_size_limit(max(csv.field_size_limit(), len(text) + 1))
    lines = text.split("\n")
    start, separator = _find_header(lines, columns, "\t" if table_format(path) == "tsv" else ",")
    records = _records(path, lines, start, separator)
    header = [name.strip() for name in next(records)[1]]
    while header and not header[-1]:
        header.pop()
    if not header:
        raise ValueError(f"{path} has no header row")
    present = {column_key(name) for name in header}
    if not all(column_key(name) in present for name in columns):
        return make_table({start + 1: header}, header, path)  # The missing column is the error to report.
    rows = {}
    for number, row in records:
        if not any(cell.strip() for cell in row):
            continue
        if len(row) < len(header) or any(cell.strip() for cell in row[len(header) :]):
            raise ValueError(
                f"{path}, line {number}: {len(row)} cells, but the header on line {start + 1} has {len(header)}; "
                f"give every row all its cells, and quote a cell that holds {separator!r} or a line break"
            )
        if [cell.strip("\ufeff ") for cell in row[: len(header)]] == header:
            logger.warning("%s, line %d repeats the header and is skipped", path, number)
            continue
        rows[number] = row[: len(header)]
    return make_table(rows, header, path)


def _as_text(value: object) -> str:
    if value is None or value != value:
        return ""
    if isinstance(value, bool | list | dict):
        return json.dumps(value, ensure_ascii=False, default=str)
    # pandas stores whole numbers as floats when one of them is missing.
    return str(int(value)) if isinstance(value, float) and value.is_integer() else str(value)


def _read_json_lines(path: Path, text: str) -> pd.DataFrame:
    records = {}
    for number, line in enumerate(text.split("\n"), 1):
        if not line.strip():
            continue
        try:
            records[number] = json.loads(line)
        except (json.JSONDecodeError, RecursionError) as error:
            raise ValueError(f"{path}, line {number}: expected one JSON object a line ({error})") from None
        if not isinstance(records[number], dict):
            raise ValueError(f"{path}, line {number}: expected one JSON object a line, got {line[:40]!r}")
    names = list(dict.fromkeys(name for record in records.values() for name in record))
    rows = {number: [_as_text(record.get(name)) for name in names] for number, record in records.items() if record}
    for number, row in rows.items():
        if half := _HALF_A_CHARACTER.search("".join(row)):
            raise ValueError(f"{path}, line {number}: {half[0]!r} is half of a character; remove it")
    return make_table(rows, names, path)


def _read_parquet(path: Path) -> pd.DataFrame:
    import pyarrow
    import pyarrow.parquet

    try:
        arrow = pyarrow.parquet.ParquetFile(pyarrow.BufferReader(_read_bytes(path))).read()
    except pyarrow.ArrowException as error:
        raise ValueError(f"{path} is not a Parquet file: {error}") from None
    values = zip(*(column.to_pylist() for column in arrow.columns), strict=True)
    rows = {number: [_as_text(value) for value in row] for number, row in enumerate(values, 1)}
    return make_table({number: row for number, row in rows.items() if any(row)}, arrow.column_names, path, "row")


def _keep_as_text(cell: object) -> object:
    """Put an apostrophe before a cell that a spreadsheet would run as a formula."""
    return f"'{cell}" if isinstance(cell, str) and _FORMULA.match(cell) else cell


def write_table(table: pd.DataFrame, path: str | Path) -> None:
    """Write a table in the format that the name says. The file appears whole or not at all."""
    path = Path(path)
    kind = table_format(path)
    buffer = io.BytesIO()
    if kind == "parquet":
        table.to_parquet(buffer, index=False)
    elif kind == "jsonl":
        table.to_json(buffer, orient="records", lines=True, force_ascii=False)
    else:
        safe = table.map(_keep_as_text).rename(columns=_keep_as_text)
        safe.to_csv(buffer, sep="\t" if kind == "tsv" else ",", index=False)
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.partial")
    partial.write_bytes(gzip.compress(buffer.getvalue()) if path.suffix.lower() == ".gz" else buffer.getvalue())
    partial.replace(path)
