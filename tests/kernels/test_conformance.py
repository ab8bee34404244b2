"""The one conformance suite, on every backend that this machine can run."""

import pytest
import support.quick_interpreter  # noqa: F401
import torch

from m2a_kernels.backends import cpu
from m2a_kernels.checks.conformance import CHECKS, WIDE_CHECKS, Target

CPU = torch.device("cpu")
FP32, BF16, FP16 = torch.float32, torch.bfloat16, torch.float16
SCHEDULES = ("beside", "inside")


def targets(backend, device, dtypes, schedules=("auto",)):
    return [Target(backend, device, dtype, schedule) for dtype in dtypes for schedule in schedules]


def label(target):
    return f"{target.backend}-{target.device.type}-{str(target.dtype).removeprefix('torch.')}-{target.schedule}"


REFERENCE = targets("reference", CPU, (torch.float64, FP32, BF16, FP16))
if torch.cuda.is_available():
    GPU = torch.device("cuda", 0)
    NATIVE = targets("triton", GPU, (FP32, BF16, FP16), SCHEDULES) + targets("cuda", GPU, (FP32, BF16, FP16))
    INTERPRETED = []
else:
    NATIVE = []
    INTERPRETED = targets("triton", CPU, (FP32, FP16), SCHEDULES)  # The interpreter's bf16 products are wrong.


@pytest.mark.parametrize("check", CHECKS)
@pytest.mark.parametrize("target", REFERENCE + NATIVE, ids=label)
def test_backend_conforms(target, check):
    CHECKS[check](target)


def interpreted():
    """The interpreter is slow. `make test` runs each check in both schedules and both dtypes, but not in all pairs.

    *Inside* at the paper's shape takes ten times as long as most, and the emulator runs it in bf16 (`test_compiled`).
    The `lora_table` and `narrow` cases cover what it does with thin terms.
    """
    for number, check in enumerate(CHECKS):
        for target in INTERPRETED:
            rare = (number + (target.dtype == FP16) + (target.schedule == "inside")) % 2
            slow = target.schedule == "inside" and check.startswith(("paper_shape", "thin_"))
            marks = [pytest.mark.exhaustive] * (rare or slow)
            yield pytest.param(target, check, id=f"{label(target)}-{check}", marks=marks)


@pytest.mark.parametrize(("target", "check"), list(interpreted()))
def test_interpreted_kernels_conform(target, check):
    CHECKS[check](target)


@pytest.mark.parametrize("check", WIDE_CHECKS)
@pytest.mark.parametrize("target", targets("reference", CPU, (FP32,)) + NATIVE, ids=label)
def test_backend_conforms_at_real_widths(target, check):
    WIDE_CHECKS[check](target)


@pytest.mark.parametrize("check", CHECKS)
@pytest.mark.parametrize("target", targets("cpu", CPU, (FP32, BF16, FP16), SCHEDULES), ids=label)
@pytest.mark.parametrize("instruction_set", cpu.INSTRUCTION_SETS)
def test_cpu_kernels_conform(instruction_set, target, check):
    with cpu.using(instruction_set):
        CHECKS[check](target)


@pytest.mark.parametrize("check", WIDE_CHECKS)
@pytest.mark.parametrize("instruction_set", cpu.INSTRUCTION_SETS)
def test_cpu_kernels_conform_at_real_widths(instruction_set, check):
    with cpu.using(instruction_set):
        WIDE_CHECKS[check](Target("cpu", CPU, BF16 if instruction_set in cpu.BF16_SETS else FP32, "inside"))
