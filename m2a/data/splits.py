"""Set rows aside for a dev set."""

from collections.abc import Hashable, Sequence
from itertools import compress

import numpy as np

DEV_SHARE = 0.1
MAX_DEV_ROWS = 5_000


def set_aside(texts: Sequence[Hashable], *, seed: int, rows: int | None = None) -> np.ndarray:
    """Return a mask of about `rows` rows (a tenth by default, up to 5,000) that never separates equal texts."""
    if rows is None:
        rows = min(max(1, round(DEV_SHARE * len(texts))), MAX_DEV_ROWS)
    numbers: dict[Hashable, int] = {}
    groups = np.array([numbers.setdefault(text, len(numbers)) for text in texts], dtype=np.int64)
    if len(numbers) < 2:
        raise ValueError("a dev set cannot be set aside from fewer than two different labelled texts; give --dev")
    order = np.random.default_rng(seed).permutation(len(numbers))
    needed = int(np.searchsorted(np.bincount(groups)[order].cumsum(), rows)) + 1
    return np.isin(groups, order[: min(needed, len(numbers) - 1)])


def set_aside_in_each(groups: Sequence[str], texts: Sequence[str], rows: int, *, seed: int) -> np.ndarray:
    """Return a mask of about `rows` rows of each group (at most a quarter of it) with equal texts together."""
    members: dict[str, list[str]] = {}
    for group, text in zip(groups, texts, strict=True):
        members.setdefault(group, []).append(text)
    chosen: set[str] = set()
    for own in members.values():
        chosen.update(compress(own, set_aside(own, seed=seed, rows=min(rows, len(own) // 4))))
    return np.array([text in chosen for text in texts])
