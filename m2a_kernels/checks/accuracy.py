"""The accuracy rule: against float64, a backend may err twice as much as PyTorch does in that dtype, plus 2e-6.

An error that is made of a handful of roundings is a matter of luck, and so is PyTorch's. The guarantee therefore gives
small results a second limit, which does not depend on luck. The conformance cases are held to the rule alone.

On the `cpu` backend, the worst result of `experiments.accuracy_sweep` that needed the second limit erred by 0.84ε. With
`--thin --calls 2000`, 6 of 21,112 results needed it, and none broke it.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from m2a_kernels.checks.cases import Case
from m2a_kernels.checks.problem import Problem, Target, differentiate, make_problem, solve
from m2a_kernels.dropout import draw_seeds, keep_mask

FACTOR = 2.0
MARGIN = 2e-6
# A result is small if it has fewer non-zero elements than the first, or if its call has a rank or a side of a
# Kronecker factor below the second: at rank 1, all of one token's dB shares the rounding of a single number.
FEW_ELEMENTS = 64
NARROW = 8
# Such a result may err by this many of x's epsilons, times the norm of the same formula on absolute values.
EPSILONS = 2.0


class Error(NamedTuple):
    """How far one result is from float64. `ours` and `pytorch` are relative to `exact`."""

    ours: float
    pytorch: float
    limit: float
    exact: Tensor

    @property
    def within_rule(self) -> bool:
        return self.ours <= self.limit


def check_case(case: Case, target: Target, seed: int = 0) -> None:
    """Hold the output and every gradient to the rule, whatever their size."""
    _refuse({name: error for name, error in measure(case, target, seed).items() if not error.within_rule})


def check_guarantee(case: Case, target: Target, seed: int = 0) -> None:
    """Hold them to what docs/interface.md promises of any call."""
    errors = {name: error for name, error in measure(case, target, seed).items() if not error.within_rule}
    epsilons = in_epsilons(errors, case, target, seed)
    _refuse({name: error for name, error in errors.items() if not is_excused(error, case, epsilons[name])})


def measure(case: Case, target: Target, seed: int = 0) -> dict[str, Error]:
    """Compare the output and every gradient with the dense formula in float64."""
    exact = _solve_densely(case, make_problem(case, target, widen=True, seed=seed))
    problem = make_problem(case, target, seed=seed)
    actual = solve(problem, target)
    # PyTorch's own error is the factored form's. That form cannot be its own yardstick, so it gets the dense one.
    if target.backend == "reference":
        pytorch = _solve_densely(case, problem)
    else:
        pytorch = solve(make_problem(case, target, seed=seed), replace(target, backend="reference"))
    margin = 1e-13 if target.dtype == torch.float64 else MARGIN

    errors = {}
    for name, value in actual.items():
        like = problem.leaves.get(name, problem.x)
        if value.dtype != like.dtype or value.shape != exact[name].shape:
            raise AssertionError(
                f"{name} is {value.dtype} {list(value.shape)}, not {like.dtype} {list(exact[name].shape)}"
            )
        own = relative_error(pytorch[name], exact[name])
        errors[name] = Error(relative_error(value, exact[name]), own, FACTOR * own + margin, exact[name])
    return errors


def is_small(error: Error, case: Case) -> bool:
    sizes = [size for output in case.outputs for shape in (output.ranks, *output.kron) for size in shape]
    return int(error.exact.count_nonzero()) < FEW_ELEMENTS or min(sizes, default=NARROW) < NARROW


def is_excused(error: Error, case: Case, epsilons: float) -> bool:
    return is_small(error, case) and epsilons <= EPSILONS


def in_epsilons(errors: dict[str, Error], case: Case, target: Target, seed: int = 0) -> dict[str, float]:
    """Return each ‖error‖ / (ε · ‖the same result with every input replaced by its absolute value‖)."""
    if not errors:
        return {}
    problem = make_problem(replace(case, frozen=()), target, widen=True, seed=seed)
    for tensor in (*problem.leaves.values(), *problem.dys):
        tensor.detach().abs_()
    absolute, epsilon = _solve_densely(case, problem), torch.finfo(target.dtype).eps
    sizes = {name: (error.exact.norm().item(), absolute[name].norm().item()) for name, error in errors.items()}
    return {name: errors[name].ours * (size / bound if size else 1) / epsilon for name, (size, bound) in sizes.items()}


def _refuse(errors: dict[str, Error]) -> None:
    if errors:
        raise AssertionError(
            "; ".join(
                f"{name} has a relative error of {error.ours:.3g}, and PyTorch's is {error.pytorch:.3g}"
                for name, error in errors.items()
            )
        )


def expect_close(
    actual: dict[str, Tensor], expected: dict[str, Tensor], target: Target, tolerance: float | None = None
) -> None:
    """By default allow a few roundings, and in float32 the drift of a sum over tens of thousands of tokens."""
    tolerance = tolerance or max(4 * torch.finfo(target.dtype).eps, 1e-4)
    for name, exact in expected.items():
        error = relative_error(actual[name].to(exact.device), exact.double())
        if not error <= tolerance:
            raise AssertionError(f"{name} has a relative error of {error:.3g}, and the limit is {tolerance:.3g}")


def relative_error(actual: Tensor, exact: Tensor) -> float:
    """Return ‖actual − exact‖ / ‖exact‖. Where the exact result is all zeros, only all zeros is near it."""
    difference, size = (actual.double() - exact).norm().item(), exact.norm().item()
    return difference / size if size else 0.0 if difference == 0 else float("inf")


def dense_formula(problem: Problem, lengths: Sequence[int]) -> list[Tensor]:
    """Compute the projections sample by sample, building each sample's Kronecker products in full."""
    dtype, d_in = problem.x.dtype, problem.x.shape[-1]
    x = problem.x.reshape(-1, d_in)
    seeds = iter(draw_seeds(sum(len(projection.lora) for projection in problem.projections), x.device))
    ys = []
    for projection, dy in zip(problem.projections, problem.dys, strict=True):
        y = x.new_zeros(len(x), dy.shape[-1])
        if projection.weight is not None:
            y = y + x @ projection.weight.T
        for addend in (projection.bias, projection.base):
            if addend is not None:
                y = y + addend.reshape(-1, y.shape[1])
        for lora in projection.lora:
            dropped = x * keep_mask(next(seeds), len(x), d_in, lora.dropout) / (1 - lora.dropout)
            if lora.ids is None:
                term = lora.scale * dropped @ lora.a.to(dtype).T @ lora.b.to(dtype).T
            else:
                parts = [y[:0]]
                for rows, row in zip(dropped.split(list(lengths)), lora.ids.tolist(), strict=False):
                    a, b = (factor[row] if factor.ndim == 3 else factor for factor in (lora.a, lora.b))
                    parts.append(rows @ a.to(dtype).T @ b.to(dtype).T * (lora.scale if row >= 0 else 0.0))
                term = torch.cat(parts)
            if lora.gate is not None:
                gates = [gate for gate, length in zip(lora.gate.tolist(), lengths, strict=True) for _ in range(length)]
                term = term * x.new_tensor(gates)[:, None]
            y = y + term
        for kron in projection.kron if lengths else ():
            parts = []
            for rows, row in zip(x.split(list(lengths)), kron.ids.tolist(), strict=True):
                matrix = torch.kron(kron.c.to(dtype), kron.d[row].to(dtype))
                parts.append(rows @ matrix * (kron.scale if row >= 0 else 0.0))
            y = y + torch.cat(parts)
        ys.append(y.view(dy.shape))
    return ys


def _solve_densely(case: Case, problem: Problem) -> dict[str, Tensor]:
    return differentiate(problem, lambda: dense_formula(problem, case.lengths))
