"""The loss of a linear head, against float64 and a formula of its own."""

import contextlib
import os
import subprocess
import sys

import pytest
import torch
from support.wrapped_models import assert_same

from m2a.bench.memory import peak_bytes
from m2a_kernels.backends import cpu
from m2a_kernels.loss import Head, fold, functional, head_loss
from m2a_kernels.loss import cpu as cpu_kernel
from m2a_kernels.loss import triton as triton_kernel

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
WAYS = ["pytorch", *cpu.INSTRUCTION_SETS]
WORDS = 101


@pytest.fixture(autouse=True)
def small_tiles(monkeypatch):
    """The last tile has one word."""
    for name in ("CPU_TILE", "GPU_TILE"):
        monkeypatch.setattr(functional, name, functional.Tile(7, 50, 5))


@contextlib.contextmanager
def folding(way):
    kernel = {"pytorch": fold.fold_in_pytorch, "triton": triton_kernel.fold}.get(way, cpu_kernel.fold)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(functional, "fold_for", lambda device, dtype: kernel)
        with cpu.using(way) if way in cpu.INSTRUCTION_SETS else contextlib.nullcontext():
            yield


def problem(dtype=torch.float32, tokens=13, device="cpu"):
    generator = torch.Generator().manual_seed(0)
    x, w, b = (torch.randn(shape, generator=generator) for shape in ((tokens, 19), (WORDS, 19), (WORDS,)))
    targets = torch.randint(WORDS, (tokens,), generator=generator)
    targets[:6] = torch.tensor([0, 49, 50, 100, 100, 16])[:tokens]
    return [each.to(device, dtype) for each in (x, 0.5 * w, b)], targets.to(device)


def formula(x, head, targets):
    z = head.scale * (x @ head.weight.T + (0 if head.bias is None else head.bias))
    z = (z if head.cap is None else head.cap * z.tanh()).double()
    return (z.logsumexp(1) - z[range(len(z)), targets]).sum()


def results(loss_of, tensors, targets, scalars=(), trained=(0, 1, 2), dtype=None, upstream=0.7):
    x, w, b = inputs = [t.to(dtype or t.dtype).detach().requires_grad_(i in trained) for i, t in enumerate(tensors)]
    loss = loss_of(x, Head(w, b, *scalars), targets)
    grads = torch.autograd.grad(upstream * loss, [inputs[i] for i in trained])
    return {"loss": loss, **dict(zip(trained, grads, strict=True))}


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("scalars", [(), (0.3,), (0.25, 6.0)])
@pytest.mark.parametrize("trained", [(0,), (0, 1, 2), (1,), (2,)])
def test_float32_equals_the_formula(way, scalars, trained):
    given = *problem(), scalars, trained
    with folding(way):
        assert_same(results(head_loss, *given), results(formula, *given, torch.float64), 2e-6)


@pytest.mark.parametrize("scalars", [(0.3,), (0.25, 6.0)])
def test_triton_equals_the_formula(scalars):
    given = *problem(tokens=6, device=DEVICE), scalars
    with folding("triton"):
        assert_same(results(head_loss, *given), results(formula, *given, dtype=torch.float64), 2e-6)


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("scalars", [(), (0.25, 6.0)])
def test_half_precision_is_no_worse_than_pytorchs(way, dtype, scalars):
    given = *problem(dtype, 60), scalars
    exact, ordinary = results(formula, *given, dtype=torch.float64), results(formula, *given)
    with folding(way):
        actual = results(head_loss, *given)
    for name, expected in exact.items():
        assert actual[name].dtype == (torch.float32 if name == "loss" else dtype)
        allowed = 1.25 * (ordinary[name] - expected).norm() + torch.finfo(dtype).eps / 4 * expected.norm()
        assert (actual[name] - expected).norm() <= allowed, name


@pytest.mark.parametrize("way", [*WAYS, "triton"])
def test_masked_words_huge_logits_and_a_sure_answer(way):
    (x, w, b), targets = problem(tokens=4, device=DEVICE if way == "triton" else "cpu")
    masked, sure = b.clone(), b.clone()
    masked[:50], sure[100] = -torch.inf, 25
    for bias, target in ((masked, 60), (300 * b, 3), (sure, 100)):
        given = (x, w, bias), torch.full_like(targets, target)
        with folding(way):
            assert_same(results(head_loss, *given), results(formula, *given, dtype=torch.float64), 1e-5)


@pytest.mark.parametrize("way", WAYS)
def test_scaled_logits_that_have_diverged_give_their_huge_loss(way):
    (x, w, b), targets = problem()
    given = (1e12 * x, w, b), targets, (0.3,)
    with folding(way):
        assert_same(results(head_loss, *given), results(formula, *given, dtype=torch.float64), 1e-5)


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("scalars", [(), (0.25, 6.0)])
def test_nan_shows_and_stays_with_its_token(way, scalars):
    tensors, targets = problem()
    tensors[0][3, 0] = torch.nan
    with folding(way):
        found = results(head_loss, tensors, targets, scalars, (0,))
    assert found["loss"].isnan() and found[0].isnan().any(1).nonzero().tolist() == [[3]]


