"""The fast backends as a pair of `torch.library` operators, for whatever traces a call.

An operator's schema has no room for nested terms, so a call crosses it in the form of `call.Flat`. `backends` has the
names from `dispatch.choose`, with commas between them.
"""

from collections.abc import Sequence
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor

from m2a_kernels.bare import operator
from m2a_kernels.cache import Cache
from m2a_kernels.call import batch_of, unflatten
from m2a_kernels.form import Form
from m2a_kernels.gradient import Wiring
from m2a_kernels.plan import Fitted, Plan
from m2a_kernels.ranges import Guards
from m2a_kernels.signature import describe
from m2a_kernels.terms import output_width

plans: Cache[tuple[Plan, Guards]] = Cache()
# By exact sizes too: a model's layers repeat those, and describing a call takes longer than launching it. A plan reads
# neither strides nor `requires_grad`, so the key has all that decides it.
fits: Cache[tuple[Fitted, Guards]] = Cache()
_facts = attrgetter("dtype", "device", "shape")
_PLAIN = frozenset((Tensor, torch.nn.Parameter))


def are_plain(tensors: Sequence[Tensor]) -> bool:
    """Tell whether none is of a subclass, which needs to see the operator."""
    return _PLAIN.issuperset(map(type, tensors))


def _plan(
    wanted: list[int], tensors: list[Tensor], layout: list[int], scalars: list[float], backends: str, schedule: str
) -> tuple[Plan, Guards]:
    call = unflatten(tensors, layout, scalars)
    key = (backends, schedule, tuple(wanted), *describe(call))
    return plans.get(key) or plans.put(
        key, (Plan(Form(call, schedule, wanted), backends.split(",")), Guards(tensors, layout))
    )


def _fit(
    wanted: list[int], tensors: list[Tensor], layout: list[int], scalars: list[float], backends: str, schedule: str
) -> tuple[Fitted, Guards]:
    key = (backends, schedule, tuple(wanted), tuple(layout), tuple(scalars), *map(_facts, tensors))
    if (found := fits.get(key)) is None:
        plan, guards = _plan(wanted, tensors, layout, scalars, backends, schedule)
        found = fits.put(key, (plan.fit(tensors, scalars), guards))
    return found


@operator("forward", torch.Tag.needs_exact_strides)
def forward_op(
    tensors: list[Tensor], layout: list[int], scalars: list[float], backends: str, schedule: str, training: bool
) -> list[Tensor]:
    """Return each projection's output. In `training`, add LoRA's rank-sized products and the guarded slots' copies."""
    fitted, guards = _fit([], tensors, layout, scalars, backends, schedule)
    tensors = list(tensors)
    guards.check(tensors, training)
    ys, hidden = fitted.forward(tensors, training)
    return ys if hidden is None else [*ys, hidden, *(tensors[slot] for slot in guards.slots)]


@forward_op.register_fake
def _(
    tensors: list[Tensor], layout: list[int], scalars: list[float], backends: str, schedule: str, training: bool
) -> list[Tensor]:
    call, x = unflatten(tensors, layout, scalars), tensors[0]
    ys = [x.new_empty(*x.shape[:-1], output_width(projection)) for projection in call.projections]
    if not training:
        return ys
    hidden = x.new_empty(batch_of(x, call.cu_seqlens).tokens, call.rank)
    return [*ys, hidden, *(torch.empty_like(tensors[slot]) for slot in Guards(tensors, layout).slots)]


@operator("backward", torch.Tag.needs_exact_strides)
def backward_op(
    dys: list[Tensor],
    hidden: Tensor,
    wanted: list[int],
    tensors: list[Tensor],
    layout: list[int],
    scalars: list[float],
    backends: str,
    schedule: str,
) -> list[Tensor]:
    """Return the gradient of each `wanted` slot. The arguments are those of `Wiring.restore`."""
    return _fit(wanted, tensors, layout, scalars, backends, schedule)[0].backward(tensors, hidden, dys)


@backward_op.register_fake
def _(dys: list[Tensor], hidden: Tensor, wanted: list[int], tensors: list[Tensor], *settings: Any) -> list[Tensor]:
    return [tensors[slot].new_empty(tensors[slot].shape) for slot in wanted]


def _save(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    given, *ctx.settings, _ = inputs
    layout, tensors = ctx.settings[0], list(given)
    ys, kept = output[: layout[0]], output[layout[0] :]
    for slot, copy in zip(Guards(tensors, layout).slots, kept[1:], strict=True):
        tensors[slot] = copy
    ctx.wiring = Wiring(layout, [tensor.requires_grad for tensor in given])
    ctx.wiring.save(ctx, tensors, ys, kept)


def _gradient(ctx: Any, output_grads: list[Tensor | None]) -> tuple[Any, ...]:
    wiring = ctx.wiring
    tensors, hidden, dys = wiring.restore(ctx, output_grads)
    grads = backward_op(dys, hidden, wiring.wanted, tensors, *ctx.settings) if wiring.wanted else []
    # PyTorch takes an empty list of scalars for a list of tensors, and then expects a list of gradients for it.
    scalars: list[Any] | None = None if ctx.settings[1] else []
    by_slot = dict(zip(wiring.trained, wiring.complete(tensors[0], dys, grads), strict=True))
    return [by_slot.get(slot) for slot in range(len(tensors))], None, scalars, None, None, None


def _refuse_second_derivative(ctx: Any, *grads: Any) -> None:
    raise RuntimeError('M2A\'s kernels have no second derivatives; use backend="reference"')


forward_op.register_autograd(_gradient, setup_context=_save)
backward_op.register_autograd(_refuse_second_derivative)
