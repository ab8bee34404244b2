"""What the conformance suite cannot know about these kernels: their blocks, their branches, and what they skip."""

from dataclasses import replace

import pytest
import support.quick_interpreter  # noqa: F401
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support.planned_launches import DEVICE, planned_launches

from m2a_kernels import LoRA, m2a_adapters
from m2a_kernels.backends import triton as backend
from m2a_kernels.backends.triton.launch import INTERPRETED
from m2a_kernels.backends.triton.tiles import CHIPS, fixed_tiles
from m2a_kernels.call import ProjectionShape
from m2a_kernels.checks.accuracy import check_case, relative_error
from m2a_kernels.checks.cases import Case, Output
from m2a_kernels.checks.dry_run import launches_of
from m2a_kernels.checks.problem import Target, make_problem, solve
from m2a_kernels.entry import forget_plans

FP16, FP32 = torch.float16, torch.float32
schedules = pytest.mark.parametrize("schedule", ["beside", "inside"])


def target(schedule="beside", dtype=FP16):
    return Target("triton", DEVICE, dtype, schedule)


@pytest.fixture
def wide(monkeypatch):
    """The interpreter is quick only with short sides, which would make most of these terms narrow."""
    monkeypatch.setattr("m2a_kernels.terms._NARROW", 0)
    forget_plans()
    yield
    forget_plans()


def named(name, launches):
    return [launch for launch in launches if launch.name == name]


BLOCK_CASES = {
    "p_and_n_in_blocks": Case(140, (Output(210, (2,), ((70, 2, 3, 70),)),), (2, 3), packed=True, ids=(1, 0)),
    "q_and_m_in_blocks": Case(140, (Output(140, (2,), ((2, 70, 70, 2),)),), (2, 3), packed=True, ids=(1, 0)),
    "many_tiles_and_chunks": Case(16, (Output(16, (2,), ((2, 8, 2, 8),), gated=(0,)),), (530, 3), packed=True),
    "groups_of_tiles": Case(16, (Output(144, (), ((1, 16, 9, 16),)),), (2,) * 11, frozen=("c", "d")),
}


@schedules
@pytest.mark.parametrize("name", BLOCK_CASES)
def test_sizes_past_one_block(name, schedule, wide):
    check_case(BLOCK_CASES[name], target(schedule))


def kron_case(*shapes):
    p, q, m, n = shapes[0]
    return Case(p * q, (Output(m * n, (), shapes, "base"),), (2, 1, 1), packed=True, ids=(1, 0, -1))


# With each case, the launches of the streaming kernel for y and then for dx: their warps, and "r" where the factors
# stay resident or "l" where they are loaded for each token.
STREAMS = {
    "one_warp": (kron_case(*[(32, 24, 24, 32)] * 2), FP16, "1r 1r"),
    "one_long_side": (kron_case(*[(128, 32, 32, 32)] * 2), FP16, "2r 4r"),
    "sides_of_64": (kron_case(*[(64, 64, 64, 64)] * 2), FP16, "4r 4r"),
    "p_past_one_product": (kron_case((260, 3, 8, 9)), FP16, "2l 4r"),
    "q_past_one_product": (kron_case((3, 260, 9, 8)), FP16, "2l 2r"),
    "too_large_to_stay": (kron_case((130, 70, 8, 8)), FP16, "2l 4r"),
    "too_large_to_stay_for_dx": (kron_case((8, 8, 130, 70)), FP16, "4r 2l"),
    "too_large_in_float32": (kron_case((130, 3, 20, 8)), FP32, "4l 4r"),
    "a_pass_for_each_grid": (kron_case((8, 6, 6, 8), (8, 6, 16, 3), (3, 16, 6, 8)), FP16, "1r 1r 1r 1r"),
    "half_rows_join_the_grid": (kron_case((8, 6, 6, 8), (8, 6, 12, 4), (4, 12, 6, 8)), FP16, "1r 1r"),
    "half_rows_past_one_block": (kron_case((3, 4, 2, 80), (3, 4, 4, 40)), FP16, "2r 2r"),
    "more_terms_than_stay": (kron_case(*[(20, 20, 20, 20)] * 3), FP32, "4r 4r 4r 4r"),
    "resident_then_loaded": (kron_case((26, 20, 8, 8), (260, 2, 8, 8)), FP16, "1r 2l 1r 4r"),
}


