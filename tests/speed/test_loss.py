"""The loss of `speed_up` against the ordinary path."""

import copy
import functools
import pickle
import threading

import accelerate
import pytest
import torch
import torch.nn.functional as F
from support.loss_work import CALL, LABELLED, LABELS, agree, architecture, loss_outcome, pair, record_work, step
from support.tiny_models import VOCAB, tokens
from support.wrapped_models import IDS, assert_same, gradients, wrapped
from torch.utils.checkpoint import checkpoint

from experiments import tiny_architectures


@pytest.fixture
def work(monkeypatch):
    return record_work(monkeypatch)


@pytest.mark.parametrize(
    ("changes", "tokens_done"),
    [
        ({}, LABELLED),
        ({"num_items_in_batch": torch.tensor(50)}, LABELLED),
        ({"shift_labels": tokens(seed=1)}, 28),
        ({"logits_to_keep": 3, "labels": tokens()[:, -3:]}, 8),
        ({"logits_to_keep": torch.tensor([1, 4]), "labels": tokens()[:, :2]}, 4),
        ({"ignore_index": 5, "labels": tokens().masked_fill(LABELS < 0, 5)}, int((LABELS[:, 1:] != 5).sum()) - 10),
        ({"return_dict": False, "loss_of": lambda output: output[0]}, LABELLED),
    ],
)
def test_the_head_runs_once_and_only_where_there_is_a_label(work, changes, tokens_done):
    agree(pair(), **changes)
    assert work == [tokens_done]


@pytest.mark.parametrize(
    ("family", "task", "settings"),
    [
        ("llama", "clm", {"head_modules": ["lm_head"]}),
        ("gpt2", "clm", {"head_modules": ["lm_head"]}),
        ("llama", "clm", {"train_backbone": True}),
        ("bert", "mlm", {"head_modules": ["cls"]}),
        ("llama", "clm", {"dtype": torch.float64}),
    ],
)
def test_a_head_that_trains_or_is_tied(work, family, task, settings):
    agree(pair(family, task, **settings))
    assert work == [LABELLED]


@pytest.mark.parametrize("settings", [{}, {"head_modules": ["lm_head"]}])
@pytest.mark.parametrize(("dtype", "autocast"), [("bfloat16", False), ("bfloat16", True), ("float16", True)])
def test_half_precision_and_a_loss_scale(work, settings, dtype, autocast):
    dtype = getattr(torch, dtype)
    models = pair(dtype=torch.float32 if autocast else dtype, **settings)
    with torch.autocast("cpu", dtype, enabled=autocast):
        agree(models, 8 * torch.finfo(dtype).eps, loss_of=lambda output: 1024 * output.loss)
        assert work == [LABELLED]
        actual, expected = (model(**CALL).logits for model in models)
    assert actual.dtype == dtype and torch.equal(actual, expected)


@pytest.mark.parametrize("settings", [{}, {"head_modules": ["lm_head"]}])
def test_a_batch_without_labels_has_gradients_of_zero(work, settings):
    for model in pair(**settings):
        found = step(model, labels=torch.full_like(LABELS, -100))
        assert found.pop("loss").isnan() and not any(each.any() for each in found.values())
        assert step(model, labels=torch.full_like(LABELS, -100), num_items_in_batch=3)["loss"] == 0
    assert not work


def test_bad_labels_raise_as_they_did():
    for model in pair():
        with pytest.raises(IndexError, match=f"{VOCAB} is out of bounds"):
            step(model, labels=torch.full_like(LABELS, VOCAB))
        with pytest.raises(ValueError, match="batch_size"):
            step(model, labels=LABELS[:, :3])
        assert type(model(tokens(), attribute_ids=IDS).logits) is torch.Tensor


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_evaluation(work, mode):
    with mode():
        actual, expected = (model(**CALL) for model in pair(dtype=torch.bfloat16))
        assert_same(actual.loss, expected.loss)
        assert work == [LABELLED] and not actual.loss.requires_grad
    assert torch.equal(actual.logits, expected.logits)


