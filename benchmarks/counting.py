"""Send one training step of a recipe through the public function and a virtual H100, and count each launch."""

import random
from dataclasses import dataclass
from itertools import accumulate, zip_longest
from unittest import mock

import torch
from support.virtual_gpu.loops import loops_of
from support.virtual_gpu.meter import WAVEFRONT, measure
from support.virtual_gpu.session import virtual_gpu
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from benchmarks import estimates
from m2a_kernels import Kron, LoRA, Projection, m2a_projections
from m2a_kernels.backends.triton.races import find_races
from m2a_kernels.checks.offline import nvidia_usage

SAMPLED_TILES = 32  # One of each sample, so that open and closed gates have their true shares.
_GEMMS = {"mm", "addmm", "addmm_", "bmm", "baddbmm", "baddbmm_"}


@dataclass(frozen=True)
class Kernel:
    """One launch of ours. `unique`, `l2`, `shared` and `spilled` are in bytes.

    Args:
        resident: the programs that fit on a multiprocessor
        unique: the buffers that it touches, and twice one that it both reads and writes
        l2: global loads and stores, repeated reads included
        shared: traffic in shared memory, that of the tensor cores' operands included
        barriers: the most in a step of any loop
        blocking_loads: the most in a step of any loop that has a product
        conflicts: the cycles of shared loads and stores, over those that they would take without bank conflicts
        limits: the estimated µs that each resource alone would take
    """

    name: str
    programs: int
    warps: int
    registers: int
    shared_memory: int
    resident: int
    unique: int
    l2: float
    shared: float
    barriers: int
    blocking_loads: int
    spilled: int
    races: int
    conflicts: float
    limits: dict[str, float]

    @property
    def time(self):
        return max(self.limits.values()) + estimates.LAUNCH


@dataclass(frozen=True)
class Operator:
    """One call of PyTorch's library, and the estimated µs that it adds to the layer's plain GEMMs."""

    name: str
    time: float


def count_launch(name, launch):
    kernel, warps = launch.kernel, launch.threads // 32
    counts, unique = measure(launch, _sample(launch))
    registers, spilled = nvidia_usage(kernel.cubin)
    resident, loops = estimates.resident_programs(registers, launch.shared, warps), loops_of(kernel.ptx)
    return Kernel(
        name,
        launch.programs,
        warps,
        registers,
        launch.shared,
        resident,
        unique,
        l2=float(launch.programs * (counts.loaded + counts.stored).mean()),
        shared=float(launch.programs * WAVEFRONT * (counts.wavefronts + counts.product_wavefronts).mean()),
        barriers=max((loop.barriers for loop in loops), default=0),
        blocking_loads=max((loop.blocking_loads for loop in loops if loop.products), default=0),
        spilled=spilled,
        races=len(find_races(kernel.cubin)),
        conflicts=float(max(counts.wavefronts.sum(), 1) / max(counts.ideal_wavefronts.sum(), 1)),
        limits=estimates.kernel_limits(counts, unique, launch.programs, warps, resident),
    )


