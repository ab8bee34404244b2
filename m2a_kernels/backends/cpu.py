"""The C++ kernels in csrc/cpu.

A projection is one call into the library, which takes two passes: the base product, then one kernel that adds every
adapter term. In the *beside* schedule the product is PyTorch's. In *inside* it is our own, and with enough tokens it
takes a shared LoRA's B A as part of the weight.

AMX multiplies bf16 about thirty times as fast as the vector units do, so there the passes change places: see
csrc/cpu/extended.h. That takes *inside*, and terms that `can_extend` accepts; other calls keep the usual two passes,
with their products on tiles. With `avx512_bf16` they change places if all terms are shared LoRAs without a gate. The
tests of either run only on a CPU that has it.

Weights are not prepared in advance, so there is no second copy to hold or to go stale.
"""

import ctypes
import importlib.util
import math
import os
import struct
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

from m2a_kernels.backends.extension import is_stale
from m2a_kernels.call import Batch, Call, ProjectionShape
from m2a_kernels.compat import cpu_has_matrix_units
from m2a_kernels.dropout import drop_threshold
from m2a_kernels.form import Form
from m2a_kernels.terms import LoRA, Term, tables_of, thin_rank

_library = importlib.util.find_spec("m2a_kernels._cpu")
if _library is None or _library.origin is None:
    raise ImportError("the CPU kernels were not built; install a C++ compiler, then install m2a again")
try:
    _kernels = ctypes.CDLL(_library.origin)
except OSError as error:
    raise ImportError(f"the CPU kernels do not load: {error}") from error
_FALLIBLE = ("m2a_run_step", "m2a_add_product", "m2a_fold", "m2a_attend")  # Each returns null, or a message.
if is_stale(_library.origin) or not all(hasattr(_kernels, name) for name in _FALLIBLE):
    raise ImportError("the CPU kernels were built from another version of M2A; install m2a again, or run `make setup`")

for _name in _FALLIBLE:
    getattr(_kernels, _name).restype = ctypes.c_char_p
_kernels.m2a_spin.restype = ctypes.c_double
_NAMES = ("portable", "avx2", "avx512", "avx512_bf16", "amx")
BF16_SETS = _NAMES[3:]  # These have code for bf16 alone, and run that of avx512 for other dtypes.
# Those that this machine has, the best last.
INSTRUCTION_SETS = _NAMES[: _kernels.m2a_best_level() + 1]
DTYPES = (torch.float32, torch.bfloat16, torch.float16)  # `Dtype` in params.h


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
    return _kernels.m2a_spin(steps, dtype == torch.bfloat16, _level)


def fold(params: bytes, dtype: torch.dtype) -> None:
    """Run the loss's kernel. `params` is a `FoldParams` up to its dtype."""
    _check(_kernels.m2a_fold(params + struct.pack("q", DTYPES.index(dtype)), _level))


def attend(params: bytes, *, backward: bool) -> None:
    """Run one pass of attention. `params` is the `AttentionParams` of csrc/cpu/params.h."""
    _check(_kernels.m2a_attend(params, backward, _level))


def refusal(device: torch.device, dtype: torch.dtype, shapes: Sequence[ProjectionShape]) -> str | None:
    return None if device.type == "cpu" else f"its tensors are on {device}"


class Passes:
    takes_leading_sizes = True

    def __init__(self, form: Form) -> None:
        self._forward = {keep: _Pass(form, keep=keep) for keep in (False, True)}
        self._backward = _Pass(form, backward=True)

    def forward(self, batch: Batch, tensors: list[Tensor], ys: list[Tensor], hidden: Tensor | None) -> None:
        self._forward[hidden is not None].run(batch, [*tensors, *ys] if hidden is None else [*tensors, *ys, hidden])

    def backward(
        self, batch: Batch, tensors: list[Tensor], hidden: Tensor, dys: list[Tensor], grads: list[Tensor]
    ) -> None:
        self._backward.run(batch, [*tensors, *dys, hidden, *grads])


