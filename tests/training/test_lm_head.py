import pytest
import torch
import torch.nn.functional as F
from support.tiny_models import DECODERS, FAMILIES, VOCAB, tiny_model, tokens
from support.tiny_runs import save_backbone
from torch.multiprocessing.reductions import StorageWeakRef
from transformers import AutoModelForSequenceClassification

from m2a.training import lm_head
from m2a.training.lm_head import load_lm_head, token_losses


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


def test_chunks_give_the_whole_matrixs_loss_and_gradients_and_do_not_keep_it(monkeypatch):
    monkeypatch.setattr(lm_head, "TOKENS_A_CHUNK", 8)
    torch.manual_seed(0)
    head, states = torch.nn.Linear(6, VOCAB), torch.randn(2, 30, 6, requires_grad=True)
    targets, weights = torch.randint(VOCAB, (30,)), torch.tensor([1.0, 0.5, 2.0])
    logits = head(states).double()
    teacher = logits[0].softmax(-1).detach()
    kl = (teacher * (teacher / logits[1].softmax(-1)).log()).sum()
    expected = torch.stack([*(F.cross_entropy(view, targets, reduction="sum") for view in logits), kl]).float()

    made, log_softmax = [], torch.Tensor.log_softmax

    def watched(tensor, dim):
        result = log_softmax(tensor, dim)
        made.append((len(result), StorageWeakRef(result.untyped_storage())))
        return result

    monkeypatch.setattr(torch.Tensor, "log_softmax", watched)
    actual = token_losses(head, states, targets, with_kl=True)
    assert sum(rows for rows, _ in made) == 60
    assert sum(rows for rows, storage in made if not storage.expired()) <= 8
    torch.testing.assert_close(actual, expected)
    inputs = (states, *head.parameters())
    torch.testing.assert_close(*(torch.autograd.grad(loss @ weights, inputs) for loss in (actual, expected)))
