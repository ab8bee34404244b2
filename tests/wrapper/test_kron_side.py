import json

import pytest
import torch
from support.tiny_models import tiny_model, tokens
from support.wrapped_models import IDS, assert_same, wrapped

import m2a


def shapes(model):
    layers = [(name.rpartition(".")[2], layer) for name, layer in model.named_modules() if hasattr(layer, "adapters")]
    return {
        name: (*own.fine_c[0].shape, own.shapes[0][0]) for name, layer in layers if layer.fine for own in layer.adapters
    }


@pytest.mark.parametrize(
    ("family", "settings", "expected"),
    [
        ("llama", {}, {"q_proj": (6, 4, 4), "v_proj": (8, 3, 3)}),
        ("llama", {"kron_side": 2}, {"q_proj": (12, 2, 2), "v_proj": (12, 2, 2)}),
        # The value is 12 wide, so the query cannot have 8 beside it.
        ("llama", {"kron_side": 8}, {"q_proj": (4, 6, 6), "v_proj": (4, 6, 6)}),
        ("llama", {"kron_side": 8, "fine_targets": ["q_proj"]}, {"q_proj": (3, 8, 8)}),
        (
            "llama",
            {"kron_side": 2, "factor_shapes": {"v_proj": (3, 8, 2, 6)}},
            {"q_proj": (12, 2, 2), "v_proj": (3, 2, 8)},
        ),
        ("gpt2", {"kron_side": 5}, {"c_attn": (6, 4, 4)}),
    ],
)
def test_shapes(family, settings, expected):
    assert shapes(wrapped(family, "clm", **settings)) == expected


def test_a_save_records_the_shapes_and_merges(tmp_path):
    model = wrapped("llama", "clm", kron_side=2)
    model.save_pretrained(tmp_path)
    saved = json.loads((tmp_path / "m2a_config.json").read_text())
    assert saved["config"]["kron_side"] == 2
    assert [target["shape"] for target in saved["targets"] if target["fine"]][:2] == [[12, 2, 2, 12], [12, 2, 2, 6]]
    logits = model(tokens(), attribute_ids=IDS).logits
    loaded = m2a.M2AModel.from_pretrained(tiny_model("llama", "clm"), tmp_path)
    assert torch.equal(loaded(tokens(), attribute_ids=IDS).logits, logits)
    assert_same(loaded.merge(IDS[0])(tokens()).logits[0], logits[0])


@pytest.mark.parametrize("side", [0, 2.0, True])
def test_a_side_is_a_whole_number(side):
    with pytest.raises(ValueError, match="kron_side is"):
        m2a.M2AConfig({"user": 2}, kron_side=side)


def test_a_coarse_kronecker_term_shares_a_call_with_a_fine_layer():
    model = wrapped("llama", "clm", kron_side=2, coarse="kron", fine_targets=["v_proj"])
    assert_same(model(tokens(), attribute_ids=IDS).logits[3], model.merge(IDS[3])(tokens()).logits[3])