def _sample(launch):
    """Return all programs of some tiles, spread over the batch. A launch without tiles is short, and runs whole.

    So the gates that a pass's first launch writes are all there for the later ones.
    """
    parts = getattr(launch.constants.get("PLAN"), "parts", None)
    if parts is None or launch.programs <= SAMPLED_TILES * parts:
        return None
    tiles, generator = launch.programs // parts, random.Random(0)
    edges = [tiles * index // SAMPLED_TILES for index in range(SAMPLED_TILES + 1)]
    chosen = [generator.randrange(edges[index], edges[index + 1]) for index in range(SAMPLED_TILES)]
    return [tile * parts + part for tile in chosen for part in range(parts)]


def count_step(case, samples, seq_len, only=()):
    """Return a Kernel or an Operator for each launch of both passes. `only` names the kernels to count, if not all."""
    x, projections, cu_seqlens = _tensors(case, samples, seq_len)
    factors = [factor for part in projections for term in part.lora for factor in (term.a, term.b)]
    factors += [factor for part in projections for term in part.kron for factor in (term.c, term.d)]
    dys = [x.new_empty((*x.shape[:-1], output.d_out)) for output in case.outputs]
    steps, direction = [], "forward"

    def on_launch(launch):
        name = launch.kernel.name.removesuffix("_kernel")
        if not only or name in only:
            steps.append(count_launch(f"{direction} {name}", launch))
        elif name == "prepare":  # It writes the gates, on which the others branch.
            measure(launch)

    def on_operator(name, time):
        steps.append(Operator(f"{direction} {name}", time))

    # Under a dispatch mode the call would take the path of compiled code, and it is the eager one that is counted.
    eager = mock.patch("m2a_kernels.entry.is_traced", lambda: False)
    with virtual_gpu(90, on_launch), eager, _Library([part.weight for part in projections], on_operator):
        ys = m2a_projections(x, projections, cu_seqlens=cu_seqlens, backend="triton")
        direction = "backward"
        torch.autograd.grad(ys, [x, *factors], dys)
    return steps


def _tensors(case, samples, seq_len):
    """Every sample has its own id, every second gate is closed, and packed lengths are a little off `seq_len`."""

    def trained(*shape, dtype=torch.float32 if case.fp32_factors else torch.bfloat16):
        return torch.empty(shape, dtype=dtype, requires_grad=True)

    ids, gate, projections = torch.arange(samples), torch.arange(samples) % 2.0, []
    for output in case.outputs:
        lora = []
        for index, (rank, tables) in enumerate(zip_longest(output.ranks, output.tables, fillvalue="")):
            a = trained(*[samples] * ("a" in tables), rank, case.d_in)
            b = trained(*[samples] * ("b" in tables), output.d_out, rank)
            lora.append(
                LoRA(a, b, 0.5, output.dropout, gate if index in output.gated else None, ids if tables else None)
            )
        kron = [Kron(trained(p, m), trained(samples, q, n), ids.clone(), 0.25) for p, q, m, n in output.kron]
        weight = torch.empty(output.d_out, case.d_in, dtype=torch.bfloat16)
        projections.append(Projection(weight, weight.new_empty(output.d_out) if output.bias else None, lora, kron))
    if not case.packed:
        return trained(samples, seq_len, case.d_in, dtype=torch.bfloat16), projections, None
    cu_seqlens = torch.tensor([0, *accumulate([seq_len] * samples)], dtype=torch.int32)
    cu_seqlens[1:-1] += torch.arange(1, samples, dtype=torch.int32) * 37 % 101 - 50
    return trained(samples * seq_len, case.d_in, dtype=torch.bfloat16), projections, cu_seqlens


class _Library(TorchDispatchMode):
    """Charges for PyTorch's operators, and leaves out the arithmetic of its GEMMs."""

    def __init__(self, weights, charge):
        super().__init__()
        self._weights, self._charge = {weight.untyped_storage().data_ptr() for weight in weights}, charge

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        name, kwargs = func.overloadpacket.__name__, kwargs or {}
        if name in _GEMMS:
            return self._gemm(name, args, kwargs)
        result = func(*args, **kwargs)
        if not func.is_view and "empty" not in name and "view" not in name:
            self._charge(name, estimates.library_time(_bytes(args, result)))
        return result

    def _gemm(self, name, args, kwargs):
        *start, left, right = args
        result = start[0] if name.endswith("_") else kwargs.get("out")
        if result is None:
            result = left.new_empty((*left.shape[:-1], right.shape[-1]))
        if not self._weights & {operand.untyped_storage().data_ptr() for operand in (left, right)}:
            self._charge(name, estimates.library_time(_bytes(args, result), result.numel() * left.shape[-1]))
        elif start and start[0].shape == result.shape:
            self._charge(f"{name}, beyond a plain GEMM", estimates.accumulation_time(result.nbytes))
        return result


def _bytes(*values):
    return sum(value.nbytes for value in tree_leaves(values) if isinstance(value, torch.Tensor))
