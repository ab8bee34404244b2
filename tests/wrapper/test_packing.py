"""Users in a packed batch stay apart, or the batch is refused."""

import pytest
import torch
import transformers
from support.tiny_models import tiny_model, tokens, wrap
from support.wrapped_models import IDS, assert_same

from experiments.architectures import FLASH, flash_stand_in, use_flash_stand_in
from experiments.tiny_architectures import build
from m2a.wrapper.packing import keep_segments_apart
from m2a.wrapper.separation import separation_of

LENGTHS = [3, 4, 5, 2]
BOUNDS = torch.tensor([0, *LENGTHS]).cumsum(0)
POSITIONS = torch.cat([torch.arange(length) for length in LENGTHS])[None]
BLOCKS = torch.block_diag(*(torch.ones(length, length).tril() for length in LENGTHS)).bool()[None, None]


def model_of(family, *, flash):
    model = wrap(tiny_model(family, "clm" if family == "llama" else "mlm"))
    if flash:
        use_flash_stand_in(model.backbone)
    return model


def assert_as_unpacked(model, rows=1, **marks):
    text = tokens(1, 14)
    alone = [model(part, attribute_ids=ids[None]).logits for part, ids in zip(text.split(LENGTHS, 1), IDS, strict=True)]
    assert_same(model(text.view(rows, -1), attribute_ids=IDS, **marks).logits.view(1, 14, -1), torch.cat(alone, 1))


@pytest.mark.parametrize("rows", [1, 2])
@pytest.mark.parametrize("family", ["llama", "bert", "distilbert"])
def test_flash_attention_gets_all_its_keywords(family, rows):
    model = model_of(family, flash=True)
    assert_as_unpacked(model, rows, position_ids=POSITIONS.view(rows, -1))
    assert_as_unpacked(model, rows, cu_seq_lens_q=BOUNDS)


@pytest.mark.parametrize("flash", [False, True])
def test_empty_segments_at_the_end_need_no_ids(flash):
    model, rounded = model_of("llama", flash=flash), torch.cat([BOUNDS, BOUNDS[-1:].repeat(11)]).int()
    assert_as_unpacked(model, cu_seq_lens_q=rounded, cu_seq_lens_k=rounded)
    with pytest.raises(ValueError, match="more segments than attribute_ids has rows"):
        model(tokens(1, 14), attribute_ids=IDS[:3], cu_seq_lens_q=rounded)


def test_roberta_gets_positions_that_start_where_its_own_do():
    assert_as_unpacked(model_of("roberta", flash=True), cu_seq_lens_q=BOUNDS)


def test_the_longest_segment_is_bounded_without_reading_the_device():
    backbone, text = model_of("llama", flash=True).backbone, tokens(2, 7).to("meta")
    kwargs = {"position_ids": POSITIONS.view(2, 7).to("meta")}
    keep_segments_apart(kwargs, BOUNDS.int().to("meta"), text, backbone.config, separation_of(backbone))
    assert (kwargs["max_length_q"], kwargs["max_length_k"]) == (7, 7)


def test_flash_attention_gets_int32_boundaries(monkeypatch):
    model, seen = model_of("llama", flash=True), set()

    def spy(*args, **kwargs):
        seen.update((kwargs["cu_seq_lens_q"].dtype, kwargs["cu_seq_lens_k"].dtype))
        return flash_stand_in(*args, **kwargs)

    transformers.AttentionInterface.register(FLASH, spy)
    model(tokens(1, 14), attribute_ids=IDS, cu_seq_lens_q=BOUNDS)
    assert seen == {torch.int32}


def test_a_mask_that_hides_nothing_is_dropped_under_flash_attention():
    assert_as_unpacked(model_of("llama", flash=True), position_ids=POSITIONS, attention_mask=torch.ones(1, 14))


@pytest.mark.parametrize("mask", [BLOCKS, BLOCKS.float().log()], ids=["bool", "float"])
def test_a_mask_of_blocks_separates(mask):
    assert_as_unpacked(model_of("llama", flash=False), cu_seq_lens_q=BOUNDS, attention_mask=mask)


@pytest.mark.parametrize(
    ("flash", "keywords", "message"),
    [
        (True, {"attention_mask": (torch.arange(14) < 13)[None]}, "leave attention_mask out"),
        (True, {"attention_mask": BLOCKS}, "leave attention_mask out"),
        (True, {"past_key_values": transformers.DynamicCache()}, "through the cache"),
        (False, {"past_key_values": transformers.DynamicCache()}, "whenever it has a cache"),
        (False, {"use_cache": True}, "whenever it has a cache"),
        (False, {"attention_mask": torch.ones_like(BLOCKS).tril()}, "a block for each segment"),
        (False, {"attention_mask": {"full_attention": None}}, "a block for each segment"),
        (False, {"cu_seq_lens_q": BOUNDS, "position_ids": torch.arange(14)[None]}, "do not start again"),
        (False, {"cu_seq_lens_q": torch.tensor([0, 2, 7, 12, 14])}, "do not start again"),
    ],
)
def test_keywords_that_would_join_users_are_refused(flash, keywords, message):
    with pytest.raises(ValueError, match=message):
        model_of("llama", flash=flash)(tokens(1, 14), attribute_ids=IDS, **{"position_ids": POSITIONS, **keywords})


@pytest.mark.parametrize(
    ("kind", "name", "flash", "message"),
    [
        ("causal", "mamba", False, "carries each token on"),
        ("causal", "lfm2", True, "carries each token on"),
        ("causal", "mpt", False, "attend to each other"),
        ("seq2seq", "bart", True, "its decoder attends to all"),
    ],
)
def test_backbones_that_would_join_users_are_refused(kind, name, flash, message):
    model = wrap(build(kind, name))
    if flash:
        use_flash_stand_in(model.backbone)
    with pytest.raises(ValueError, match=message):
        model(tokens(1, 14), attribute_ids=IDS, position_ids=POSITIONS)


def test_a_block_that_drops_keywords_is_refused_under_flash_attention():
    class Block(torch.nn.Module):
        def __init__(self, inner):
            super().__init__()
            self.self_attn = inner.self_attn

        def forward(self, hidden_states, position_embeddings, **kwargs):
            return self.self_attn(hidden_states, position_embeddings=position_embeddings, attention_mask=None)[0]

    backbone = tiny_model("llama", "clm")
    backbone.model.layers[1] = Block(backbone.model.layers[1])
    use_flash_stand_in(backbone)
    with pytest.raises(ValueError, match="does not pass their boundaries down"):
        wrap(backbone)(tokens(1, 14), attribute_ids=IDS, position_ids=POSITIONS)
