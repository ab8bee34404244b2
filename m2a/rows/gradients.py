"""A table's gradient: dense as usual, or in row mode only the rows that were touched."""

import re
import threading
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, Replicate

from m2a.rows.compat import allow_foreach, as_plain_tensors, compiler_is_looking

Rows = tuple[Tensor, Tensor]
"""Ids [R] on the CPU, and their gradients [R, width] on any device."""

_DENSE: Any = Tensor.grad
_DATA: Any = Tensor.data
_adding = threading.Lock()
# These keep each row in its place, and a row of zeros zero.
_BY_ROW = re.compile(r"_*(r?mul|(true)?div|pow|square|abs|neg|sign|clone|zeros_like|to|float|cpu)_*")


@dataclass
class _Touched:
    """Says whose rows a gradient has. It stands in for the gradient's `zero_`, so that `zero_grad` forgets them."""

    ids: Tensor
    values: Tensor
    whole: torch.Size
    used: bool = False
    spread: bool = False

    def __call__(self) -> Tensor:
        self.ids = self.ids[:0]
        return self.values.zero_()


class RowGradient(Tensor):
    """Touched rows, which spread out to the whole table's where they meet a tensor of its shape, or other ids' rows."""

    @classmethod
    @torch.compiler.disable  # A compiled graph takes no such subclass, and would not keep the ids.
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with as_plain_tensors():
            given = (*args, *(kwargs or {}).values())
            own: list[Any] = [each for each in given if type(each) is cls]
            if not own:
                return function(*args, **(kwargs or {}))
            if function in (Tensor.detach, _DATA.__get__):  # An alias would not spread with it.
                return own[0]
            first = own[0].zero_
            for other in given:
                plain = isinstance(other, Tensor) and type(other) is not cls
                if (plain and other.shape == first.whole) or any(grad.zero_.ids is not first.ids for grad in own):
                    for grad in own:
                        _spread(grad, other.device if plain else grad.device)
            result = function(*args, **(kwargs or {}))
            if function == _DATA.__set__:
                first.values = own[0].detach()
            by_row = type(result) is Tensor and result.shape == own[0].shape != first.whole
            return _marked(result, first) if by_row and _BY_ROW.fullmatch(function.__name__) else result

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self.clone()


allow_foreach(RowGradient)


class RowWeight(nn.Parameter):
    """The class of a table's weight while it is in row mode. Its `grad` is [touched rows, width].

    Clipping, `GradScaler` and `zero_grad` act on those values like on any others. They stay on the device that made
    them, wherever the table is. Autograd and DDP see only the dense gradient, which there is if something uses the
    weight itself, such as a penalty; the rows then join it.
    """

    rows: Any = None

    @property
    def grad(self) -> Tensor | None:
        dense = _DENSE.__get__(self)
        if self.rows is None or compiler_is_looking():  # It refuses a gradient of another shape than its tensor's.
            return dense
        if dense is None:
            return self.rows
        add_at(dense, *_held(self.rows))
        self.rows = None
        return dense

    @grad.setter
    @torch.compiler.disable
    def grad(self, value: Tensor | None) -> None:
        if value is not None and value is self.rows:
            return
        if isinstance(value, RowGradient):
            _DENSE.__set__(self, None)
            self.rows = value
        elif self.rows is not None and value is not None and value.shape == self.rows.shape != self.shape:
            self.rows = _marked(value, self.rows.zero_)
        else:
            _DENSE.__set__(self, value)
            self.rows = None

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "rows"}


def keep_rows(weight: nn.Parameter) -> None:
    if type(weight) is nn.Parameter:
        weight.__class__ = RowWeight


def keep_dense(weight: Any) -> None:
    """Undo `keep_rows`. Rows that no step has used become a dense gradient."""
    if isinstance(weight, RowWeight):
        pending = weight.rows is not None and len(weight.rows.zero_.ids) and not weight.rows.zero_.used
        if pending and weight.grad is weight.rows:
            _DENSE.__set__(weight, dense_of(*_held(weight.rows), weight.shape, weight.device))
        vars(weight).pop("rows", None)
        weight.__class__ = nn.Parameter  # type: ignore[assignment]