@pytest.mark.parametrize("name", STREAMS)
def test_each_form_of_the_streaming_kernel(name, wide):
    case, dtype, expected = STREAMS[name]
    with planned_launches() as launches:
        check_case(case, target(dtype=dtype))
    streams = named("kron", launches["forward"] + launches["backward"])
    forms = [f"{one.tiles.warps}{'r' if job.resident else 'l'}" for one in streams for job in one.plan.jobs]
    if backend.chip_of(DEVICE) == CHIPS["sm_90"]:  # Another card's shared memory holds other sizes.
        assert forms == expected.split()


@pytest.mark.parametrize(
    "name", ["one_warp", "one_long_side", "sides_of_64", "p_past_one_product", "half_rows_join_the_grid"]
)
def test_nan_stays_in_its_sample_and_its_row(name, wide):
    """Padding to a block reaches into the next token, so the NaN is put between two samples."""
    case, dtype, _ = STREAMS[name]
    problem = make_problem(replace(case, lengths=(1, 1, 1), ids=(0, 1, 2), frozen=("c",)), target(dtype=dtype))
    expected = solve(problem, target(dtype=dtype))
    problem.x.detach()[1] = problem.dys[0][1] = torch.nan
    actual = solve(problem, target(dtype=dtype))
    spoilt = {"0.y": 1, "x": 1} | {f"0.kron{k}.d": term.ids[1] for k, term in enumerate(problem.projections[0].kron)}
    for key, row in spoilt.items():
        assert actual[key][row].isnan().all(), key
        actual[key][row] = expected[key][row]
        assert torch.equal(actual[key], expected[key]), key


def test_projections_whose_factors_need_different_warps():
    outputs = (Output(64 * 8, (), ((8, 8, 64, 8),)), Output(64, (), ((8, 8, 8, 8),)), Output(64, (), ((8, 8, 8, 8),)))
    with planned_launches() as launches:
        check_case(Case(64, outputs, (2, 2), ids=(1, 0, -1)), target())
    assert [(one.tiles.warps, len(one.plan.jobs)) for one in named("kron", launches["forward"])] == [(1, 2), (4, 1)]


def test_a_narrow_value_projection_shares_the_querys_pass_over_dx():
    outputs = (Output(256, (), ((16, 16, 16, 16),) * 2), Output(64), Output(64, (), ((32, 8, 8, 8),) * 2))
    with planned_launches() as launches:
        check_case(Case(256, outputs, (2, 2, 2), ids=(1, 0, -1)), target())
    assert len(named("kron", launches["backward"])) == 1


def lora_case(*ranks, dropout=0.0, gated=(), projections=1):
    return Case(24, (Output(40, ranks, gated=gated, dropout=dropout),) * projections, (3, 3, 3))


@pytest.mark.parametrize(
    ("case", "with_a", "with_b"),
    [
        (lora_case(8, 5, gated=(1,)), [2], [2]),
        (lora_case(8, 5, gated=(0, 1)), [2], [2]),
        (lora_case(104, 24, 3, gated=(2,)), [2, 1], [2, 1]),
        (lora_case(8, 33, gated=(1,)), [1, 1], [1, 1]),
        (lora_case(8, 5, dropout=0.25), [1, 1], [2]),
        (lora_case(8, 5, projections=2), [4], [2, 2]),
    ],
    ids=["joined", "all_gated", "too_many_ranks", "large_and_gated", "dropout", "two_projections"],
)
def test_lora_terms_share_a_product_where_they_can(case, with_a, with_b):
    with planned_launches() as launches:
        check_case(case, target())
    for direction, expected in (("forward", with_a), ("backward", with_b)):
        (shrink,) = named("shrink", launches[direction])
        assert [len(joined.terms) for job in shrink.plan.jobs for joined in job.products] == expected


def test_narrow_terms_join_the_first_product_and_tables_share_its_loads():
    with planned_launches() as launches:
        check_case(Case(48, (Output(48, (8, 5), ((12, 4, 4, 12),) * 2, tables=("", "b")),), (3, 3, 3)), target())
    (forward,), (backward,) = (named("shrink", own)[0].plan.jobs for own in launches.values())
    assert [len(joined.terms) for joined in forward.products] == [4]
    assert [joined.table is not None for joined in backward.products] == [False, True, True, True]


def test_shared_factors_of_a_high_rank_keep_no_sums_for_each_sample():
    case = Case(48, (Output(48, (128,), ((12, 4, 4, 12),)),), (3, 3, 3))
    plans = [launch.plan for name, launch, _ in launches_of(case, FP16, CHIPS["sm_90"], "auto") if "grads" in name]
    assert [job.ranks for plan in plans if plan.by_sample for job in plan.jobs] == [16]


