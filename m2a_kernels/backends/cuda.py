"""The CUDA extension, for decoding and very short segments. The base product is the library's GEMM.

Each operator takes four flat lists, which `csrc/cuda/call.cpp` reads in the order in which they are written here.
"""

import ctypes
import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from m2a_kernels.call import Call, ProjectionGrads, ProjectionShape

# Calls up to this size go here rather than to Triton. The limits are reasoned in docs/cuda.md, not measured.
MAX_TOKENS_PER_SAMPLE = 4
MAX_TOKENS = 512
# The kernels index within a token, and count tokens, in 32 bits.
MAX_WIDTH = 2**30


def refusal(device: torch.device, dtype: torch.dtype, shapes: Sequence[ProjectionShape]) -> str | None:
    widest = max((max(shape.d_in, shape.d_out, sum(shape.ranks)) for shape in shapes), default=0)
    if widest > MAX_WIDTH:
        return f"a projection is {widest} features wide, and the limit is {MAX_WIDTH}"
    return unavailable(device)


def suits(call: Call) -> bool:
    """Return whether `auto` prefers this backend to Triton's. It looks at shapes alone, so the host does not wait."""
    return call.x.shape[0] <= min(MAX_TOKENS, MAX_TOKENS_PER_SAMPLE * call.samples)


def forward(call: Call, ys: Sequence[Tensor], hidden: Tensor | None) -> None:
    arguments = _Arguments.of_batch(call)
    arguments.output(hidden)
    for index, (projection, y) in enumerate(zip(call.projections, ys, strict=True)):
        start = projection.base
        if projection.weight is not None:
            if projection.bias is None:
                start = torch.mm(call.x, projection.weight.T, out=y)
            else:
                start = torch.addmm(projection.bias, call.x, projection.weight.T, out=y)
        elif start is not None and not projection.lora and not projection.kron:
            y.copy_(start)
        arguments.output(y)
        arguments.input(start)
        arguments.terms(call, index)
    arguments.run(operators().forward)


def backward(
    call: Call, hidden: Tensor, dys: Sequence[Tensor], dx: Tensor | None, grads: Sequence[ProjectionGrads]
) -> None:
    start = None
    if dx is not None:
        for projection, dy in zip(call.projections, dys, strict=True):
            if projection.weight is not None:
                start = torch.mm(dy, projection.weight, out=dx) if start is None else dx.addmm_(dy, projection.weight)
        if start is None and not any(projection.lora or projection.kron for projection in call.projections):
            dx.zero_()

    arguments = _Arguments.of_batch(call)
    arguments.input(hidden)
    arguments.output(dx)
    arguments.input(start)
    for index, (dy, buffers) in enumerate(zip(dys, grads, strict=True)):
        arguments.input(dy)
        arguments.terms(call, index)
        for first, second in (*buffers.lora, *buffers.kron):
            arguments.output(first)
            arguments.output(second)
    arguments.run(operators().backward)


def takes_rows(state: Sequence[Tensor]) -> bool:
    """Return whether `row_adam_step` can update this table, first moment, second moment and step count."""
    plain = all(tensor.dtype == torch.float32 and tensor.is_contiguous() for tensor in state)
    return plain and unavailable(state[0].device) is None


def row_adam_step(
    state: Sequence[Tensor], ids: Tensor, grad: Tensor, decay: Tensor | None, settings: Sequence[float]
) -> None:
    """Run `m2a_kernels.row_adam.row_adam_step` in one launch. `settings` are lr, β₁, β₂ and eps."""
    arguments = _Arguments()
    for tensor in state:
        arguments.output(tensor)
    arguments.input(ids.long().contiguous())
    arguments.input(grad.float().contiguous())
    arguments.input(None if decay is None else decay.float().contiguous())
    arguments.scalars += settings
    arguments.run(operators().row_adam)
    torch.autograd.graph.increment_version(state)


def library_path() -> Path | None:
    return next(Path(__file__).parent.parent.glob("_cuda*.so"), None)


@functools.cache
def operators() -> Any:
    torch.ops.load_library(str(library_path()))
    return torch.ops.m2a_cuda


@functools.cache
def unavailable(device: torch.device) -> str | None:
    """Return why the extension cannot run on this device, or None if it can."""
    if device.type != "cuda" or torch.version.hip:
        return f"it runs on NVIDIA GPUs, and the tensors are on {device}"
    if library_path() is None:
        return "the CUDA extension was not built; reinstall M2A with nvcc on the PATH"
    try:
        operators()
    except OSError as error:
        return f"the CUDA extension does not load ({error.__cause__ or error})"
    # Not an operator, since this may be reached while PyTorch is tracing operators.
    probe = ctypes.CDLL(str(library_path())).m2a_cuda_probe
    probe.restype = ctypes.c_char_p
    with torch.cuda.device(device):
        failure = probe()
    if failure:
        major, minor = torch.cuda.get_device_capability(device)
        return (
            f"the CUDA extension does not run on this GPU ({failure.decode()}); "
            f"reinstall M2A with TORCH_CUDA_ARCH_LIST={major}.{minor}"
        )
    return None


class _Arguments:
    """An operator's arguments. Each tensor adds an integer that tells whether it is there."""

    __slots__ = ("inputs", "integers", "outputs", "scalars")

    def __init__(self) -> None:
        self.inputs: list[Tensor] = []
        self.outputs: list[Tensor] = []
        self.integers: list[int] = []
        self.scalars: list[float] = []

    @classmethod
    def of_batch(cls, call: Call) -> "_Arguments":
        arguments = cls()
        arguments.input(call.x)
        arguments.input(call.cu_seqlens)
        arguments.input(call.seeds)
        arguments.integers += (call.seq_len, len(call.projections))
        return arguments

    def input(self, tensor: Tensor | None) -> None:
        self.integers.append(int(tensor is not None))
        if tensor is not None:
            self.inputs.append(tensor)

    def output(self, tensor: Tensor | None) -> None:
        self.integers.append(int(tensor is not None))
        if tensor is not None:
            self.outputs.append(tensor)

    def terms(self, call: Call, index: int) -> None:
        projection = call.projections[index]
        self.integers += (len(projection.lora), len(projection.kron))
        for lora in projection.lora:
            self.input(lora.a)
            self.input(lora.b)
            self.input(lora.gate)
            self.scalars += (lora.scale, lora.dropout)
        for kron in projection.kron:
            self.input(kron.c)
            self.input(kron.d)
            self.input(kron.ids)
            self.scalars.append(kron.scale)

    def run(self, operator: Any) -> None:
        operator.default(self.inputs, self.outputs, self.integers, self.scalars)