def test_backward_twice(work):
    def once_before(output):
        output.loss.backward(retain_graph=True)
        return 2 * output.loss

    agree(pair(), loss_of=once_before)
    assert work == [LABELLED]


class Reversed(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.view_as(x))
    backward = staticmethod(lambda ctx, grad: -grad)


@pytest.mark.parametrize(
    ("change", "options", "is_fast"),
    [
        (lambda z: 3 * torch.tanh((z + torch.arange(VOCAB) / 9) / 2) * 0.5, {}, True),
        (lambda z: (z * 2 + torch.arange(VOCAB)[None] / 9).clone(), {"reduction": "sum"}, True),
        (lambda z: z[1:][:, :-1][..., :40].contiguous(), {}, True),
        (lambda z: z.detach().requires_grad_(), {}, False),
        (Reversed.apply, {}, False),
        (lambda z: z.tanh().tanh(), {}, False),
        (lambda z: z.tanh() + torch.arange(VOCAB) / 9, {}, False),
        (lambda z: z * -2, {}, False),
        (lambda z: z[..., 1:], {}, False),
        (lambda z: z.mul_(2), {}, False),
        (lambda z: z.transpose(0, 1), {}, False),
        (lambda z: z.view(4, 14, -1), {}, False),
        (lambda z: z, {"label_smoothing": 0.1}, False),
        (lambda z: z, {"weight": torch.arange(VOCAB).float()}, False),
        (lambda z: z, {"reduction": "none"}, False),
    ],
)
def test_whatever_a_model_does_to_its_logits(work, change, options, is_fast):
    def loss_function(logits, **_):
        logits = change(logits).flatten(0, 1)
        return F.cross_entropy(logits, torch.arange(len(logits)) % 30, **options).sum()

    models = pair(head_modules=["lm_head"])
    for model in models:
        model.backbone.loss_function = loss_function
    agree(models)
    assert len(work) == 1 and (work != ["all"]) == is_fast


def test_heads_that_are_left_alone_say_why(work):
    hooked, odd, liger = (wrapped("llama", "clm") for _ in range(3))
    hooked.lm_head.register_forward_hook(lambda *call: None)
    odd.lm_head = torch.nn.Sequential(odd.lm_head)
    liger.backbone.forward = functools.partial(liger.backbone.forward)
    liger.backbone.forward.__module__ = "liger_kernel.transformers.model.llama"
    adapted = wrapped("llama", "clm", coarse_targets=["lm_head"])
    reasons = {"no language": wrapped(), "adapters": adapted, "hook": hooked, "Sequential": odd, "Liger": liger}
    for reason, model in reasons.items():
        applied, detail = loss_outcome(model)
        assert not applied and reason in detail


def test_a_head_that_is_replaced_later(work):
    models = pair()
    for model in models:
        torch.manual_seed(0)
        model.resize_token_embeddings(VOCAB + 3, mean_resizing=False)
    agree(models)
    assert work == [LABELLED]


def test_a_head_that_accelerate_offloads(work):
    models = pair()
    for model in models:
        accelerate.cpu_offload(model.lm_head, torch.device("cpu"))
    agree(models)
    assert work == [LABELLED] and torch.equal(*(model(**CALL).logits for model in models))


def test_a_spread_models_output_is_moved_without_being_read(work):
    model, _ = pair()
    model.backbone.register_forward_hook(lambda *call: accelerate.utils.send_to_device(call[-1], "meta"))
    logits = model(**CALL).logits
    assert logits.is_meta and work == [LABELLED]
    assert logits.exp().is_meta and work == [LABELLED, "all"]


def test_a_call_that_is_checkpointed_whole(work):
    fast, plain = pair()
    checkpoint(lambda: fast(**CALL).loss, use_reentrant=False).backward()
    plain(**CALL).loss.backward()
    assert_same(gradients(fast), gradients(plain))
    assert "all" not in work


