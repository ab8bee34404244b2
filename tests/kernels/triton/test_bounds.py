"""The kernels stay within their tensors: with values that no host has checked, and with offsets past 32 bits."""

import pytest
import support.quick_interpreter  # noqa: F401
import torch
from triton.runtime.interpreter import InterpretedFunction, interpreter_builder

from m2a_kernels import Kron, LoRA, Projection, m2a_projections
from m2a_kernels.backends import triton as backend
from m2a_kernels.backends.triton.launch import INTERPRETED
from m2a_kernels.call import Call, batch_of, flatten
from m2a_kernels.form import Form

pytestmark = [
    pytest.mark.skipif(not INTERPRETED, reason="needs Triton's interpreter"),
    pytest.mark.parametrize("schedule", ["beside", "inside"]),
]


def draw(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))).half() / 2


def both_passes(ids, cu_seqlens, schedule):
    """Run the backend with no check before it. Every tensor lies between NaNs, which must be neither read nor lost."""
    fences = []

    def fenced(values):
        fences.append(torch.full((3, *values.shape), torch.nan, dtype=values.dtype))
        return fences[-1][1].copy_(values)

    shapes = [(6, 8), (2, 8), (8, 2), (3, 1, 8), (3, 8, 1), (2, 4), (3, 4, 2), (4, 2), (3, 2, 4)]
    x, a, b, own_a, own_b, c, d, narrow_c, narrow_d = trained = [fenced(draw(*shape)) for shape in shapes]
    grads = [fenced(draw(*shape)) for shape in shapes]
    weight, y, dy, hidden = (fenced(draw(*shape)) for shape in [(8, 8), (6, 8), (6, 8), (6, 7)])
    ids = torch.tensor(ids, dtype=torch.int64)
    lora = [LoRA(a, b, gate=fenced(torch.ones(len(ids)))), LoRA(own_a, own_b, ids=ids)]
    kron = [Kron(c, d, ids), Kron(narrow_c, narrow_d, ids)]
    call = Call(x, [Projection(weight, None, lora, kron)], torch.tensor(cu_seqlens, dtype=torch.int32))
    tensors, _, scalars = flatten(call)
    wanted = [slot for slot, tensor in enumerate(tensors) if any(tensor is one for one in trained)]
    passes, batch = backend.Passes(Form(call, schedule, wanted)), batch_of(x, call.cu_seqlens, scalars)
    passes.forward(batch, tensors, [y], hidden)
    passes.backward(batch, tensors, hidden, [dy], grads)
    assert all(fence[1].isfinite().all() and fence[::2].isnan().all() for fence in fences)
    return y, *grads


def test_bad_ids_and_boundaries_are_masked(monkeypatch, schedule):
    # Bad boundaries may leave a token in no sample, and its scratch memory unwritten.
    monkeypatch.setattr(torch.Tensor, "new_empty", torch.Tensor.new_zeros)
    expected = both_passes([-1, 1, -1], [0, 2, 4, 6], schedule)
    for ids in ([3, 1, -2], [2**32 + 1, 1, -(2**40)]):
        assert all(map(torch.equal, both_passes(ids, [0, 2, 4, 6], schedule), expected))
    for cu_seqlens in ([-3, 2, 4, 9], [0, 5, 1, 6], [4, 900, -900, 2], [0, 2**31 - 1, -2, 6]):
        both_passes([0, 1, 2], cu_seqlens, schedule)
    with pytest.raises(ValueError, match="no segments"):
        both_passes([], [0], schedule)


@pytest.mark.parametrize("side", [4, 8], ids=["narrow", "wide"])
def test_offsets_past_32_bits(monkeypatch, schedule, side):
    """Run only each launch's first and last programs, so that only a few pages of these 4 GB tensors come to exist."""
    run, set_dim, set_index = (
        InterpretedFunction.run,
        interpreter_builder.set_grid_dim,
        interpreter_builder.set_grid_idx,
    )

    def at_the_ends(kernel, *arguments, grid, **options):
        chosen = (0, 1, 2, 3, grid[0] - 2, grid[0] - 1)
        with monkeypatch.context() as patch:
            patch.setattr(interpreter_builder, "set_grid_dim", lambda x, y, z: set_dim(grid[0], y, z))
            patch.setattr(interpreter_builder, "set_grid_idx", lambda x, y, z: set_index(chosen[x], y, z))
            run(kernel, *arguments, grid=(len(chosen),), **options)

    monkeypatch.setattr(InterpretedFunction, "run", at_the_ends)
    monkeypatch.setattr("m2a_kernels.ranges.Guards.check", lambda *arguments: None)  # It would read every id.
    samples = 2**25 + 1
    x, d = (torch.empty(samples, *shape, dtype=torch.float16) for shape in ([64], [side, 64 // side]))
    ids = torch.empty(samples, dtype=torch.int64)
    x[-1], d[-1], ids[-2:] = draw(64), draw(side, 64 // side), samples - 1
    a, b, c, weight = draw(1, 64), draw(64, 1), draw(64 // side, side), draw(64, 64) * (schedule == "inside")
    projection = Projection(weight if schedule == "inside" else None, None, [LoRA(a, b)], [Kron(c, d, ids)])
    (y,) = m2a_projections(x, [projection], backend="triton", schedule=schedule)
    dense = (weight.double() + b.double() @ a.double()).T + torch.kron(c.double(), d[-1].double())
    expected = x[-1].double() @ dense
    assert (y[-1] - expected).norm() < 1e-3 * expected.norm()
