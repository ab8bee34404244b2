"""A table's ids, by name and by number, whether a row has one of each attribute or a list."""

import logging
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from m2a import M2AModel
from m2a.data.lists import USUAL_SEPARATOR, Names, id_lists, warn_of_lists
from m2a.data.respelling import warn_of_respelling
from m2a.data.tables import cells
from m2a.runs.settings import Columns

logger = logging.getLogger(__name__)

_LISTS_AT_ONCE = 1024


def names_in(table: pd.DataFrame, columns: Columns, attribute: str) -> list[Names]:
    """Return each row's ids: none for an empty cell, and several only in a multi-valued column."""
    if attribute in columns.multi_valued:
        return id_lists(table, attribute, columns.list_separator)
    return [(cell,) if cell else () for cell in cells(table, attribute)]


def distinct(names: Iterable[Names]) -> list[str]:
    return sorted({name for own in names for name in own})


def warn_of_undeclared_lists(table: pd.DataFrame, columns: Columns, hide: Sequence[str] = ()) -> None:
    for attribute in columns.attributes:
        if attribute not in (*columns.multi_valued, *hide):
            warn_of_lists(table, attribute)


def encode(model: M2AModel, names: Mapping[str, Sequence[Names]]) -> np.ndarray:
    """Return [rows, attributes], with −1 for no known id.

    With lists, return [rows] of arrays [attributes, slots], so that one long list does not widen every row.
    """
    listed = model.m2a_config.multi_valued
    given = {key: own if key in listed else [row[0] if row else None for row in own] for key, own in names.items()}
    if not listed:
        return model.encode_ids(**given).numpy(force=True)
    ids = np.empty(max(map(len, given.values())), dtype=object)
    for start in range(0, len(ids), _LISTS_AT_ONCE):
        part = model.encode_ids(**{key: own[start : start + _LISTS_AT_ONCE] for key, own in given.items()})
        for index, row in enumerate(part.numpy(force=True), start):
            ids[index] = row[:, : max(1, (row >= 0).any(0).sum())].copy()
    return ids


class Members(NamedTuple):
    """One attribute's pairs of a row and an id's number, in order. A row with no known id has one pair, with −1."""

    rows: np.ndarray
    numbers: np.ndarray

    @property
    def shares(self) -> np.ndarray:
        """Each pair's weight in its row's average."""
        return 1 / np.bincount(self.rows)[self.rows]


def members(ids: np.ndarray) -> list[Members]:
    """Take a result of `encode`, or some of its rows, apart by attribute."""
    if ids.dtype != object:
        return [Members(np.arange(len(ids)), column) for column in ids.T]
    rows = np.repeat(np.arange(len(ids)), [row.shape[1] for row in ids])
    first = np.diff(rows, prepend=-1) > 0
    slots = np.hstack(list(ids))
    return [Members(rows[kept], own[kept]) for own, kept in zip(slots, first | (slots >= 0), strict=True)]


def strangers(model: M2AModel, attribute: str, names: Iterable[Names]) -> list[str]:
    """Return the distinct names that the model does not have."""
    given = distinct(names)
    numbers = model.encode_ids(**{attribute: given}).flatten(1).amax(1).tolist() if given else []
    return [name for name, number in zip(given, numbers, strict=True) if number < 0]


def warn_of_strangers(model: M2AModel, attribute: str, names: Sequence[Names]) -> None:
    """Say what the count of rows with no known id does not: near misses, and ids that are left out of a list."""
    known = model.m2a_config.attributes[attribute]
    if isinstance(known, int) or not (unknown := strangers(model, attribute, names)):
        return
    warn_of_respelling(attribute, unknown, known)
    warn_of_unsplit(model, attribute, unknown)
    lacking = set(unknown)
    if partly := [own for own in names if 0 < len(lacking.intersection(own)) < len(own)]:
        logger.warning(
            "%d rows have an unknown %r, such as %r, beside known ones; only the known ones are used",
            *(len(partly), attribute, min(lacking.intersection(partly[0]))[:60]),
        )


def warn_of_unsplit(model: M2AModel, attribute: str, unknown: Iterable[str]) -> None:
    """Notice a file whose lists have another separator than the run's."""
    for name in unknown if attribute in model.m2a_config.multi_valued else ():
        if mark := USUAL_SEPARATOR.search(name):
            logger.warning(
                "the unknown %r %r may be a list; if so, give --list-separator %r", attribute, name[:60], mark[0]
            )
            return
