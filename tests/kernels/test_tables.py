"""A table may be some columns of a wider tensor, as each layer's share of a model's rows is."""

import pytest
import torch
from support.spied_passes import after_each

from m2a_kernels import Kron, LoRA, m2a_adapters, m2a_linear
from m2a_kernels.checks.accuracy import relative_error


def layer(x, weight, c, wide, first, ids, backend, schedule="auto"):
    table = wide[:, first : first + 24].unflatten(1, (4, 6))
    return m2a_linear(x, weight, kron=[Kron(c, table, ids)], backend=backend, schedule=schedule)


def check_in_place(run, backend, device, columns, first, schedule="auto"):
    generator = torch.Generator().manual_seed(columns)
    shapes = [(3, 2, 12), (18, 12), (3, 3), (5, columns), (3, 2, 18)]
    *leaves, dy = (torch.randn(shape, generator=generator).to(device).requires_grad_() for shape in shapes)
    wide, ids, seen = leaves[-1], torch.tensor([4, -1, 1], device=device), []
    wide.detach()[:, :first] = wide.detach()[:, first + 24 :] = torch.nan

    def look(batch, tensors, *rest):
        seen.extend((tensor.data_ptr(), tensor.stride(0)) for tensor in tensors if tensor.shape == (5, 4, 6))

    def results(y):
        return y, *torch.autograd.grad(y, leaves, dy)

    expected = results(layer(*leaves, first, ids, "reference"))
    with after_each(backend, "forward", look), after_each(backend, "backward", look):
        for _ in range(2):  # before there is a plan, and after
            actual = results(run(*leaves, first, ids, backend, schedule))
            assert all(relative_error(one, other.double()) < 2e-6 for one, other in zip(actual, expected, strict=True))
    assert seen == [(wide[0, first].data_ptr(), columns)] * 4


@pytest.mark.parametrize("schedule", ["beside", "inside"])
@pytest.mark.parametrize(("columns", "first"), [(64, 8), (31, 3)], ids=["aligned", "misaligned"])
def test_a_slice_is_read_where_it_lies(fast, columns, first, schedule):
    check_in_place(layer, fast.backend, fast.device, columns, first, schedule)


def test_compiled_code_does_not_copy_it_either():
    torch.compiler.reset()
    check_in_place(torch.compile(layer, fullgraph=True, backend="aot_eager"), "cpu", "cpu", 31, 3)


def test_a_row_stride_past_32_bits(fast):
    """Only the two rows are ever touched, so on the CPU the rest takes address space and no memory."""
    table = torch.empty(2**31 + 80, dtype=torch.float16, device=fast.device).as_strided((2, 8, 8), (2**31 + 16, 8, 1))
    table[0], table[1] = torch.nan, torch.eye(8)
    x = torch.arange(8.0, device=fast.device).half()[None].requires_grad_()
    kron = Kron(x.new_ones(1, 1), table, torch.tensor([1], device=fast.device))
    y = m2a_linear(x, x.new_zeros(8, 8), kron=[kron], backend=fast.backend)
    assert torch.equal(y, x) and torch.equal(torch.autograd.grad(y, x, x)[0], x)


@pytest.mark.parametrize("backend", ["reference", "cpu"])
def test_a_closed_gate_reads_no_row(backend):
    x, a, b = torch.randn(2, 3, 8), torch.randn(2, 4, 8), torch.randn(2, 6, 4)
    a[1] = b[1] = torch.nan
    leaves = [tensor.requires_grad_() for tensor in (x, a, b)]
    y = m2a_adapters(x, lora=[LoRA(a, b, gate=torch.tensor([2.0, 0.0]), ids=torch.tensor([0, 1]))], backend=backend)
    expected = torch.stack([2 * x[0] @ a[0].T @ b[0].T, torch.zeros(3, 6)])
    torch.testing.assert_close(y, expected)
    torch.testing.assert_close(torch.autograd.grad(y.sum(), leaves), torch.autograd.grad(expected.sum(), leaves))