def test_a_hook_that_comes_later_sees_its_gradient(work):
    models = pair()
    for model in models:
        model.lm_head.register_forward_hook(lambda *call: call[-1].register_hook(lambda grad: 2 * grad) and None)
    agree(models)
    assert not work


def test_a_weight_of_another_kind_runs_its_own_product(work):
    class Quantised(torch.Tensor):
        @classmethod
        def __torch_function__(cls, function, types, args=(), kwargs=None):
            if function is F.linear:
                return F.linear(args[0], args[1].as_subclass(torch.Tensor).round(decimals=1))
            return super().__torch_function__(function, types, args, kwargs)

    models = pair()
    for model in models:
        model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.data.as_subclass(Quantised), False)
    agree(models)
    assert not work


@pytest.mark.exhaustive
def test_the_whole_model_still_compiles(work):
    fast, plain = pair(attributes={}, coarse_targets=["layers.1.mlp.down_proj"], backend="reference")
    actual = torch.compile(fast, fullgraph=True, backend="eager")(tokens(), labels=LABELS).loss
    assert_same(actual, plain(tokens(), labels=LABELS).loss)
    assert not work


def test_another_threads_call_and_the_merged_model_are_ordinary(work):
    model, _ = pair()
    found = []

    def meanwhile(*_):
        hook.remove()
        thread = threading.Thread(target=lambda: found.append(model(tokens(), attribute_ids=IDS).logits))
        thread.start()
        thread.join()

    hook = model.backbone.model.norm.register_forward_hook(meanwhile)
    step(copy.deepcopy(pair()[0]))
    step(pickle.loads(pickle.dumps(pair()[0])))
    step(model)
    assert type(found[0]) is torch.Tensor and work == [LABELLED] * 3
    merged = model.merge()
    assert b"m2a" not in pickle.dumps(merged.lm_head)


def everything(model, work):
    """Return the loss, the logits and all gradients as one, since some are only noise. `work` is the step's alone."""
    torch.manual_seed(0)
    model.zero_grad()
    output = model(tokens(), labels=LABELS, use_cache=False)
    output.loss.backward()
    before, logits = work.copy(), output.logits.clone().nan_to_num(neginf=0)
    work[:] = before
    return {"loss": output.loss, "logits": logits, "grads": torch.cat([g.flatten() for g in gradients(model).values()])}


@pytest.mark.parametrize(
    ("kind", "name", "settings"),
    [
        ("causal", "gemma2", {"final_logit_softcapping": 1.5}),
        ("causal", "granite", {"logits_scaling": 3.0}),
        ("causal", "cohere", {}),
        ("causal", "phi", {}),
        ("causal", "mixtral", {"output_router_logits": True, "router_aux_loss_coef": 0.5}),
        ("masked", "roberta", {}),
        ("seq2seq", "t5", {}),
        ("seq2seq", "bart", {}),
    ],
)
def test_caps_scales_biases_and_auxiliary_losses(work, kind, name, settings):
    model = architecture(kind, name, **settings)
    expected = everything(model, work)
    loss_outcome(model)
    assert_same(everything(model, work), expected)
    assert work == [LABELLED]


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("kind", "name"), [(kind, name) for kind, names in tiny_architectures.CLASSES.items() for name in names]
)
def test_every_architecture(work, kind, name):
    try:
        model = architecture(kind, name)
        expected = everything(model, work)
        assert all(each.isfinite().all() for each in expected.values())
    except Exception as error:
        pytest.skip(f"it does not train at this size: {error!r:.80}")
    outcome = loss_outcome(model)
    assert_same(everything(model, work), expected, 1e-4)
    # MobileBERT never calls its head, and ProphetNet makes its own loss from a softmax.
    assert len(work) <= 1 and (work not in ([], ["all"]) or not outcome.applied or name in ("mobilebert", "prophetnet"))
