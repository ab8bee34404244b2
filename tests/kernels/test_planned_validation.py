"""A planned call skips validation, so no invalid call may pass for a valid one that came before it.

Each valid call is changed in one place, in every way listed here. The reference backend has no plans and validates
every call, so its error, or its result, is the expected one.
"""

import ast
import inspect
import math
import traceback
from contextlib import contextmanager
from dataclasses import fields, is_dataclass, replace
from types import SimpleNamespace

import torch
from torch import Tensor

from m2a_kernels import LoRA, Projection, m2a_projections, ranges, validation
from m2a_kernels.checks.accuracy import relative_error
from m2a_kernels.checks.cases import Case, Output
from m2a_kernels.checks.problem import Target, make_problem
from m2a_kernels.dispatch import record_backends

SHAPE = (2, 2, 2, 2)  # Equal sizes, so that a tensor in the wrong place still looks right.
EVERY_SOURCE = (
    Output(4, (2, 2), (SHAPE, SHAPE), gated=(1,), dropout=0.25),
    Output(4, (), (SHAPE,), "base"),
    Output(4, (2, 2), (), "none", tables=("ab", "b")),
    Output(4, bias=False),
)
CALLS = [
    (Case(4, EVERY_SOURCE, (2, 2)), torch.float32, False),
    (Case(4, EVERY_SOURCE, (1, 0, 3), packed=True), torch.float32, True),
    (Case(4, EVERY_SOURCE[:2], (1, 1), fp32_factors=True), torch.bfloat16, False),
    (Case(4, EVERY_SOURCE[:2], ()), torch.float32, False),
]
DTYPES = (torch.float64, torch.float32, torch.bfloat16, torch.float16, torch.int64, torch.int32, torch.int8, torch.bool)


def other_tensors(tensor):
    tensor = tensor.detach()
    yield from (tensor[None], tensor[..., None], tensor.flatten(), tensor.sum(0).to(tensor.dtype), tensor.to("meta"))
    for dim in range(tensor.ndim):
        yield from (tensor.narrow(dim, 0, min(size, tensor.shape[dim])) for size in (0, 1))
        yield torch.cat([tensor, tensor], dim)
    yield from (tensor.to(dtype) for dtype in DTYPES)
    yield tensor.clone().requires_grad_(tensor.is_floating_point())
    yield from (tensor + 4, tensor - 2, tensor.flip(0))


def others(value):
    yield None
    if isinstance(value, Tensor):
        yield from other_tensors(value)
        yield from (value.tolist(), SimpleNamespace(**{key: getattr(value, key) for key in dir(value) if key in LOOKS}))
    elif isinstance(value, list):
        yield from ([], tuple(value), value[:1], value * 2, [*value, None], dict.fromkeys(value), *value[:1])
        yield from ([SimpleNamespace(**vars(item)) for item in value], [LoRA(torch.ones(2, 4), torch.ones(4, 2))])
    elif isinstance(value, float):
        yield from (math.nan, math.inf, -math.inf, -0.5, 0, 1, 1.0, False, str(value), complex(value))
        yield torch.tensor(value)
    elif isinstance(value, str):
        yield from ("inside", "outside", [value])
    else:
        yield from (torch.ones(4), torch.ones(4, 4), torch.ones(2, 2, 4), torch.tensor([0, 1, 2]), 1.0)


LOOKS = ("shape", "ndim", "dtype", "device", "requires_grad", "is_cpu", "is_cuda")


def places(owner, path):
    for name in [field.name for field in fields(owner)] if is_dataclass(owner) else list(vars(owner)):
        yield owner, name, f"{path}{name}"
        if isinstance(items := getattr(owner, name), list):
            for index, item in enumerate(items):
                yield from places(item, f"{path}{name}[{index}].")


@contextmanager
def changed(owner, name, value):
    """The objects stay the same ones, as a layer's terms may from call to call."""
    before = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, before)


def outcome(call, backend):
    torch.manual_seed(0)
    try:
        return m2a_projections(**vars(call), backend=backend)
    except (TypeError, ValueError) as error:
        return error


def assert_alike(actual, expected, path):
    if isinstance(expected, Exception) or isinstance(actual, Exception):
        assert repr(actual) == repr(expected), path
        return
    for y, exact in zip(actual, expected, strict=True):
        assert (y.shape, y.dtype, y.requires_grad) == (exact.shape, exact.dtype, exact.requires_grad), path
        assert relative_error(y, exact.double()) <= max(4 * torch.finfo(y.dtype).eps, 2e-6), path


def raises_in(module):
    nodes = ast.walk(ast.parse(inspect.getsource(module)))
    return {(module.__file__, node.lineno) for node in nodes if isinstance(node, ast.Raise)}


def test_every_error_is_raised_after_a_valid_call_of_nearly_the_same_form():
    reached = set()
    for case, dtype, autocast in CALLS:
        problem = make_problem(case, Target("cpu", torch.device("cpu"), dtype))
        call = SimpleNamespace(x=problem.x, projections=problem.projections, cu_seqlens=problem.cu_seqlens)
        call.schedule = "auto"
        with torch.autocast("cpu", enabled=autocast):
            for owner, name, path in places(call, ""):
                for value in others(getattr(owner, name)):
                    with record_backends() as ran:
                        m2a_projections(**vars(call), backend="cpu")
                    assert ran == ["cpu"] * bool(case.lengths)
                    with changed(owner, name, value):
                        actual, expected = outcome(call, "cpu"), outcome(call, "reference")
                    assert_alike(actual, expected, f"{path} = {value!r}")
                    if isinstance(actual, Exception):
                        last = traceback.extract_tb(actual.__traceback__)[-1]
                        reached.add((last.filename, last.lineno))
    assert reached == raises_in(validation) | raises_in(ranges)


def test_what_one_mode_allows_is_still_refused_in_another():
    x, weight = torch.ones(2, 4), torch.ones(4, 4)
    gated = Projection(lora=[LoRA(weight, weight, gate=torch.ones(2, requires_grad=True))])
    for mode, projection, message in (
        (torch.no_grad(), gated, "gate requires a gradient"),
        (torch.autocast("cpu"), Projection(weight.half()), "weight has dtype torch.float16"),
    ):
        call = SimpleNamespace(x=x, projections=[projection])
        with mode:
            assert isinstance(outcome(call, "cpu"), list)
        assert message in str(outcome(call, "cpu"))


def test_a_table_without_rows_suits_only_a_batch_without_samples():
    problem = make_problem(
        Case(4, (Output(4, (), (SHAPE,)),), (2, 2)), Target("cpu", torch.device("cpu"), torch.float32)
    )
    (projection,) = problem.projections
    kron = replace(projection.kron[0], d=projection.kron[0].d[:0])

    def with_samples(count):
        projections = [replace(projection, kron=[replace(kron, ids=torch.full((count,), -1))])]
        return outcome(SimpleNamespace(x=problem.x[:count], projections=projections), "cpu")

    assert with_samples(0)[0].shape == (0, 2, 4)
    assert "at least one row" in str(with_samples(2))
