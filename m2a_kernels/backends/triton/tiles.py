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


class Tiles(NamedTuple):
    """Upper limits on a program's block: its tokens, its `width` in outputs, and the `depth` of a loop's step.

    Where a program takes one block of tokens after another, it has a `span` of them in all.
    """

    tokens: int
    width: int
    depth: int
    warps: int
    stages: int
    span: int = 0


# For `kron` and `kron_grads`, `width` is a block's side, and the warps follow from the factors' shapes.
_CONSUMER = {
    "shrink": Tiles(32, 128, 64, 4, 3),
    "expand": Tiles(64, 128, 32, 4, 2, 256),
    "kron": Tiles(32, 64, 64, 0, 2),
    "inside": Tiles(128, 64, 32, 4, 3),
    "lora_grads": Tiles(32, 128, 128, 8, 3, 1024),
    "kron_grads": Tiles(32, 64, 128, 0, 2),
}
_DATA_CENTRE = {
    "shrink": Tiles(64, 128, 128, 4, 3),
    "expand": Tiles(64, 128, 64, 4, 3, 256),
    "kron": Tiles(32, 64, 64, 0, 3),
    "inside": Tiles(128, 128, 64, 8, 3),
    "lora_grads": Tiles(64, 128, 128, 8, 3, 1024),
    "kron_grads": Tiles(48, 64, 128, 0, 3),
}
_HOPPER = _DATA_CENTRE | {"inside": Tiles(256, 128, 64, 8, 3)}
_AMD = {kernel: tiles._replace(stages=1) for kernel, tiles in _CONSUMER.items()}
# Without TF32 a product is unrolled into scalar multiply-adds, which large tiles make slow to compile and to run.
_FLOAT32 = {
    "shrink": Tiles(32, 64, 32, 4, 2),
    "expand": Tiles(32, 64, 16, 4, 2, 128),
    "kron": Tiles(32, 32, 32, 0, 2),
    "inside": Tiles(64, 64, 16, 4, 2),
    "lora_grads": Tiles(32, 64, 64, 4, 2, 1024),
    "kron_grads": Tiles(32, 32, 32, 0, 2),
}
_BY_ARCH: dict[int | str, dict[str, Tiles]] = {80: _DATA_CENTRE, 90: _HOPPER, 100: _DATA_CENTRE, 103: _DATA_CENTRE}


def fixed_tiles(kernel: str, chip: Chip, dtype: torch.dtype) -> Tiles:
    if dtype == torch.float32:
        return _FLOAT32[kernel]
    return (_AMD if chip.vendor == "hip" else _BY_ARCH.get(chip.arch, _CONSUMER))[kernel]


def streaming_warps(rows: int, longest: int, dtype: torch.dtype) -> int:
    """Return the warps of a program whose products have this many rows, and no side longer than `longest`.

    Four warps share a product of 64 rows. With fewer rows each warp reads all of a right operand for itself, so there
    is a second one only where the operands would not fit in one's registers.
    """
    if rows >= 64 or dtype == torch.float32:
        return 4
    return 2 if longest > 32 else 1


def alternatives(kernel: str, fixed: Tiles) -> list[Tiles]:
    """Return what autotuning compares, `fixed` first."""
    tokens, width, depth, warps, stages, _ = fixed
    others = [fixed._replace(stages=stages + 1)]
    if kernel in ("kron", "kron_grads"):  # Their blocks decide the passes, and the size of the partial sums.
        others += [fixed._replace(stages=stages + 2), fixed._replace(warps=max(warps // 2, 1) if warps > 1 else 2)]
        if kernel == "kron":
            others += [fixed._replace(tokens=tokens // 2), fixed._replace(tokens=tokens * 2)]
    else:
        others += [
            fixed._replace(warps=12 - warps),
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
