"""`attend` as a caller sees it: its checks, its ways where there is no kernel, and PyTorch's tracers."""

import ctypes
import subprocess
import sys
from dataclasses import replace

import pytest
import torch
from support.dense_attention import Case, check, solve
from torch.utils.checkpoint import checkpoint

from m2a_kernels.attention import attend, ops, refusal
from m2a_kernels.dropout import draw_seeds

CPU = torch.device("cpu")
CASE = Case()
DROPPING = Case(dropout=0.2)


@pytest.mark.parametrize("case", [CASE, Case(window=4, dropout=0.2), Case(causal=False), Case(causal=False, window=4)])
def test_float64_takes_the_reference(case):
    assert refusal(CPU, torch.float64, 16, 0.0) == "there is no attention kernel for float64"
    check(case, case.tensors(torch.float64))


def test_what_is_refused():
    assert refusal(CPU, torch.bfloat16, 7, 0.1) is None
    assert refusal(torch.device("mps"), torch.bfloat16, 64, 0.0) == "there is no kernel for packed attention on mps"


def test_an_extension_without_attention_is_named_and_not_called(monkeypatch):
    class Older(ctypes.CDLL):
        def __getitem__(self, name):
            return super().__getitem__(name.replace("m2a_attend", "m2a_missing"))

    monkeypatch.setattr(ctypes, "CDLL", Older)
    monkeypatch.setattr(ops, "cpu_kernel", ops.cpu_kernel.__wrapped__)
    monkeypatch.delattr("m2a_kernels.backends.cpu", raising=False)
    for package in ("backends", "attention"):
        monkeypatch.delitem(sys.modules, f"m2a_kernels.{package}.cpu", raising=False)
    assert "built from another version" in refusal(CPU, torch.float32, 16, 0.0)
    check(CASE, CASE.tensors())


@pytest.mark.exhaustive
def test_eager_use_does_not_load_dynamo():
    program = """
import sys, torch
from m2a_kernels.attention import attend
x = torch.ones(3, 1, 2, requires_grad=True)
attend(x, x, x, torch.tensor([0, 3], dtype=torch.int32), 3, scale=1.0, causal=True).sum().backward()
sys.exit("torch._dynamo" in sys.modules)
"""
    subprocess.run([sys.executable, "-c", program], check=True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("lengths", [(), (0, 0)])
def test_no_tokens(lengths, dtype):
    case = Case(lengths, dropout=0.1)
    assert [result.shape[:2] for result in solve(case.ours, case.tensors(dtype))] == [(0, 4), (0, 4), (0, 2), (0, 2)]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize(
    ("bounds", "longest", "message"),
    [
        ([1, 43], 43, "must start at 0"),
        ([0, 42], 43, "end at the number of tokens"),
        ([0, 44], 44, "end at the number of tokens"),
        ([0, 2**31 - 1, -(2**31), 43], 2**40, "never fall"),
        ([0], 43, "end at the number of tokens"),
        ([0, 5, 43], 37, "longest is 37, but cu_seqlens has a segment of 38"),
    ],
)
def test_bad_boundaries_are_refused(bounds, longest, message, dtype):
    with pytest.raises(ValueError, match=message):
        attend(*CASE.tensors(dtype)[:3], torch.tensor(bounds, dtype=torch.int32), longest, **CASE.options)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"q": torch.ones(1, 43, 4, 16)}, "have the shapes"),
        ({"q": torch.ones(43, 3, 16)}, "key_heads divides heads"),
        ({"q": torch.ones(42, 4, 16)}, "have the shapes"),
        ({"q": torch.ones(43, 4, 8)}, "have the shapes"),
        ({"v": torch.ones(43, 2, 8)}, "have the shapes"),
        ({"k": torch.ones(43, 2, 16).half()}, "have the dtypes"),
        ({"k": torch.ones(43, 2, 16, device="meta")}, "expected one device"),
        ({"cu_seqlens": torch.tensor([0, 43])}, "expected int32"),
        ({"window": 0}, "window is 0"),
        ({"dropout": 1.0}, "dropout is 1.0"),
    ],
)
def test_bad_arguments_are_refused(change, message):
    arguments = dict(zip("qkv", CASE.tensors(), strict=False), cu_seqlens=CASE.bounds, longest=43, **CASE.options)
    with pytest.raises((TypeError, ValueError), match=message):
        attend(**arguments | change)


