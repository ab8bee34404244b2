"""Fixed tile sizes for each architecture, and the alternatives that autotuning tries.

They come from the chips' limits and the compiler's reports of registers and shared memory, not from timings.
"""

import functools
from typing import NamedTuple

import torch


class Chip(NamedTuple):
    """A compilation target. `shared_limit` is the shared memory that one program may use, in bytes."""

    vendor: str
    arch: int | str
    shared_limit: int


CHIPS = {
    "sm_80": Chip("cuda", 80, 163 * 1024),
    "sm_86": Chip("cuda", 86, 99 * 1024),
    "sm_90": Chip("cuda", 90, 227 * 1024),
    "sm_100": Chip("cuda", 100, 227 * 1024),
    "gfx942": Chip("hip", "gfx942", 64 * 1024),
}
SHARED_OPERANDS = (90, 100, 103)  # the architectures whose tensor cores read operands from shared memory


class Tiles(NamedTuple):
    """Upper limits on a program's block: its tokens, its `width` in outputs, and the `depth` of a loop's step."""

    tokens: int
    width: int
    depth: int
    warps: int
    stages: int


_CONSUMER = {
    "shrink": Tiles(32, 128, 64, 4, 3),
    "beside": Tiles(16, 512, 1024, 8, 2),
    "inside": Tiles(128, 64, 32, 4, 3),
    "lora_grads": Tiles(32, 128, 128, 8, 3),
    "kron_grads": Tiles(1, 64, 64, 4, 2),
}
_DATA_CENTRE = _CONSUMER | {
    "shrink": Tiles(64, 128, 128, 4, 3),
    "beside": Tiles(16, 1024, 1024, 8, 3),  # At width 4096, two programs just fit on one of an H100's multiprocessors.
    "inside": Tiles(128, 128, 64, 8, 3),
    "lora_grads": Tiles(64, 128, 128, 8, 3),
    "kron_grads": Tiles(1, 64, 64, 4, 3),
}
_HOPPER = _DATA_CENTRE | {"inside": Tiles(256, 128, 64, 8, 3)}
_AMD = {kernel: tiles._replace(stages=1) for kernel, tiles in _CONSUMER.items()}
# Without TF32 a product is unrolled into scalar multiply-adds, which large tiles make slow to compile and to run.
_FLOAT32 = {
    "shrink": Tiles(32, 64, 32, 4, 2),
    "beside": Tiles(8, 512, 512, 8, 1),
    "inside": Tiles(64, 64, 16, 4, 2),
    "lora_grads": Tiles(32, 64, 64, 4, 2),
    "kron_grads": Tiles(1, 32, 32, 4, 2),
}
_BY_ARCH: dict[int | str, dict[str, Tiles]] = {80: _DATA_CENTRE, 90: _HOPPER, 100: _DATA_CENTRE, 103: _DATA_CENTRE}


def fixed_tiles(kernel: str, chip: Chip, dtype: torch.dtype) -> Tiles:
    if dtype == torch.float32:
        return _FLOAT32[kernel]
    return (_AMD if chip.vendor == "hip" else _BY_ARCH.get(chip.arch, _CONSUMER))[kernel]


def alternatives(kernel: str, fixed: Tiles) -> list[Tiles]:
    """Return what autotuning compares, `fixed` first."""
    tokens, width, depth, warps, stages = fixed
    others = [fixed._replace(stages=stages + 1), fixed._replace(warps=12 - warps)]
    if kernel != "kron_grads":  # Its blocks fix the size of its partial sums.
        others += [
            fixed._replace(tokens=tokens // 2),
            fixed._replace(width=width // 2),
            fixed._replace(tokens=tokens // 2, width=width * 2),
            fixed._replace(tokens=tokens * 2, width=width // 2),
            fixed._replace(depth=depth * 2),
        ]
    return [fixed, *others]


@functools.cache
def block(size: int, limit: int, least: int = 16) -> int:
    """Return the power of two that covers `size`, within the limits. A product sums at least 16 terms."""
    return max(least, min(1 << (size - 1).bit_length(), limit))


def blocks_in(size: int, block: int) -> int:
    return -(-size // block)