class _Pass:
    """A step for each projection. Its *memory* is the call's tensors, each y or dy, `hidden`, and the gradients.

    The *words* of csrc/cpu/step.h are the batch's sizes, the memory's addresses, the weights' strides, the tables' rows
    and row strides, and the scalars.
    """

    def __init__(self, form: Form, *, keep: bool = True, backward: bool = False) -> None:
        self.form, self.backward, projections = form, backward, form.call.projections
        self.hidden = len(form.tensors) + len(projections) if keep else None
        self.weights = [form.slot(each.weight) for each in projections if each.weight is not None]
        self.tables = [form.slot(getattr(term, name)) for term in form.call.terms for name in tables_of(term)]
        self.first_stride = 3 + len(form.tensors) + len(projections) + keep + (len(form.wanted) if backward else 0)
        self.first_rows = self.first_stride + 2 * len(self.weights)
        self.first_scalar = self.first_rows + 2 * len(self.tables)
        self._pack = struct.Struct(f"{self.first_scalar}q{sum(len(part.SCALARS) for part in form.call.parts)}d").pack
        self._steps = [_Step(self, number) for number in range(len(projections))]
        # The least level at which our product beats the library's, which uses AMX wherever there is one.
        self._inside_from = _NAMES.index("amx" if form.dtype == torch.bfloat16 and cpu_has_matrix_units() else "avx2")

    def run(self, batch: Batch, memory: list[Tensor]) -> None:
        schedule, words = self.form.schedule, self._words(batch, memory)
        inside = _level >= self._inside_from if schedule == "auto" else schedule == "inside"
        for step in self._steps:
            if inside and batch.tokens >= step.merges_from:
                merged = step.with_merged_weight(batch, memory)
                _check(_kernels.m2a_run_step(step.plan, self._words(batch, merged), _level, True, True))
                continue
            if not inside and step.weight is not None:
                step.multiply_by_library(batch, memory)
            _check(_kernels.m2a_run_step(step.plan, words, _level, inside, False))

    def grad(self, tensor: Tensor) -> int | None:
        place = self.form.grad(tensor) if self.backward else None
        return None if place is None or self.hidden is None else self.hidden + 1 + place

    def rows(self, factor: Tensor) -> tuple[int, int]:
        """Return the places of a table's number of rows and of its row stride; -1 for a shared factor."""
        if factor.ndim == 2:
            return -1, -1
        place = self.first_rows + 2 * self.tables.index(self.form.slot(factor))
        return place, place + 1

    def _words(self, batch: Batch, memory: list[Tensor]) -> bytes:
        numbers: list[int] = []
        for slot in self.weights:
            numbers += memory[slot].stride()
        for slot in self.tables:
            numbers += (memory[slot].shape[0], memory[slot].stride()[0])
        return self._pack(*batch[:3], *map(Tensor.data_ptr, memory), *numbers, *batch.scalars)


