"""Check the public functions' arguments once, and put them in the form that backends trust."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from m2a_kernels.call import Call, flatten, roles_of, unflatten
from m2a_kernels.dropout import draw_seeds
from m2a_kernels.roles import FACTOR
from m2a_kernels.terms import Kron, LoRA, Projection, Term, output_width, tables_of

SCHEDULES = ("auto", "beside", "inside")
_FLOATS = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
_INTEGERS = (torch.int64, torch.int32)


def make_call(given: Call, schedule: str, *, numbered: bool) -> Call:
    """Validate and normalise a call, and draw its seeds. With `numbered`, errors name `projections[i]`.

    Whatever is checked here must be part of `signature.describe`'s key, or later calls would pass unchecked.
    """
    x, projections, cu_seqlens = given.x, given.projections, given.cu_seqlens
    if schedule not in SCHEDULES:
        raise ValueError(f"schedule is {schedule!r}; expected one of {SCHEDULES}")
    if not isinstance(x, Tensor):
        raise TypeError(f"x is a {type(x).__name__}; expected a tensor")
    if x.dtype not in _FLOATS:
        raise TypeError(f"x has dtype {x.dtype}; expected one of {_FLOATS}")
    if x.ndim not in ((2, 3) if cu_seqlens is None else (2,)) or x.shape[-1] == 0:
        raise ValueError(
            f"x has shape {list(x.shape)}; expected [batch, seq, d_in], [batch, d_in], "
            "or [tokens, d_in] with cu_seqlens"
        )
    _check_list("projections", projections, Projection)
    if not projections:
        raise ValueError("projections is empty; expected at least one Projection")

    if cu_seqlens is not None:
        _check_tensor("cu_seqlens", cu_seqlens, ["segments + 1"], _INTEGERS, x.device)
        if cu_seqlens.shape[0] == 0:
            raise ValueError("cu_seqlens is empty; expected [segments + 1] boundaries, starting at 0")
    samples = x.shape[0] if cu_seqlens is None else cu_seqlens.shape[0] - 1

    autocast = autocast_dtype(x)
    dtype = autocast or x.dtype
    dtypes = _FLOATS[:3] if autocast else (dtype,)
    for index, projection in enumerate(projections):
        _check_projection(f"projections[{index}]." if numbered else "", projection, x, samples, dtypes)

    (tensors, layout, scalars), roles = flatten(given), roles_of(given)
    uniform = all(tensor.dtype == dtype for tensor, role in zip(tensors, roles, strict=True) if role is FACTOR)
    factor_dtype = dtype if uniform or dtype == torch.float64 else torch.float32
    converted = [
        role.convert(tensor, factor_dtype if role is FACTOR else role.dtype or dtype)
        for tensor, role in zip(tensors, roles, strict=True)
    ]
    call = unflatten(converted, layout, scalars)
    if any(term.dropout > 0 for term in call.loras):
        call.seeds = draw_seeds(len(call.loras), x.device)
    return call


def autocast_dtype(x: Tensor) -> torch.dtype | None:
    """Return the dtype to which autocast would cast x for a linear layer, if any."""
    kind = "cuda" if x.is_cuda else "cpu" if x.is_cpu else x.device.type  # The last is by far the slowest.
    if x.dtype != torch.float64 and kind != "meta" and torch.is_autocast_enabled(kind):
        return torch.get_autocast_dtype(kind)
    return None


def _check_projection(
    prefix: str, projection: Projection, x: Tensor, samples: int, dtypes: tuple[torch.dtype, ...]
) -> None:
    d_in, device = x.shape[-1], x.device
    factor_dtypes = dtypes if torch.float32 in dtypes else (*dtypes, torch.float32)
    _check_list(f"{prefix}lora", projection.lora, LoRA)
    _check_list(f"{prefix}kron", projection.kron, Kron)

    d_out: int | str = "d_out"
    if projection.weight is not None:
        if projection.base is not None:
            raise ValueError(f"{prefix}base and {prefix}weight are both given; base stands in for weight and bias")
        _check_tensor(f"{prefix}weight", projection.weight, [d_out, d_in], dtypes, device)
        d_out = projection.weight.shape[0]
        if projection.bias is not None:
            _check_tensor(f"{prefix}bias", projection.bias, [d_out], dtypes, device)
    elif projection.bias is not None:
        raise ValueError(f"{prefix}bias is given without {prefix}weight")
    elif projection.base is not None:
        _check_tensor(f"{prefix}base", projection.base, [*x.shape[:-1], d_out], dtypes, device)
        d_out = projection.base.shape[-1]
    elif not projection.lora and not projection.kron:
        raise ValueError(f"{prefix}lora and {prefix}kron are empty, and there is no weight or base to give d_out")

    for index, lora in enumerate(projection.lora):
        name = f"{prefix}lora[{index}]"
        _check_tensor(f"{name}.a", lora.a, [*_rows_of(name, lora, "a"), "r", d_in], factor_dtypes, device)
        if lora.a.shape[-2] == 0:
            raise ValueError(f"{name}.a has shape {list(lora.a.shape)}; expected a rank of at least 1")
        _check_tensor(f"{name}.b", lora.b, [*_rows_of(name, lora, "b"), d_out, lora.a.shape[-2]], factor_dtypes, device)
        d_out = lora.b.shape[-2]
        if lora.ids is not None:
            _check_tensor(f"{name}.ids", lora.ids, [samples], _INTEGERS, device)
            _check_rows(name, lora, samples)
        _check_number(f"{name}.scale", lora.scale)
        _check_number(f"{name}.dropout", lora.dropout)
        if not 0 <= lora.dropout < 1:
            raise ValueError(f"{name}.dropout is {lora.dropout}; expected at least 0 and less than 1")
        if lora.gate is not None:
            _check_tensor(f"{name}.gate", lora.gate, [samples], (*_FLOATS, *_INTEGERS, torch.bool), device)
            if lora.gate.requires_grad and torch.is_grad_enabled():
                raise ValueError(f"{name}.gate requires a gradient, but gates get none; pass gate.detach()")

    for index, kron in enumerate(projection.kron):
        name = f"{prefix}kron[{index}]"
        _check_tensor(f"{name}.c", kron.c, ["p", "m"], factor_dtypes, device)
        _check_tensor(f"{name}.d", kron.d, ["rows", "q", "n"], factor_dtypes, device)
        _check_tensor(f"{name}.ids", kron.ids, [samples], _INTEGERS, device)
        _check_number(f"{name}.scale", kron.scale)
        _check_rows(name, kron, samples)
        (p, m), (rows, q, n) = kron.c.shape, kron.d.shape
        d_out = m * n if isinstance(d_out, str) else d_out
        if p * q != d_in or m * n != d_out:
            raise ValueError(
                f"{name}.c is [p, m] = {[p, m]} and {name}.d is [rows, q, n] = {[rows, q, n]}, which map "
                f"p·q = {p * q} to m·n = {m * n} features; expected {d_in} to {d_out}"
            )

    if output_width(projection) == 0:
        raise ValueError(f"{prefix}d_out is 0; expected at least one output feature")


def _rows_of(name: str, lora: LoRA, factor: str) -> list[str]:
    """Return the leading size that a LoRA's factor may have."""
    tensor = getattr(lora, factor)
    if not isinstance(tensor, Tensor) or tensor.ndim != 3:
        return []
    if lora.ids is None:
        raise ValueError(f"{name}.{factor} has shape {list(tensor.shape)}, which is a table's, but {name}.ids is None")
    return ["rows"]


