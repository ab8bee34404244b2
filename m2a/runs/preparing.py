"""From a table to the rows that train, the rows that judge, and the model's settings."""

import logging
from collections.abc import Sequence

import numpy as np
import pandas as pd

from m2a import M2AConfig
from m2a.data.chats import answers_in, conversations
from m2a.data.labels import NO_LABEL, Labels, is_labelled
from m2a.data.lists import check_separator, id_lists
from m2a.data.splits import BY_ROW, common_note, row_groups, set_aside, set_aside_whole, split_column, texts_of
from m2a.data.tables import cells, column_key, place, verbatim
from m2a.runs.ids import distinct, names_in, warn_of_undeclared_lists
from m2a.runs.settings import Columns, Settings

logger = logging.getLogger(__name__)


def model_config(
    names: dict[str, list[str]], settings: Settings, multi_valued: Sequence[str] = (), id_token: int | None = None
) -> M2AConfig:
    """`id_token` is the number of the token that the settings name."""
    for attribute, ids in names.items():
        if not ids:
            raise ValueError(f"column {attribute!r} is empty in every training row")
    return M2AConfig(
        attributes=names,
        rank=settings.rank,
        storage=settings.storage,
        id_dim=settings.id_dim,
        kron_side=settings.kron_side,
        fine_kind=settings.fine_kind,
        fine_rank=settings.fine_rank,
        multi_valued=multi_valued,
        coarse="lora" if settings.coarse == "none" else settings.coarse,
        coarse_targets=[] if settings.coarse == "none" else settings.coarse_targets or None,
        fine_targets=(settings.fine_targets or None) if settings.fine else [],
        without_attributes=list(settings.without_attribute),
        coarse_scale=settings.coarse_scale,
        fine_scale=settings.fine_scale,
        dropout=settings.dropout,
        hide_rate=settings.recipe.hide_rate or 0.0,
        logit_bias=settings.logit_bias and bool(names),
        logit_factors=settings.logit_factors if settings.joins(names) else 0,
        id_token=id_token,
        train_backbone=settings.train_backbone,
    )


def select_columns(table: pd.DataFrame, columns: Columns) -> pd.DataFrame:
    """Return the run's columns alone, under the run's names for them."""
    read = cells if columns.label else verbatim
    selected = pd.DataFrame({name: read(table, name) for name in columns.all}, index=table.index, dtype=object)
    selected.attrs = table.attrs
    return selected


def targets_of(table: pd.DataFrame, columns: Columns, labels: Labels) -> np.ndarray:
    """Return the encoded labels. For a language model, a row counts as labelled if it has something to write."""
    if columns.label:
        return labels.encode(table, columns.label)
    written = map(answers_in, conversations(table, columns.text)) if columns.chat else cells(table, columns.text)
    return np.array([0 if own else NO_LABEL for own in written], dtype=np.int64)


def check_texts(table: pd.DataFrame, columns: Columns, labels: Labels) -> None:
    """Refuse an empty text column, and a row of totals, which would become a class or a huge target."""
    has_text = np.array([text != "" for text in cells(table, columns.text)])
    targets = targets_of(table, columns, labels)
    usual = targets[has_text & is_labelled(targets)]
    if not len(usual):
        fault = "has no message of the assistant's in any" if columns.chat else "is empty in every"
        raise ValueError(f"column {columns.text!r} {fault} {'labelled ' if columns.label else ''}row")
    odd = np.flatnonzero(is_labelled(targets) & ((targets < usual.min()) | (targets > usual.max())))
    if len(odd):
        raise ValueError(
            f"{place(table, odd[0])} has no text, and a label beyond those of all rows with one; "
            "if it is a row of totals, remove it"
        )


def check_ids(train: pd.DataFrame, others: Sequence[pd.DataFrame], columns: Columns) -> None:
    """Refuse lists that cannot be read, before a model loads and while each table still knows its file."""
    warn_of_undeclared_lists(train, columns)
    for name in columns.multi_valued:
        check_separator(train, name, columns.list_separator)
        for table in others:
            id_lists(table, name, columns.list_separator)


def _dev_mask(table: pd.DataFrame, columns: Columns, seed: int, by: str | None) -> np.ndarray:
    if by is not None:
        groups = row_groups(table, columns.texts, by)
        if not groups.any():
            raise ValueError(f"--split-by {by} needs two or more different values among the labelled rows")
        return set_aside_whole(groups, seed=seed)
    texts = texts_of(table, columns.texts)
    if note := common_note(texts):
        logger.warning("%s", note)
    return set_aside(texts, seed=seed)


def _warn_of_unknown_ids(train: pd.DataFrame, dev: pd.DataFrame, columns: Columns, attributes: list[str]) -> None:
    for name in attributes:
        known, named = set(distinct(names_in(train, columns, name))), list(filter(None, names_in(dev, columns, name)))
        unknown = sum(map(known.isdisjoint, named))
        if 2 * unknown > len(named):
            logger.warning(
                "in %d of %d dev rows the %r is not among the training rows, so the dev scores will be those of new "
                "ids; if you will predict for known ones, use --split-by row",
                *(unknown, len(dev), name),
            )


def split_rows(
    train: pd.DataFrame, dev: pd.DataFrame | None, columns: Columns, labels: Labels, seed: int, by: str | None = None
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Return the run's columns of the training rows and of the labelled dev rows, setting some aside if need be.

    Args:
        by: What is held out whole: "row", a column of `train`, or by default a text.
    """
    if dev is None:
        by = split_column(train, columns.texts, columns.label, by)
        labelled = is_labelled(targets_of(train, columns, labels))
        aside: np.ndarray = np.zeros(len(train), dtype=bool)
        aside[labelled] = _dev_mask(train[labelled], columns, seed, by)
        train = select_columns(train, columns)
        if by != BY_ROW:
            others = [name for name in columns.attributes if by is None or column_key(name) != column_key(by)]
            _warn_of_unknown_ids(train[labelled & ~aside], train[aside], columns, others)
        return train[~aside], train[aside]
    if by is not None:
        raise ValueError("--split-by says how to set a dev set aside, and --dev gives one: leave one of them out")
    labelled = is_labelled(targets_of(dev, columns, labels))
    wanted = "label" if columns.label else "answer" if columns.chat else "text"
    if not labelled.any():
        raise ValueError(f"the dev set has no {wanted}s in column {columns.label or columns.text!r}")
    if not labelled.all():
        logger.warning("%d dev rows have no %s, and are not scored", (~labelled).sum(), wanted)
    return select_columns(train, columns), select_columns(dev, columns)[labelled]
