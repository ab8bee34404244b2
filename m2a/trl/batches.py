"""Carry ids through TRL's packing, and into the batches that its collators make."""

import json
import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any

import torch
from torch import Tensor

from m2a.training.collator import Row, ids_of
from m2a.trl.compat import trl
from m2a.wrapper.model import M2AModel

logger = logging.getLogger("m2a")

_ROWS_TRIED = 1000
# A packed row's column. It has, for each sample, the JSON of that sample's id columns.
PACKED = "packed_ids"


def id_columns(model: M2AModel, row: Row) -> list[str]:
    """Return the columns from which a row's ids are read."""
    for name in (PACKED, "attribute_ids"):
        if name in row:
            return [name]
    attributes = list(model.m2a_config.attributes)
    if missing := [name for name in attributes if name not in row]:
        raise ValueError(
            f"the data has no column {missing[0]!r} and no 'attribute_ids'; it has {list(row)}. "
            "Give it a column for each of the model's attributes, with None for an unknown id"
        )
    return attributes


def check_ids(model: M2AModel, dataset: Any) -> None:
    """Refuse data with no ids, and warn of a column in which the model knows none: its adapters would not train."""
    columns = id_columns(model, next(iter(dataset)))
    for name in (name for name in columns if name in model.m2a_config.attributes):
        stranger = None
        for row in islice(dataset, _ROWS_TRIED):
            own = _plain(row, [name])[name]
            if (model.encode_ids(**{name: [own]}) >= 0).any():
                break
            stranger = stranger if own in (None, []) else own
        else:
            if stranger is not None:
                logger.warning(
                    "The model knows no id in the first rows of column %r, such as %r, so they get no adapter of their "
                    "own. The column needs the names in the model's attributes, and not the numbers of a ClassLabel",
                    *(name, stranger),
                )


def pack(dataset: Any, columns: list[str], args: Any) -> Any:
    """Pack tokenised rows as TRL does, which takes only columns that have a value for each token."""
    options = {"num_proc": args.dataset_num_proc} if hasattr(dataset, "__len__") else {}
    dataset = dataset.map(_mark_starts, fn_kwargs={"columns": columns, "most": args.max_length}, **options)
    dataset = dataset.select_columns(["input_ids", "labels", PACKED])
    dataset = dataset.shuffle(seed=args.seed) if args.shuffle_dataset else dataset
    dataset = trl.pack_dataset(dataset, args.max_length, args.packing_strategy, options).map(_keep_marks, **options)
    return dataset.shuffle(seed=args.seed) if args.shuffle_dataset else dataset


def _mark_starts(row: Row, columns: list[str], most: int) -> dict[str, list[str]]:
    """A sample that is split is cut after every `most` tokens, so each piece starts with a mark."""
    ids = json.dumps(_plain(row, columns), default=str)
    return {PACKED: ["" if place % most else ids for place in range(len(row["input_ids"]))]}


def _keep_marks(row: Row) -> dict[str, list[str]]:
    return {PACKED: [mark for mark in row[PACKED] if mark]}


def _plain(row: Row, columns: list[str]) -> dict[str, Any]:
    """A data set may be formatted to give tensors."""
    return {name: row[name].tolist() if hasattr(row[name], "tolist") else row[name] for name in columns}


@dataclass(frozen=True)
class WithIds:
    """Adds `attribute_ids` to a collator's batches, unless they have them.

    Args:
        pairs: a batch has its rows' chosen answers, and then their rejected ones
    """

    collator: Callable[[Any], Any]
    model: M2AModel
    pairs: bool

    def __call__(self, rows: Sequence[Row]) -> Mapping[str, Any]:
        batch = self.collator(rows)
        if "attribute_ids" in batch:
            return batch
        samples = [self._samples(row) for row in rows]
        ids = ids_of(self.model, [sample for own in samples for sample in own])
        if self.pairs:
            ids = torch.cat([ids, ids])
        elif "cu_seq_lens_q" in batch and "input_ids" in rows[0]:
            ids = _by_segment(ids.split(list(map(len, samples))), rows, batch["input_ids"])
        return {**batch, "attribute_ids": ids}

    def _samples(self, row: Row) -> list[Row]:
        """A row that the user has packed has one set of ids for all its samples."""
        if PACKED in row:
            return list(map(json.loads, row[PACKED]))
        return [_plain(row, id_columns(self.model, row))] * len(row.get("seq_lengths", [None]))


def _by_segment(ids: Sequence[Tensor], rows: Sequence[Row], input_ids: Tensor) -> Tensor:
    """Return the ids of a packed batch's segments, from each row's. Padding is a segment too, and belongs to nobody."""
    parts, used, (height, width) = [], 0, input_ids.shape
    for number, (own, row) in enumerate(zip(ids, rows, strict=True), 1):
        used += len(row["input_ids"])
        parts += [own] if len(row["input_ids"]) else []
        if height == len(rows) or number == len(rows):  # Or else the rows are flattened into one.
            parts += [torch.full_like(own[:1], -1)] if used < width else []
            used = 0
    return torch.cat(parts)
