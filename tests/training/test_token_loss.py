import pytest
import torch
import torch.nn.functional as F
from support.tiny_models import VOCAB, tiny_model
from support.wrapped_models import assert_same, wrapped
from torch.multiprocessing.reductions import StorageWeakRef

from m2a.training import token_loss as module
from m2a.training.lm_head import LMHead
from m2a.training.token_loss import token_loss

WEIGHTS = [1.0, 0.5]
HEADS = {
    "frozen": lambda: tiny_model("llama", "clm").requires_grad_(False),
    "trained, with a layer before it": lambda: tiny_model("bert", "mlm"),
    "capped": lambda: tiny_model("gemma2", "clm", final_logit_softcapping=2.0, num_key_value_heads=2, head_dim=6),
    "scaled by a negative number": lambda: tiny_model("cohere", "clm", logit_scale=-0.5),
    "adapted": lambda: wrapped("llama", "clm", coarse_targets=["lm_head"]).backbone,
}


def problem(monkeypatch):
    monkeypatch.setattr(module, "TOKENS_A_CHUNK", 8)
    torch.manual_seed(0)
    return torch.randn(2, 30, 24, requires_grad=True), torch.randint(VOCAB, (30,))


def whole(head, states, targets, kl_weight, detach=True):
    logits = head(states.flatten(0, 1)).double().unflatten(0, (2, -1))
    teacher = logits[0].softmax(-1).detach() if detach else logits[0].softmax(-1)
    kl = (teacher * (teacher / logits[1].softmax(-1)).log()).sum()
    return kl_weight * kl + sum(w * F.cross_entropy(logits[i], targets, reduction="sum") for i, w in enumerate(WEIGHTS))


def with_gradients(loss, head, states):
    inputs = {"states": states} | {name: p for name, p in head.named_parameters() if p.requires_grad}
    grads = torch.autograd.grad(0.3 * loss, list(inputs.values()), materialize_grads=True)
    return dict(zip(inputs, grads, strict=True)) | {"loss": loss}


@pytest.mark.parametrize(("kl_weight", "detach"), [(0.0, True), (2.0, True), (2.0, False)])
@pytest.mark.parametrize("name", HEADS)
def test_the_loss_is_the_whole_matrixs_and_no_logit_is_kept_or_computed_twice(monkeypatch, name, kl_weight, detach):
    head, (states, targets) = LMHead(HEADS[name]()), problem(monkeypatch)
    expected = with_gradients(whole(head, states, targets, kl_weight, detach), head, states)
    made, log_softmax = [], torch.Tensor.log_softmax

    def watched(tensor, dim):
        result = log_softmax(tensor, dim)
        made.append((len(result), StorageWeakRef(result.untyped_storage())))
        return result

    monkeypatch.setattr(torch.Tensor, "log_softmax", watched)
    loss = token_loss(head, states, targets, WEIGHTS, kl_weight, detach=detach)
    assert all(rows <= 8 and storage.expired() for rows, storage in made)
    assert_same(with_gradients(loss, head, states), expected)
    in_tiles = not kl_weight and name not in ("scaled by a negative number", "adapted")
    assert sum(rows for rows, _ in made) == (0 if in_tiles else 60)


@pytest.mark.parametrize("kl_weight", [0.0, 2.0])
def test_with_no_token_every_parameter_still_gets_a_gradient(monkeypatch, kl_weight):
    head, (states, targets) = LMHead(tiny_model("bert", "mlm")), problem(monkeypatch)
    loss = token_loss(head, states[:, :0], targets[:0], WEIGHTS, kl_weight)
    grads = torch.autograd.grad(loss, [states, head.last_layer.weight, head.last_layer.bias])
    assert loss == 0 and not any(grad.any() for grad in grads)
