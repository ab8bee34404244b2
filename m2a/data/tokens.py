"""Tokenise texts and pairs, keeping the head and the tail of those that are too long."""

from collections.abc import Iterator, Sequence
from typing import Any

# A review's verdict is usually at its end. Sun et al. (2019), "How to Fine-Tune BERT for Text Classification?",
# did best with a quarter of the tokens from the head and the rest from the tail.
HEAD_SHARE = 0.25
_TEXTS_AT_ONCE = 1024
_CHARACTERS_AT_ONCE = 500_000
# A cut changes only the tokens of the word that it splits, and WordPiece takes words of up to 100 characters.
_SPARE_TOKENS = 128
_CHARACTERS_A_TOKEN = 6


def _shortened(tokenizer: Any, text: str, max_length: int) -> str:
    """Return a long text without its middle. Each end has more tokens than will be kept, so those stay the same."""
    enough = max_length + _SPARE_TOKENS
    size = _CHARACTERS_A_TOKEN * enough
    while 4 * size < len(text):  # Below that, trying the ends first would cost more than it saves.
        ends = [text[:size], text[-size:]]
        if min(map(len, tokenizer(ends, add_special_tokens=False, verbose=False)["input_ids"])) >= enough:
            return " ".join(ends)
        size *= 2
    return text


def in_parts(sizes: Sequence[int]) -> Iterator[slice]:
    """Split texts of these sizes into batches. A tokenizer holds over a hundred bytes for each token of a batch."""
    start = total = 0
    for end, size in enumerate(sizes, 1):
        total += size
        if end - start == _TEXTS_AT_ONCE or total >= _CHARACTERS_AT_ONCE or end == len(sizes):
            yield slice(start, end)
            start, total = end, 0


def head_and_tail(positions: list[int], room: int) -> list[int]:
    if len(positions) <= room:
        return positions
    head = int(room * HEAD_SHARE)
    return positions[:head] + positions[len(positions) - (room - head) :]


def _kept_positions(segments: list[int | None], max_length: int) -> list[int]:
    """Choose tokens, given each one's text: 0, 1, or None for a special token. A pair's longer text is cut first."""
    special, first, second = ([i for i, segment in enumerate(segments) if segment == s] for s in (None, 0, 1))
    room = max_length - len(special)
    room_for_first = min(len(first), max(room - len(second), room // 2))
    return sorted(special + head_and_tail(first, room_for_first) + head_and_tail(second, room - room_for_first))


def tokenize(
    tokenizer: Any, texts: Sequence[str], pairs: Sequence[str] | None = None, *, max_length: int
) -> list[dict[str, Any]]:
    """Return for each text its `input_ids` and, where the model takes them, `token_type_ids`, without padding."""
    shortest = tokenizer.num_special_tokens_to_add(pair=pairs is not None) + 2
    if max_length < shortest:
        raise ValueError(f"--max-length {max_length} leaves no room for text; it must be at least {shortest}")
    if pairs is not None and not tokenizer.num_special_tokens_to_add(pair=True):
        # Decoders' tokenisers would run the two texts together.
        pairs = [f"{tokenizer.eos_token}{pair}" for pair in pairs]
    sides = [[_shortened(tokenizer, text, max_length) for text in side] for side in (texts, pairs) if side is not None]
    rows = []
    for part in in_parts([sum(map(len, both)) for both in zip(*sides, strict=True)]):
        batch = tokenizer(*(side[part] for side in sides), return_attention_mask=False, verbose=False)
        for index in range(len(batch["input_ids"])):
            row = {name: values[index] for name, values in batch.items()}
            if len(row["input_ids"]) > max_length:
                kept = _kept_positions(batch.sequence_ids(index), max_length)
                row = {name: [values[position] for position in kept] for name, values in row.items()}
            elif not row["input_ids"]:
                row = {name: [tokenizer.eos_token_id if name == "input_ids" else 0] for name in row}
            rows.append(row)
    return rows
