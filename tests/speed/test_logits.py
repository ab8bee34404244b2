"""The logits that the loss of `speed_up` leaves uncomputed behave as ordinary tensors."""

import contextlib
import copy
import gc
import io
import pickle
import threading
import weakref

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support.loss_work import CALL, LABELLED, LABELS, agree, architecture, pair, record_work, with_fast_loss
from support.tiny_models import VOCAB, tokens
from support.wrapped_models import assert_same

import m2a
from m2a.speed.loss.logits import Logits
from m2a_kernels.loss import Head


@pytest.fixture
def work(monkeypatch):
    return record_work(monkeypatch)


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
