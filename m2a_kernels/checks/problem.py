"""Seeded tensors for a case, and one pass of them through a backend."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any
from unittest import SkipTest

import torch
from torch import Tensor

from m2a_kernels.checks.cases import Case
from m2a_kernels.dispatch import record_backends
from m2a_kernels.functional import m2a_projections
from m2a_kernels.terms import KINDS, Kron, LoRA, Projection, tables_of

TABLE_ROWS = 6  # No case uses the last row.
_GATES = (1.0, 0.0, 0.5, 2.0, 0.0)


class NotApplicable(SkipTest):
    """The check means nothing for this target. A plain SkipTest says that the machine lacks what it needs."""


@dataclass(frozen=True)
class Target:
    """What is being checked."""

    backend: str
    device: torch.device
    dtype: torch.dtype
    schedule: str = "auto"


@dataclass
class Problem:
    """A case's tensors. `leaves` has, by name, all that get a gradient; `dys` has the incoming gradients."""

    x: Tensor
    cu_seqlens: Tensor | None = None
    projections: list[Projection] = field(default_factory=list)
    dys: list[Tensor] = field(default_factory=list)
    leaves: dict[str, Tensor] = field(default_factory=dict)


def make_problem(case: Case, target: Target, *, widen: bool = False, seed: int = 0) -> Problem:
    """Draw the tensors. With `widen`, the same rounded values are held in float64."""
    generator = torch.Generator().manual_seed(seed)
    device, samples, tokens = target.device, len(case.lengths), sum(case.lengths)
    factor_dtype = torch.float32 if case.fp32_factors and target.dtype != torch.float64 else target.dtype
    leaves = {}

    def draw(name: str, *shape: int, fan_in: int = 1, dtype: torch.dtype = target.dtype) -> Tensor:
        values = torch.randn(shape, generator=generator, device="cpu", dtype=torch.float32) * fan_in**-0.5
        values = values.to(dtype).to(device, torch.float64 if widen else dtype)
        if name and name.split(".")[-1] not in case.frozen:
            leaves[name] = values.requires_grad_()
        return values

    def cycle(values: tuple[float, ...], shift: int) -> Tensor:
        dtype = torch.float32 if isinstance(values[0], float) else torch.int64
        return torch.tensor([values[(i + shift) % len(values)] for i in range(samples)], dtype=dtype, device=device)

    length = case.lengths[0] if samples else 3
    lead = (tokens,) if case.packed or length == 1 else (samples, length)
    problem = Problem(draw("x", *lead, case.d_in), leaves=leaves)
    if case.packed:
        problem.cu_seqlens = torch.tensor([0, *accumulate(case.lengths)], dtype=torch.int32, device=device)
    for number, output in enumerate(case.outputs):
        lora, kron = [], []
        for index, rank in enumerate(output.ranks):
            tables = output.tables[index] if index < len(output.tables) else ""
            of_a, of_b = ([TABLE_ROWS] * (factor in tables) for factor in "ab")
            a = draw(f"{number}.lora{index}.a", *of_a, rank, case.d_in, fan_in=case.d_in, dtype=factor_dtype)
            b = draw(f"{number}.lora{index}.b", *of_b, output.d_out, rank, fan_in=rank, dtype=factor_dtype)
            ids = cycle(case.ids, index + number + 2) if tables else None
            gate = cycle(_GATES, number) if index in output.gated else None
            lora.append(LoRA(a, b, 0.5 + index / 4, output.dropout, gate, ids))
        for index, (p, q, m, n) in enumerate(output.kron):
            c = draw(f"{number}.kron{index}.c", p, m, fan_in=p, dtype=factor_dtype)
            d = draw(f"{number}.kron{index}.d", TABLE_ROWS, q, n, fan_in=q, dtype=factor_dtype)
            kron.append(Kron(c, d, cycle(case.ids, index + number), 0.75 + index / 2))
        projection = Projection(lora=lora, kron=kron)
        if output.source == "weight":
            projection.weight = draw(f"{number}.weight", output.d_out, case.d_in, fan_in=case.d_in)
        elif output.source == "transposed":  # as the query in GPT-2's joint matrix
            joint = draw(f"{number}.weight", case.d_in, 3 * output.d_out, fan_in=case.d_in)
            projection.weight = joint[:, output.d_out : 2 * output.d_out].T
        elif output.source == "base":
            projection.base = draw(f"{number}.base", *lead, output.d_out)
        if output.bias and projection.weight is not None:
            projection.bias = draw(f"{number}.bias", output.d_out)
        problem.projections.append(projection)
        problem.dys.append(draw("", *lead, output.d_out))
    return problem


def tables_in(problem: Problem) -> Iterator[tuple[str, Any, str]]:
    """Yield each table of the first projection: its name among the leaves, its term, and its name there."""
    for kind in KINDS:
        for index, term in enumerate(getattr(problem.projections[0], kind)):
            yield from ((f"0.{kind}{index}.{factor}", term, factor) for factor in tables_of(term))


def differentiate(problem: Problem, forward: Callable[[], list[Tensor]]) -> dict[str, Tensor]:
    """Return the outputs and every gradient by name. Dropout draws the same seeds each time."""
    device = problem.x.device
    with torch.random.fork_rng([device] if device.type == "cuda" else []):
        if device.type == "cuda":
            with torch.cuda.device(device):
                torch.cuda.manual_seed(0)
        else:
            torch.default_generator.manual_seed(0)
        ys = forward()
    live = [(y, dy) for y, dy in zip(ys, problem.dys, strict=True) if y.requires_grad]
    grads = torch.autograd.grad(
        [y for y, _ in live], list(problem.leaves.values()), [dy for _, dy in live], materialize_grads=True
    )
    results = {f"{number}.y": y.detach() for number, y in enumerate(ys)}
    return results | dict(zip(problem.leaves, grads, strict=True))


def project(problem: Problem, target: Target) -> list[Tensor]:
    return m2a_projections(
        problem.x, problem.projections, cu_seqlens=problem.cu_seqlens, backend=target.backend, schedule=target.schedule
    )


def solve(problem: Problem, target: Target) -> dict[str, Tensor]:
    """Run both passes on the target, and make sure that it was the target that ran."""
    with record_backends() as ran, _poisoned_buffers(problem.x.device):
        results = differentiate(problem, lambda: project(problem, target))
    if problem.x.numel() and (not ran or (target.backend != "auto" and set(ran) != {target.backend})):
        raise AssertionError(f"expected the {target.backend} backend to run, but these did: {ran}")
    return results


@contextmanager
def _poisoned_buffers(device: torch.device) -> Iterator[None]:
    """In deterministic mode PyTorch fills new buffers with NaN, which exposes any element that a kernel leaves out."""
    before = torch.get_deterministic_debug_mode()
    # A GPU has more operators without a deterministic form, and meeting one says nothing about a kernel.
    torch.set_deterministic_debug_mode("error" if device.type == "cpu" else "warn")
    try:
        yield
    finally:
        torch.set_deterministic_debug_mode(before)
