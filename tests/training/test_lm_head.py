import pytest
import torch
from support.tiny_models import DECODERS, FAMILIES, tiny_model, tokens
from support.tiny_runs import save_backbone
from transformers import AutoModelForSequenceClassification

from experiments.tiny_architectures import CLASSES, build
from m2a.training.lm_head import LMHead, load_lm_head, own_head

UNUSUAL = {"opt": True, "bart": True, "falcon_h1": True, "llama4_text": False, "cpmant": False}
# MusicGen writes several streams of sound, and ProphetNet's head reads a second stream. Both raise.
OTHERS = sorted(set(CLASSES["causal"]) - {*UNUSUAL, "musicgen", "musicgen_melody", "prophetnet"})


@pytest.mark.parametrize("name", [*UNUSUAL, *(pytest.param(name, marks=pytest.mark.exhaustive) for name in OTHERS)])
@torch.no_grad()
def test_a_head_on_its_own_gives_the_models_logits(name):
    inputs = {"input_ids": tokens().clamp(3, 30), "use_cache": False}
    try:
        model = build("causal", name).eval()
        expected = model(**inputs).logits.flatten(0, 1)
    except Exception as error:
        assert name not in UNUSUAL
        pytest.skip(f"the ordinary path does not run: {error!r:.80}")
    separate = isinstance(head := own_head(model), LMHead)
    assert separate == UNUSUAL.get(name, separate)
    if separate:
        torch.testing.assert_close(head(model.base_model(**inputs).last_hidden_state.flatten(0, 1)), expected)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_classifier_gets_its_checkpoints_own_head(tmp_path, family):
    classifier = AutoModelForSequenceClassification.from_pretrained(save_backbone(tmp_path, family))
    states = classifier(tokens(), output_hidden_states=True).hidden_states[-1]
    expected = tiny_model(family, "clm" if family in DECODERS else "mlm")(tokens()).logits
    torch.testing.assert_close(load_lm_head(classifier)(states.flatten(0, 1)), expected.flatten(0, 1))


@pytest.mark.parametrize("family", ["bert", "distilbert", "llama"])
def test_a_checkpoint_without_a_head_gets_no_random_one(tmp_path, family):
    classifier = AutoModelForSequenceClassification.from_pretrained(save_backbone(tmp_path, family, lm_head=False))
    assert load_lm_head(classifier) is None
