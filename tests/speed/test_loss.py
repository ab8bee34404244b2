"""The loss of `speed_up` against the ordinary path, and its logits against ordinary tensors."""

import contextlib
import copy
import functools
import gc
import io
import pickle
import threading
import weakref

import accelerate
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support.loss_work import LABELLED, LABELS, loss_outcome, record_work, with_fast_loss
from support.tiny_models import VOCAB, randomise, tokens
from support.wrapped_models import IDS, assert_same, gradients, wrapped
from torch.utils.checkpoint import checkpoint

import m2a
from experiments import tiny_architectures
from m2a.speed.loss.logits import Logits
from m2a_kernels.loss import Head

CALL = {"input_ids": tokens(), "attribute_ids": IDS, "labels": LABELS}


@pytest.fixture
def work(monkeypatch):
    return record_work(monkeypatch)


def pair(family="llama", task="clm", **settings):
    fast, plain = (wrapped(family, task, **settings).train() for _ in range(2))
    assert loss_outcome(fast).applied
    return fast, plain


def step(model, loss_of=lambda output: output.loss, **changes):
    model.zero_grad()
    loss = loss_of(model(**CALL | changes))
    loss.backward()
    return gradients(model) | {"loss": loss.detach()}


def agree(models, tolerance=2e-5, **options):
    actual, expected = (step(model, **options) for model in models)
    assert actual["loss"].dtype == expected["loss"].dtype
    assert_same(actual, expected, tolerance)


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


class Doubled(torch.autograd.Function):
    """Autograd passes a function's inputs by no method of theirs."""

    forward = staticmethod(lambda ctx, x: 2 * torch.from_numpy(x.detach().numpy()))
    backward = staticmethod(lambda ctx, grad: 2 * grad)


def compiled_mean_square(logits):
    return torch.compile(lambda x: x.square().mean(), backend="aot_eager")(logits)


def changed_in_place(logits):
    before, view = logits * 2, logits[:, 1:]
    view[0] = 0
    logits *= 3
    return before.sum() + view.square().sum() + logits[2].exp().sum()


@pytest.mark.parametrize("settings", [{}, {"head_modules": ["lm_head"]}])
@pytest.mark.parametrize(
    "use",
    [
        lambda logits: F.cross_entropy(logits[:, :-1].reshape(-1, VOCAB), tokens()[:, 1:].flatten()),
        lambda logits: torch.cat([logits, (logits / 2).tanh()]).logsumexp(-1).mean(),
        lambda logits: Doubled.apply(logits).square().mean(),
        pytest.param(compiled_mean_square, marks=pytest.mark.exhaustive),
        changed_in_place,
    ],
)
def test_gradients_pass_through_logits_that_are_used(work, use, settings):
    agree(pair(**settings), loss_of=lambda output: output.loss + use(output.logits))
    assert work == [LABELLED, "all"]


def retained(output):
    output.logits.retain_grad()
    (output.loss + output.logits.mean()).backward()
    return output.logits.grad


def reversed_by_a_hook(output):
    output.logits.register_hook(torch.neg)
    return torch.autograd.grad(3 * output.loss, output.hidden_states[-1])[0]


def asked_for(output):
    output.loss.backward(inputs=[output.logits])
    return output.logits.grad


@pytest.mark.parametrize(
    "gradient",
    [retained, reversed_by_a_hook, asked_for, lambda output: torch.autograd.grad(output.loss, output.logits)[0]],
)
def test_the_logits_own_gradient_is_there_for_whoever_wants_it(gradient):
    plain = architecture("causal", "gemma2", final_logit_softcapping=1.5)
    models = with_fast_loss(copy.deepcopy(plain)), plain
    assert_same(*(gradient(model(tokens(), labels=LABELS, output_hidden_states=True)) for model in models))


@pytest.mark.parametrize("read", [lambda x: x.argmax(-1), lambda x: x[:, :-1].argmax(-1), lambda x: x.half()[0]])
def test_a_metric_under_inference_mode_between_the_passes(read):
    def loss_of(output):
        with torch.inference_mode():
            read(output.logits)
        return output.loss + output.logits[:, 1:].square().mean()

    agree(pair(), loss_of=loss_of)


def assigned(tensor):
    tensor.data = tensor.data / 2
    tensor.data *= 3
    return tensor


