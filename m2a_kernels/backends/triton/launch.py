"""Launch kernels: on the right device, with the chip's fixed tiles or, on request, with the fastest of several."""

import functools
import os
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor
from triton.runtime.errors import OutOfResources

from m2a_kernels.backends.triton.operands import Static
from m2a_kernels.backends.triton.tiles import CHIPS, Chip, Tiles, alternatives, fixed_tiles
from m2a_kernels.call import Call

INTERPRETED: bool = triton.knobs.runtime.interpret
_tuned: dict[tuple[Any, ...], Tiles] = {}
_launched: set[Any] = set()


class Launch(NamedTuple):
    """A kernel with its own arguments. `updated` has the tensors that it both reads and writes."""

    kernel: Any
    programs: int
    arguments: tuple[Any, ...]
    options: dict[str, Any]
    updated: tuple[Tensor, ...] = ()


class Launcher:
    """Runs the kernels of one call. Compiling without a GPU and counting traffic replace `start` alone."""

    def __init__(self, call: Call, chip: Chip) -> None:
        self.call = call
        self.chip = chip
        tf32 = call.x.dtype == torch.float32 and torch.backends.cuda.matmul.fp32_precision == "tf32"
        self.precision = "tf32" if tf32 and chip.vendor == "cuda" else "ieee"
        self.batch = (call.cu_seqlens, call.seeds, call.x.shape[0], call.samples, call.seq_len)

    def fixed(self, kernel: str) -> Tiles:
        return fixed_tiles(kernel, self.chip, self.call.x.dtype)

    def run(self, kernel: str, build: Callable[[Tiles], Launch]) -> None:
        """Start the launch that `build` makes from a choice of tiles."""
        tiles = self.fixed(kernel)
        if os.environ.get("M2A_AUTOTUNE") == "1":
            tiles = self._tune(kernel, build, tiles)
        try:
            self.start(build(tiles))
        except OutOfResources:  # Raised before anything runs. Without a pipeline, the least shared memory is needed.
            self.start(build(tiles._replace(stages=1)))

    def start(self, launch: Launch) -> None:
        _launched.add(launch.kernel)
        launch.kernel[(launch.programs,)](*self.batch, *launch.arguments, **launch.options)

    def _tune(self, kernel: str, build: Callable[[Tiles], Launch], fixed: Tiles) -> Tiles:
        launch = build(fixed)
        key = (kernel, self.chip, self.precision, self.call.cu_seqlens is None, *_form(launch.arguments))
        if key not in _tuned:
            if self.call.x.is_cuda and torch.cuda.is_current_stream_capturing():
                return fixed
            saved = [tensor.clone() for tensor in launch.updated]
            try:
                _tuned[key] = min(alternatives(kernel, fixed), key=lambda tiles: self._time(build(tiles)))
            finally:
                for tensor, before in zip(launch.updated, saved, strict=True):
                    tensor.copy_(before)
        return _tuned[key]

    def _time(self, launch: Launch) -> float:
        try:
            return triton.testing.do_bench(lambda: self.start(launch), warmup=5, rep=20, return_mode="median")
        except OutOfResources:
            return float("inf")


def _form(argument: Any) -> Iterator[Any]:
    """Yield what a kernel is compiled for: dtypes and static sizes, and nothing that follows the batch."""
    if isinstance(argument, tuple):
        yield len(argument)
        for part in argument:
            yield from _form(part)
    elif isinstance(argument, Tensor):
        yield argument.dtype
    else:
        yield argument.value if isinstance(argument, Static) else type(argument)


def options(tiles: Tiles) -> dict[str, Any]:
    """The dropout hash wraps around on purpose, so a kernel compiled for debugging must not assert on overflow."""
    return {"num_warps": tiles.warps, "num_stages": tiles.stages, "sanitize_overflow": False}


@functools.cache
def chip_of(device: torch.device) -> Chip:
    """The interpreter gets the H100's tiles, so that it tests the ones that matter most."""
    if device.type != "cuda":
        return CHIPS["sm_90"]
    properties = torch.cuda.get_device_properties(device)
    if torch.version.hip:
        return CHIPS["gfx942"]._replace(arch=properties.gcnArchName.split(":")[0])
    arch = 10 * properties.major + properties.minor
    return CHIPS.get(f"sm_{arch}", CHIPS["sm_86"]._replace(arch=arch))


def compiled_count() -> int:
    """Return how many variants of the kernels this process has compiled for its GPUs."""
    return sum(len(cache[0]) for kernel in _launched for cache in getattr(kernel, "device_caches", {}).values())
