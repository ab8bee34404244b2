"""Compile the kernels for GPUs that are not here, and report their registers, spills and shared memory.

    python -m m2a_kernels.backends.triton.offline [--full | --quick]

The plans and signatures are those of a real call.
"""

import argparse
import itertools
import re
import subprocess
import tempfile
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import torch
import triton

from m2a_kernels.backends.triton.compiler import compile_launch, faults_of
from m2a_kernels.backends.triton.launch import INTERPRETED
from m2a_kernels.backends.triton.tiles import CHIPS
from m2a_kernels.checks.cases import QUICK_CASES, Case
from m2a_kernels.checks.dry_run import attention, launches_of

TARGETS = tuple(CHIPS)
RECIPES = {
    "bert": attention(768, 768),
    "bert_rank_128": attention(768, 768, 128),
    "llama": attention(4096, 1024, packed=True),
    "llama_dropout": attention(4096, 1024, packed=True, dropout=0.1),
    "bert_side_4": attention(768, 768, side=4),
    "llama_side_4": attention(4096, 1024, packed=True, side=4),
    "bert_lora_each": attention(768, 768, kind="lora"),
    "llama_lora_each": attention(4096, 1024, packed=True, kind="lora"),
}
HEADER = f"{'target':8}{'kernel':22}{'dtype':10}{'width':>6}{'registers':>11}{'spilled':>9}{'shared':>9}  tensor cores"
_TENSOR_CORES = re.compile(r"\bmma\.sync|wgmma\.mma_async|tcgen05\.mma|v_mfma")
_WITHOUT_PRODUCTS = ("prepare", "reduce")


@dataclass(frozen=True)
class Report:
    """One compiled kernel. `spilled` and `shared` are in bytes, and `asserts` tells if it has a device assertion.

    `unsound` has the reasons for which a real call would compile it again without a pipeline.
    """

    target: str
    kernel: str
    dtype: str
    width: int
    registers: int
    spilled: int
    shared: int
    tensor_cores: bool
    asserts: bool
    unsound: tuple[str, ...]

    @property
    def faults(self) -> tuple[str, ...]:
        """A kernel must be sound. In half precision on NVIDIA it must also use tensor cores, and not spill."""
        strict = self.dtype != "float32" and CHIPS[self.target].vendor == "cuda"
        found = {
            "spills registers": strict and self.spilled > 0,
            "has no tensor-core instruction": strict
            and not self.tensor_cores
            and not self.kernel.endswith(_WITHOUT_PRODUCTS),
        }
        return (*self.unsound[:1], *(fault for fault, present in found.items() if present))

    def __str__(self) -> str:
        names = f"{self.target:8}{self.kernel:22}{self.dtype:10}{self.width:6}"
        usage = f"{self.registers:11}{self.spilled:9}{self.shared:9}  {'yes' if self.tensor_cores else 'no'}"
        return "  ".join([names + usage, *self.faults])


def check(
    case: Case, dtype: torch.dtype, target: str, schedules: Iterable[str] = ("beside", "inside")
) -> Iterator[Report]:
    """Compile each kernel that the case's two passes need, in these schedules."""
    if INTERPRETED:
        raise RuntimeError("TRITON_INTERPRET is set, so Triton cannot compile; unset it")
    chip, seen = CHIPS[target], set()
    for schedule in schedules:
        for name, launch, signature in launches_of(case, dtype, chip, schedule):
            if (name, launch.plan) in seen:
                continue
            seen.add((name, launch.plan))
            compiled = compile_launch(launch, signature, chip)
            code = compiled.asm["ptx" if chip.vendor == "cuda" else "amdgcn"]
            registers, spilled = nvidia_usage(compiled.asm["cubin"]) if chip.vendor == "cuda" else _amd_usage(code)
            yield Report(
                target,
                name,
                str(dtype).removeprefix("torch."),
                case.d_in,
                registers,
                spilled,
                compiled.metadata.shared,
                bool(_TENSOR_CORES.search(code)),
                "assertfail" in compiled.asm["llir"].replace("_", ""),
                tuple(faults_of(compiled, chip)),
            )


def nvidia_usage(cubin: bytes) -> tuple[int, int]:
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
    return _number(r"REG:(\d+)", usage), _number(r"STACK:(\d+)", usage)


def _amd_usage(assembly: str) -> tuple[int, int]:
    return _number(r"\.vgpr_count:\s+(\d+)", assembly), _number(r"\.private_segment_fixed_size:\s+(\d+)", assembly)


def _number(pattern: str, text: str) -> int:
    return max(int(number) for number in re.findall(pattern, text))


def main() -> int:
    parser = argparse.ArgumentParser(description="Compile the Triton kernels without a GPU.")
    scope = parser.add_mutually_exclusive_group()
    scope.add_argument("--full", action="store_true", help="every dtype, width 4096, rank 128, packing and dropout too")
    scope.add_argument("--quick", action="store_true", help="only what `m2a check --quick` compiles on an H100")
    args = parser.parse_args()
    builds = [(RECIPES["bert"], torch.bfloat16, target) for target in TARGETS]
    if args.full:
        dtypes = (torch.bfloat16, torch.float16, torch.float32)
        builds = [(case, dtype, target) for target in TARGETS for dtype in dtypes for case in RECIPES.values()]
    elif args.quick:
        builds = [(case, torch.bfloat16, "sm_90") for case in QUICK_CASES.values()]
    reports = itertools.chain.from_iterable(itertools.starmap(check, builds))
    print(HEADER)
    failed = False
    for report in reports:
        print(report, flush=True)
        failed |= bool(report.faults)
    return int(failed)
