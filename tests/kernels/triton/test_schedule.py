"""Which kernels a call launches, and with which tiles."""

import itertools
from dataclasses import replace

import pytest
import support.quick_interpreter  # noqa: F401
import torch
import triton
from support.planned_launches import DEVICE, planned_launches

from m2a_kernels.backends.triton.launch import Setting
from m2a_kernels.backends.triton.tiles import CHIPS
from m2a_kernels.checks.accuracy import check_case
from m2a_kernels.checks.cases import CASES, Case, Output
from m2a_kernels.checks.dry_run import attention, launches_of
from m2a_kernels.checks.problem import Target, make_problem, project
from m2a_kernels.entry import forget_plans
from m2a_kernels.factors import factor_shapes


def target(schedule):
    return Target("triton", DEVICE, torch.float16, schedule)


@pytest.mark.parametrize(
    ("name", "schedule", "forward", "backward"),
    [
        ("padded", "auto", "prepare shrink kron expand", "prepare shrink kron expand lora_grads kron_grads reduce"),
        ("padded", "beside", "prepare shrink kron expand", "prepare shrink kron expand lora_grads kron_grads reduce"),
        ("padded", "inside", "prepare shrink inside", "prepare shrink inside lora_grads kron_grads reduce"),
        ("only_tables_train", "beside", "prepare shrink kron expand", "kron_grads reduce"),
        ("only_input_trains", "inside", "prepare shrink inside", "prepare shrink inside"),
        ("no_terms", "inside", "", ""),
        ("thin_fp32_factors", "auto", "prepare shrink expand", "prepare shrink expand lora_grads reduce"),
        ("lora_table_alone", "auto", "prepare shrink expand", "lora_grads reduce"),
    ],
)
def test_only_wanted_kernels_run(name, schedule, forward, backward):
    with planned_launches() as launches:
        check_case(replace(CASES[name], lengths=(3, 3)), target(schedule))
    assert [" ".join(launch.name for launch in own) for own in launches.values()] == [forward, backward]


@pytest.mark.parametrize("chip", CHIPS)
@pytest.mark.parametrize("width", [768, 1024, 2048])
def test_inside_runs_only_when_it_is_asked_for(width, chip):
    """No card has yet shown it to be right and faster."""
    square = Case(width, (Output(width, (16,), (factor_shapes(width, width),) * 2),))
    for case, schedule in itertools.product((square, attention(width, width)), ("auto", "beside", "inside")):
        names = {launch.name for _, launch, _ in launches_of(case, torch.bfloat16, CHIPS[chip], schedule)}
        assert names & {"inside", "kron"} == {"inside" if schedule == "inside" else "kron"}


@pytest.mark.parametrize("schedule", ["beside", "inside"])
def test_autotuning_leaves_no_trace(monkeypatch, schedule):
    """Terms of two shapes make a launch that adds to y in place. The last alternative is made to win."""
    times, timed, built = itertools.count(0, -1), set(), []
    tunable = Setting.tunable

    def bench(run, **options):
        timed.add(built[-1].name)
        run()
        return next(times)

    monkeypatch.setattr(triton.testing, "do_bench", bench)
    monkeypatch.setattr(Setting, "tunable", staticmethod(lambda *given: built.append(tunable(*given)) or built[-1]))
    forget_plans()
    case = Case(16, (Output(16, (2,), ((2, 8, 8, 2), (4, 4, 4, 4))),), (3,), ids=(1,))
    check_case(case, target(schedule))
    assert not timed

    monkeypatch.setenv("M2A_AUTOTUNE", "1")
    forget_plans()
    check_case(case, target(schedule))
    assert timed == {"shrink", "kron", "expand" if schedule == "beside" else "inside", "lora_grads", "kron_grads"}
    trials = next(times)
    check_case(replace(case, lengths=(2, 2)), target(schedule))
    assert next(times) == trials - 1
    forget_plans()


def test_a_planned_call_follows_pytorchs_tf32_setting(matmul):
    fp32 = replace(target("beside"), dtype=torch.float32)
    problem = make_problem(Case(16, (Output(16, (2,), ((4, 4, 4, 4),)),), (1,), ids=(1,)), fp32)
    with planned_launches() as launches:
        for precision in ("ieee", "tf32"):
            matmul.fp32_precision = precision
            for _ in range(2):
                project(problem, fp32)
    assert [launch.plan.precision for launch in launches["forward"] if launch.name == "kron"] == ["ieee", "tf32"]
