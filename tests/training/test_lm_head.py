import pytest
import torch
from support.tiny_models import DECODERS, FAMILIES, tiny_model, tokens
from support.tiny_runs import save_backbone
from transformers import AutoModelForSequenceClassification

from m2a.training.lm_head import load_lm_head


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
