"""Tokenise what a language model learns to write: a text or an answer, its end, and the context before it."""

from collections.abc import Iterator, Sequence
from itertools import takewhile
from typing import Any

import numpy as np

from m2a.data.tokens import head_and_tail, in_parts

IGNORE = -100
Tokens = list[int]
# `input_ids`, and `labels` that have IGNORE for the context.
Example = dict[str, Any]


def special_token(tokenizer: Any, text: str | None) -> int | None:
    """Return the number of `--id-token`. An ordinary token could merge with the text after it."""
    special = {each.content: number for number, each in tokenizer.added_tokens_decoder.items() if each.special}
    if text is not None and text not in special:
        raise ValueError(
            f"--id-token is {text!r}; expected a special token of the backbone, such as {list(special)[:8]}"
        )
    return None if text is None else special[text]


class TextEncoder:
    """Makes examples of at most `max_length` tokens.

    Attributes:
        opening: What the tokenizer itself puts before every text. It may be nothing.
        start: The same, or else a token from which a text's first word can be predicted. Any `id_token` follows it.
        line_break: The tokens of one. What follows them is read as a text's middle, and not as its start.
        shortened: How many examples so far were too long.
    """

    def __init__(self, tokenizer: Any, max_length: int, id_token: int | None = None) -> None:
        if tokenizer.eos_token_id is None:
            raise ValueError("the tokenizer has no end-of-text token (eos_token), so a model could not learn to stop")
        self.tokenizer, self.max_length, self.shortened = tokenizer, max_length, 0
        self.end: int = tokenizer.eos_token_id
        probe = tokenizer("a", return_special_tokens_mask=True)
        self.opening: Tokens = probe["input_ids"][: len(list(takewhile(bool, probe["special_tokens_mask"])))]
        self.start = self.opening or [self.end if tokenizer.bos_token_id is None else tokenizer.bos_token_id]
        self.id_token = id_token
        if id_token is not None:  # As the very first token, it gave a perplexity 2% higher.
            self.start = [*self.start, id_token]
        self.line_break = next(self.tokens(["\n"]))
        if max_length < (shortest := 2 * len(self.start)):
            raise ValueError(f"--max-length {max_length} leaves no room for text; it must be at least {shortest}")

    def tokens(self, texts: Sequence[str]) -> Iterator[Tokens]:
        """Yield each text's own tokens, with none added."""
        for part in in_parts([len(text) for text in texts]):
            yield from self.tokenizer(list(texts[part]), add_special_tokens=False, verbose=False)["input_ids"]

    def continuations(self, texts: Sequence[str]) -> Iterator[Tokens]:
        """Yield the tokens of texts that follow others. SentencePiece would put a space before one that stood alone."""
        skipped = len(self.line_break)
        for text, own in zip(texts, self.tokens([f"\n{text}" for text in texts]), strict=True):
            yield own[skipped:] if own[:skipped] == self.line_break else next(self.tokens([text]))

    def before(self, *, whole: bool) -> Tokens:
        """Return what stands before a whole text, or else before a prompt."""
        return self.start if whole or self.id_token is not None else self.opening

    def after_start(self, texts: Sequence[str]) -> Iterator[Tokens]:
        """Yield the tokens of texts that follow `before`. After an `id_token`, SentencePiece puts no space."""
        if self.id_token is None:
            return self.tokens(texts)
        mark = self.tokenizer.convert_ids_to_tokens(self.id_token)
        return (own[1:] for own in self.tokens([mark + text for text in texts]))

    def prompts(self, texts: Sequence[str]) -> Iterator[Tokens]:
        """Without an `id_token`, they are as the tokenizer gives them to anyone who serves the model."""
        return (self.before(whole=False) + tokens or self.start for tokens in self.after_start(texts))

    def answered(self, context: Tokens, answer: Tokens) -> Example:
        """Return an example with the loss on `answer` and on the end-of-text token after it."""
        answer = answer if answer[-1:] == [self.end] else [*answer, self.end]
        return self.fitted(context + answer, [IGNORE] * len(context) + answer)

    def fitted(self, tokens: Tokens, labels: Tokens) -> Example:
        """Shorten the context to its head and tail, but not below half of the room, and then cut the end off.

        The `id_token` stays. A text that is cut loses its end-of-text token too, or the model would learn to stop in
        mid-sentence.
        """
        kept = list(range(len(tokens)))
        if len(tokens) > self.max_length:
            self.shortened += 1
            first = next(place for place, label in enumerate(labels) if label != IGNORE)
            room = max(self.max_length - (len(tokens) - first), self.max_length // 2)
            own = [place for place in kept[:first] if tokens[place] == self.id_token][:1]
            others = head_and_tail([place for place in kept[:first] if place not in own], room - len(own))
            kept = sorted([*own, *others, *kept[first:]])[: self.max_length]
        return {"input_ids": np.array(tokens, np.int32)[kept], "labels": np.array(labels, np.int32)[kept]}