def test_fp16_keeps_small_probabilities_and_overflows_only_with_the_loss_scale():
    (x, w, b), targets = problem(torch.float16)
    b[100] = 25
    given = (x, w, b), torch.full_like(targets, 100)
    exact = results(formula, *given, (), (0,), torch.float64, upstream=2.0**20)
    assert_same(results(head_loss, *given, (), (0,), upstream=2.0**20), exact, 2e-2)
    assert not results(head_loss, *problem(torch.float16), upstream=2.0**20)[0].isfinite().all()


def test_strided_inputs_a_wider_weight_and_no_tokens():
    (x, w, b), targets = problem()
    strided = [x.T.contiguous().T, w.T.contiguous().T, b.repeat_interleave(2)[::2]], targets.repeat_interleave(2)[::2]
    assert_same(results(head_loss, *strided), results(formula, (x, w, b), targets, dtype=torch.float64), 2e-6)
    mixed, same = (results(head_loss, (x.bfloat16(), own, b), targets) for own in (w, w.bfloat16()))
    assert mixed[1].dtype == torch.float32 and torch.equal(mixed[1].bfloat16(), same[1])
    assert not any(each.any() for each in results(head_loss, *problem(tokens=0)).values())


def test_a_second_backward_pass_and_a_second_derivative_with_tied_embeddings():
    tensors, targets = problem(torch.float64, 3)
    x, w, b = (each.requires_grad_() for each in tensors)
    found = []
    for loss_of in (head_loss, formula):
        loss = loss_of(x + w[:3], Head(w, b, 0.25, 6.0), targets)
        first, again = (torch.autograd.grad(loss, w, retain_graph=True)[0] for _ in range(2))
        second = torch.autograd.grad(torch.autograd.grad(loss, w, create_graph=True)[0].square().sum(), x)[0]
        found.append({"first": first, "again": again, "second": second})
    assert_same(*found, 1e-12)


@pytest.mark.parametrize("label", [-1, WORDS])
def test_a_label_outside_the_vocabulary_is_named(label):
    (x, w, _), targets = problem()
    targets[7] = label
    with pytest.raises(IndexError, match=f"label {label} is out of bounds"):
        head_loss(x, Head(w), targets)


def test_labels_that_the_kernel_would_misread_are_refused():
    (x, w, _), targets = problem()
    for wrong in (targets.int(), targets[:1], targets[:, None]):
        with pytest.raises(ValueError, match=r"expected int64 \[13\]"):
            head_loss(x, Head(w), wrong)


def test_memory_does_not_grow_with_the_vocabulary(monkeypatch):
    monkeypatch.setattr(functional, "CPU_TILE", functional.Tile(64, 128, 64))
    x, targets = torch.randn(64, 8, requires_grad=True), torch.arange(64)
    heads = [Head(torch.randn(words, 8)) for words in (256, 2048)]
    few, many = (peak_bytes(lambda head=head: head_loss(x, head, targets), x.device) for head in heads)
    assert few == many < 2 * 64 * 128 * 4


def test_the_cpu_has_its_kernel_and_the_self_check_tells_a_wrong_one():
    def wrong(tile, first, head, running):
        fold.fold_in_pytorch(tile, 0, head, running)

    host = torch.device("cpu")
    assert fold.fold_for(host, torch.bfloat16) is cpu_kernel.fold
    assert fold.mismatch(cpu_kernel.fold, host, torch.float32) is None
    assert fold.mismatch(triton_kernel.fold, DEVICE, torch.float16) is None
    assert "differs" in fold.mismatch(wrong, host, torch.float32)


COMPILE = """
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from m2a_kernels.loss.triton import fold_row

for arch, dtype, capped in ((80, "fp16", False), (90, "bf16", True), (90, "fp32", False)):
    types = [f"*{dtype}", "*i64", *["*fp32"] * 4, f"*{dtype}", *["i32"] * 3, *["fp32"] * 2, *["constexpr"] * 3]
    constants = {"CAPPED": capped, "WORDS": 8192, "WIDTH": 1024}
    aligned = {(place,): [["tt.divisibility", 16]] for place in (0, 5, 6, 7, 8)}
    source = ASTSource(fold_row, dict(zip(fold_row.arg_names, types)), constants, aligned)
    ptx = triton.compile(source, target=GPUTarget("cuda", arch, 32), options={"num_warps": 8}).asm["ptx"]
    assert "ld.global.v4" in ptx and "st.global.v4" in ptx
"""


@pytest.mark.exhaustive
def test_triton_compiles_for_gpus_with_wide_loads_and_stores():
    subprocess.run([sys.executable, "-c", COMPILE], env=os.environ | {"TRITON_INTERPRET": "0"}, check=True)
