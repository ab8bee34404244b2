"""What is particular to the CPU kernels: instruction sets, threads, and sizes that only they can reach here."""

import mmap
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from m2a_kernels import Kron, LoRA, m2a_adapters
from m2a_kernels.backends import cpu, extension
from m2a_kernels.checks.accuracy import check_case, check_guarantee, relative_error
from m2a_kernels.checks.cases import CASES, Case, Output
from m2a_kernels.checks.conformance import CHECKS, WIDE_CHECKS, Target
from m2a_kernels.checks.problem import make_problem, project, solve, tables_in
from m2a_kernels.terms import thin_rank

CPU = torch.device("cpu")
FP32 = Target("cpu", CPU, torch.float32)


@pytest.mark.skipif(not Path("/proc/cpuinfo").exists(), reason="reads Linux's list of CPU features")
def test_every_instruction_set_of_this_cpu_is_offered():
    flags = set(Path("/proc/cpuinfo").read_text().split())
    needs = {"portable": set(), "avx2": {"avx2", "fma"}, "avx512": {"avx512bw"}, "avx512_bf16": {"avx512_bf16"}}
    needs["amx"] = {"avx512_bf16", "amx_bf16"}
    assert list(cpu.INSTRUCTION_SETS) == [name for name, features in needs.items() if features <= flags]


def test_each_instruction_set_runs_its_own_code():
    products = {"portable": 4 * 12, "avx2": 8 * 12, "avx512": 16 * 24, "avx512_bf16": 32 * 24}  # lanes × registers
    products["amx"] = 32 * 32 * 32
    for name in cpu.INSTRUCTION_SETS:
        with cpu.using(name):
            assert cpu.spin(1, torch.bfloat16) == 2 * products[name]


def test_an_instruction_set_that_the_cpu_lacks_is_refused():
    environment = {**os.environ, "M2A_CPU_ISA": "sve9"}
    command = [sys.executable, "-c", "import m2a_kernels.backends.cpu"]
    assert "M2A_CPU_ISA is 'sve9'" in subprocess.run(command, env=environment, capture_output=True, text=True).stderr


@pytest.mark.parametrize("check", ["width_384", "width_768_packed", "width_768_decoding", "thin_width_768_packed"])
def test_any_number_of_threads(threads, check):
    WIDE_CHECKS[check](FP32)
    CHECKS["repeatable"](FP32)


@pytest.mark.parametrize(("case", "merges"), [("long_segments", 2), ("padded", 0), ("long_packed", 0)])
def test_lora_is_merged_only_with_many_tokens_and_no_dropout(monkeypatch, case, merges):
    monkeypatch.setattr(cpu, "_add_product", mock.Mock(wraps=cpu._add_product))
    monkeypatch.setattr(cpu._Step, "multiply_by_library", None)
    CHECKS[case](Target("cpu", CPU, torch.float32, "inside"))
    assert cpu._add_product.call_count == merges


def test_a_lora_for_each_id_is_never_merged(monkeypatch):
    monkeypatch.setattr(cpu, "_add_product", None)
    case = CASES["long_segments"]
    for tables in ("ab", "a", "b"):
        check_case(
            replace(case, outputs=(replace(case.outputs[0], tables=(tables,)),)), replace(FP32, schedule="inside")
        )


@pytest.mark.parametrize("ids", [(2, -1, 0, 2, 4, 1), (3,)], ids=["mixed", "alike"])
def test_threads_share_out_the_gradients_of_tables(threads, ids):
    """One id's rows are split by columns, here with dropout. Each run gives the same bits."""
    output = Output(200, (16, 8, 8), ((48, 4, 4, 50),) * 2, "none", gated=(1,), dropout=0.2, tables=("ab", "a", "b"))
    case = Case(192, (output,), (130, 1, 0, 40, 97, 7, 64), packed=True, ids=ids)
    check_case(case, FP32)
    problem = make_problem(case, FP32)
    first, *others = (solve(problem, FP32) for _ in range(4))
    assert all(torch.equal(other[name], first[name]) for other in others for name in first)


