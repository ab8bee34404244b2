"""The CUDA backend's Python, binding, launch code and kernels, run on the CPU through a stand-in for CUDA."""

from dataclasses import replace

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from m2a_kernels import Kron, LoRA, m2a_adapters
from m2a_kernels.backends import cuda
from m2a_kernels.call import ProjectionShape, batch_of
from m2a_kernels.checks.accuracy import check_case
from m2a_kernels.checks.cases import CASES, WIDE_CASES, Case, Output, thin
from m2a_kernels.checks.conformance import CHECKS, WIDE_CHECKS, Target
from m2a_kernels.checks.problem import make_problem, project, solve

CPU = torch.device("cpu")
FP32, BF16, FP16 = (Target("cuda", CPU, dtype) for dtype in (torch.float32, torch.bfloat16, torch.float16))


@pytest.mark.parametrize("check", CHECKS)
@pytest.mark.parametrize("target", [FP32, BF16, FP16], ids=["float32", "bfloat16", "float16"])
def test_conforms(host, target, check):
    CHECKS[check](target)
    assert host.assertion.value is None


def wide_check(name):
    """The kernels work token by token, so long segments are slow in the stand-in. `auto` sends none here."""
    return pytest.param(name, marks=[pytest.mark.exhaustive] * (max(WIDE_CASES[name].lengths) > 64))


@pytest.mark.parametrize("check", [wide_check(name) for name in WIDE_CHECKS])
def test_conforms_at_real_widths(host, check):
    WIDE_CHECKS[check](FP32)
    assert host.launches.value > 0


SMALL, NARROW = (8, 6, 6, 8), (12, 4, 4, 12)
OWN_CASES = {
    "decoding_at_4096": Case(4096, (Output(4096, (16,), ((64,) * 4,), "base"),), (1,), frozen=("c", "d")),
    "more_terms_than_a_launch_holds": Case(
        48, (Output(48, (3,) * 14, (SMALL,) * 26 + (NARROW,) * 4, dropout=0.1, tables=("ab",) * 12),), (2, 2, 2)
    ),
    "more_projections_than_a_launch_holds": Case(48, (Output(48, (3, 2), (SMALL,), "none"),) * 10, (2, 2, 2)),
    "more_samples_than_a_warp": Case(48, (Output(48, (3,), (SMALL,), gated=(0,)),), (1, 0, 2) * 25, packed=True),
    "base_without_terms": Case(48, (Output(48, source="base"), Output(48, (3,), source="none"))),
    "ranks_past_a_warp": Case(48, (Output(48, (264, 132, 33), (), "none", tables=("b", "a")),), (1, 1, 1)),
    "long_thin_sums": Case(8200, (Output(1028, (8,), ((2050, 4, 4, 257),), "base", tables=("ab",)),), (1,) * 3),
    "widest_spans": Case(16, (Output(1040, (8,), ((8, 2, 2, 520),), "base", tables=("ab",)),), (43,) * 3),
}
OWN_CASES |= {
    f"thin_{name}": thin(OWN_CASES[name])
    for name in ("decoding_at_4096", "more_projections_than_a_launch_holds", "more_samples_than_a_warp")
}


@pytest.mark.parametrize("case", OWN_CASES)
def test_conforms_past_the_kernels_own_limits(host, case):
    check_case(OWN_CASES[case], FP32)


@settings(max_examples=25, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    shape=st.tuples(*[st.sampled_from([1, 2, 3, 8, 9, 33, 65])] * 4).filter(lambda s: s[0] * s[1] * s[2] * s[3] < 1e5),
    rank=st.sampled_from([1, 7, 8, 64, 65]),
    lengths=st.lists(st.sampled_from([0, 1, 2, 15, 17]), min_size=1, max_size=4),
    source=st.sampled_from(["weight", "transposed", "base", "none"]),
    tables=st.sampled_from(["", "a", "b", "ab"]),
)
def test_any_shape_conforms(host, shape, rank, lengths, source, tables):
    p, q, m, n = shape
    output = Output(m * n, (rank,), (shape,), source, gated=(0,), dropout=0.2, tables=(tables,))
    check_case(Case(p * q, (output,), (3, *lengths), packed=True), FP32)


def test_results_do_not_depend_on_the_order_of_blocks_and_threads(host):
    for name in ("query_key_value", "mixed_shapes", "long_packed", "thin_query_key_value", "lora_tables"):
        problem = make_problem(CASES[name], FP32)
        host.backwards.value = 0
        expected = solve(problem, FP32)
        host.backwards.value = 1
        torch.testing.assert_close(solve(problem, FP32), expected, rtol=0, atol=0)


@pytest.mark.parametrize(("shape", "tables"), [(SMALL, ""), (NARROW, "ab")])
@pytest.mark.parametrize(("projections", "attributes"), [(1, 1), (1, 8), (3, 2)])
def test_launches_do_not_grow_with_attributes_or_projections(host, projections, attributes, shape, tables):
    output = Output(48, (8,), (shape,) * attributes, tables=(tables,))
    problem = make_problem(Case(48, (output,) * projections, (1, 1)), FP32)
    ys = project(problem, FP32)
    assert host.launches.value == 2
    torch.autograd.backward(ys, problem.dys)
    assert host.launches.value == 2 + 4


