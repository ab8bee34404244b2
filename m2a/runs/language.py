"""A run of `--task lm`: its rows are texts to write, and its outputs are their losses."""

import logging
from collections.abc import Iterator
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from m2a.data.chats import ChatEncoder, at_row, conversations, plain_texts
from m2a.data.labels import is_labelled
from m2a.data.texts import Example, TextEncoder
from m2a.runs.metrics import text_lead, text_score
from m2a.runs.run import Run
from m2a.training.lm_head import own_head
from m2a.training.objective import Objective
from m2a.training.recipe import M2ARecipe
from m2a.wrapper.config import as_list

logger = logging.getLogger(__name__)


class LanguageRun(Run):
    """`outputs` has two columns: the summed log-loss of the predicted tokens, and their number."""

    @cached_property
    def encoder(self) -> TextEncoder:
        return TextEncoder(self.tokenizer, self.settings.max_length, self.model.m2a_config.id_token)

    @cached_property
    def chat(self) -> ChatEncoder:
        return ChatEncoder(self.encoder)

    @property
    def is_plain(self) -> bool:
        """Tell whether it writes whole texts, which start with `encoder.start`, and not answers."""
        return not self.columns.chat and self.columns.prompt is None

    @property
    def stop_tokens(self) -> list[int]:
        own = [self.chat.end] if self.columns.chat else []
        known = as_list(self.model.backbone.generation_config.eos_token_id)
        return [token for token in dict.fromkeys([*own, self.encoder.end, *known]) if token is not None]

    def _examples(self, table: pd.DataFrame) -> Iterator[list[Example]]:
        columns, encoder = self.columns, self.encoder
        if columns.chat:
            chat = self.chat
            for row, messages in enumerate(conversations(table, columns.text)):
                with at_row(table, row):
                    examples = list(chat.examples(messages))
                yield examples
            return
        texts = plain_texts(table, columns.text)
        if columns.prompt is None:
            yield from ([encoder.answered(encoder.start, own)] for own in encoder.after_start(texts))
            return
        # Apart, because in generation the model gets the prompt's tokens alone.
        prompts = encoder.prompts(plain_texts(table, columns.prompt))
        for prompt, answer in zip(prompts, encoder.continuations(texts), strict=True):
            yield [encoder.answered(prompt, answer)]

    def rows(self, table: pd.DataFrame, ids: np.ndarray, targets: np.ndarray | None = None) -> list[dict[str, Any]]:
        """A conversation may give several. Each has the number of its `row` in the table."""
        before = self.encoder.shortened
        rows = [
            example | {"attribute_ids": ids[row], "row": row}
            for row, examples in enumerate(self._examples(table))
            for example in examples
        ]
        if shortened := self.encoder.shortened - before:
            logger.warning(
                "%s: %d of %d texts have more than the run's --max-length of %d tokens, and the rest is left out",
                *(table.attrs.get("source", "table"), shortened, len(rows), self.settings.max_length),
            )
        return rows

    def _output_function(self) -> Any:
        model, config = self.model, self.model.config
        head = own_head(model.backbone)
        objective = Objective(M2ARecipe(), "lm", config, self.tokenizer, head, bool(self.columns.attributes))
        return lambda batch: objective.text_losses(model, batch, "personal"), 2

    def by_row(self, outputs: np.ndarray, rows: list[dict[str, Any]]) -> np.ndarray:
        owners = [row["row"] for row in rows]
        return np.stack([np.bincount(owners, column) for column in outputs.T], axis=1)

    def score(self, outputs: np.ndarray, targets: np.ndarray) -> dict[str, Any]:
        return text_score(outputs)

    def evaluate(
        self, table: pd.DataFrame, *, hide: tuple[str, ...] = (), by: str | None = None, progress: bool = False
    ) -> dict[str, Any]:
        """Score the texts as asked and, under `ids_hidden`, with every id hidden."""
        usable = table[is_labelled(self.targets(table))]
        if usable.empty:
            raise ValueError(f"column {self.columns.text!r} has no text or answer, so there is nothing to score")
        ids, unknown = self.read_ids(usable, hide)
        rows, attributes = self.rows(usable, ids), self.columns.attributes
        own = hidden = self.by_row(self.outputs(rows, progress=progress), rows)
        if set(attributes) - set(hide):
            hidden = self.by_row(self.outputs(self.with_ids_hidden(rows), progress=progress), rows)

        def scores(chosen: Any) -> dict[str, Any]:
            rival = text_score(hidden[chosen]) | text_lead(own[chosen], hidden[chosen])
            return text_score(own[chosen]) | {"ids_hidden": rival if attributes else None}

        result = scores(slice(None)) | {"unlabelled_rows": len(table) - len(usable), "unknown_ids": unknown}
        if by is not None:
            result["by"] = {name: scores(chosen) for name, chosen in self._groups(usable, by)}
        return result
