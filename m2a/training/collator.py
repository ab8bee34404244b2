"""Turn a data set's rows into padded batches that carry their ids."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from m2a.data.texts import TextEncoder
from m2a.data.tokens import tokenize
from m2a.training.lm_head import is_causal
from m2a.training.objective import IGNORE, task_of
from m2a.wrapper.config import as_list

if TYPE_CHECKING:
    from m2a import M2AModel

Row = Mapping[str, Any]


def _pad(sequences: Sequence[Any], value: int) -> Tensor:
    padded = np.full((len(sequences), max(map(len, sequences))), value, dtype=np.int64)
    for row, sequence in zip(padded, sequences, strict=True):
        row[: len(sequence)] = np.asarray(sequence)
    return torch.from_numpy(padded)


def _pad_lists(rows: Sequence[Any]) -> Tensor:
    """Return [rows, attributes, slots], from rows that have a number or a list of numbers for each attribute."""
    lists = [[as_list(own) for own in as_list(row)] for row in rows]
    slots = max(1, *(len(own) for row in lists for own in row))
    return torch.tensor([[own + [-1] * (slots - len(own)) for own in row] for row in lists])


def ids_of(model: "M2AModel", rows: Sequence[Row]) -> Tensor:
    """Return `attribute_ids`, from the column of that name or else from a column for each attribute."""
    if "attribute_ids" in rows[0]:
        given = [row["attribute_ids"] for row in rows]
        return _pad_lists(given) if model.m2a_config.multi_valued else torch.as_tensor(np.array(given))
    attributes = list(model.m2a_config.attributes)
    if missing := [name for name in attributes if name not in rows[0]]:
        raise ValueError(
            f"the rows have no column {missing[0]!r} and no 'attribute_ids'; they have {list(rows[0])} "
            "(the stock Trainer drops columns unless remove_unused_columns=False)"
        )
    return model.encode_ids(**{name: [row[name] for row in rows] for name in attributes})


class M2ACollator:
    """Pads rows on the right, and adds `attribute_ids`.

    A row has
    - `input_ids` (with `token_type_ids`, if any), or `text` (with `text_pair`, if any);
    - a column for each of the model's attributes, or `attribute_ids`. A multi-valued one may have a list;
    - `labels` or `label`: a class index or a number, None if unlabelled. A language model needs none.

    Args:
        max_length: A longer `text` keeps its head and its tail. `input_ids` are taken as they are.
        end_of_text: For a causal language model, which otherwise never learns to stop: end each `text` with the
            tokenizer's end-of-text token, and add `labels`. A longer text then keeps its head, and gets no end.
            Unlike `m2a train`, it adds no start token where the tokenizer adds none. With the model's `id_token`, it
            puts a start token and that one before each text.
    """

    def __init__(self, tokenizer: Any, model: "M2AModel", *, max_length: int = 512, end_of_text: bool = False) -> None:
        self.tokenizer = tokenizer
        self._model = model
        self._task = task_of(model.backbone)
        self._max_length = min(max_length, tokenizer.model_max_length)
        # A decoder finds a row's last token by the padding id in its config.
        candidates = (getattr(model.config, "pad_token_id", None), tokenizer.pad_token_id, tokenizer.eos_token_id)
        self._padding = next((token for token in candidates if token is not None), 0)
        if self._task != "lm":
            model.config.pad_token_id = self._padding
        if end_of_text and not (self._task == "lm" and is_causal(model.config)):
            raise ValueError(
                f"end_of_text is for causal language models, and this is a {type(model.backbone).__name__}"
            )
        self._encoder = TextEncoder(tokenizer, self._max_length, model.m2a_config.id_token) if end_of_text else None

    def _ended(self, rows: Sequence[Row], encoder: TextEncoder) -> list[Row]:
        if others := [name for name in ("input_ids", "labels", "text_pair") if name in rows[0]]:
            raise ValueError(f"end_of_text makes tokens and labels from 'text' alone, and the rows have {others[0]!r}")
        texts = encoder.after_start([row["text"] or "" for row in rows])
        return [
            {**row, **encoder.answered(encoder.before(whole=False), own)} for row, own in zip(rows, texts, strict=True)
        ]

    def _ids(self, rows: Sequence[Row]) -> Tensor:
        return ids_of(self._model, rows)

    def _labels(self, values: list[Any]) -> Tensor:
        if self._task == "lm":
            return _pad(values, IGNORE)
        for value in values:
            if isinstance(value, list | tuple | set) or math.prod(getattr(value, "shape", ())) != 1:
                raise ValueError(f"the label {value!r:.80} is a list, and a row takes one label")
        if self._task == "regression":
            return torch.tensor([math.nan if value is None else float(value) for value in values])
        classes: Any = self._model.config.num_labels
        for value in values:
            if isinstance(value, str) or not (value is None or value == IGNORE or value in range(classes)):
                raise ValueError(f"the label {value!r} is not a class index from 0 to {classes - 1}, or None")
        return torch.tensor([IGNORE if value is None else int(value) for value in values])

    def __call__(self, rows: Sequence[Row]) -> dict[str, Tensor]:
        if "input_ids" not in rows[0] and "text" not in rows[0]:
            raise ValueError(f"the rows have neither 'input_ids' nor 'text'; they have {list(rows[0])}")
        if self._encoder is not None:
            rows = self._ended(rows, self._encoder)
        tokens: Sequence[Row] = rows
        if "input_ids" not in rows[0]:
            pairs = [row["text_pair"] or "" for row in rows] if "text_pair" in rows[0] else None
            tokens = tokenize(self.tokenizer, [row["text"] or "" for row in rows], pairs, max_length=self._max_length)
        batch = {
            "input_ids": _pad([row["input_ids"] for row in tokens], self._padding),
            "attention_mask": _pad([row.get("attention_mask", [1] * len(row["input_ids"])) for row in tokens], 0),
        }
        if "token_type_ids" in tokens[0]:
            batch["token_type_ids"] = _pad([row["token_type_ids"] for row in tokens], 0)
        if self._model.m2a_config.attributes:
            batch["attribute_ids"] = self._ids(rows)
        for name in ("labels",) if self._task == "lm" else ("label", "labels"):
            if any(name in row for row in rows):
                batch["labels"] = self._labels([row.get(name) for row in rows])
        return batch


class SimilarLengths(torch.utils.data.Sampler[int]):
    """Shuffles rows so that each optimiser step gets similar lengths, in an order fixed by the seed and the epoch.

    The stock length-grouped sampler draws from the global generator, so a resumed run would see another order.
    """

    STEPS_SORTED_TOGETHER = 50

    def __init__(self, lengths: Sequence[int], rows_a_step: int, seed: int, epoch: Callable[[], int]) -> None:
        self.lengths, self.rows_a_step, self.seed, self.epoch = np.array(lengths), rows_a_step, seed, epoch

    def __len__(self) -> int:
        return len(self.lengths)

    def __iter__(self) -> Iterator[int]:
        rng = np.random.default_rng([self.seed, self.epoch()])
        order = rng.permutation(len(self))
        whole = len(order) - len(order) % self.rows_a_step
        pool = np.arange(whole) // (self.rows_a_step * self.STEPS_SORTED_TOGETHER)
        steps = order[np.lexsort((self.lengths[order[:whole]], pool))].reshape(-1, self.rows_a_step)
        yield from rng.permutation(steps).ravel().tolist() + order[whole:].tolist()
