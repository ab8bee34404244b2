"""The CPU kernels' own product on vectors: workers that share strips, and shared LoRAs as more of its depth."""

import pytest
import torch

from m2a_kernels import m2a_linear
from m2a_kernels.backends import cpu
from m2a_kernels.checks.accuracy import check_case, relative_error
from m2a_kernels.checks.cases import Case, Output
from m2a_kernels.checks.problem import Target

BF16 = Target("cpu", torch.device("cpu"), torch.bfloat16, "inside")


@pytest.fixture
def pairs():
    if "avx512_bf16" not in cpu.INSTRUCTION_SETS:
        pytest.skip("needs bf16 instructions")
    with cpu.using("avx512_bf16"):
        yield


@pytest.mark.parametrize("name", [name for name in cpu.INSTRUCTION_SETS if name != "amx"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(
    ("tokens", "d_in", "d_out"),
    [(700, 130, 9), (7, 300, 1001), (149, 2100, 333)],
    ids=["one strip", "one chunk", "a sum in parts"],
)
def test_the_product_is_the_same_whoever_takes_its_rows(threads, name, dtype, tokens, d_in, d_out):
    generator = torch.Generator().manual_seed(0)
    x, weight, dy = (
        torch.randn(shape, generator=generator).to(dtype) for shape in ((tokens, d_in), (d_out, d_in), (tokens, d_out))
    )
    x.requires_grad_()

    def passes():
        with cpu.using(name):
            y = m2a_linear(x, weight, backend="cpu", schedule="inside")
            return y, torch.autograd.grad(y, x, dy)[0]

    shared = [passes() for _ in range(3)]
    torch.set_num_threads(1)
    alone = passes()
    for own, exact in zip(alone, (x.double() @ weight.double().T, dy.double() @ weight.double()), strict=True):
        assert relative_error(own, exact) < (2e-6 if dtype == torch.float32 else 2**-8)
    assert all(torch.equal(*pair) for each in shared for pair in zip(each, alone, strict=True))


@pytest.mark.parametrize("source", ["weight", "transposed"])
@pytest.mark.parametrize("dropout", [0.0, 0.2])
@pytest.mark.parametrize(("d_in", "d_out", "ranks"), [(577, 401, (16,)), (9, 70, (33, 1, 70)), (2100, 40, (7,))])
def test_shared_loras_of_any_rank(pairs, threads, source, dropout, d_in, d_out, ranks):
    """Two projections of one input add to the same gradient."""
    output = Output(d_out, ranks, (), source, dropout=dropout)
    check_case(Case(d_in, (output, output), (101,), frozen=("weight", "bias")), BF16)