@torch.no_grad()
def add_rows(weight: Tensor, rows: Rows, mesh: Any = None) -> None:
    """Add to the weight's gradient. Beside gradients that are sharded over a `mesh`, rows are replicated over it."""
    with _adding:
        grad = weight.grad
        if isinstance(weight, RowWeight) and grad is weight.rows:
            ids, values = sum_by_id([rows] if grad is None else [_unfinished(grad), rows])
            if len(ids) < 2:  # GradScaler needs some gradient, and one row would broadcast as if it were every row's.
                values = F.pad(values, (0, 0, 0, (3 if len(weight) == 2 else 2) - len(ids)))
            if mesh is not None:
                values = DTensor.from_local(values, mesh, [Replicate()] * mesh.ndim)
            weight.rows = _marked(values, _Touched(ids, values, weight.shape))
        elif grad is None:
            weight.grad = dense_of(*rows, weight.shape, weight.device)
        else:
            add_at(grad, *sum_by_id([rows]))


def take_rows(weight: Tensor) -> Rows | None:
    """Return the distinct ids that have a gradient, and those gradients, for a step."""
    grad: Any = weight.grad
    if grad is None:
        return None
    if grad is not getattr(weight, "rows", None):
        return nonzero_rows(grad)
    rows = _unfinished(grad)
    vars(grad)["zero_"].used = True
    return rows


@torch.no_grad()
def scale_rows(weight: Tensor, factors: Tensor) -> None:
    """Multiply each id's gradient by its factor. `factors` is [ids]."""
    grad: Any = weight.grad
    if grad is not None and grad is getattr(weight, "rows", None):
        ids, grad = _held(grad)
        factors = factors[send(ids, factors.device)]
    if grad is not None:
        grad.mul_(send(factors, grad.device)[:, None])


def nonzero_rows(values: Tensor) -> Rows:
    ids = values.any(1).nonzero()[:, 0]
    return ids.cpu(), values[ids]


def sum_by_id(parts: list[Rows]) -> Rows:
    """Return the distinct ids other than −1, in order, and the sum of each one's rows."""
    ids, values = parts[0] if len(parts) == 1 else map(torch.cat, zip(*parts, strict=True))
    distinct, places = ids.unique(return_inverse=True)
    total = add_at(values.new_zeros(len(distinct), values.shape[1]), places, values)
    return (distinct[1:], total[1:]) if len(distinct) and distinct[0] < 0 else (distinct, total)


def dense_of(ids: Tensor, values: Tensor, shape: torch.Size, device: torch.device) -> Tensor:
    """Return the whole table's gradient. The ids may be on any device, and −1 adds nothing."""
    values = values.masked_fill(send(ids < 0, values.device)[:, None], 0)
    return add_at(values.new_zeros(shape, device=device), ids.clamp(min=0), values)


def add_at(total: Tensor, places: Tensor, values: Tensor) -> Tensor:
    """Each of these two adds in a fixed order on its device, and only there."""
    places, values = send(places, total.device), send(values, total.device).to(total.dtype)
    if total.is_cpu:
        return total.index_add_(0, places, values)
    return total.index_put_((places,), values, accumulate=True)


def send(tensor: Tensor, device: torch.device) -> Tensor:
    """A copy from the host need not wait for the device."""
    return tensor.to(device, non_blocking=tensor.is_cpu)


def _marked(values: Tensor, like: _Touched) -> Tensor:
    grad: Any = values if isinstance(values, DTensor) else values.as_subclass(RowGradient)
    grad.zero_ = replace(like, values=values.detach())
    return grad


def _spread(grad: Any, device: torch.device) -> None:
    """In place, so that whoever holds the gradient sees it."""
    touched = grad.zero_
    if grad.shape != touched.whole or len(touched.ids) < len(grad):
        grad.data = touched.values = dense_of(*_held(grad), touched.whole, device)
        touched.ids, touched.spread = torch.arange(touched.whole[0], device="cpu"), True


def _held(grad: Any) -> Rows:
    ids, values = grad.zero_.ids, grad.to_local() if isinstance(grad, DTensor) else grad.as_subclass(Tensor)
    return ids, values if len(values) == len(ids) else values[: len(ids)]


def _unfinished(grad: Any) -> Rows:
    """Rows that were spread, or outlived their step and were cleared by hand, may be zero. Only their values tell."""
    ids, values = _held(grad)
    if (grad.zero_.used or grad.zero_.spread) and len(ids):
        places, values = nonzero_rows(values)
        ids = ids[places]
    return ids, values