@pytest.mark.parametrize("name", cpu.INSTRUCTION_SETS)
def test_a_narrow_term_keeps_its_first_product_and_takes_dd_from_it(name):
    x, dy = torch.randn(3, 5, 64), torch.randn(3, 5, 64)
    c, d = torch.randn(16, 4, requires_grad=True), torch.randn(3, 4, 16, requires_grad=True)
    kept = []

    def grads(factor):
        def pack(tensor):
            if tensor.shape != (15, 16):
                return tensor
            kept.append(tensor)
            return tensor * factor

        with cpu.using(name), torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
            y = m2a_adapters(x, kron=[Kron(c, d, torch.tensor([2, 0, 1]))], backend="cpu")
            return torch.autograd.grad(y, (c, d), dy)

    (dc, dd), (same_dc, doubled_dd) = grads(1), grads(2)
    torch.testing.assert_close(kept[0], (c.T @ x.view(15, 16, 4)).flatten(1))
    assert torch.equal(same_dc, dc) and torch.equal(doubled_dd, 2 * dd) and dd.all()


@pytest.mark.parametrize("case", ["thin_packed", "thin_query_key_value", "thin_all_unknown", "narrow_beside_wide"])
def test_all_that_is_kept_is_written(case):
    """`solve` fills new buffers with NaN."""
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor) or tensor, lambda tensor: tensor):
        problem = make_problem(CASES[case], FP32)
        solve(problem, FP32)
    rank = sum(thin_rank(term) for each in problem.projections for term in (*each.lora, *each.kron))
    hidden = next(tensor for tensor in saved if tensor.shape == (sum(CASES[case].lengths), rank))
    assert hidden.isfinite().all()


def test_a_failure_in_the_kernels_is_an_exception(monkeypatch):
    monkeypatch.setattr(cpu, "_level", 9)
    with pytest.raises(RuntimeError, match="lacks instruction set number 9"):
        project(make_problem(CASES["padded"], FP32), FP32)


