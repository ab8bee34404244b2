import pytest
from support.tiny_runs import tiny_tokenizer

from m2a.data.tokens import tokenize

LONG = " ".join(f"w{i}" for i in range(30))


def words(tokenizer, row):
    return " ".join(tokenizer.convert_ids_to_tokens(row["input_ids"]))


def test_a_long_text_keeps_its_head_and_its_tail():
    tokenizer = tiny_tokenizer()
    long, short = tokenize(tokenizer, [LONG, "good"], max_length=10)
    assert words(tokenizer, long) == "[CLS] w0 w1 w24 w25 w26 w27 w28 w29 [SEP]"
    assert words(tokenizer, short) == "[CLS] good [SEP]"


def test_the_longer_text_of_a_pair_is_cut_first():
    tokenizer = tiny_tokenizer()
    first, second, both = tokenize(tokenizer, [LONG, "good", LONG], ["good", LONG, LONG], max_length=8)
    assert words(tokenizer, first) == "[CLS] w0 w27 w28 w29 [SEP] good [SEP]"
    assert words(tokenizer, second) == "[CLS] good [SEP] w0 w27 w28 w29 [SEP]"
    assert words(tokenizer, both) == "[CLS] w28 w29 [SEP] w27 w28 w29 [SEP]"
    assert first["token_type_ids"] == [0, 0, 0, 0, 0, 0, 1, 1]


def test_a_decoder_gets_a_token_for_an_empty_text_and_between_a_pair():
    tokenizer = tiny_tokenizer("gpt2")
    assert words(tokenizer, tokenize(tokenizer, [""], max_length=8)[0]) == "[SEP]"
    assert words(tokenizer, tokenize(tokenizer, ["good"], ["bad"], max_length=8)[0]) == "good [SEP] bad"


def test_no_room():
    with pytest.raises(ValueError, match="at least 4"):
        tokenize(tiny_tokenizer(), ["good"], max_length=2)
