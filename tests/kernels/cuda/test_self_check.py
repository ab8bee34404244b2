"""The comparison with the reference that precedes `auto`'s first use of a GPU backend."""

import functools

import pytest
import torch
from support.spied_passes import after_each
from torch._subclasses import FakeTensorMode
from torch.utils.checkpoint import checkpoint

from m2a_kernels import dispatch
from m2a_kernels.checks import self_check

CPU, GPU = torch.device("cpu"), torch.device("cuda", 0)
SHAPES = ((48, 48, (8,), ((8, 6, 6, 8),)),)


@pytest.fixture(autouse=True)
def nothing_checked_yet(monkeypatch):
    monkeypatch.setattr(self_check, "_verdicts", {})
    dispatch._warn_once.cache_clear()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_sound_kernels_pass_once_and_leave_no_trace(host, dtype):
    state = torch.get_rng_state()
    with dispatch.record_backends() as ran:
        assert self_check.mismatch("cuda", CPU, dtype) is None
        assert self_check.mismatch("cuda", CPU, dtype) is None
    assert host.launches.value == 6 and not ran
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.skipif(torch.cuda.is_available(), reason="Triton's interpreter is used only without a GPU")
def test_triton_passes_and_a_fault_in_inside_costs_only_that_schedule(monkeypatch):
    outputs = pytest.importorskip("m2a_kernels.backends.triton.outputs")
    assert self_check.mismatch("triton", CPU, torch.float16, "inside") is None
    monkeypatch.setattr(outputs, "inside", lambda setting, folded: [])
    assert "y differs" in self_check.mismatch("triton", CPU, torch.float32, "inside")
    assert self_check.mismatch("triton", CPU, torch.float32) is None


@pytest.mark.parametrize(
    ("name", "damage", "named"),
    [
        ("forward", lambda batch, tensors, ys, hidden: ys[0][-1].zero_(), "y differs"),
        ("forward", lambda batch, tensors, ys, hidden: 1 / 0, "raised ZeroDivisionError"),
        ("backward", lambda batch, tensors, hidden, dys, grads: grads[0].mul_(1.1), "dx differs"),
        ("backward", lambda batch, tensors, hidden, dys, grads: grads[1].neg_(), "da differs"),
        ("backward", lambda batch, tensors, hidden, dys, grads: grads[6][1].fill_(torch.nan), "dd differs"),
    ],
)
def test_wrong_kernels_fail(host, name, damage, named):
    with after_each("cuda", name, damage):
        assert named in self_check.mismatch("cuda", CPU, torch.bfloat16)


@pytest.mark.filterwarnings("error")
def test_auto_warns_and_uses_the_reference_after_a_mismatch(host, monkeypatch):
    mismatch = self_check.mismatch
    monkeypatch.setattr(dispatch, "refusal", lambda *arguments: None)
    monkeypatch.setattr(self_check, "mismatch", lambda name, device, dtype, schedule: mismatch("cuda", CPU, dtype))
    assert dispatch.decide("auto", GPU, torch.float32, SHAPES) == (("cuda", "triton"), "")
    wrong = after_each("cuda", "forward", lambda batch, tensors, ys, hidden: ys[0].add_(1))
    with wrong, pytest.warns(RuntimeWarning, match="using the reference backend.*failed its self-check"):
        assert dispatch.decide("auto", GPU, torch.float16, SHAPES) == (("reference",), "")


@pytest.mark.parametrize(
    "mode",
    [
        torch.no_grad,
        torch.inference_mode,
        functools.partial(torch.autocast, "cpu", torch.bfloat16),
        functools.partial(torch.device, "meta"),
        FakeTensorMode,
    ],
    ids=["no_grad", "inference_mode", "autocast", "default_device", "fake_tensors"],
)
def test_first_reached_in_a_mode(host, mode):
    with mode():
        assert self_check.mismatch("cuda", CPU, torch.float32) is None
    assert host.launches.value == 6


@pytest.mark.parametrize("reentrant", [False, True])
def test_first_reached_under_checkpointing(host, reentrant):
    def block(x):
        assert self_check.mismatch("cuda", CPU, torch.float32) is None
        return x.square()

    x = torch.ones(2, requires_grad=True)
    checkpoint(block, x, use_reentrant=reentrant).sum().backward()
    assert x.grad.tolist() == [2, 2] and host.launches.value == 6


def test_first_reached_while_compiling(host, monkeypatch):
    from m2a_kernels import LoRA, m2a_adapters

    def decide(backend, device, dtype, shapes, schedule):
        return ("cuda",), self_check.mismatch("cuda", device, dtype) or ""

    monkeypatch.setattr(dispatch, "decide", functools.cache(decide))
    compiled = torch.compile(lambda x: m2a_adapters(x, lora=[LoRA(x, x)]), fullgraph=True, backend="aot_eager")
    assert compiled(torch.ones(2, 2)).tolist() == [[4, 4], [4, 4]]
    assert host.launches.value == 6 + 2


def test_during_a_capture_another_process_checks(monkeypatch):
    monkeypatch.setattr(self_check, "_capturing", lambda device: True)
    monkeypatch.setattr(self_check, "compare", None)
    assert self_check.mismatch("cpu", CPU, torch.float32) is None
    assert "graph is being captured, its self-check raised" in self_check.mismatch("cuda", CPU, torch.float32)
