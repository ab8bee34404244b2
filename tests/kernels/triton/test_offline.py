"""The kernels compile for each target, within its limits."""

import re
from dataclasses import replace
from unittest import mock

import pytest
import torch
from support.triton_compiler import compiling

from m2a_kernels.backends.triton import compiler
from m2a_kernels.backends.triton.compiler import compile_launch
from m2a_kernels.backends.triton.tiles import CHIPS
from m2a_kernels.checks.cases import Case, Output
from m2a_kernels.checks.dry_run import launches_of
from m2a_kernels.checks.offline import RECIPES, TARGETS, Report, check

COMMON = {"forward prepare", "backward lora_grads", "backward kron_grads", "backward reduce"}
KERNELS = {
    "beside": COMMON | {"forward shrink", "backward shrink", "forward kron", "backward kron"},
    "inside": COMMON | {"forward inside", "backward inside"},
}
SHARED_KB = {"sm_80": 163, "sm_86": 99, "sm_90": 227, "sm_100": 227, "gfx942": 64}
# Every target, dtype and recipe, but not every combination: `offline --full` has those.
BUILDS = [
    ("sm_80", "bfloat16", "bert"),
    ("sm_86", "float16", "llama_dropout"),
    *(("sm_90", "bfloat16", recipe) for recipe in ("bert", "bert_rank_128", "llama", "llama_dropout")),
    ("sm_90", "float32", "bert"),
    ("sm_100", "bfloat16", "bert"),
    ("gfx942", "bfloat16", "bert"),
]


def builds():
    """*Inside* is slow to compile, so `make test` does that only for the H100 in bf16."""
    for target, dtype, recipe in BUILDS:
        for schedule in ("beside", "inside"):
            further = recipe == "bert_rank_128" or (schedule == "inside" and (target, dtype) != ("sm_90", "bfloat16"))
            yield pytest.param(target, dtype, recipe, schedule, marks=[pytest.mark.exhaustive] * further)


def test_every_target_is_built():
    assert {target for target, _, _ in BUILDS} == set(TARGETS)


@pytest.mark.parametrize(("target", "dtype", "recipe", "schedule"), list(builds()))
@compiling(90)
def test_every_kernel_compiles_within_the_chips_limits(target, dtype, recipe, schedule):
    reports = list(check(RECIPES[recipe], getattr(torch, dtype), target, [schedule]))
    missing = KERNELS[schedule] - {report.kernel for report in reports}
    assert not missing, missing
    for report in reports:
        assert report.registers > 0, report
        assert report.shared <= SHARED_KB[target] * 1024, report
        assert report.asserts == (report.kernel == "forward prepare"), report
        if dtype != "float32":
            assert report.tensor_cores != report.kernel.endswith(("prepare", "reduce")), report
            assert report.spilled == 0 or not target.startswith("sm_"), report
        assert not report.faults, report


@pytest.mark.parametrize(
    "target", ["gfx942", *(pytest.param(name, marks=pytest.mark.exhaustive) for name in ("sm_80", "sm_86", "sm_100"))]
)
@compiling(90)
def test_the_kernels_that_gather_compile_too(target):
    """`test_counts.py` holds them to the limits of sm_90."""
    recipe = RECIPES["bert_side_4"]
    case = replace(recipe, outputs=(replace(recipe.outputs[0], tables=("ab",)),))
    reports = list(check(case, torch.bfloat16, target, ["beside"]))
    assert len(reports) == 8 and not any(report.faults for report in reports), list(map(str, reports))


@pytest.mark.parametrize("change", [{"spilled": 8}, {"unsound": ("it has a race",)}, {"tensor_cores": False}])
def test_a_report_names_its_fault(change):
    sound = Report("sm_90", "forward kron", "bfloat16", 768, 64, 0, 100, True, False, ())
    assert not sound.faults
    (fault,) = replace(sound, **change).faults
    assert fault in str(replace(sound, **change))


def float32_code(case, name, form):
    launches = launches_of(case, torch.float32, CHIPS["sm_90"], "inside")
    launch, signature = next((launch, signature) for own, launch, signature in launches if own == name)
    return compile_launch(launch, signature, CHIPS["sm_90"]).asm[form]


@pytest.mark.parametrize(("setting", "used"), [("highest", False), ("high", True)])
@compiling(90)
def test_tf32_follows_pytorchs_setting(setting, used):
    torch.set_float32_matmul_precision(setting)
    try:
        assert (".tf32" in float32_code(Case(64, (Output(64, (16,)),)), "forward shrink", "ptx")) == used
    finally:
        torch.set_float32_matmul_precision("highest")


@pytest.mark.parametrize("name", ["forward shrink", "forward inside"])
@compiling(90)
def test_float32_sums_each_step_apart(name):
    """The interpreter always does, so only the compiled code can show one long chain of roundings."""
    code = float32_code(RECIPES["bert"], name, "ttgir")
    accumulator = re.findall(r"tt\.dot %\S+, %\S+, (%\w+)", code)[-1]
    assert f"{accumulator} = arith.constant dense<0.0" in code


@compiling(90)
def test_a_change_to_the_plans_code_misses_the_cache_on_disk():
    _, launch, signature = next(launches_of(RECIPES["bert"], torch.bfloat16, CHIPS["sm_90"], "auto"))
    before = compile_launch(launch, signature, CHIPS["sm_90"])
    with mock.patch.multiple(compiler, _digest_of_sources=lambda: "edited", _compiled={}):
        assert compile_launch(launch, signature, CHIPS["sm_90"]).hash != before.hash
