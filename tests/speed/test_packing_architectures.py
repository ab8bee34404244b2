"""Each architecture that takes packing gives the ordinary path's outputs and gradients."""

import copy

import pytest
import torch
from support.packed_calls import assert_agree, pack, padded, with_labels
from support.tiny_models import wrap
from support.wrapped_models import IDS

from experiments.tiny_architectures import CLASSES, build

# Together these are more than a tiny model's 128 positions.
LENGTHS = (50, 3, 45, 40)
SUITED = ["causal/qwen3", "causal/gpt_neox", "causal/deepseek_v3", "masked/modernbert"]
UNSUITED = {
    "causal/mamba": "carries each token on",
    "causal/lfm2": "carries each token on",
    "causal/bloom": "takes no position_ids",
    "masked/mpnet": "attention interface",
    "causal/gemma2": "uses softcap",
    "causal/gpt_oss": "uses s_aux",
    "causal/llama4_text": "mask is not just causal",
    "seq2seq/bart": "its decoder attends to all",
}


def without_chance(model):
    for module in model.modules():
        for name, value in [*vars(module).items()]:
            if isinstance(value, float) and (name == "p" or "drop" in name or "jitter" in name):
                setattr(module, name, 0.0)
    return model


def check(model):
    """Return the outcome, after comparing if it says that packing is applied."""
    plain = without_chance(model).train()
    fast = copy.deepcopy(plain)
    outcome = pack(fast)
    if outcome.applied:
        more = {"output_router_logits": True} if hasattr(plain.config, "output_router_logits") else {}
        right = None if "without padding" in outcome.detail else LENGTHS
        left = None if "on the left" in outcome.detail else right
        assert_agree(fast, plain, with_labels(padded(LENGTHS)) | more, right, 1e-3)
        assert_agree(fast, plain, with_labels(padded(LENGTHS, left=True)) | more, left, 1e-3)
        assert_agree(fast, plain, {"input_ids": padded([9] * 4)["input_ids"], "attribute_ids": IDS}, (9,) * 4, 1e-3)
    return outcome


@pytest.mark.parametrize("name", SUITED)
def test_a_suited_architecture_agrees_with_the_ordinary_path(name):
    assert check(wrap(build(*name.split("/")))) == (
        True,
        "layers run on real tokens only, and attention within each segment",
    )


@pytest.mark.parametrize("name", UNSUITED)
def test_an_unsuited_architecture_is_left_as_it_was(name):
    model = wrap(build(*name.split("/")))
    before = [(vars(each).get("config"), len(each._forward_hooks), each.training) for each in model.modules()]
    applied, reason = pack(model)
    assert not applied and UNSUITED[name] in reason
    assert before == [(vars(each).get("config"), len(each._forward_hooks), each.training) for each in model.modules()]


@pytest.mark.exhaustive
@pytest.mark.parametrize(("kind", "name"), [(kind, name) for kind in ("causal", "masked") for name in CLASSES[kind]])
def test_every_architecture_agrees_or_says_why_not(kind, name):
    try:
        model = wrap(build(kind, name))
        with torch.no_grad():
            assert model(**with_labels(padded(LENGTHS))).loss.isfinite()
    except Exception as error:
        pytest.skip(f"the ordinary path does not run: {error!r:.80}")
    applied, detail = check(model)
    print(f"\n{kind}/{name}: {applied}: {detail}")
    assert detail
