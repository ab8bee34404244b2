"""Conversations: a cell's `messages`, and the tokens of their answers under any chat template."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import pandas as pd

from m2a.data.lists import as_items
from m2a.data.tables import place, verbatim
from m2a.data.texts import IGNORE, Example, TextEncoder, Tokens

Messages = list[dict[str, Any]]
_EXPECTED = (
    'expected a JSON list such as [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]'
)
_ROLES = ("system", "developer", "user", "assistant", "tool")
_PROBE = "An answer."


@contextmanager
def at_row(table: pd.DataFrame, row: int) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise ValueError(f"{place(table, row)}: {error}") from None


def _messages(cell: str) -> Messages:
    items = as_items(cell) if cell else []
    if items is None or not all(isinstance(item, dict) for item in items):
        raise ValueError(f"{cell[:60]!r} is no conversation; {_EXPECTED}")
    # In Parquet, each message has every key that any has.
    messages = [{key: value for key, value in item.items() if value is not None} for item in items]
    for number, message in enumerate(messages, 1):
        if message.get("role") not in _ROLES:
            raise ValueError(f"message {number} has the role {message.get('role')!r:.60}; expected one of {_ROLES}")
        if message.get("tool_calls"):
            message.setdefault("content", "")
        if not isinstance(message.get("content"), str):
            raise ValueError(f"message {number} has the content {message.get('content')!r:.60}; expected text")
    return messages


def conversations(table: pd.DataFrame, column: str) -> Iterator[Messages]:
    """Yield each row's messages. An empty cell has none."""
    for row, cell in enumerate(verbatim(table, column)):
        with at_row(table, row):
            messages = _messages(cell.strip())
        yield messages


def holds_conversations(table: pd.DataFrame, column: str) -> bool:
    """Tell whether every cell that is filled is a list of messages, be they in our format or in ShareGPT's."""

    def is_one(cell: str) -> bool:
        items = as_items(cell)
        return items is not None and all(isinstance(item, dict) and item.keys() & {"role", "from"} for item in items)

    filled = [cell for cell in map(str.strip, verbatim(table, column)) if cell not in ("", "[]")]
    return bool(filled) and all(map(is_one, filled))


def plain_texts(table: pd.DataFrame, column: str) -> list[str]:
    """Return a column's texts. Conversations are refused, or a model would read and write their JSON."""
    if holds_conversations(table, column):
        raise ValueError(
            f"{table.attrs.get('source', 'the table')}: column {column!r} holds lists of messages, where plain text "
            "is expected; put each whole conversation in one cell, and train with --messages COLUMN"
        )
    return verbatim(table, column)


def answers_in(messages: Messages) -> list[int]:
    """Return the places of the assistant's messages, but for an opening greeting and those with a `weight` of 0."""
    later = enumerate(messages[1:], 1)
    return [number for number, message in later if message["role"] == "assistant" and message.get("weight") != 0]


class ChatEncoder:
    """Finds an answer as what the template adds to the prompt that asks for it, so the template needs no marks.

    Attributes:
        end: The token with which the template ends an answer, or else the end-of-text token.
    """

    def __init__(self, encoder: TextEncoder) -> None:
        self.encoder, self.tokenizer = encoder, encoder.tokenizer
        if not self.tokenizer.chat_template:
            raise ValueError(
                "the backbone's tokenizer has no chat template, so it cannot read messages; give --model a model that "
                "was tuned for chat, or train on --prompt and --completion"
            )
        probe = self._rendered([{"role": "user", "content": "A question."}, {"role": "assistant", "content": _PROBE}])
        added = self.tokenizer.added_tokens_decoder
        if encoder.id_token is not None and added[encoder.id_token].content not in probe.rpartition(_PROBE)[0]:
            raise ValueError(
                "nothing is put before a conversation, so --id-token must be a token that the chat template itself "
                f"writes before an answer; it writes {probe[-200:]!r}"
            )
        after = self._tokens(probe.rpartition(_PROBE)[2])
        marks = (token for token in after if token in added and added[token].special and added[token].content.strip())
        self.end = next((token for token in marks if token != self.tokenizer.unk_token_id), encoder.end)

    def _rendered(self, messages: Messages, *, asking: bool = False) -> str:
        try:
            return str(self.tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=asking))
        except Exception as error:  # A template raises whatever its author, or Jinja, likes.
            raise ValueError(f"the chat template refuses these messages: {error}") from error

    def _tokens(self, text: str) -> Tokens:
        return next(self.encoder.tokens([text]))

    def prompt(self, messages: Messages) -> Tokens:
        return self._tokens(self._rendered(messages, asking=True))

    def examples(self, messages: Messages) -> Iterator[Example]:
        """Yield one example with the loss on all answers, or one for each if the template rewrites earlier turns."""
        tokens: Tokens = []
        labels: Tokens = []
        for number in answers_in(messages):
            asked, whole = self._rendered(messages[:number], asking=True), self._rendered(messages[: number + 1])
            if not whole.startswith(asked):
                raise ValueError(
                    f"the chat template does not write message {number + 1} after the prompt that asks for it, so a "
                    "model would be asked in one way and trained in another; use --prompt and --completion"
                )
            context, own = self._tokens(asked), self._tokens(whole)
            first = len(context)
            # The prompt's last token may have merged with the answer's first, which it cannot in generation.
            answer = own[first:] if own[:first] == context else next(self.encoder.continuations([whole[len(asked) :]]))
            if self.end in answer:  # The model stops there, so it never writes the line break that follows.
                answer = answer[: len(answer) - 1 - answer[::-1].index(self.end)]
            if context[: len(tokens)] != tokens:
                yield self.encoder.fitted(tokens, labels)
                labels = []
            tokens = [*context, *answer, self.end]
            labels += [IGNORE] * (first - len(labels)) + tokens[first:]
        if tokens:
            yield self.encoder.fitted(tokens, labels)