def test_a_narrow_term_runs_as_thin_products_and_its_gradient_uses_the_kept_one(host):
    problem = make_problem(Case(48, (Output(48, (), (NARROW,), "none"),), (1, 1), ids=(2, -1)), FP32)
    term = problem.projections[0].kron[0]
    (y,) = project(problem, FP32)
    assert host.launches.value == 2  # A wide term takes one.
    hidden = y.grad_fn.saved_tensors[0]
    torch.testing.assert_close(hidden[0].view(4, 4), term.scale * term.c.T @ problem.x[0].view(12, 4))
    assert not hidden[1].any()

    hidden.data.fill_(1)
    y.backward(problem.dys[0])
    torch.testing.assert_close(term.d.grad[2], problem.dys[0][0].view(4, 12).sum(0).expand(4, 12))


def test_a_token_gets_the_same_result_in_any_batch(host):
    case = thin(Case(256, (Output(1040, (16,), (SMALL,), "none"),), (1,) * 70))
    problem = make_problem(case, FP32)
    expected = project(problem, FP32)[0][:1]
    problem.x = problem.x[:1]
    for term in (*problem.projections[0].lora, *problem.projections[0].kron):
        term.ids = term.ids[:1]
    assert expected.any() and torch.equal(project(problem, FP32)[0], expected)


def test_a_closed_gate_skips_its_term(host):
    problem = make_problem(CASES["gates"], FP32)
    gated = problem.projections[0].lora[1]
    gated.gate.zero_()
    expected = project(problem, FP32)[0]
    with torch.no_grad():
        gated.a.fill_(torch.nan), gated.b.fill_(torch.nan)
    assert torch.equal(project(problem, FP32)[0], expected)


def test_table_offsets_have_64_bits(host):
    """Only the row in use is ever touched, so the table takes address space and no memory."""
    rows = 2**31 // 64 + 2
    table = torch.empty(rows, 8, 8, dtype=torch.bfloat16)
    table[-1] = torch.eye(8)
    x = torch.randn(1, 64, dtype=torch.bfloat16, requires_grad=True)
    ids = torch.tensor([rows - 1])
    y = m2a_adapters(x, kron=[Kron(table[-1].clone(), table, ids)], backend="cuda")
    y.backward(y)
    assert torch.equal(y, x) and torch.equal(x.grad, x)

    x = torch.randn(1, 8, dtype=torch.bfloat16, requires_grad=True)
    y = m2a_adapters(x, lora=[LoRA(table, table, ids=ids)], backend="cuda")
    y.backward(y)
    assert torch.equal(y, x) and torch.equal(x.grad, x)


@pytest.fixture
def unchecked(monkeypatch):
    """As on a GPU, the host does not look at ids and boundaries."""
    monkeypatch.setattr("m2a_kernels.ranges.Guards.check", lambda *arguments: None)


@pytest.mark.parametrize("bad", [6, -2, 2**32])
@pytest.mark.parametrize("sample", [1, 3], ids=["with_tokens", "empty"])
@pytest.mark.parametrize(
    ("case", "kind", "index"), [("packed", "kron", 1), ("thin_packed", "kron", 1), ("thin_packed", "lora", 0)]
)
def test_a_bad_id_is_asserted_and_masked(host, unchecked, case, kind, index, sample, bad):
    problem = make_problem(CASES[case], FP32)
    ids = getattr(problem.projections[0], kind)[index].ids
    ids[sample] = -1
    expected = solve(problem, FP32)
    assert host.assertion.value is None
    ids[sample] = bad
    torch.testing.assert_close(solve(problem, FP32), expected, rtol=0, atol=0)
    assert b"outside its table" in host.assertion.value


@pytest.mark.parametrize(("position", "bad"), [(0, -1), (2, 7), (-1, 29)])
def test_a_bad_boundary_is_asserted(host, unchecked, position, bad):
    problem = make_problem(CASES["packed"], FP32)
    problem.cu_seqlens[position] = bad
    project(problem, FP32)
    assert b"cu_seqlens must" in host.assertion.value


def test_tokens_without_a_segment_are_refused(host, unchecked):
    problem = make_problem(replace(CASES["lora_only"], packed=True), FP32)
    problem.cu_seqlens = problem.cu_seqlens[:1]
    with pytest.raises(ValueError, match="the batch has 0 samples"):
        project(problem, FP32)


def test_a_failed_launch_raises(host):
    host.refuses.value = 1
    with pytest.raises(RuntimeError, match="launching kron_and_shrink failed: invalid configuration"):
        project(make_problem(CASES["padded"], FP32), FP32)


def test_a_width_past_the_limit_is_refused(host):
    assert cuda.refusal(CPU, torch.float32, [ProjectionShape(2**30, 8, (), ())]) is None
    assert "limit" in cuda.refusal(CPU, torch.float32, [ProjectionShape(8, 2**31, (), ())])


@pytest.mark.parametrize(
    ("samples", "length", "suits"), [(1, 1, True), (64, 1, True), (64, 4, True), (1, 128, False), (4096, 1, False)]
)
def test_auto_prefers_it_for_decoding_only(samples, length, suits):
    x = torch.empty(samples, length, 8)
    assert cuda.suits(batch_of(x, None)) is suits
    assert cuda.suits(batch_of(x.flatten(0, 1), torch.arange(samples + 1) * length)) is suits
