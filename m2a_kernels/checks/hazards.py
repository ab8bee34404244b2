"""Checks of behaviour beyond accuracy: strides, aliasing, repeatability, isolation and autocast."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import cycle

import torch
from torch import Tensor

from m2a_kernels.checks.cases import CASES, Case, thin
from m2a_kernels.checks.problem import (
    NotApplicable,
    Problem,
    Target,
    differentiate,
    make_problem,
    project,
    solve,
    tables_in,
)

Cases = Callable[[str], Case]


def strided_inputs(target: Target, case_of: Cases = CASES.__getitem__) -> None:
    """Sliced and transposed arguments give exactly the result of contiguous ones."""
    problem = make_problem(case_of("gates"), target)
    expected = solve(problem, target)
    problem.x = _transposed(problem.x)
    problem.dys = [_sliced(dy) for dy in problem.dys]
    projection = problem.projections[0]
    assert projection.weight is not None and projection.bias is not None
    projection.weight, projection.bias = _sliced(projection.weight), _sliced(projection.bias)
    for lora in projection.lora:
        lora.a, lora.b = _transposed(lora.a), _sliced(lora.b)
        lora.gate, lora.ids = (None if values is None else _sliced(values) for values in (lora.gate, lora.ids))
    for kron in projection.kron:
        kron.c, kron.d, kron.ids = _sliced(kron.c), _transposed(kron.d), _sliced(kron.ids).int()
    actual = solve(problem, target)
    # PyTorch's own products and sums may round differently for another layout.
    loose = list(actual) if target.backend == "reference" else ["0.weight", "0.bias"]
    for name in loose:
        _expect_close(name, actual.pop(name), expected.pop(name), target)
    _expect_same(actual, expected)


def misaligned_inputs(target: Target, case_of: Cases = CASES.__getitem__) -> None:
    """Contiguous tensors may start anywhere in their storage, as they do in a flat buffer of parameters."""
    problem = make_problem(case_of("padded"), target)
    expected = solve(problem, target)
    problem.x, problem.dys = _shifted(problem.x), [_shifted(dy) for dy in problem.dys]
    projection = problem.projections[0]
    assert projection.weight is not None
    projection.weight = _shifted(projection.weight)
    for lora in projection.lora:
        lora.a, lora.b = _shifted(lora.a), _shifted(lora.b)
    for kron in projection.kron:
        kron.c, kron.d, kron.ids = _shifted(kron.c), _shifted(kron.d), _shifted(kron.ids)
    for name, value in solve(problem, target).items():
        _expect_close(name, value, expected[name], target)


def strided_tables(target: Target, case_of: Cases = CASES.__getitem__) -> None:
    """A table may be some columns of a wider tensor, however aligned, or one row expanded to all ids."""
    problem = make_problem(case_of("five_attributes"), target)
    places = list(tables_in(problem))
    *sliced, expanded = (getattr(term, factor).detach() for _, term, factor in places)
    expanded[1:] = expanded[0]
    expected = solve(problem, target)
    margins = ((16, 32), (3, 13), (0, 1), (5, 2))  # the columns before and after: offsets and strides, even and odd
    tables = [_columns_of_wider(table, *margin) for table, margin in zip(sliced, cycle(margins))]
    tables.append(_columns_of_wider(expanded[:1], 0, 5 * expanded[0].numel()).expand_as(expanded))
    for (name, term, factor), table in zip(places, tables, strict=True):
        problem.leaves[name] = table.detach().requires_grad_()
        setattr(term, factor, problem.leaves[name])
    for name, value in solve(problem, target).items():
        _expect_close(name, value, expected[name], target)


def expanded_gradient(target: Target, case_of: Cases = CASES.__getitem__) -> None:
    """`y.sum()` sends back a gradient whose strides are 0."""
    problem = make_problem(case_of("padded"), target)
    problem.dys = [torch.ones_like(dy) for dy in problem.dys]
    expected = solve(problem, target)
    problem.dys = [dy.new_ones(()).expand(dy.shape) for dy in problem.dys]
    for name, value in solve(problem, target).items():
        _expect_close(name, value, expected[name], target)


def inputs_survive(target: Target, case_of: Cases = CASES.__getitem__) -> None:
    """Nothing that the caller owns is overwritten: the incoming gradient may also feed a residual branch."""
    problem = make_problem(case_of("mixed_sources"), target)
    owned = problem.leaves | {f"dy{number}": dy for number, dy in enumerate(problem.dys)}
    before = {name: tensor.detach().clone() for name, tensor in owned.items()}
    solve(problem, target)
    _expect_same(owned, before)


def repeatable(target: Target, case_of: Cases = CASES.__getitem__) -> None:
    problem = make_problem(case_of("long_packed"), target)
    _expect_same(solve(problem, target), solve(problem, target))


def repeatable_under_load(case: Case, target: Target) -> None:
    """A race shows as a change between runs, once there are enough programs to share each multiprocessor."""
    copies, repeats = (8, 10) if target.device.type == "cuda" else (1, 1)
    problem = make_problem(replace(case, lengths=case.lengths * copies), target)
    first = solve(problem, target)
    for _ in range(repeats):
        _expect_same(solve(problem, target), first)


def without_gradients(target: Target, case_of: Cases = CASES.__getitem__) -> None:
    """Inference, which keeps nothing for a backward pass, computes what training does."""
    problem = make_problem(case_of("gates"), target)
    expected = solve(problem, target)["0.y"]
    with torch.inference_mode():
        _expect_close("y", project(problem, target)[0], expected, target)


def nan_stays_in_its_sample(target: Target, case_of: Cases = CASES.__getitem__) -> None:
    for name, bad in (("gates", slice(1, 2)), ("packed", slice(5, 6)), ("one_token", slice(2, 3))):
        problem = make_problem(case_of(name), target)
        expected = solve(problem, target)
        with torch.no_grad():
            problem.x[bad] = problem.dys[0][bad] = torch.nan
        actual = solve(problem, target)
        if not actual["0.y"][bad].isnan().all():
            raise AssertionError(f"{name}: the NaN in a sample did not reach its own output")
        for key in ("0.y", "x"):
            actual[key][bad] = expected[key][bad]
            _expect_same({key: actual[key]}, {key: expected[key]})


def nan_in_unused_rows(target: Target, case_of: Cases = CASES.__getitem__) -> None:
    """Neither the first row nor the last stands in for id −1."""
    problem = make_problem(replace(case_of("padded"), ids=(2, -1, 1, 2)), target)
    expected = solve(problem, target)
    with torch.no_grad():
        for _, term, factor in tables_in(problem):
            getattr(term, factor)[[0, -1]] = torch.nan
    _expect_same(solve(problem, target), expected)


def nan_stays_with_its_id(target: Target, case_of: Cases = CASES.__getitem__) -> None:
    """It reaches neither the other samples, nor the gradients of the table's other rows."""
    problem = make_problem(case_of("padded"), target)
    expected = solve(problem, target)
    name, term, factor = next(tables_in(problem))
    with torch.no_grad():
        getattr(term, factor)[0] = torch.nan
    actual = solve(problem, target)
    for key, others in (("0.y", term.ids != 0), ("x", term.ids != 0), (name, slice(1, None))):
        _expect_same({key: actual[key][others]}, {key: expected[key][others]})


