"""The loss covers what the model must write, and nothing else, whatever the template."""

import json

import pandas as pd
import pytest
from support.tiny_runs import spelling_tokenizer
from tokenizers import Tokenizer, decoders, models, processors
from transformers import PreTrainedTokenizerFast

from m2a.data.chats import ChatEncoder, conversations, plain_texts
from m2a.data.tables import from_frame
from m2a.data.texts import IGNORE, TextEncoder

ASK = "{% if add_generation_prompt %}a:{% endif %}"
TURNS = "{% for m in messages %}{{ m.role[0] }}:{{ m.content }}<end>\n{% endfor %}" + ASK
THINKING = TURNS.replace("{{ m.content }}", "{% if loop.last and m.role[0] == 'a' %}hm.{% endif %}{{ m.content }}")
CHAT = [
    {"role": role, "content": content}
    for role, content in zip(("system", "user", "assistant", "user", "assistant"), "vwxyz", strict=True)
]


def encoder(template=None, *, max_length=99, merges=(), adds=None):
    """A token for each character."""
    words = ["<s>", "</s>", "<end>", *map(chr, range(10, 127)), *map("".join, merges)]
    core = Tokenizer(models.BPE({word: index for index, word in enumerate(words)}, list(merges)))
    core.decoder = decoders.Fuse()
    if adds:
        core.post_processor = processors.TemplateProcessing(single=adds, special_tokens=[("<s>", 0), ("</s>", 1)])
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=core, eos_token="</s>", extra_special_tokens=["<end>"], chat_template=template
    )
    return TextEncoder(tokenizer, max_length)


def shown(own, example):
    """Return the text, with the learned parts in brackets."""
    pairs = list(zip(example["input_ids"].tolist(), example["labels"].tolist(), strict=True))
    assert all(label in (token, IGNORE) for token, label in pairs)
    words = (
        own.tokenizer.decode(token) if label == IGNORE else f"[{own.tokenizer.decode(token)}]" for token, label in pairs
    )
    return "".join(words).replace("][", "")


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        (TURNS, ["s:v<end>\nu:w<end>\na:[x<end>]\nu:y<end>\na:[z<end>]"]),
        (THINKING, ["s:v<end>\nu:w<end>\na:[hm.x<end>]", "s:v<end>\nu:w<end>\na:x<end>\nu:y<end>\na:[hm.z<end>]"]),
        (TURNS.replace("<end>\n", ";"), ["s:v;u:w;a:[x;</s>]", "s:v;u:w;a:x;u:y;a:[z;</s>]"]),
    ],
    ids=["usual", "rewrites earlier turns", "has no end of turn"],
)
def test_answers_and_their_ends_are_learned(template, expected):
    own = encoder(template, adds="<s> $A")
    assert [shown(own, example) for example in ChatEncoder(own).examples(CHAT)] == expected


def test_an_answer_follows_the_very_tokens_that_generation_gives():
    chat = ChatEncoder(encoder(TURNS, merges=[(":", "x")]))
    (example,) = chat.examples(CHAT[:3])
    assert example["input_ids"][example["labels"] == IGNORE].tolist() == chat.prompt(CHAT[:2])
    assert shown(chat, example).endswith("a:[x<end>]")


@pytest.mark.parametrize(
    ("template", "message"),
    [
        (None, "has no chat template"),
        (TURNS.replace(ASK, ASK.replace("a:", "a:hm")), "asked in one way and trained in another"),
        ("{% if messages[0].role == 'system' %}{{ raise_exception('no system') }}{% endif %}" + TURNS, "no system"),
    ],
)
def test_a_template_that_cannot_serve_is_refused(template, message):
    with pytest.raises(ValueError, match=message):
        list(ChatEncoder(encoder(template)).examples(CHAT))


@pytest.mark.parametrize(
    ("cell", "message"),
    [
        ("hello", "is no conversation"),
        ('["hello"]', "is no conversation"),
        ('[{"from": "human", "value": "hi"}]', "message 1 has the role None"),
        ('[{"role": "Assistant", "content": "hi"}]', "has the role 'Assistant'"),
        ('[{"role": "user", "content": [{"type": "image"}]}]', "expected text"),
    ],
)
def test_a_cell_that_is_no_conversation_is_named(cell, message):
    with pytest.raises(ValueError, match=f"chats, row 2: .*{message}"):
        list(conversations(from_frame(pd.DataFrame({"messages": [json.dumps(CHAT), cell]}), "chats"), "messages"))


@pytest.mark.parametrize(
    ("prompt", "answer", "expected"),
    [
        ("ab ", " c", "<s>ab [ c</s>]"),
        ("", "c</s>", "<s>[c</s>]"),
        ("abcdefghijklmnop", "xy", "<s>aklmnop[xy</s>]"),
        ("ab", "stuvwxyz0123", "<s>ab[stuvwxyz]"),
        ("abcdefghijklmnop", "stuvwxyz0123", "<s>mnop[stuvwx]"),
    ],
)
def test_a_long_prompt_keeps_its_ends_and_a_cut_answer_gets_no_end(prompt, answer, expected):
    own = encoder(max_length=11, adds="<s> $A </s>")
    assert shown(own, own.answered(*own.prompts([prompt]), *own.tokens([answer]))) == expected
    assert own.shortened == (len(prompt + answer) > 10)


def test_only_an_empty_prompt_gets_a_token_that_the_tokenizer_would_not_add():
    own = encoder()
    assert list(own.prompts(["", "a"])) == [[1], own.tokenizer("a").input_ids]


def test_an_answer_of_weight_zero_is_only_read():
    own, chat = encoder(TURNS), [*CHAT[:2], CHAT[2] | {"weight": 0}, CHAT[3], CHAT[4] | {"weight": 1}]
    (example,) = ChatEncoder(own).examples(chat)
    assert shown(own, example) == "s:v<end>\nu:w<end>\na:x<end>\nu:y<end>\na:[z<end>]"


def test_a_continuation_has_the_spaces_that_it_was_given():
    own = TextEncoder(spelling_tokenizer(), 9)
    assert [own.tokenizer.convert_ids_to_tokens(each) for each in own.continuations(["b", " b"])] == [["b"], ["▁", "b"]]
    merging = encoder(merges=[("\n", "\n")])
    assert list(merging.continuations(["\nb", "b"])) == list(merging.tokens(["\nb", "b"]))


def test_only_a_whole_column_of_conversations_is_no_plain_text():
    table = from_frame(pd.DataFrame({"some": [json.dumps(CHAT), "[1]"], "all": [json.dumps(CHAT), ""]}), "chats")
    assert plain_texts(table, "some") == [json.dumps(CHAT), "[1]"]
    with pytest.raises(ValueError, match="column 'all' holds lists of messages"):
        plain_texts(table, "all")
