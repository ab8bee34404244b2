"""Turn a column of labels into class indices or regression targets."""

import math
import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from decimal import Decimal

import numpy as np
import pandas as pd

from m2a.data.lists import as_items
from m2a.data.tables import cells, place

MAX_CLASSES = 1_000
NO_LABEL = -100
_NUMBER = re.compile(r"[+-]?(\d++([.,]\d*+)?|[.,]\d++)([eE][+-]?\d++)?")
_THOUSANDS_OR_DECIMAL = re.compile(r"[+-]?[1-9]\d{0,2},\d{3}")
# Among numbers these mean "no label". Among words, "none" may well be a class.
_MISSING = frozenset({"na", "n/a", "#n/a", "nan", "null", "none", "\\n", "-", "–", "—", "?"})
_HALF_OPEN = re.compile(r"\([^,]++,[^,\]]++\]|\[[^,]++,[^,)]++\)")
_TOTALS = frozenset({"total", "totals", "grand total", "sum"})


def _number(cell: str) -> float | None:
    cell = cell.replace("−", "-")
    if not _NUMBER.fullmatch(cell):
        return None
    value = float(cell.replace(",", "."))
    return value if math.isfinite(value) else None


def label_key(cell: str) -> str:
    """Return one spelling for `4`, `4.0` and `4,0`, and one for `Good` and `good`."""
    value = _number(cell)
    if value is None:
        return cell.casefold()
    if cell.isdigit():
        return str(int(Decimal(cell)))  # Long codes do not survive a float.
    return str(int(value)) if value.is_integer() else repr(value)


def _listed(names: Iterable[str]) -> list[str]:
    return [name[:60] for name in names]


def _refuse_totals(table: pd.DataFrame, values: list[str]) -> None:
    """Refuse a last row that is called a total, if its label is the sum of the others."""
    if len(values) < 3 or not any(str(cell).strip(" :").casefold() in _TOTALS for cell in table.iloc[-1]):
        return
    *numbers, last = map(_number, values)
    if last and last not in numbers and math.isclose(last, sum(filter(None, numbers)), rel_tol=1e-6):
        raise ValueError(f"{place(table, len(values) - 1)} is a row of totals; remove it")


def _refuse_list(table: pd.DataFrame, values: list[str], cell: str) -> None:
    if as_items(cell) is not None:
        raise ValueError(
            f"{place(table, values.index(cell))}: the label {cell[:60]!r} is a list, and a row takes one label; "
            "give it one, or train a run for each label with a column of yes and no"
        )


def _label_cells(table: pd.DataFrame, column: str, numeric: bool | None = None) -> list[str]:
    values = cells(table, column)
    _refuse_totals(table, values)
    distinct = dict.fromkeys(values)
    for value in distinct:
        if _THOUSANDS_OR_DECIMAL.fullmatch(value):
            raise ValueError(
                f"{place(table, values.index(value))}: the label {value!r} could be {value.replace(',', '')} "
                f"or {value.replace(',', '.')}; write it one of those ways"
            )
    if numeric is None:
        present = [value for value in distinct if value and value.casefold() not in _MISSING]
        numeric = len(present) > 1 and all(_number(value) is not None for value in present)
    return ["" if numeric and value.casefold() in _MISSING else value for value in values]


@dataclass(frozen=True)
class Labels:
    """The classes of a task or, with no names, the mean and spread by which regression targets are standardised."""

    names: tuple[str, ...] = ()
    mean: float = 0.0
    spread: float = 1.0

    @classmethod
    def fit(cls, table: pd.DataFrame, column: str, task: str) -> "Labels":
        if task == "regression":
            targets = cls().encode(table, column)
            targets = targets[~np.isnan(targets)]
            if len(set(targets)) < 2:
                raise ValueError(f"column {column!r} needs at least two different numbers to learn from")
            with np.errstate(all="ignore"):
                mean, spread = float(targets.mean()), float(targets.std())
            if not 0 < spread < math.inf:
                raise ValueError(f"the numbers in column {column!r} are too large or too small to learn; rescale them")
            return cls(mean=mean, spread=spread)
        spellings: dict[str, str] = {}
        values = _label_cells(table, column)
        counts = Counter(filter(None, values))
        if not any(map(_HALF_OPEN.fullmatch, counts)):  # Beside (5,10], as R's cut writes bins, [0,5] is a bin too.
            for cell in counts:
                _refuse_list(table, values, cell)
        for cell, _ in counts.most_common():
            spellings.setdefault(label_key(cell), cell if _number(cell) is None else label_key(cell))
        if len(spellings) > MAX_CLASSES:
            raise ValueError(
                f"column {column!r} has {len(spellings):,} different labels; the limit is {MAX_CLASSES:,} classes "
                "(for a quantity, use --task regression)"
            )
        if len(spellings) < 2:
            raise ValueError(f"column {column!r} needs at least two classes, and has {_listed(spellings.values())}")
        words = [cell for cell in counts if _number(cell) is None]
        strays = [cell for cell in words if counts[cell] == 1 or cell.startswith("#")]  # Such as #DIV/0!
        if strays and len(spellings) - len(words) > len(words):
            raise ValueError(
                f"{place(table, values.index(strays[0]))}: the label {strays[0][:60]!r} stands among numbers; "
                "correct it, or empty the cell"
            )
        order = sorted(spellings, key=lambda key: (_number(key) is None, _number(key) or 0.0, key))
        return cls(names=tuple(spellings[key] for key in order))

    @property
    def values(self) -> np.ndarray | None:
        """The classes as numbers, if all of them are numbers."""
        numbers = [_number(name) for name in self.names]
        return np.array(numbers) if numbers and None not in numbers else None

    def encode(self, table: pd.DataFrame, column: str) -> np.ndarray:
        """Return class indices, NO_LABEL for an empty cell; or standardised targets, NaN for an empty cell."""
        values = _label_cells(table, column, numeric=not self.names or self.values is not None)
        indices = {label_key(name): index for index, name in enumerate(self.names)}
        codes: dict[str, float] = {"": NO_LABEL if self.names else math.nan}
        for cell in dict.fromkeys(filter(None, values)):
            code = indices.get(label_key(cell)) if self.names else _number(cell)
            if code is None:
                _refuse_list(table, values, cell)  # Not before: a saved run may have a list as a class's name.
                expected = f"one of the classes {_listed(self.names[:20])}" if self.names else "a number"
                raise ValueError(f"{place(table, values.index(cell))}: the label {cell[:60]!r} is not {expected}")
            codes[cell] = code if self.names else (code - self.mean) / self.spread
        return np.array([codes[cell] for cell in values], dtype=np.int64 if self.names else np.float64)


def is_labelled(labels: np.ndarray) -> np.ndarray:
    """Return which of the results of `Labels.encode` are labels."""
    return ~np.isnan(labels) if labels.dtype.kind == "f" else labels != NO_LABEL