def _check_rows(name: str, term: Term, samples: int) -> None:
    shapes = [(factor, list(getattr(term, factor).shape)) for factor in tables_of(term)]
    if not shapes:
        raise ValueError(
            f"{name}.ids is given, but a and b are both shared; expected [rows, r, d_in] or [rows, d_out, r]"
        )
    (first, shape), (last, other) = shapes[0], shapes[-1]
    if shape[0] != other[0]:
        raise ValueError(f"{name}.{first} has {shape[0]} rows and {name}.{last} has {other[0]}; expected the same")
    if shape[0] == 0 and samples > 0:
        raise ValueError(f"{name}.{first} has shape {shape}; expected at least one row, or leave the term out")


def _check_list(name: str, items: Sequence[object], kind: type) -> None:
    if not isinstance(items, (list, tuple)):
        raise TypeError(f"{name} is a {type(items).__name__}; expected a list, such as [{kind.__name__}(...)]")
    for index, item in enumerate(items):
        if not isinstance(item, kind):
            raise TypeError(f"{name}[{index}] is a {type(item).__name__}; expected a {kind.__name__}")


def _check_number(name: str, value: float) -> None:
    if not isinstance(value, (int, float)):
        raise TypeError(f"{name} is a {type(value).__name__}; expected a Python number")
    if not -math.inf < value < math.inf:
        raise ValueError(f"{name} is {value}; expected a finite number")


def _check_tensor(
    name: str, tensor: Tensor, shape: Sequence[int | str], dtypes: tuple[torch.dtype, ...], device: torch.device
) -> None:
    """A string in `shape` names a size that may be anything."""
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} is a {type(tensor).__name__}; expected a tensor")
    sizes = tensor.shape
    fits = len(sizes) == len(shape)
    for index, expected in enumerate(shape):
        fits = fits and (type(expected) is str or sizes[index] == expected)
    if not fits:
        raise ValueError(f"{name} has shape {list(tensor.shape)}; expected [{', '.join(map(str, shape))}]")
    if tensor.dtype not in dtypes:
        raise TypeError(f"{name} has dtype {tensor.dtype}; expected {' or '.join(map(str, dtypes))}")
    if tensor.device != device:
        raise ValueError(f"{name} is on {tensor.device}; expected x's device, {device}")