class _Step:
    """One projection's part of a pass. `plan` is the `Step` of csrc/cpu/step.h, and the rest are places in memory."""

    def __init__(self, whole: _Pass, number: int) -> None:
        form, slot, call = whole.form, whole.form.slot, whole.form.call
        projection, activation = call.projections[number], len(form.tensors) + number
        self.weight, self.dy = slot(projection.weight), activation if whole.backward else None
        if whole.backward:
            self.out, self.bias = whole.grad(call.x), None
            self.start, self.weight = self.out if number else None, None if self.out is None else self.weight
        else:
            self.out, self.bias, self.start = activation, slot(projection.bias), slot(projection.base)

        terms: list[Term] = [*projection.lora, *projection.kron]
        factors = next((term.a if isinstance(term, LoRA) else term.c for term in terms), call.x)
        strides = -1 if self.weight is None else whole.first_stride + 2 * whole.weights.index(self.weight)
        self.plan = _packed(
            *(DTYPES.index(form.dtype), DTYPES.index(factors.dtype), form.d_in, form.widths[number]),
            *_places(0, self.dy, slot(call.cu_seqlens), whole.hidden, slot(call.seeds), self.out, self.start),
            *(*_places(self.weight), strides, *_places(self.bias), len(projection.lora), len(projection.kron)),
            _ranks_before(projection.kron[0], call) if projection.kron else 0,
        )
        self._mergeable = []
        for term in projection.lora:
            index, plain = call.loras.index(term), term.gate is None and term.ids is None and term.dropout == 0
            (a_rows, a_stride), (b_rows, b_stride) = whole.rows(term.a), whole.rows(term.b)
            self.plan += _packed(
                *_places(*map(slot, (term.a, term.b, term.gate, term.ids)), whole.grad(term.a), whole.grad(term.b)),
                *(whole.first_scalar + form.scale(term), max(a_rows, b_rows), a_stride, b_stride),
                *(thin_rank(term), _ranks_before(term, call), index, drop_threshold(term.dropout), plain),
            )
            self.plan += struct.pack("d", 1 - term.dropout)
            self._mergeable += [(slot(term.a), slot(term.b), form.scale(term))] if plain else []
        for kron in projection.kron:
            self.plan += _packed(
                *_places(slot(kron.c), slot(kron.d), slot(kron.ids), whole.grad(kron.c), whole.grad(kron.d)),
                *(whole.first_scalar + form.scale(kron), *whole.rows(kron.d), *kron.c.shape, *kron.d.shape[1:]),
                thin_rank(kron),
            )
        # Merging takes r·d_in·d_out multiplications in each pass, and saves tokens·r·d_out or tokens·r·d_in. In half
        # precision it would round away an update that is small beside the weight.
        merges = self._mergeable and projection.weight is not None and form.dtype == torch.float32
        self.merges_from = 2 * max(form.d_in, form.widths[number]) if merges and self.out is not None else math.inf

    def with_merged_weight(self, batch: Batch, memory: list[Tensor]) -> list[Tensor]:
        """Return the memory with a scratch copy of the weight, to which the plain LoRA terms have been added."""
        assert self.weight is not None
        weight = memory[self.weight].clone(memory_format=torch.contiguous_format)
        for a, b, scale in self._mergeable:
            _add_product(weight, memory[b] * batch.scalars[scale], memory[a])
        return [*memory[: self.weight], weight, *memory[self.weight + 1 :]]

    def multiply_by_library(self, batch: Batch, memory: list[Tensor]) -> None:
        assert self.weight is not None and self.out is not None
        out, left = memory[self.out].view(batch.tokens, -1), memory[self.dy or 0].view(batch.tokens, -1)
        weight = memory[self.weight] if self.dy else memory[self.weight].t()
        if self.start is None and self.bias is None:
            torch.mm(left, weight, out=out)
        else:
            torch.addmm(out if self.bias is None else memory[self.bias], left, weight, out=out)


def _ranks_before(term: Term, call: Call) -> int:
    return sum(map(thin_rank, call.terms[: call.terms.index(term)]))


def _add_product(out: Tensor, left: Tensor, right: Tensor) -> None:
    numbers = (out.data_ptr(), left.data_ptr(), right.data_ptr(), *left.shape, right.shape[1])
    _check(_kernels.m2a_add_product(*map(ctypes.c_int64, numbers), _level))


def _check(failure: bytes | None) -> None:
    if failure:
        raise RuntimeError(f"M2A's CPU kernels failed: {failure.decode()}")


def _places(*slots: int | None) -> list[int]:
    """Return where the addresses of these parts of the memory are among the words."""
    return [-1 if slot is None else 3 + slot for slot in slots]


def _packed(*numbers: int) -> bytes:
    return struct.pack(f"{len(numbers)}q", *numbers)
