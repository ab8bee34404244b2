"""Logits that are computed only if their values are read.

They are an ordinary node of autograd's graph, and defer only below it, so gradients through them are right whatever
reads them. The one exception is a cross-entropy inside the model's call, which goes straight to the head.
"""

import copy
import threading
import weakref
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from m2a.speed.loss import compat
from m2a.speed.loss.formula import Formula
from m2a_kernels.compat import version_of
from m2a_kernels.loss import Head, head_loss

# These reach a tensor's memory by no operator.
_OF_MEMORY = {
    *("tolist", "numpy", "data_ptr", "const_data_ptr", "storage", "untyped_storage", "share_memory_", "is_shared"),
    *("apply_", "__array__", "__dlpack__", "__repr__", "__format__", "__reduce_ex__"),
}
_OF_GRADIENT = (Tensor.retain_grad, Tensor.register_hook, torch.autograd.grad, torch.autograd.backward)
_OR_ELSE = "or use m2a.speed_up(model, without='loss')"
_CHANGED = (
    "these logits were left to be computed when they are read, and the frozen head has since been changed in place. "
    f"Read them before that, {_OR_ELSE}"
)
_NO_ADDRESS = f"deferred logits have no address to give to native code; pass logits + 0, {_OR_ELSE}"


class Source:
    """One call of a linear layer, with `states` in the product's dtype. All logits that come from it share this.

    Attributes:
        inputs: None once the logits have been computed
        in_call: the model is still running, so no user has yet seen the logits
        watched: set once someone wants the gradient of the logits, which a loss must then not pass by
    """

    def __init__(self, states: Tensor, weight: Tensor, bias: Tensor | None = None) -> None:
        self.inputs: tuple[Tensor, Tensor, Tensor | None] | None = states, weight, bias
        self.tokens, self.in_call = states.shape[:-1].numel(), True
        self.watched, self.lock = threading.Event(), threading.Lock()
        self.unread: weakref.WeakSet[_Values] = weakref.WeakSet()
        self._versions = [(each, version_of(each)) for each in self.inputs if each is not None]
        # Writes through `.data`, and those to a weight made under inference_mode, are not counted. These show most.
        self._samples = [(each, each.detach().clone()) for each in (weight[:, 0], bias) if each is not None]

    def unchanged_inputs(self) -> tuple[Tensor, Tensor, Tensor | None]:
        assert self.inputs is not None
        if any(version_of(each) != then for each, then in self._versions):
            raise RuntimeError(_CHANGED)
        return self.inputs

    def read(self) -> None:
        """Compute all logits that are still held. Were some left for later, a change in place could reach them."""
        states, weight, bias = self.unchanged_inputs()
        with torch.inference_mode(False), torch.no_grad(), torch.autocast(states.device.type, enabled=False):
            if not all(each.allclose(then, 0, 0, equal_nan=True) for each, then in self._samples):
                raise RuntimeError(_CHANGED)
            done: dict[tuple[Any, ...], Tensor] = {(): Head(weight, bias).product(states)}
            for values in list(self.unread):
                for count, step in enumerate(values.steps):
                    if values.steps[: count + 1] not in done:
                        done[values.steps[: count + 1]] = step(done[values.steps[:count]])
                values.tensor = done[values.steps]
        self.inputs, self._versions, self._samples = None, [], []
        self.unread.clear()


@dataclass(eq=False)
class _Values:
    """What one deferred tensor holds. `steps` make it from the layer's output, and `like` is on the meta device."""

    source: Source
    like: Tensor
    formula: Formula
    steps: tuple[Callable[[Tensor], Tensor], ...] = ()
    tensor: Tensor | None = None


