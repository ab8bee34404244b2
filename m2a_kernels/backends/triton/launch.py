"""A launch as it is planned, and what planning one needs to know."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate
from typing import Any

import torch
import triton
from torch import Tensor

from m2a_kernels.backends.triton.operands import Arguments, Output, Plan
from m2a_kernels.backends.triton.segments import tile_count
from m2a_kernels.backends.triton.tiles import Chip, Tiles, fixed_tiles

INTERPRETED: bool = triton.knobs.runtime.interpret
_ALIGNMENT = 256  # bytes


@dataclass(frozen=True, eq=False)
class Launch:
    """A kernel with its compile-time plan.

    Args:
        updated: the slots that it both reads and writes
        rebuild: makes the same launch from other tiles than `asked`
    """

    kernel: Any
    plan: Any
    programs: Callable[[Arguments], int]
    tiles: Tiles
    options: dict[str, Any] = field(default_factory=dict)
    updated: tuple[int, ...] = ()
    rebuild: Callable[[Tiles], "Launch"] | None = None
    asked: Tiles | None = None

    @property
    def name(self) -> str:
        return str(self.kernel.__name__).removesuffix("_kernel")


# A launch of ours, or a call of the library on the pass's tensors.
Step = Launch | Callable[[Sequence[Tensor]], None]


class Workspace:
    """A pass's scratch buffers, which have the slots from `first` on, and come from one allocation."""

    def __init__(self, first: int) -> None:
        self.first = first
        self.buffers: list[tuple[torch.dtype, Callable[[Arguments], int]]] = []

    def reserve(self, dtype: torch.dtype, elements: Callable[[Arguments], int]) -> int:
        """Return a new buffer's slot. `elements` may look at the batch's sizes alone."""
        self.buffers.append((dtype, elements))
        return self.first + len(self.buffers) - 1

    def offsets(self, sizes: Arguments) -> list[int]:
        """Return where each buffer starts, in bytes, and last the size of all."""
        offsets = [end := 0]
        for dtype, elements in self.buffers:
            offsets.append(end := end - (-elements(sizes) * dtype.itemsize // _ALIGNMENT) * _ALIGNMENT)
        return offsets


@dataclass(frozen=True)
class Setting:
    """`boundaries` is the slot of `cu_seqlens`, and `precision` that of float32 products."""

    chip: Chip
    dtype: torch.dtype
    precision: str
    boundaries: int | None
    workspace: Workspace

    @property
    def overlaps_products(self) -> bool:
        """Whether a product may still be running when its loop's next step begins: see `blocks.completed`."""
        return self.chip.arch == 90 and not INTERPRETED

    def tiles(self, kernel: str) -> Tiles:
        return fixed_tiles(kernel, self.chip, self.dtype)

    def launch(
        self,
        kernel: Any,
        jobs: Sequence[tuple[Any, int]],
        tiles: Tiles,
        updated: Sequence[Output] = (),
        *,
        by_sample: bool = True,
    ) -> Launch:
        """`jobs` has each with its programs for one tile. Tiles `by_sample` each lie in one sample."""
        bounds = tuple(accumulate((programs for _, programs in jobs), initial=0))
        parts, tile = bounds[-1], tiles.tokens
        boundaries = self.boundaries if by_sample else None  # Padded and packed batches then share the code.
        plan = Plan(tuple(job for job, _ in jobs), bounds, tile, tiles.stages, by_sample, boundaries, self.precision)
        in_place = tuple(output.y for output in updated if output.start == output.y)
        return Launch(kernel, plan, lambda args: parts * tile_count(args, tile, by_sample), tiles, updated=in_place)

    @staticmethod
    def tunable(build: Callable[[Tiles], Launch], tiles: Tiles) -> Launch:
        return replace(build(tiles), rebuild=build, asked=tiles)
