"""What a file may cost. Every limit is checked while the file is read, before the memory is taken."""

import sys
from pathlib import Path

MAX_CELL_CHARACTERS = 1_000_000
MAX_LINE_CHARACTERS = 20_000_000
MAX_COLUMNS = 16_384  # As in a spreadsheet.
MAX_IDS_A_CELL = 1_024  # As a model takes for one sample.
MAX_SHEET_ROWS = 1_048_576
# A file may take this many times its size in memory, and any file the floor. A CSV file that is not compressed has
# at least a byte for each cell, so it never gets there.
MAX_EXPANSION = 100
FLOOR_BYTES = 256 * 2**20
CELL_BYTES = 50  # What Python needs for an empty string.


class FileError(ValueError):
    """A fault in a file, with a message that already names it."""


class Allowance:
    """The bytes of memory that one stage of reading a file may still take."""

    def __init__(self, path: Path) -> None:
        self._path = path
        size = path.stat().st_size if path.is_file() else sys.maxsize  # A pipe has no size to compare with.
        self._limit = self.left = max(FLOOR_BYTES, MAX_EXPANSION * size)

    def spend(self, size: int = 0, *, cells: int = 0) -> None:
        self.left -= size + cells * CELL_BYTES
        if self.left < 0:
            raise FileError(
                f"{self._path} expands to more than {self._limit // 2**20:,} MB; the limit is {MAX_EXPANSION} times a "
                f"file's size, and at least {FLOOR_BYTES // 2**20} MB. If the table really is that large, save it as "
                "CSV without compression"
            )


def check_width(columns: int, where: object) -> None:
    if columns > MAX_COLUMNS:
        raise FileError(f"{where} has {columns:,} columns; the limit is {MAX_COLUMNS:,}")
