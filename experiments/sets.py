"""The data sets on which per-id adapters meet their rivals, and the rows of each."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd

from m2a.data.tables import read_table

PARTS = ("train", "dev", "test")
Tables = dict[str, pd.DataFrame]


def every_third_author(tables: Tables) -> Tables:
    kept = sorted(set(tables["train"]["author"]))[::3]
    return {part: table[table["author"].isin(kept)] for part, table in tables.items()}


def last_statements(tables: Tables) -> Tables:
    """Statements are numbered by conversation, so the last ones have much the same voters."""
    kept = sorted(set(tables["train"]["statement"]))[-100:]
    return {part: table[table["statement"].isin(kept)] for part, table in tables.items()}


def split_by_statement(tables: Tables) -> Tables:
    """Pool the votes, and give dev and test a fifth of the texts each: with fewer, a few texts decide the score."""
    votes = pd.concat(tables.values(), ignore_index=True)
    texts, owners = np.unique(votes["text"].str.casefold(), return_inverse=True)
    fifth = (np.random.default_rng(0).permutation(len(texts)) % 5)[owners]
    return {"train": votes[fifth > 1], "dev": votes[fifth == 0], "test": votes[fifth == 1]}


@dataclass(frozen=True)
class DataSet:
    """Without a `label` it is for a language model.

    Args:
        for_tuning: it has no test rows
        new_texts: each text has many rows, and all of them are in one part
    """

    folder: str
    attributes: tuple[str, ...]
    label: str | None = None
    choose: Callable[[Tables], Tables] = dict
    for_tuning: bool = False
    new_texts: bool = False

    def read(self, data: Path) -> Tables:
        tables = self.choose({part: read_table(data / self.folder / f"{part}.csv", self.attributes) for part in PARTS})
        return {part: table for part, table in tables.items() if part != "test" or not self.for_tuning}


_VOTES = ("voter", "statement")
SETS = {
    "commits-tuning": DataSet("commits", ("author",), None, every_third_author, for_tuning=True),
    "commits": DataSet("commits", ("author",)),
    "sotu": DataSet("sotu", ("author",), None, every_third_author),
    "votes-tuning": DataSet("polis-nz", _VOTES, "vote", last_statements, for_tuning=True),
    "all-votes-tuning": DataSet("polis-nz", _VOTES, "vote", for_tuning=True),
    "votes": DataSet("polis-nz", _VOTES, "vote"),
    "new-statements-tuning": DataSet("polis-nz", _VOTES, "vote", split_by_statement, for_tuning=True),
    "new-statements": DataSet("polis-nz", _VOTES, "vote", split_by_statement, new_texts=True),
    "critics-tuning": DataSet("critics", ("critic", "movie"), "stars", for_tuning=True),
}
