"""The kernels under the address, undefined-behaviour and thread sanitizers, with a host thread for each CUDA thread."""

import math
import shutil

import pytest
import torch
from support.cuda_host import ADDRESS, SOURCES, THREAD, as_cuda_backend, build_sanitized

from m2a_kernels import Kron, LoRA, m2a_adapters
from m2a_kernels.checks.accuracy import check_case
from m2a_kernels.checks.cases import Case, Output
from m2a_kernels.checks.conformance import Target
from m2a_kernels.row_adam import row_adam_step

CPU = torch.device("cpu")
FP32, BF16, FP16 = (Target("cuda", CPU, dtype) for dtype in (torch.float32, torch.bfloat16, torch.float16))
# Between them these go twice round every loop that holds a barrier, and end each dimension inside a tile.
CASES = {
    "every_kind_of_term": Case(
        48,
        (Output(40, (8, 3), ((8, 6, 5, 8),) * 2, "base", gated=(1,), dropout=0.25),),
        (2, 0),
        packed=True,
        ids=(2, 0),
    ),
    "long_sums": Case(65 * 66, (Output(6, (), ((65, 66, 2, 3),), "none"),), (1,), frozen=("x", "c")),
    "long_sums_backward": Case(6, (Output(65 * 66, (), ((2, 3, 65, 66),), "none"),), (1,), frozen=("d",)),
    "thin_terms": Case(
        32,
        (Output(40, (8, 4), ((8, 4, 4, 10), (32, 1, 5, 8)), "base", gated=(1,), dropout=0.25, tables=("ab", "b")),),
        (1, 0, 1),
        packed=True,
        ids=(2, 0),
    ),
    "tokens_in_slices": Case(7, (Output(5, (5,), (), "none", tables=("a",)),), (9,), frozen=("x",)),
    "long_thin_sums": Case(1100, (Output(3, (2,), (), "none"),), (1,), frozen=("x", "a")),
}


@pytest.fixture(scope="module")
def address_sanitized(tmp_path_factory):
    return build_sanitized(tmp_path_factory.mktemp("address"), ADDRESS)


@pytest.fixture(scope="module")
def thread_sanitized(tmp_path_factory):
    return build_sanitized(tmp_path_factory.mktemp("thread"), THREAD)


@pytest.fixture(params=["address_sanitized", "thread_sanitized"])
def sanitized(request):
    with as_cuda_backend(request.getfixturevalue(request.param)):
        yield


@pytest.mark.parametrize("case", CASES)
def test_kernels_are_clean(sanitized, case):
    check_case(CASES[case], BF16)


def test_row_adam_is_clean(sanitized):
    table, *state = torch.zeros(2, 1031), torch.zeros(2, 1031), torch.zeros(2), torch.zeros(2)
    ids, grad = torch.tensor([1, 2]), torch.ones(2, 1031)  # The second id is past the table.
    row_adam_step(table, *state, ids, grad, lr=0.5, betas=(0.9, 0.99), eps=0.0, decay=torch.ones(2))
    torch.testing.assert_close(table, torch.tensor([[0.0], [-0.5]]).expand(2, 1031))


@pytest.mark.parametrize("target", [FP32, FP16], ids=["float32", "float16"])
def test_wide_accesses_stay_aligned_and_in_bounds(address_sanitized, target):
    with as_cuda_backend(address_sanitized):
        check_case(Case(35, (Output(33, (3, 9), ((7, 5, 3, 11),)),), (1, 1, 1)), target)
        check_case(Case(36, (Output(24, (4, 8), ((9, 4, 2, 12),), tables=("ab", "ab")),), (1, 1, 1)), target)
        check_case(Case(90, (Output(90, (10,), ((9, 10, 10, 9),)),), (1, 1, 1), fp32_factors=True), target)


def test_misaligned_tensors_are_read_narrowly(address_sanitized):
    x, a, b, c, d = (
        torch.ones(1 + math.prod(shape), dtype=torch.bfloat16)[1:].view(shape).requires_grad_()
        for shape in [(1, 64), (8, 64), (64, 8), (8, 8), (1, 8, 8)]
    )
    with as_cuda_backend(address_sanitized):
        y = m2a_adapters(x, lora=[LoRA(a, b)], kron=[Kron(c, d, torch.tensor([0]))], base=x, backend="cuda")
        y.backward(x)
    assert (y == 576).all() and (d.grad == 64).all()  # 1 + 512 + 64, rounded to bfloat16


@pytest.mark.parametrize("bounds", [[0, 10**9, 3], [-(10**9), 2, 2**31 - 1], [3, 1, 0]])
def test_bad_ids_and_boundaries_touch_nothing_outside(address_sanitized, monkeypatch, bounds):
    monkeypatch.setattr("m2a_kernels.ranges.Guards.check", lambda *arguments: None)  # as on a GPU
    shapes = [(3, 16), (2, 2, 16), (16, 2), (4, 4), (2, 4, 4)]
    x, a, b, c, d = (torch.ones(shape, requires_grad=True) for shape in shapes)
    kron = [Kron(c, d, torch.tensor(ids)) for ids in ([2, 1], [-2, 2**40])]
    kron.append(
        Kron(torch.ones(8, 2, requires_grad=True), torch.ones(2, 2, 8, requires_grad=True), torch.tensor([1, -2]))
    )
    lora = [LoRA(a, b, gate=torch.ones(2), ids=torch.tensor([2**40, 1]))]
    with as_cuda_backend(address_sanitized):
        y = m2a_adapters(x, lora=lora, kron=kron, cu_seqlens=torch.tensor(bounds), backend="cuda")
        y.sum().backward()
    assert all(tensor.isfinite().all() for tensor in (y, x.grad, a.grad, b.grad, c.grad, d.grad))


def test_removing_a_barrier_is_caught(tmp_path):
    sources = shutil.copytree(SOURCES, tmp_path / "sources")
    for name, after in (("tile.cuh", "\n    tile.multiply("), ("thin.cuh", "\n    }\n")):
        text = (sources / name).read_text()
        assert text.count("__syncthreads();" + after) == 1
        (sources / name).write_text(text.replace("__syncthreads();" + after, after))
    wide, narrow = (Case(16, (Output(16, (), (shape,)),), (1,)) for shape in ((4, 4, 4, 4), (8, 2, 2, 8)))
    with as_cuda_backend(build_sanitized(tmp_path, THREAD, sources)):
        for case in (wide, narrow):
            with pytest.raises(AssertionError, match="data race"):
                check_case(case, FP32)