def test_a_sample_longer_than_a_span_of_tokens():
    case = Case(16, (Output(16, (2,), ((8, 2, 2, 8),), tables=("ab",)),), (1030, 0, 3), packed=True, ids=(1, 0, 0))
    check_case(case, target())


def test_a_frozen_term_between_two_that_train():
    results = []
    for one in (target(dtype=FP32), replace(target(dtype=FP32), backend="reference")):
        problem = make_problem(replace(lora_case(3, 4, 5), frozen=("x",)), one)
        for name in ("0.lora1.a", "0.lora1.b"):
            problem.leaves.pop(name).requires_grad_(False)
        results.append(solve(problem, one))
    assert all(relative_error(results[0][name], value.double()) < 2e-6 for name, value in results[1].items())


@pytest.mark.parametrize(("open_rank", "closed"), [(0, 1), (0, 2), (128, 1)], ids=["alone", "joined", "apart"])
def test_a_closed_gate_skips_the_factors(open_rank, closed):
    """A term that is joined with an open one is multiplied by zeros instead, as it is in the reference."""
    x, dy = torch.ones(2, 2, 3, 8, dtype=FP16, device=DEVICE)
    lora = [LoRA(x.new_ones(open_rank, 8), x.new_ones(8, open_rank))] if open_rank else []
    lora += [LoRA(x.new_full((2, 8), torch.nan), x.new_full((8, 2), torch.nan), gate=x.new_zeros(2))] * closed
    y = m2a_adapters(x.requires_grad_(), lora=lora, backend="triton")
    assert y.eq(8 * open_rank).all()
    assert torch.autograd.grad(y, x, dy)[0].eq(8 * open_rank).all()


def test_more_segments_than_one_step_of_the_search():
    lengths = (1, *[0] * 127, 2, 0, 0, 3)
    check_case(
        Case(4, (Output(4, (1,), ((2, 2, 2, 2),), gated=(0,)),), lengths, packed=True, frozen=("x", "c")), target()
    )


def test_a_token_14336_wide():
    case = Case(16, (Output(14336, (1,), ((4, 4, 64, 224),)),), (1, 1), ids=(1, -1))
    check_case(case, target())


@settings(max_examples=4)
@given(
    st.tuples(*[st.integers(1, 19)] * 4),
    st.lists(st.integers(0, 20), min_size=1, max_size=3),
    st.booleans(),
    st.sampled_from(["", "a", "b", "ab"]),
)
def test_any_shape(shape, lengths, fused, tables):
    p, q, m, n = shape
    output = Output(m * n, (3,), (shape,), "transposed", tables=(tables,))
    # In float32 the rule's margin covers results of so few elements that PyTorch's error may happen to be 0.
    case = Case(p * q, (output,), (*lengths, 4), packed=True)
    check_case(case, target("inside" if fused else "beside", FP32))


@pytest.mark.skipif(not INTERPRETED, reason="needs Triton's interpreter")
@schedules
def test_a_consumer_cards_tiles(monkeypatch, schedule):
    monkeypatch.setattr(backend, "chip_of", lambda device: CHIPS["sm_86"])
    with planned_launches() as launches:
        check_case(Case(80, (Output(80, (20,), ((2, 40, 40, 2),)),), (5, 5), ids=(1, 0)), target(schedule))
    assert named("shrink", launches["forward"])[0].tiles == fixed_tiles("shrink", CHIPS["sm_86"], FP16)


def test_refusals(monkeypatch):
    shapes = [ProjectionShape(8, 8, (2,), ())]
    assert backend.refusal(DEVICE, torch.float16, shapes) is None
    assert "width" in backend.refusal(DEVICE, torch.float16, [ProjectionShape(8, 2**21, (), ())])
    assert "factor" in backend.refusal(DEVICE, torch.float16, [ProjectionShape(8, 2**20, (2048,), ())])
    monkeypatch.setattr(backend, "INTERPRETED", True)
    assert "bfloat16" in backend.refusal(DEVICE, torch.bfloat16, shapes)
    monkeypatch.setattr(backend, "chip_of", lambda device: CHIPS["sm_80"]._replace(arch=75))
    assert "7.5" in backend.refusal(DEVICE, torch.float16, shapes)
    monkeypatch.setattr(backend, "INTERPRETED", False)
    assert "needs a GPU" in backend.refusal(torch.device("cpu"), torch.float16, shapes)
