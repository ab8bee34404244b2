"""The C++ kernel against float64, on every instruction set."""

import mmap
from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support.dense_attention import Case, check, solve

from m2a_kernels.attention import attend, reference
from m2a_kernels.backends import cpu

DTYPES = (torch.float32, torch.bfloat16, torch.float16)
BUILDS = [
    pytest.param((name, dtype), id=f"{name}-{str(dtype)[6:]}")
    for name in cpu.INSTRUCTION_SETS
    for dtype in ((torch.bfloat16,) if name in cpu.BF16_SETS else DTYPES)
]
CASES = {
    "grouped": Case((64, 3, 0, 70), 9, 3, 64),
    "encoder": Case((17, 33, 1, 48, 9), 3, 3, 32, causal=False, dropout=0.1),
    "several_steps": Case((290,), 2, 1, 24, sharpness=3),
    "window": Case((230, 7), 2, 1, 8, window=35, dropout=0.3),
    "window_both_ways": Case((270,), 1, 1, 7, causal=False, window=131),
    "wide_heads": Case((40,), 2, 2, 136, causal=False),
    "more_heads_than_a_block": Case((9,), 67, 1, 5),
    "negative_scale": Case(sharpness=-1),
    "no_scale": Case(sharpness=0),
}
LAYOUTS = {
    "contiguous": lambda tensor: tensor,
    "heads_first": lambda tensor: tensor.transpose(0, 1).contiguous().transpose(0, 1),
    "among_nans": lambda tensor: torch.nn.functional.pad(tensor, (1, 2, 1, 1, 1, 1), value=torch.nan)[1:-1, 1:-1, 1:-2],
    "every_other": lambda tensor: tensor.repeat_interleave(2, 2)[..., ::2],
    "one_head_expanded": lambda tensor: tensor[:, :1].expand_as(tensor),
}


@pytest.fixture(autouse=True)
def without_the_reference(monkeypatch):
    monkeypatch.setattr(reference, "forward", None)
    monkeypatch.setattr(reference, "backward", None)


@pytest.fixture(params=BUILDS)
def dtype(request):
    with cpu.using(request.param[0]):
        yield request.param[1]


@pytest.mark.parametrize("name", CASES)
def test_results_agree_with_float64(dtype, name):
    check(CASES[name], CASES[name].tensors(dtype))


@st.composite
def calls(draw):
    """One segment has enough tokens that an error is not a matter of luck."""
    lengths = [draw(st.integers(24, 150)), *draw(st.lists(st.integers(0, 40), max_size=3))]
    key_heads = draw(st.integers(1, 3))
    case = Case(
        *(tuple(draw(st.permutations(lengths))), key_heads * draw(st.integers(1, 3)), key_heads),
        *(draw(st.integers(3, 70)), draw(st.booleans()), draw(st.none() | st.integers(3, 160))),
        draw(st.sampled_from([0.0, 0.25])),
    )
    name, dtype = draw(st.sampled_from(BUILDS)).values[0]
    return case, name, [LAYOUTS[draw(st.sampled_from(list(LAYOUTS)))](tensor) for tensor in case.tensors(dtype)]


@pytest.mark.parametrize("examples", [60, pytest.param(1000, marks=pytest.mark.exhaustive)])
def test_any_shapes_and_strides(examples):
    @settings(max_examples=examples)
    @given(calls())
    def run(call):
        case, name, tensors = call
        before = [tensor.clone() for tensor in tensors]
        with cpu.using(name):
            check(case, tensors)
        assert all(map(torch.equal, tensors, before))

    run()


@pytest.mark.parametrize("half", [False, True])
@pytest.mark.parametrize("case", [Case((260, 30), 3, 1, 32, dropout=0.1), Case((300,), 2, 2, 32, False, 45)])
def test_threads_that_share_a_segment_give_the_same_bits_each_time(threads, case, half):
    tensors = case.tensors(torch.bfloat16 if half else torch.float32)
    check(case, tensors)
    assert all(map(torch.equal, solve(case.ours, tensors), solve(case.ours, tensors)))


