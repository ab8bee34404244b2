"""The CPU kernels on AMX: the cuts of their own product, and thin terms as more of its depth."""

import subprocess
import sys
from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from m2a_kernels.backends import cpu
from m2a_kernels.checks.accuracy import check_case, check_guarantee
from m2a_kernels.checks.cases import Case, Output
from m2a_kernels.checks.problem import Target, make_problem, solve, tables_in

pytestmark = pytest.mark.skipif(cpu.instruction_set() != "amx", reason="needs AMX")

BF16 = Target("cpu", torch.device("cpu"), torch.bfloat16)
FROZEN = ("weight", "bias")


@pytest.mark.parametrize("source", ["weight", "transposed"])
@pytest.mark.parametrize(
    ("d_in", "d_out", "tokens"),
    [(577, 1001, 45), (1024, 800, 48), (801, 40, 2100)],
    ids=["ragged strips", "rows that share cache sets", "many waiting sums"],
)
def test_every_cut_of_the_product(threads, source, d_in, d_out, tokens):
    check_case(Case(d_in, (Output(d_out, (16,), (), source),) * 2, (tokens,), frozen=FROZEN), BF16)


def test_samples_that_share_tiles_repeat_bit_for_bit(threads):
    output = Output(832, (16, 8, 8), ((200, 4, 4, 208),) * 2, gated=(1,), tables=("", "", "ab"))
    case = Case(800, (output,), (130, 1, 0, 2, 40, 97, 7, 64), packed=True, fp32_factors=True, frozen=FROZEN)
    check_case(case, BF16)
    problem = make_problem(case, BF16)
    first, second = (solve(problem, BF16) for _ in range(2))
    assert all(torch.equal(second[name], first[name]) for name in first)


@st.composite
def long_thin_cases(draw):
    q, m = (draw(st.sampled_from([4, 4, 2, 8, 1, 3, 5])) for _ in range(2))
    p, n = (draw(st.sampled_from([16, 48]) | st.integers(16, 50)) for _ in range(2))
    shapes = [(p, q, m, n), *([(p * q, 1, 1, m * n)] * draw(st.booleans()))]
    kron = tuple(draw(st.lists(st.sampled_from(shapes), max_size=3)))
    ranks = tuple(draw(st.lists(st.integers(1, 70), max_size=3)))
    tables = tuple(draw(st.sampled_from(["ab", "a", "b", ""])) for _ in ranks)
    source, dropout = draw(st.sampled_from(["weight", "transposed"])), draw(st.sampled_from([0.0, 0.0, 0.3]))
    output = Output(m * n, ranks, kron, source, gated=(1,), dropout=dropout, tables=tables)
    lengths = draw(st.permutations([draw(st.integers(112, 150)), *draw(st.lists(st.integers(0, 40), max_size=6))]))
    frozen = tuple(draw(st.sets(st.sampled_from("abcd"), max_size=2)))
    ids = tuple(draw(st.lists(st.integers(-1, 4), min_size=1, max_size=6)))
    return Case(p * q, (output,), tuple(lengths), True, draw(st.booleans()), frozen, ids)


@settings(max_examples=40)
@given(case=long_thin_cases())
def test_random_thin_terms(case):
    check_guarantee(case, BF16)


@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
def test_a_bad_row_or_sample_stays_out_of_its_neighbours(poison):
    output = Output(80, (16,), ((16, 4, 4, 20),), tables=("ab",))
    case = Case(64, (output,), (21, 3, 30, 5, 40), packed=True, frozen=FROZEN, ids=(0, 1, 2, 3, 4))
    expected = solve(make_problem(case, BF16), BF16)
    others = torch.arange(99).ne(21) & torch.arange(99).ne(22) & torch.arange(99).ne(23)
    for table in range(3):
        problem = make_problem(case, BF16)
        _, term, factor = list(tables_in(problem))[table]
        getattr(term, factor).detach()[term.ids[1], 0, 0] = poison
        actual = solve(problem, BF16)
        for name in ("0.y", "x"):
            assert torch.equal(actual[name][others], expected[name][others])
            assert not actual[name][~others].isfinite().all(1).any()

    unknown = replace(case, outputs=(replace(output, ranks=()),), ids=(0, -1, 2, 3, 4))
    problem = make_problem(unknown, BF16)
    expected = solve(problem, BF16)
    problem.x.detach()[~others] = poison
    actual = solve(problem, BF16)
    assert all(torch.equal(actual[name], expected[name]) for name in problem.leaves)


@pytest.mark.exhaustive
def test_vectors_take_over_where_linux_refuses_the_tiles():
    """It does if a thread's stack for signals is too small to hold them."""
    program = """
import ctypes
stack = ctypes.create_string_buffer(8192)
assert ctypes.CDLL(None).sigaltstack((ctypes.c_size_t * 3)(ctypes.addressof(stack), 0, len(stack)), None) == 0
import torch
from m2a_kernels import LoRA, m2a_linear
from m2a_kernels.backends import cpu
ones = torch.ones(32, 32, dtype=torch.bfloat16)
print(cpu.instruction_set(), m2a_linear(ones, ones, lora=[LoRA(ones, ones)], backend="cpu").unique().item())
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True).split() == ["avx512_bf16", "1056.0"]