def autocast(target: Target, case_of: Cases = CASES.__getitem__) -> None:
    """Autocast on fp32 tensors computes in half precision, and every gradient stays fp32."""
    if target.dtype not in (torch.bfloat16, torch.float16):
        raise NotApplicable("autocast computes in half precision")
    problem = make_problem(case_of("gates"), replace(target, dtype=torch.float32))
    expected = solve(problem, replace(target, backend="reference"))
    actual = _solve_in_autocast(problem, target)
    for name, value in actual.items():
        if value.dtype != (target.dtype if name == "0.y" else torch.float32):
            raise AssertionError(f"{name} has dtype {value.dtype} under autocast to {target.dtype}")
        _expect_close(name, value, expected[name], target)

    problem.dys[0][0, 0, 0] = torch.inf  # A loss scaler must see an overflow.
    for name, value in _solve_in_autocast(problem, target).items():
        if name != "0.y" and value.isfinite().all() and not name.startswith("0.kron1"):  # sample 0 has no second id
            raise AssertionError(f"an infinite incoming gradient left the gradient of {name} finite")


HAZARDS: dict[str, Callable[[Target], None]] = {
    prefix + check.__name__: partial(check, case_of=case_of)
    for prefix, case_of in (("", CASES.__getitem__), ("thin_", lambda name: thin(CASES[name])))
    for check in (
        strided_inputs,
        misaligned_inputs,
        strided_tables,
        expanded_gradient,
        inputs_survive,
        repeatable,
        without_gradients,
        nan_stays_in_its_sample,
        nan_in_unused_rows,
        nan_stays_with_its_id,
        autocast,
    )
}


def _solve_in_autocast(problem: Problem, target: Target) -> dict[str, Tensor]:
    def forward() -> list[Tensor]:
        with torch.autocast(target.device.type, target.dtype):
            return project(problem, target)

    return differentiate(problem, forward)


def _transposed(tensor: Tensor) -> Tensor:
    return tensor.transpose(0, -1).contiguous().transpose(0, -1)


def _sliced(tensor: Tensor) -> Tensor:
    return torch.stack([tensor, torch.zeros_like(tensor)], dim=-1)[..., 0]


def _shifted(tensor: Tensor) -> Tensor:
    return torch.cat([tensor.new_zeros(1), tensor.flatten()])[1:].view_as(tensor)


def _columns_of_wider(table: Tensor, before: int, after: int) -> Tensor:
    """The other columns hold NaN, so that reading one shows."""
    wider = torch.nn.functional.pad(table.flatten(1), (before, after), value=torch.nan)
    return wider[:, before : before + table[0].numel()].view(table.shape)


def _expect_same(actual: dict[str, Tensor], expected: dict[str, Tensor]) -> None:
    for name, value in actual.items():
        if not torch.equal(value, expected[name]):
            raise AssertionError(f"{name} changed, by up to {(value - expected[name]).abs().max().item():.3g}")


def _expect_close(name: str, actual: Tensor, expected: Tensor, target: Target) -> None:
    """Allow the few roundings by which two orders of the same sums differ."""
    difference, size = (actual.double() - expected.double()).norm().item(), expected.double().norm().item()
    if not difference <= 4 * torch.finfo(target.dtype).eps * size:
        raise AssertionError(f"{name} differs by {difference / size:.3g} of its size")