def saved_and_loaded(tensor):
    torch.save(tensor, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()))


@pytest.mark.parametrize(
    "read",
    [
        lambda x: x.tolist(),
        lambda x: x.numpy(),
        lambda x: x.data,
        lambda x: x.argmax(-1),
        lambda x: x[:, :, :].select(2, 5),
        lambda x: x.index_select(1, torch.tensor([3, 0])).unsqueeze(0).squeeze(0),
        lambda x: x.index_select(-1, torch.tensor([3, 0])),
        lambda x: x[0, 0].unsqueeze(0) + torch.ones(VOCAB),
        lambda x: x.to(torch.float64),
        lambda x: x[..., 3:9:2],
        lambda x: x[1, 2, 3].item(),
        lambda x: torch.from_dlpack(x),
        lambda x: pickle.loads(pickle.dumps(x)),
        lambda x: x.data_ptr() == x.untyped_storage().data_ptr() != 0,
        lambda x: [ord(letter) for letter in repr(x)],
        lambda x: x.apply_(abs),
        lambda x: torch.stack(copy.deepcopy([x * factor for factor in range(1, 40)])),
        assigned,
        np.asarray,
        copy.deepcopy,
        saved_and_loaded,
    ],
)
def test_logits_can_be_read_in_every_way(read):
    with torch.no_grad():
        actual, expected = (model(**CALL).logits for model in pair())
    assert type(actual) is Logits
    assert torch.equal(torch.as_tensor(read(actual)), torch.as_tensor(read(expected)))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("settings", [{}, {"head_modules": ["lm_head"]}])
def test_logits_read_after_the_optimisers_step_are_those_of_their_call(settings, dtype):
    outputs = []
    for model in pair(dtype=dtype, **settings):
        outputs.append(model(**CALL))
        outputs[-1].loss.backward()
        m2a.create_optimizer(model, lr=0.1).step()
    assert torch.equal(outputs[0].logits, outputs[1].logits)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_logits_follow_neither_the_last_states_nor_a_cast_of_the_model(mode):
    found = []
    for model in pair():
        with mode():
            output = model(**CALL, output_hidden_states=True)
            output.hidden_states[-1].zero_()
        model.bfloat16()
        found.append(output.logits)
    assert torch.equal(*found)


@pytest.mark.parametrize("change", [lambda weight: weight[3, 5].zero_(), lambda weight: weight.data[3].mul_(2)])
def test_logits_whose_frozen_head_has_changed_are_refused(change):
    model, _ = pair()
    logits = model(**CALL).logits
    change(model.lm_head.weight)
    with pytest.raises(RuntimeError, match="changed in place"):
        logits.sum()


def test_what_deferred_logits_cannot_do_is_refused():
    logits = pair()[0](**CALL).logits.detach()
    with pytest.raises(RuntimeError, match="cannot change shape in place"):
        logits.transpose_(0, 1)
    with pytest.raises(RuntimeError, match="no address"):
        torch.utils.dlpack.to_dlpack(logits)
    with pytest.raises(RuntimeError, match="another layout"):
        logits.data = logits.data.half()


def test_threads_that_read_at_once_share_one_product(monkeypatch):
    logits, product, calls = pair()[0](**CALL).logits, Head.product, []
    thread = threading.Thread(target=logits.sum)

    def slow_product(*args):
        calls.append(args)
        if len(calls) == 1:
            thread.start()
            thread.join(0.1)
        return product(*args)

    monkeypatch.setattr(Head, "product", slow_product)
    logits.sum()
    thread.join()
    assert len(calls) == 1


def test_nothing_outlives_the_output():
    model, _ = pair(head_modules=["lm_head"])
    with without_collector():
        output = model(**CALL)
        source = weakref.ref(output.logits.tanh().held.source)
        loss, last = output.loss, output.logits.detach()[:, -1].clone()
        del output
        assert source() is None and loss.requires_grad and last.shape == (4, VOCAB)


@contextlib.contextmanager
def without_collector():
    gc.disable()
    try:
        yield
    finally:
        gc.enable()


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


def architecture(kind, name, **settings):
    config = m2a.M2AConfig({}, rank=2)
    return randomise(m2a.get_m2a_model(tiny_architectures.build(kind, name, **settings), config, backend="reference"))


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