@pytest.mark.parametrize("case", [Case((1, 1, 0, 1), 2, 2, 1), Case((40,), 2, 2, window=1, causal=False)])
def test_a_token_that_sees_only_itself_passes_its_value_on(dtype, case):
    _, _, v, dy = tensors = case.tensors(dtype)
    y, dq, dk, dv = solve(case.ours, tensors)
    assert torch.equal(y, v) and torch.equal(dv, dy)
    assert max(dq.abs().max(), dk.abs().max()) < 1e-5


def test_huge_scores_choose_one_key(dtype):
    case = Case((150,), 1, 1, causal=False, sharpness=1e12)
    q, k, v, dy = tensors = case.tensors(dtype)
    best = (q[:, 0].double() @ k[:, 0].double().T).argmax(1)
    y, _, _, dv = solve(case.ours, tensors)
    assert torch.equal(y, v[best])
    torch.testing.assert_close(dv, torch.zeros(v.shape).index_add(0, best, dy.float()).to(dtype))


@pytest.mark.parametrize("poisoned", range(4))
def test_nan_shows_in_its_own_segment_and_in_no_other(dtype, poisoned):
    """The poisoned segment is the largest, so it also fills the buffers that the next one uses."""
    case = Case((19, 140, 21), size=21, causal=False)
    tensors = case.tensors(dtype)
    clean = solve(case.ours, tensors)
    tensors[poisoned][19:159] = torch.nan
    results = solve(case.ours, tensors)
    assert results[1][19:159].isnan().all()
    for result, wanted in zip(results, clean, strict=True):
        assert torch.equal(result[:19], wanted[:19]) and torch.equal(result[159:], wanted[159:])


def test_the_gradient_of_a_sum():
    case = Case()
    *tensors, dy = case.tensors()
    check(case, [*tensors, torch.ones(()).expand_as(dy)])


def test_dropout_drops_its_share_anew_in_each_call_and_each_head():
    case = Case((64, 64), 2, 1, 64, causal=False, dropout=0.25, sharpness=0)
    q, k, _, _ = case.tensors()
    v = torch.eye(64).repeat(2, 1)[:, None]
    torch.manual_seed(0)
    first, second = (case.ours(q, k, v) == 0 for _ in range(2))
    assert first.float().mean().item() == pytest.approx(0.25, abs=0.015)
    for one, other in ((first, second), (first[:, 0], first[:, 1]), (first[:64], first[64:])):
        assert (one & other).float().mean().item() == pytest.approx(0.25**2, abs=0.01)


def test_a_row_too_long_for_any_dense_formula():
    """Its scores would take 160 GB."""
    short = Case((3,), 1, 1, 4)
    case, tensors = replace(short, lengths=(3,) * 66_000), short.tensors()
    results = solve(case.ours, [tensor.repeat(66_000, 1, 1) for tensor in tensors])
    for result, wanted in zip(results, solve(short.dense, tensors), strict=True):
        torch.testing.assert_close(result, wanted.repeat(66_000, 1, 1))


def test_offsets_past_32_bits():
    case = Case((3,), 1, 1)
    tensors = case.tensors(torch.bfloat16)
    # Only the pages that are touched take memory.
    memory = torch.frombuffer(mmap.mmap(-1, 2**32 + 4096), dtype=torch.bfloat16)
    apart = [memory.as_strided((3, 1, 16), (2**30, 16, 1), 16 * i).copy_(each) for i, each in enumerate(tensors)]
    assert all(map(torch.equal, solve(case.ours, apart), solve(case.ours, tensors)))


def test_only_the_inputs_the_output_and_the_log_sums_are_saved():
    case, saved = Case(dropout=0.1), []
    q, k, v, _ = (LAYOUTS["heads_first"](tensor).requires_grad_() for tensor in case.tensors(torch.bfloat16))
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor) or tensor, lambda tensor: tensor):
        y = attend(q, k, v, case.bounds, 37, **case.options)
    known = {tensor.data_ptr() for tensor in (q, k, v, y)}
    assert [tuple(tensor.shape) for tensor in saved if tensor.data_ptr() not in known] == [(43, 4), (5,), (1,)]