def test_a_write_to_the_boundaries_after_the_forward_pass_changes_nothing():
    def overwriting(q, k, v):
        bounds = CASE.bounds
        y = attend(q, k, v, bounds, 37, **CASE.options)
        bounds.numpy()[1:3] = 20
        return y

    check(CASE, CASE.tensors(), overwriting)


def test_autocast_casts_the_inputs():
    q, k, v, dy = CASE.tensors()
    y, *grads = solve(torch.autocast("cpu", torch.bfloat16)(CASE.ours), [q, k, v.bfloat16(), dy.bfloat16()])
    wanted = solve(CASE.ours, CASE.tensors(torch.bfloat16))
    assert [each.dtype for each in (y, *grads)] == [torch.bfloat16, torch.float32, torch.float32, torch.bfloat16]
    assert all(map(torch.equal, (each.bfloat16() for each in (y, *grads)), wanted))


def test_checkpointing_drops_the_same_weights_again():
    check(DROPPING, DROPPING.tensors(), lambda *tensors: checkpoint(DROPPING.ours, *tensors, use_reentrant=False))


def test_a_second_derivative_is_refused():
    q, k, v, dy = CASE.tensors()
    (dq,) = torch.autograd.grad(CASE.ours(q.requires_grad_(), k, v), q, dy, create_graph=True)
    with pytest.raises(RuntimeError, match="no second derivatives"):
        dq.sum().backward()


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_forward_mode():
    q, k, v, tangent = CASE.tensors()
    ours, dense = (torch.func.jvp(lambda q, f=f: f(q, k, v), (q,), (tangent,)) for f in (CASE.ours, CASE.dense))
    torch.testing.assert_close(ours, dense)


@pytest.mark.parametrize("case", [DROPPING, pytest.param(CASE, marks=pytest.mark.exhaustive)])
def test_opcheck(case):
    q, k, v, dy = (each.transpose(0, 1).contiguous().transpose(0, 1) for each in case.tensors())
    rest = case.bounds, draw_seeds(1, CPU) if case.dropout else None, 37, 0.25, True, 0, case.dropout
    y, log_sums, _ = ops.forward_op(q, k, v, *rest)
    torch.library.opcheck(ops.backward_op, (dy, y, log_sums, q, k, v, *rest))
    torch.library.opcheck(ops.forward_op, (*(each.requires_grad_() for each in (q, k, v)), *rest))


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.exhaustive)])
@pytest.mark.parametrize("first", [CASE, Case(window=5, dropout=0.2)])
def test_one_compilation_serves_any_segments(first, backend):
    torch.compiler.reset()
    options = first.options

    @torch.compile(backend=backend, fullgraph=True, dynamic=True)
    def compiled(q, k, v, bounds, longest):
        assert refusal(q.device, q.dtype, q.shape[2], options["dropout"]) is None
        return attend(q, k, v, bounds, longest, **options)

    for lengths in (first.lengths, (50,), (3, 9, 2, 2, 8, 1), (1,) * 12):
        case = replace(first, lengths=lengths)
        with torch._inductor.config.patch(fallback_random=True), torch._dynamo.config.patch(error_on_recompile=True):
            results = solve(
                lambda *tensors, case=case: compiled(*tensors, case.bounds, max(case.lengths)), case.tensors()
            )
        assert all(map(torch.equal, results, solve(case.ours, case.tensors())))
