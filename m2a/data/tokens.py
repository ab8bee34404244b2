"""Tokenise texts and pairs, keeping the head and the tail of those that are too long."""

from collections.abc import Sequence
from typing import Any

# A review's verdict is usually at its end. Sun et al. (2019), "How to Fine-Tune BERT for Text Classification?",
# did best with a quarter of the tokens from the head and the rest from the tail.
HEAD_SHARE = 0.25
_TEXTS_AT_ONCE = 1024


def _head_and_tail(positions: list[int], room: int) -> list[int]:
    if len(positions) <= room:
        return positions
    head = int(room * HEAD_SHARE)
    return positions[:head] + positions[len(positions) - (room - head) :]


def _kept_positions(segments: list[int | None], max_length: int) -> list[int]:
    """Choose tokens, given each one's text: 0, 1, or None for a special token. A pair's longer text is cut first."""
    special, first, second = ([i for i, segment in enumerate(segments) if segment == s] for s in (None, 0, 1))
    room = max_length - len(special)
    room_for_first = min(len(first), max(room - len(second), room // 2))
    return sorted(special + _head_and_tail(first, room_for_first) + _head_and_tail(second, room - room_for_first))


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
    rows = []
    for start in range(0, len(texts), _TEXTS_AT_ONCE):
        part = slice(start, start + _TEXTS_AT_ONCE)
        batch = tokenizer(
            list(texts[part]), None if pairs is None else list(pairs[part]), return_attention_mask=False, verbose=False
        )
        for index in range(len(batch["input_ids"])):
            row = {name: values[index] for name, values in batch.items()}
            if len(row["input_ids"]) > max_length:
                kept = _kept_positions(batch.sequence_ids(index), max_length)
                row = {name: [values[position] for position in kept] for name, values in row.items()}
            elif not row["input_ids"]:
                row = {name: [tokenizer.eos_token_id if name == "input_ids" else 0] for name in row}
            rows.append(row)
    return rows
