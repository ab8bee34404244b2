"""Have a language model's run write a text for each row of a table."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from tqdm.auto import tqdm
from transformers import GenerationConfig

from m2a.data.chats import at_row, conversations, holds_conversations, plain_texts
from m2a.data.headers import column_key
from m2a.data.tables import place, verbatim
from m2a.data.texts import Tokens
from m2a.runs.backbone import longest_input
from m2a.runs.language import LanguageRun
from m2a.runs.settings import Decoding
from m2a.training.collator import M2ACollator

PROMPT = "prompt"


class Generated(NamedTuple):
    """`unfinished` counts the texts that ran out of room before they ended."""

    texts: list[str]
    unfinished: int
    unknown_ids: dict[str, int]


def prompt_columns(run: LanguageRun) -> list[str]:
    """Return the columns in which a run looks for its prompts, in order."""
    columns = run.columns
    return [PROMPT, columns.text] if run.is_plain else [columns.prompt or columns.text, PROMPT]


def _chat_prompts(run: LanguageRun, table: pd.DataFrame, column: str) -> Iterator[Tokens]:
    chats = (
        conversations(table, column)
        if column_key(column) == column_key(run.columns.text) or holds_conversations(table, column)
        else ([{"role": "user", "content": cell}] if cell.strip() else [] for cell in verbatim(table, column))
    )
    for row, messages in enumerate(chats):
        with at_row(table, row):
            if messages and messages[-1]["role"] == "assistant":
                messages = messages[:-1]
            if not messages:
                raise ValueError(f"column {column!r} has no message to answer")
            prompt = run.chat.prompt(messages)
        yield prompt


def _prompts(run: LanguageRun, table: pd.DataFrame, column: str | None) -> list[Tokens]:
    if column is not None and run.columns.chat:
        return list(_chat_prompts(run, table, column))
    texts, encoder = [""] * len(table) if column is None else plain_texts(table, column), run.encoder
    return [encoder.start + own for own in encoder.after_start(texts)] if run.is_plain else list(encoder.prompts(texts))


@contextmanager
def _decoding(run: LanguageRun, decoding: Decoding) -> Iterator[None]:
    """Replace the backbone's own settings. A penalty on repeats, for one, would count a batch's padding."""
    backbone, stops = run.model.backbone, run.stop_tokens
    sampling: dict[str, Any] = {"do_sample": True, "temperature": decoding.temperature, "top_p": decoding.top_p}
    settings = sampling | {"top_k": 0} if decoding.temperature else {}
    own, backbone.generation_config = (
        backbone.generation_config,
        GenerationConfig(eos_token_id=stops, pad_token_id=stops[0], **settings),
    )
    try:
        yield
    finally:
        backbone.generation_config = own


def _batches(prompts: list[Tokens], rooms: np.ndarray, size: int) -> Iterator[np.ndarray]:
    """Yield rows of similar length and equal room, so that no text is cut short by its neighbour's prompt."""
    order = np.argsort([-len(prompt) for prompt in prompts], kind="stable")
    for room in np.unique(rooms):
        alike = order[rooms[order] == room]
        yield from np.split(alike, range(size, len(alike), size))


def _text(run: LanguageRun, prompt: Tokens, new: Tokens) -> str:
    def decoded(tokens: Tokens) -> str:
        return str(run.tokenizer.decode(tokens, skip_special_tokens=True, clean_up_tokenization_spaces=False))

    # Some tokenizers drop the space before a first word, which a continuation needs.
    before = prompt if run.is_plain else [] if run.columns.chat else run.encoder.line_break
    return decoded(before + new).removeprefix(decoded(before))


def generate(
    run: LanguageRun,
    table: pd.DataFrame,
    column: str | None,
    decoding: Decoding,
    *,
    hide: tuple[str, ...] = (),
    progress: bool = False,
) -> Generated:
    """Continue or answer each prompt in `column`, with its row's ids. With no column, write whole texts."""
    prompts, limit = _prompts(run, table, column), longest_input(run.model.backbone, run.tokenizer)
    rooms = np.array([min(decoding.max_new_tokens, limit - len(prompt)) for prompt in prompts])
    if rooms[row := int(rooms.argmin())] < 1:
        raise ValueError(
            f"{place(table, row)}: the prompt has {len(prompts[row])} tokens, and the backbone takes {limit} with "
            "the answer; shorten it"
        )
    torch.manual_seed(decoding.seed)
    ids, unknown = run.read_ids(table, hide)
    run.check_finite()  # A token would be chosen even from NaNs.
    collate, device = M2ACollator(run.tokenizer, run.model), run.model.backbone.device
    texts, unfinished, stops = [""] * len(table), 0, set(run.stop_tokens)
    bar = tqdm(total=len(table), unit="row", leave=False, disable=None if progress else True)
    with bar, run.inferring(), _decoding(run, decoding):
        for chosen in _batches(prompts, rooms, decoding.batch_size):
            # The collator pads on the right, and generation needs the padding on the left.
            batch = collate([{"input_ids": prompts[row][::-1], "attribute_ids": ids[row]} for row in chosen])
            batch |= {name: batch[name].flip(1) for name in ("input_ids", "attention_mask")}
            inputs: dict[str, Any] = {name: value.to(device) for name, value in batch.items()}
            output = run.model.generate(**inputs, max_new_tokens=int(rooms[chosen[0]]))
            for row, new in zip(chosen, output[:, batch["input_ids"].shape[1] :].tolist(), strict=True):
                end = next((index for index, token in enumerate(new) if token in stops), None)
                texts[row] = _text(run, prompts[row], new[:end])
                unfinished += end is None
            bar.update(len(chosen))
    return Generated(texts, unfinished, unknown)
