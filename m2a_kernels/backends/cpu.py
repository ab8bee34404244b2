"""The C++ kernels in csrc/cpu.

Each projection takes two passes: the base product, then one kernel that adds every adapter term. In the *beside*
schedule the product is PyTorch's. In *inside* it is our own, and with enough tokens it takes LoRA's B A as part of
the weight.
"""

import importlib.util
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

from m2a_kernels.call import Call, ProjectionGrads, ProjectionShape
from m2a_kernels.dropout import drop_threshold
from m2a_kernels.terms import LoRA, Projection

_library = importlib.util.find_spec("m2a_kernels._cpu")
if _library is None or _library.origin is None:
    raise ImportError("the CPU kernels were not built; install a C++ compiler, then install m2a again")
try:
    torch.ops.load_library(_library.origin)
except OSError as error:
    raise ImportError(f"the CPU kernels do not load: {error}") from error

_ops = torch.ops.m2a_cpu
# Those that this machine has, the best last.
INSTRUCTION_SETS = ("portable", "avx2", "avx512", "avx512_bf16")[: _ops.best_level() + 1]
_NONE = torch.empty(0, device="cpu")


def _level_of(name: str) -> int:
    if name not in INSTRUCTION_SETS:
        raise ValueError(f"M2A_CPU_ISA is {name!r}; this CPU has {', '.join(INSTRUCTION_SETS)}")
    return INSTRUCTION_SETS.index(name)


_level = _level_of(os.environ.get("M2A_CPU_ISA", INSTRUCTION_SETS[-1]))


def instruction_set() -> str:
    return INSTRUCTION_SETS[_level]


@contextmanager
def using(name: str) -> Iterator[None]:
    """Run the kernels of a lesser instruction set, in every thread: for tests and benchmarks."""
    global _level
    before, _level = _level, _level_of(name)
    try:
        yield
    finally:
        _level = before


def spin(steps: int, dtype: torch.dtype) -> float:
    """Multiply and add in registers alone, and return the operations done: timed, it gives the machine's peak."""
    return _ops.spin(steps, dtype == torch.bfloat16, _level)


def refusal(device: torch.device, dtype: torch.dtype, shapes: Sequence[ProjectionShape]) -> str | None:
    return None if device.type == "cpu" else f"its tensors are on {device}"


def forward(call: Call, ys: Sequence[Tensor], hidden: Tensor | None) -> None:
    inside = _is_inside(call)
    for projection, y, terms in zip(call.projections, ys, _terms(call, hidden, inside), strict=True):
        addend = projection.base
        if projection.weight is not None:
            _product(y, call.x, terms.weight().T, projection.bias, False, inside)
            addend = y
        if addend is not y or projection.lora or projection.kron:
            terms.run(call, y, addend, None, [])


def backward(
    call: Call, hidden: Tensor, dys: Sequence[Tensor], dx: Tensor | None, grads: Sequence[ProjectionGrads]
) -> None:
    inside = _is_inside(call)
    addend = None
    for projection, dy, grad, terms in zip(call.projections, dys, grads, _terms(call, hidden, inside), strict=True):
        if dx is not None and projection.weight is not None:
            _product(dx, dy, terms.weight(), None, addend is not None, inside)
            addend = dx
        if addend is None or projection.lora or projection.kron:
            buffers = [_NONE if buffer is None else buffer for pair in grad.lora + grad.kron for buffer in pair]
            terms.run(call, dx, addend, dy, buffers)
            addend = dx


def _is_inside(call: Call) -> bool:
    if call.schedule != "auto":
        return call.schedule == "inside"
    if call.x.dtype == torch.bfloat16 and torch.cpu._is_amx_tile_supported():  # The library's matrix units win.
        return False
    return _level > 0


def _product(out: Tensor, a: Tensor, b: Tensor, bias: Tensor | None, accumulate: bool, inside: bool) -> None:
    if inside:
        _ops.gemm.default(out, a, b, bias, accumulate, _level)
    elif accumulate or bias is not None:
        torch.addmm(out if bias is None else bias, a, b, out=out)
    else:
        torch.mm(a, b, out=out)


class _Terms:
    """One projection's terms, as the kernel's arguments."""

    def __init__(self, projection: Projection, seeds: list[int], hiddens: list[Tensor], may_merge: bool) -> None:
        self.projection = projection
        self.merged: list[LoRA] = []
        self.lora: list[Tensor] = []
        self.settings: list[int] = []
        for term, seed, hidden in zip(projection.lora, seeds, hiddens, strict=True):
            merged = may_merge and term.gate is None and term.dropout == 0
            if merged:
                self.merged.append(term)
            self.lora += [term.a, term.b, _NONE if term.gate is None else term.gate, hidden]
            self.settings += [seed, drop_threshold(term.dropout), merged]

    def weight(self) -> Tensor:
        """Return the weight, or a scratch copy of it with the merged terms added."""
        weight = self.projection.weight
        assert weight is not None
        if self.merged:
            weight = weight.clone(memory_format=torch.contiguous_format)
            for term in self.merged:
                _product(weight, term.b * term.scale, term.a, None, True, True)
        return weight

    def run(
        self, call: Call, out: Tensor | None, addend: Tensor | None, dy: Tensor | None, grads: list[Tensor]
    ) -> None:
        kron = [tensor for term in self.projection.kron for tensor in (term.c, term.d, term.ids)]
        scales = [term.scale / (1 - term.dropout) for term in self.projection.lora]
        scales += [term.scale for term in self.projection.kron]
        _ops.adapters.default(
            out,
            addend,
            call.x,
            dy,
            call.cu_seqlens,
            call.seq_len,
            self.lora,
            self.settings,
            kron,
            scales,
            grads,
            _level,
        )


def _terms(call: Call, hidden: Tensor | None, inside: bool) -> Iterator[_Terms]:
    tokens = call.x.shape[0]
    sizes = [tokens * term.a.shape[0] for term in call.loras]
    hiddens = [_NONE] * len(sizes) if hidden is None or not sizes else list(hidden.view(-1).split_with_sizes(sizes))
    seeds = [0] * len(sizes) if call.seeds is None else call.seeds.tolist()
    first = 0
    for projection in call.projections:
        # Merging takes r·d_in·d_out multiplications in each pass, and saves tokens·r·d_out or tokens·r·d_in. In half
        # precision it would round away an update that is small beside the weight.
        weight = projection.weight
        may_merge = inside and weight is not None and weight.dtype == torch.float32
        may_merge = may_merge and weight is not None and tokens >= 2 * max(weight.shape)
        end = first + len(projection.lora)
        yield _Terms(projection, seeds[first:end], hiddens[first:end], may_merge)
        first = end
