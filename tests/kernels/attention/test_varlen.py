"""The way to PyTorch's GPU kernel. Without a GPU, a dense formula stands in for the operator beneath `varlen_attn`."""

import pytest
import torch
from support.dense_attention import Case, check
from torch.nn.attention import varlen as pytorch

from m2a_kernels.attention import attend, refusal, self_check, varlen
from m2a_kernels.attention.settings import Settings

CPU, GPU = torch.device("cpu"), torch.device("cuda", 0)
CASES = [Case(), Case(causal=False, key_heads=4), Case(window=4), Case(causal=False, window=4)]


def flash(q, k, v, bounds, key_bounds, longest, longest_keys, is_causal, scale, window_size, *others):
    """FlashAttention's window is the keys before and after a query's own place, where −1 is all."""
    place = torch.arange(len(q))
    segment, ahead = torch.bucketize(place, bounds, right=True), place - place[:, None]
    before, after = (len(q) if reach < 0 else reach for reach in window_size)
    seen = (segment[:, None] == segment) & (-before <= ahead) & (ahead <= after)
    heads_first = (each.transpose(0, 1) for each in (q, k, v))
    y = torch.nn.functional.scaled_dot_product_attention(*heads_first, seen, scale=scale, enable_gqa=True)
    return y.transpose(0, 1), None, None


@pytest.fixture
def stand_in(monkeypatch):
    monkeypatch.setattr(self_check, "_verdicts", {})
    monkeypatch.setattr(torch.ops.torch_attn, "_varlen_attn", flash)


def through_varlen(case):
    settings = Settings(max(case.lengths), case.options["scale"], case.causal, case.window or 0, 0.0)
    return lambda q, k, v: varlen.attend(q, k, v, case.bounds, settings)


@pytest.mark.parametrize("case", CASES)
def test_the_call_means_the_same_to_pytorch(stand_in, case):
    check(case, case.tensors(), through_varlen(case))


@pytest.mark.parametrize("window", [None, 2**40])
def test_flash_attention_always_gets_a_window_of_32_bits(stand_in, monkeypatch, window):
    """Without one, PyTorch may choose cuDNN."""
    windows = []
    monkeypatch.setattr(torch.ops.torch_attn, "_varlen_attn", lambda *call: windows.append(call[9]) or flash(*call))
    case = Case((130,), 2, 2, causal=False, window=window)
    through_varlen(case)(*case.tensors()[:3])
    assert [130 <= reach <= 2**30 for reach in windows[0]] == [True, True]


def test_key_heads_are_repeated_for_a_release_without_groups(stand_in, monkeypatch):
    real = pytorch.varlen_attn
    monkeypatch.setattr(varlen, "_takes_groups", lambda: False)
    monkeypatch.setattr(
        pytorch, "varlen_attn", lambda *call, scale, window_size: real(*call, scale=scale, window_size=window_size)
    )
    check(CASES[0], CASES[0].tensors(), through_varlen(CASES[0]))


def test_pytorchs_own_operator_traces_both_passes():
    case = Case()
    q, k, v, dy = (each.to("meta").requires_grad_() for each in case.tensors(torch.bfloat16))
    y = varlen.attend(q, k, v, case.bounds.to("meta"), Settings(37, 0.25, True, 4, 0.0))
    assert [each.shape for each in torch.autograd.grad(y, (q, k, v), dy)] == [q.shape, k.shape, v.shape]


def test_the_compiler_takes_the_call_whole_and_once():
    graphs = []
    compiled = torch.compile(
        lambda q, k, v, bounds, longest: varlen.attend(q, k, v, bounds, Settings(longest, 0.25, True, 0, 0.0)),
        backend=lambda graph, inputs: graphs.append(graph) or graph,
        fullgraph=True,
        dynamic=True,
    )
    for case in (Case(), Case((9, 3)), Case((30,))):
        compiled(*(each.to("meta") for each in (*case.tensors(torch.bfloat16)[:3], case.bounds)), max(case.lengths))
    assert len(graphs) == 1 and "_varlen_attn" in graphs[0].code


def test_boundaries_are_checked_once_until_they_change(stand_in, monkeypatch):
    real, checks = varlen.check_segments, []
    monkeypatch.setattr(varlen, "check_segments", lambda *arguments: checks.append(real(*arguments)))
    tensors, bounds, settings = Case().tensors()[:3], Case().bounds, Settings(37, 0.25, True, 0, 0.0)
    for _ in range(2):
        varlen.attend(*tensors, bounds, settings)
    assert len(checks) == 1
    with pytest.raises(ValueError, match="longest is 36"):
        varlen.attend(*tensors, bounds, settings._replace(longest=36))
    bounds[-1] += 1
    with pytest.raises(ValueError, match="end at the number of tokens"):
        varlen.attend(*tensors, bounds, settings)


def test_the_self_check_passes_once_in_any_mode(stand_in, monkeypatch):
    state = torch.get_rng_state()
    with torch.inference_mode():
        assert self_check.mismatch(CPU, torch.bfloat16, 8) is None
    monkeypatch.setattr(varlen, "attend", None)
    assert self_check.mismatch(CPU, torch.bfloat16, 8) is None and torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize(
    ("broken", "message"),
    [
        (lambda *call: flash(*call[:8], None, *call[9:]), "y differs"),
        (lambda *call: flash(*call[:9], [reach + (reach > 0) for reach in call[9]]), "y differs"),
        (lambda q, k, *call: flash(q, k.detach() + 0 * k, *call), "dk differs"),
        (lambda *call: 1 / 0, "raised ZeroDivisionError"),
    ],
    ids=["scale", "window", "gradient", "error"],
)
def test_the_self_check_catches_a_fault(stand_in, monkeypatch, broken, message):
    monkeypatch.setattr(torch.ops.torch_attn, "_varlen_attn", broken)
    assert message in self_check.mismatch(CPU, torch.bfloat16, 8)


@pytest.mark.parametrize(
    ("dtype", "size", "dropout", "capability", "reason"),
    [
        (torch.float32, 64, 0.0, (9, 0), "not torch.float32"),
        (torch.bfloat16, 64, 0.1, (9, 0), "no dropout"),
        (torch.bfloat16, 20, 0.0, (9, 0), "not 20"),
        (torch.bfloat16, 264, 0.0, (9, 0), "not 264"),
        (torch.float16, 64, 0.0, (7, 5), "8.0 or later"),
        (torch.float16, 64, 0.0, (8, 0), "the self-check's verdict"),
    ],
)
def test_what_a_gpu_refuses(monkeypatch, dtype, size, dropout, capability, reason):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    monkeypatch.setattr(self_check, "mismatch", lambda *arguments: "the self-check's verdict")
    assert reason in refusal(GPU, dtype, size, dropout)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("case", CASES)
def test_on_a_gpu(case):
    def on_gpu(*tensors):
        return attend(*(each.to(GPU) for each in (*tensors, case.bounds)), max(case.lengths), **case.options).cpu()

    assert refusal(GPU, torch.bfloat16, case.size, 0.0) is None
    check(case, case.tensors(torch.bfloat16), on_gpu)
