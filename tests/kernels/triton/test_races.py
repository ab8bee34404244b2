"""The scanner of Hopper's machine code, and what the backend does with its findings."""

import re
from dataclasses import replace
from unittest import mock

import pytest
import torch
from support.triton_compiler import compiling

from m2a_kernels.backends.triton import compiler
from m2a_kernels.backends.triton.compiler import UnsoundKernel, compile_launch, compile_soundly
from m2a_kernels.backends.triton.races import disassemble, find_races, races_in
from m2a_kernels.backends.triton.tiles import CHIPS
from m2a_kernels.checks.dry_run import launches_of
from m2a_kernels.checks.offline import RECIPES

HOPPER = CHIPS["sm_90"]
DESCRIPTOR = "ULDC.64 UR6, c[0x0][0x210]"
PRODUCT = "HGMMA.64x16x16.F32.BF16 R24, R8, gdesc[UR4], R24, gsb0"  # It reads R8 to R11.
OTHER = "HGMMA.64x16x16.F32.BF16 R32, R12, gdesc[UR4], R32, gsb0"
WAIT, WAIT_FOR_OLDER = "WARPGROUP.DEPBAR.LE gsb0, 0x0", "WARPGROUP.DEPBAR.LE gsb0, 0x1"
WRITE, REPEAT = "MOV R9, R2", "@P0 BRA `(.L_x_0)"
LISTINGS = {
    "written_in_flight": ([PRODUCT, WRITE, WAIT], 1),
    "written_after_the_wait": ([PRODUCT, WAIT, WRITE], 0),
    "neighbours_written": ([PRODUCT, "MOV R7, R9", "MOV R12, R9", "STS [R9], R8", WAIT], 0),
    "a_wide_load_reaches_it": ([PRODUCT, "LDS.64 R7, [R2]", WAIT], 1),
    "the_wait_leaves_it_in_flight": ([PRODUCT, WAIT_FOR_OLDER, WRITE, WAIT], 1),
    "a_later_group_lets_the_wait_retire_it": ([PRODUCT, OTHER, WAIT_FOR_OLDER, WRITE, WAIT], 0),
    "the_wait_may_be_skipped": ([PRODUCT, REPEAT, WAIT, ".L_x_0:", WRITE, WAIT], 1),
    "written_in_the_next_step": ([".L_x_0:", WRITE, PRODUCT, WAIT_FOR_OLDER, REPEAT, WAIT], 1),
    "each_step_waits": ([".L_x_0:", WRITE, PRODUCT, WAIT, REPEAT], 0),
}


def listing(*lines):
    return "\n".join(
        line if line.endswith(":") else f"  /*{16 * place:04x}*/  {line} ;" for place, line in enumerate(lines)
    )


def launch_of(recipe, name):
    schedule = "inside" if name.endswith("inside") else "beside"
    launches = launches_of(RECIPES[recipe], torch.bfloat16, HOPPER, schedule)
    return next((launch, signature) for own, launch, signature in launches if own == name)


@pytest.mark.parametrize(("lines", "races"), LISTINGS.values(), ids=LISTINGS)
def test_an_operand_that_is_overwritten_in_flight(lines, races):
    found = races_in(listing(DESCRIPTOR, *lines, "EXIT"))
    assert len(found) == races and all("overwrites R" in race for race in found)


def test_a_descriptor_that_nothing_wrote():
    (race,) = races_in(listing(PRODUCT, WAIT, "EXIT"))
    assert "UR6, which nothing has written" in race


def test_what_cannot_be_read_is_not_taken_for_clean():
    with pytest.raises(ValueError, match="expected a cubin"):
        find_races(b"not machine code")
    with pytest.raises(ValueError, match="no instructions"):
        races_in("")
    with pytest.raises(ValueError, match="cannot tell where"):
        races_in(listing(REPEAT))


@compiling(90)
def test_a_race_planted_in_real_code():
    """Without its waits, the next step's W + c·D replaces the one that a product still reads."""
    cubin = compile_launch(*launch_of("bert", "forward inside"), HOPPER).asm["cubin"]
    planted = re.sub(r"WARPGROUP\.DEPBAR[^;]*", "NOP ", disassemble(cubin))
    assert not find_races(cubin)
    with mock.patch("m2a_kernels.backends.triton.races.disassemble", return_value=planted):
        assert "overwrites" in find_races(cubin)[0]


# `test_counts.py` scans the thin recipes' kernels too, but not those of *inside*.
FURTHER = ("_4", "_each", "_rank_128")


@pytest.mark.parametrize(
    "recipe", [pytest.param(name, marks=[pytest.mark.exhaustive] * name.endswith(FURTHER)) for name in RECIPES]
)
@compiling(90)
def test_no_kernel_of_a_recipe_has_a_race(recipe):
    with_wgmma = set()
    for schedule in ("beside", "inside"):
        for name, launch, signature in launches_of(RECIPES[recipe], torch.bfloat16, HOPPER, schedule):
            compiled = compile_launch(launch, signature, HOPPER)
            races = find_races(compiled.asm["cubin"])
            assert not races, f"{name}: {races[0]}"
            if "wgmma" in compiled.asm["ptx"]:
                with_wgmma.add(name)
    assert {"forward inside", "backward inside"} <= with_wgmma, with_wgmma


@compiling(90)
def test_a_kernel_with_a_race_loses_its_pipeline_or_is_refused():
    launch, signature = launch_of("llama", "forward shrink")
    kept, piped = compile_soundly(launch, signature, HOPPER)
    assert kept is launch and launch.tiles.stages > 1

    def with_races(racy):
        with mock.patch.object(compiler, "find_races", lambda cubin: ["a planted race"] if racy(cubin) else []):
            compiler.faults_of.cache_clear()
            try:
                return compile_soundly(launch, signature, HOPPER)
            finally:
                compiler.faults_of.cache_clear()

    fallback, compiled = with_races(lambda cubin: cubin == piped.asm["cubin"])
    assert fallback.tiles.stages == compiled.metadata.num_stages == 1
    with pytest.raises(UnsoundKernel, match=r"shrink kernel that must not run: a planted race"):
        with_races(lambda cubin: True)


@compiling(90)
def test_a_kernel_that_needs_too_much_shared_memory_does_too():
    launch, signature = launch_of("llama", "forward shrink")
    needed = compile_launch(launch, signature, HOPPER).metadata.shared
    fallback, compiled = compile_soundly(launch, signature, HOPPER._replace(shared_limit=needed - 1))
    assert fallback.tiles.stages == 1 and compiled.metadata.shared < needed
    with pytest.raises(UnsoundKernel, match="bytes of shared memory"):
        compile_soundly(launch, signature, HOPPER._replace(shared_limit=1024))
    with pytest.raises(UnsoundKernel, match="bytes of shared memory"):
        compile_soundly(replace(launch, rebuild=None), signature, HOPPER._replace(shared_limit=needed - 1))
