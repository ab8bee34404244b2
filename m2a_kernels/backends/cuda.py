"""The CUDA extension, for decoding and very short segments. The base product is the library's GEMM.

There, launches and the gather of each id's row cost more than the arithmetic. So all projections of a call share two
launches forward and four backward, unless they have more terms than one launch holds. Each token reads its own factors.
The price is that a shared LoRA is read from the cache again for each token, which grows costly at high ranks and
hundreds of tokens. Any size of factor works, but multiples of 8 get 16-byte loads nearly everywhere.

Each operator takes four flat lists, which `csrc/cuda/call.cpp` reads in the order in which they are written here.
"""

import ctypes
import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from m2a_kernels.backends.extension import is_stale
from m2a_kernels.call import Batch, ProjectionShape
from m2a_kernels.form import Form
from m2a_kernels.terms import Projection, thin_rank

# Calls up to this size go here rather than to Triton, whose tiles span many tokens of one sample and would be mostly
# empty. These kernels use no tensor cores, so they should lose on longer segments. The limits are not measured.
MAX_TOKENS_PER_SAMPLE = 4
MAX_TOKENS = 512
# The kernels index within a token, and count tokens, in 32 bits.
MAX_WIDTH = 2**30


def refusal(device: torch.device, dtype: torch.dtype, shapes: Sequence[ProjectionShape]) -> str | None:
    widest = max((max(shape.d_in, shape.d_out, sum(shape.ranks)) for shape in shapes), default=0)
    if widest > MAX_WIDTH:
        return f"a projection is {widest} features wide, and the limit is {MAX_WIDTH}"
    return unavailable(device)


def suits(batch: Batch) -> bool:
    """Return whether `auto` prefers this backend to Triton's. It looks at shapes alone, so the host does not wait."""
    return batch.tokens <= min(MAX_TOKENS, MAX_TOKENS_PER_SAMPLE * batch.samples)


class Passes:
    """A pass's operands are its `tensors`, then `hidden`, each y or dy, and `grads`."""

    def __init__(self, form: Form) -> None:
        call, slot = form.call, form.slot
        hidden = len(form.tensors)
        activations = range(hidden + 1, hidden + 1 + len(call.projections))
        self._linear = [(slot(part.weight), slot(part.bias), slot(part.base)) for part in call.projections]
        self._adapted = [bool(part.lora or part.kron) for part in call.projections]
        self._dx = form.grad(call.x)

        self._forward = {keep: _Arguments.of_batch(form) for keep in (False, True)}
        for keep, arguments in self._forward.items():
            arguments.output(hidden if keep else None)
            for projection, y in zip(call.projections, activations, strict=True):
                arguments.output(y)
                arguments.input(slot(projection.base) if projection.weight is None else y)
                arguments.terms(form, projection)

        def grad(tensor: Tensor) -> int | None:
            place = form.grad(tensor)
            return None if place is None else activations.stop + place

        self._backward = arguments = _Arguments.of_batch(form)
        self._weighted = any(projection.weight is not None for projection in call.projections)
        arguments.input(hidden)
        arguments.output(grad(call.x))
        arguments.input(grad(call.x) if self._weighted else None)
        for projection, dy in zip(call.projections, activations, strict=True):
            arguments.input(dy)
            arguments.terms(form, projection)
            krons = sorted(projection.kron, key=lambda term: not thin_rank(term))  # Thin terms' gradients come first.
            for factors in [(term.a, term.b) for term in projection.lora] + [(term.c, term.d) for term in krons]:
                for factor in factors:
                    arguments.output(grad(factor))

    def forward(self, batch: Batch, tensors: list[Tensor], ys: list[Tensor], hidden: Tensor | None) -> None:
        for (weight, bias, base), adapted, y in zip(self._linear, self._adapted, ys, strict=True):
            if weight is not None and bias is not None:
                torch.addmm(tensors[bias], tensors[0], tensors[weight].t(), out=y)
            elif weight is not None:
                torch.mm(tensors[0], tensors[weight].t(), out=y)
            elif base is not None and not adapted:
                y.copy_(tensors[base].view_as(y))
        self._forward[hidden is not None].run(
            operators().forward, [*tensors, hidden, *ys], batch.scalars, batch.seq_len
        )

    def backward(
        self, batch: Batch, tensors: list[Tensor], hidden: Tensor, dys: list[Tensor], grads: list[Tensor]
    ) -> None:
        if self._dx is not None:
            dx, started = grads[self._dx], False
            for (weight, _, _), dy in zip(self._linear, dys, strict=True):
                if weight is not None:
                    dx.addmm_(dy, tensors[weight]) if started else torch.mm(dy, tensors[weight], out=dx)
                    started = True
            if not self._weighted and not any(self._adapted):
                dx.zero_()
        self._backward.run(operators().backward, [*tensors, hidden, *dys, *grads], batch.scalars, batch.seq_len)


def takes_rows(state: Sequence[Tensor]) -> bool:
    """Return whether `row_adam_step` can update this table, first moment, second moment and step count."""
    plain = all(tensor.dtype == torch.float32 and tensor.is_contiguous() for tensor in state)
    return plain and unavailable(state[0].device) is None


def row_adam_step(
    state: Sequence[Tensor], ids: Tensor, grad: Tensor, decay: Tensor | None, settings: Sequence[float]
) -> None:
    """Run `m2a_kernels.row_adam.row_adam_step` in one launch. `settings` are lr, β₁, β₂ and eps."""
    inputs = [ids.long().contiguous(), grad.float().contiguous()]
    inputs += [] if decay is None else [decay.float().contiguous()]
    present = [1] * (len(state) + 2) + [int(decay is not None)]
    operators().row_adam.default(inputs, list(state), present, settings)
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
    if is_stale(str(library_path())):
        return "the CUDA extension was built from another version of M2A; install m2a again, or run `make setup`"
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
    """Where an operator's tensors are among a pass's operands. Each adds an integer that tells whether it is there."""

    def __init__(self) -> None:
        self.inputs: list[int] = []
        self.outputs: list[int] = []
        self.integers: list[int] = []

    @classmethod
    def of_batch(cls, form: Form) -> "_Arguments":
        arguments = cls()
        arguments.part(form, form.call)
        arguments.integers.append(len(form.call.projections))
        return arguments

    def input(self, place: int | None) -> None:
        self.integers.append(int(place is not None))
        self.inputs += [] if place is None else [place]

    def output(self, place: int | None) -> None:
        self.integers.append(int(place is not None))
        self.outputs += [] if place is None else [place]

    def part(self, form: Form, part: Any) -> None:
        for name in part.TENSORS:
            self.input(form.slot(getattr(part, name)))

    def terms(self, form: Form, projection: Projection) -> None:
        self.integers += (len(projection.lora), len(projection.kron))
        for lora in projection.lora:
            self.part(form, lora)
        for kron in projection.kron:
            self.integers.append(thin_rank(kron))
            self.part(form, kron)

    def run(self, operator: Any, operands: Sequence[Tensor | None], scalars: Sequence[float], seq_len: int) -> None:
        inputs, outputs = [operands[place] for place in self.inputs], [operands[place] for place in self.outputs]
        operator.default(inputs, outputs, [seq_len, *self.integers], scalars)