class Logits(Tensor):
    """A tensor like any other, except that its values are computed when something first needs them."""

    held: _Values

    @staticmethod
    def __new__(cls, values: _Values, device: torch.device) -> "Logits":
        logits = compat.without_memory(cls, values.like, device, _NO_ADDRESS)
        logits.held = values
        values.source.unread.add(values)
        return logits

    def read(self) -> Tensor:
        with self.held.source.lock:
            if self.held.tensor is None:
                self.held.source.read()
        assert self.held.tensor is not None
        return self.held.tensor

    def __deepcopy__(self, memo: Any) -> Tensor:
        # `deepcopy` keeps the plain tensor alive. Were it freed, the next might get its id, and so its copy.
        return copy.deepcopy(_Plain.apply(self), memo)

    @classmethod
    @compat.never_compiled
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        with compat.as_plain_tensors():
            if function is F.cross_entropy and (loss := _cross_entropy(*args, **kwargs)) is not None:
                return loss
            if function == Tensor.data.__set__:  # type: ignore[attr-defined]
                return args[0]._assign(args[1])
            if function in _OF_GRADIENT and not compat.is_fsdps(args[-1]):
                compat.tree_map_only(Logits, lambda each: each.held.source.watched.set(), (args, kwargs))
            if getattr(function, "__name__", None) in _OF_MEMORY and isinstance(args[0], Logits):
                args = _Plain.apply(args[0]), *args[1:]
            return function(*args, **kwargs)

    @classmethod
    @compat.never_compiled
    def __torch_dispatch__(cls, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        if torch.Tag.inplace_view in operator.tags:  # Autograd would replay this tensor's views on the new shape.
            raise RuntimeError(f"deferred logits cannot change shape in place, by {operator}; use the form without `_`")
        if args and isinstance(args[0], Logits) and args[0].held.tensor is None:
            # Under inference_mode, operators such as `to` and `reshape` arrive whole.
            result = operator.decompose(*args, **kwargs) if torch.is_inference_mode_enabled() else NotImplemented
            result = args[0]._deferred(operator, args[1:], kwargs) if result is NotImplemented else result
            if result is not None:
                return result
        plain_args, plain_kwargs = compat.tree_map_only(Logits, Logits.read, (args, kwargs))
        result = operator(*plain_args, **plain_kwargs)
        return args[0] if args and result is plain_args[0] else result

    def _assign(self, data: Tensor) -> None:
        if any(len({of(data), of(self)}) > 1 for of in (Tensor.size, Tensor.stride, Tensor.type, Tensor.get_device)):
            raise RuntimeError(f"deferred logits cannot take data of another layout; set it on logits + 0, {_OR_ELSE}")
        self.read()
        self.held.tensor = data.read() if isinstance(data, Logits) else data.detach()

    def _deferred(self, operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> "Logits | None":
        held, kwargs = self.held, {name: value for name, value in kwargs.items() if value is not None}
        device, options = kwargs.get("device", self.device), {name: kwargs[name] for name in kwargs.keys() - {"device"}}
        source, moves = held.source, device != self.device
        # accelerate moves a spread model's output. A user who moves logits, or copies a part, wants their memory back.
        if not source.in_call and (moves or (not operator.is_view and self.shape[:-1].numel() < source.tokens)):
            return None
        if any(isinstance(each, Tensor) and type(each) not in (Tensor, torch.nn.Parameter) for each in args):
            return None
        formula = held.formula.then(operator, held.like, args, options)
        if formula is None:
            return None
        # Gradients are off inside an autograd function, whose backward pass may be anything.
        if moves or (source.in_call and self.requires_grad and not torch.is_grad_enabled()):
            formula = replace(formula, detached=True)
        like = operator(held.like, *(each.to("meta") if isinstance(each, Tensor) else each for each in args), **options)
        args = tuple(each.clone() if isinstance(each, Tensor) else each for each in args)
        steps = (*held.steps, lambda x: operator(x, *args, **kwargs))
        # A view of an ordinary tensor is ordinary, in any mode. Another thread may have read these meanwhile.
        with torch.inference_mode(torch.is_inference_mode_enabled() and self.is_inference()), source.lock:
            return Logits(_Values(source, like, formula, steps), device) if held.tensor is None else None


def is_deferred(logits: Tensor) -> bool:
    """Tell whether `deferred_loss` can take these."""
    return isinstance(logits, Logits) and logits.held.tensor is None and not logits.held.formula.detached


def deferred_loss(logits: Any, targets: Tensor, rows: Tensor | None = None) -> Tensor:
    """Return the summed cross-entropy of deferred logits [tokens, vocabulary], or of some rows, and leave them so."""
    with torch.set_grad_enabled(torch.is_grad_enabled() and logits.requires_grad):
        states, head = logits.held.formula.applied(*logits.held.source.unchanged_inputs())
        if rows is not None:
            states, targets = states.index_select(0, rows), targets[rows]
        return _Behind.apply(head_loss(states, head, targets), logits, rows, targets, states, *head)


def deferred_linear(source: Source) -> Tensor:
    assert source.inputs is not None
    return _Linear.apply(source, *source.inputs)


class _Linear(torch.autograd.Function):
    """`F.linear`, whose backward pass costs nothing unless a gradient has come through the logits' values."""

    @staticmethod
    def forward(ctx: Any, source: Source, states: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(states, weight)
        like = torch.empty(*states.shape[:-1], len(weight), dtype=states.dtype, device="meta")
        return Logits(_Values(source, like, Formula(len(weight))), states.device)

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        if grad is None:
            return None, None, None, None
        (states, weight), wanted, flat = ctx.saved_tensors, ctx.needs_input_grad, grad.flatten(0, -2)
        return (
            None,
            grad @ weight.to(grad.dtype) if wanted[1] else None,
            flat.T @ states.flatten(0, -2) if wanted[2] else None,
            flat.sum(0) if wanted[3] else None,
        )


class _Plain(torch.autograd.Function):
    """Returns the values as a `Tensor`, in the same memory."""

    @staticmethod
    def forward(ctx: Any, logits: Logits) -> Tensor:
        return logits.read().detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:  # type: ignore[override]
        return grad


class _Behind(torch.autograd.Function):
    """Makes a loss's backward pass visit the logits. FSDP has a hook there that gathers weights.

    It brings them no gradient unless they are watched. Then it brings all, softmax − one-hot, and the head's loss none.
    """

    @staticmethod
    def forward(ctx: Any, loss: Tensor, logits: Logits, *rest: Any) -> Tensor:
        ctx.save_for_backward(*rest[:5])
        ctx.scalars, ctx.shape, ctx.watched = rest[5:], logits.shape, logits.held.source.watched
        return loss.clone()

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        if not ctx.watched.is_set():
            return upstream, *[None] * 8
        rows, targets, states, *parameters = ctx.saved_tensors
        p = Head(*parameters, *ctx.scalars).logits(states).softmax(1)
        grad = upstream * p.scatter_add(1, targets[:, None], p.new_full((len(p), 1), -1))
        return None, grad if rows is None else grad.new_zeros(ctx.shape).index_copy(0, rows, grad), *[None] * 7


def _cross_entropy(
    input: Any, target: Tensor, ignore_index: int = -100, reduction: str = "mean", **options: Any
) -> Tensor | None:
    """Return what `F.cross_entropy` would, or None if that needs the logits' values."""
    if options.pop("label_smoothing", 0) or any(value is not None for value in options.values()):
        return None
    if input.ndim != 2 or (target.shape, target.dtype, target.device) != (input.shape[:1], torch.int64, input.device):
        return None
    if reduction not in ("mean", "sum") or not (is_deferred(input) and input.held.source.in_call):
        return None
    rows = (target != ignore_index).nonzero()[:, 0]  # The only wait for the device.
    loss = deferred_loss(input, target, rows)
    if reduction == "mean":  # PyTorch's mean of nothing is NaN, with gradients of 0.
        loss = loss / len(rows) if len(rows) else loss + torch.nan
    return loss if torch.is_autocast_enabled(input.device.type) else loss.to(input.dtype)