@pytest.mark.parametrize("name", cpu.INSTRUCTION_SETS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("source", ["weight", "transposed"])
def test_a_single_token(threads, name, dtype, source):
    output = Output(323, (16,), ((19, 11, 17, 19),), source)
    with cpu.using(name):
        check_case(Case(209, (output, output), (1,), ids=(0,)), Target("cpu", CPU, dtype, "inside"))


def test_python_threads_do_not_share_scratch_memory():
    problems = [make_problem(CASES["long_segments"], FP32, seed=seed) for seed in range(4)]
    expected = [project(problem, FP32)[0] for problem in problems]
    with ThreadPoolExecutor(4) as pool:
        actual = list(pool.map(lambda problem: project(problem, FP32)[0], problems * 10))
    assert all(torch.equal(*pair) for pair in zip(actual, expected * 10, strict=True))


def test_more_than_65535_samples():
    samples = 70_000
    x = torch.randn(samples, 6, requires_grad=True)
    c, d = torch.randn(3, 2, requires_grad=True), torch.randn(500, 2, 3, requires_grad=True)
    ids, dy = torch.arange(samples) % 500, torch.randn(samples, 6)
    y = m2a_adapters(x, kron=[Kron(c, d, ids)], backend="cpu")
    exact = torch.einsum("spq,pm,sqn->smn", x.double().view(-1, 3, 2), c.double(), d.double()[ids]).flatten(1)
    assert relative_error(y, exact) < 2e-6
    grads = [torch.autograd.grad(output, (x, c, d), dy.to(output.dtype)) for output in (y, exact)]
    assert all(relative_error(actual, expected.double()) < 2e-6 for actual, expected in zip(*grads, strict=True))


def test_a_table_with_more_than_2_to_the_31_elements():
    rows = 2**31 // 256 + 10
    memory = mmap.mmap(-1, rows * 256 * 2)  # Pages that are never touched take no memory.
    table = torch.frombuffer(memory, dtype=torch.bfloat16).view(rows, 16, 16)
    table[-1] = torch.eye(16)
    x = torch.randn(1, 3, 32).bfloat16()
    term = Kron(torch.eye(2).bfloat16(), table, torch.tensor([rows - 1]))
    assert torch.equal(m2a_adapters(x, kron=[term], backend="cpu"), x)


def test_lora_tables_with_more_than_2_to_the_31_elements():
    rows = 2**31 // 256 + 10
    table = torch.frombuffer(mmap.mmap(-1, rows * 256 * 2), dtype=torch.bfloat16).view(rows, 16, 16)
    table[-1] = torch.eye(16)
    x = torch.randn(1, 3, 16).bfloat16()
    assert torch.equal(m2a_adapters(x, lora=[LoRA(table, table, ids=torch.tensor([rows - 1]))], backend="cpu"), x)


@st.composite
def cases(draw):
    p, q, m, n = (draw(st.integers(1, 35)) for _ in range(4))
    p, n = max(p, 16 // m), max(n, 16 // q)  # With a handful of elements, the ratio of two errors is mostly luck.
    ranks = tuple(draw(st.lists(st.integers(3, 70), max_size=2)))
    kron = tuple(draw(st.lists(st.sampled_from([(p, q, m, n), (q, p, n, m)]), min_size=1, max_size=3)))
    source = draw(st.sampled_from(["weight", "transposed", "base", "none"]))
    output = Output(m * n, ranks, kron, source, gated=(1,), dropout=draw(st.sampled_from([0.0, 0.3])))
    lengths = (draw(st.integers(16, 110)), *draw(st.lists(st.integers(0, 40), max_size=3)))
    return Case(p * q, (output,), lengths, packed=True, fp32_factors=draw(st.booleans()), ids=(2, 0, 1, -1))


@pytest.mark.parametrize("name", cpu.INSTRUCTION_SETS)
@settings(max_examples=25)
@given(case=cases(), seed=st.integers(0, 99))
def test_random_shapes(name, case, seed):
    with cpu.using(name):
        check_case(case, Target("cpu", CPU, torch.bfloat16 if name in cpu.BF16_SETS else torch.float32, "inside"), seed)


@st.composite
def thin_cases(draw):
    """Narrow terms, perhaps beside a wide one, and LoRA with tables. Sides of 2, 4 and 8 have code of their own."""
    q, m = (draw(st.sampled_from([4, 4, 2, 8, 1, 3, 5, 7])) for _ in range(2))
    p, n = (draw(st.sampled_from([16, 48]) | st.integers(16, 50)) for _ in range(2))
    kron = tuple(draw(st.lists(st.sampled_from([(p, q, m, n)] * 3 + [(q, p, n, m)]), min_size=1, max_size=3)))
    ranks = tuple(draw(st.lists(st.integers(1, 70), max_size=2)))
    tables = tuple(draw(st.sampled_from(["ab", "a", "b", ""])) for _ in ranks)
    source = draw(st.sampled_from(["weight", "base", "none"]))
    output = Output(m * n, ranks, kron, source, gated=(1,), dropout=draw(st.sampled_from([0.0, 0.3])), tables=tables)
    lengths = (draw(st.integers(1, 110)), *draw(st.lists(st.integers(0, 40), max_size=5)))
    frozen = tuple(draw(st.sets(st.sampled_from("xabcd"), max_size=2)))
    ids = tuple(draw(st.lists(st.integers(-1, 4), min_size=1, max_size=6)))
    return Case(p * q, (output,), lengths, True, draw(st.booleans()), frozen, ids)


@pytest.mark.parametrize("name", cpu.INSTRUCTION_SETS)
@settings(max_examples=25)
@given(case=thin_cases(), dtype=st.sampled_from([torch.float32, torch.bfloat16]), margin=st.integers(1, 33))
def test_random_thin_shapes_and_strides(name, case, dtype, margin):
    target = Target("cpu", CPU, torch.bfloat16 if name in cpu.BF16_SETS else dtype, "inside")
    with cpu.using(name):
        check_guarantee(case, target)
        problem = make_problem(case, target)
        expected = solve(problem, target)
        for leaf, term, factor in list(tables_in(problem)):
            table = getattr(term, factor).detach()
            wider = torch.nn.functional.pad(table.flatten(1), (margin, margin // 2), value=torch.nan)
            setattr(term, factor, wider[:, margin : margin + table[0].numel()].view(table.shape))
            if leaf in problem.leaves:
                problem.leaves[leaf] = getattr(term, factor).requires_grad_()
        assert all(torch.equal(value, expected[key]) for key, value in solve(problem, target).items())


def test_an_extension_from_other_sources_is_refused():
    assert extension.is_stale("libm.so.6")  # Like the first release's, it has no version.
    program = """
import torch
from m2a_kernels.backends import extension, refusal
extension.INTERFACE += 1
print(refusal("cpu", torch.device("cpu"), torch.float32, ()))
"""
    assert "built from another version" in subprocess.check_output([sys.executable, "-c", program], text=True)
