"""The way from a call to its outputs. The first call of a form is validated and planned; later ones find the plan."""

from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor
from torch.autograd.forward_ad import unpack_dual

from m2a_kernels import dispatch, ops
from m2a_kernels.backends import reference
from m2a_kernels.cache import Cache
from m2a_kernels.call import Call, flatten, roles_of
from m2a_kernels.compat import is_traced
from m2a_kernels.dropout import draw_seeds
from m2a_kernels.form import Form
from m2a_kernels.gradient import Facts, Wiring
from m2a_kernels.plan import Plan
from m2a_kernels.ranges import Guards
from m2a_kernels.roles import are_contiguous
from m2a_kernels.signature import describe, identify
from m2a_kernels.validation import autocast_dtype, make_call

_routes: Cache["_Route"] = Cache()  # by form
# By exact sizes too. A model's layers and a training run's steps repeat those, and then work nothing out again.
_trips: Cache["_Trip"] = Cache()


def project(
    given: Call, backend: str, schedule: str = "auto", *, numbered: bool = True, trusted: bool = False
) -> list[Tensor]:
    """Return each projection's output.

    Args:
        numbered: errors name an argument as part of `projections[i]`
        trusted: the caller made the ids and gates itself, within range, and nobody else can write to them. They are
            then neither checked nor copied.
    """
    exact: Hashable = None
    form: Hashable = None
    route = None
    if not is_traced():
        try:
            modes = (autocast_dtype(given.x), torch.is_grad_enabled(), torch.is_inference_mode_enabled())
            settings = (backend, schedule, trusted, modes)
            sizes, tensors = identify(given)
            if (trip := _trips.get(exact := (settings, sizes))) is None:
                route = _routes.get(form := (settings, *describe(given)))
        except Exception:  # Validation names the cause.
            trip = form = None
        if trip is not None:
            return trip.run(trip.route.normalise(tensors))
    if route is not None:
        tensors = route.normalise(tensors)
        return _trips.put(exact, _Trip(route, tensors, flatten(given).scalars)).run(tensors)

    call = make_call(given, schedule, numbered=numbered)
    backends = dispatch.choose(call, backend, schedule)
    if backends == ("reference",):
        if not torch.compiler.is_compiling():
            dispatch.note("reference")
        return reference.project(call)
    tensors, layout, scalars = flatten(call)
    if form is None or not ops.are_plain(tensors):
        # An operator would give a tangent of zero, and no error.
        if not torch.compiler.is_compiling() and any(unpack_dual(tensor).tangent is not None for tensor in tensors):
            raise RuntimeError('M2A\'s kernels have no forward-mode derivatives; use backend="reference"')
        training = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)
        return ops.forward_op(tensors, layout, scalars, ",".join(backends), schedule, training)[: layout[0]]
    route = _routes.put(form, _Route(given, call, backends, schedule, trusted))
    return _trips.put(exact, _Trip(route, tensors, scalars)).run(tensors)


def forget_plans() -> None:
    """Make the next calls choose their backends again."""
    _routes.clear()
    _trips.clear()
    ops.plans.clear()
    ops.fits.clear()
    dispatch.decide.cache_clear()


class _Route:
    """Takes the calls that have one key past the dispatcher, which would cost more than a small call's work."""

    def __init__(self, given: Call, call: Call, backends: tuple[str, ...], schedule: str, trusted: bool) -> None:
        tensors, layout, _ = flatten(call)
        self.wiring = Wiring(layout, [torch.is_grad_enabled() and tensor.requires_grad for tensor in tensors])
        self.plan = Plan(Form(call, schedule, self.wiring.wanted), backends)
        self.guards = Guards(tensors, layout, trusted=trusted)
        self._seeds, self._seed_count = self.plan.form.slot(self.plan.form.call.seeds), len(call.loras)
        dtypes = [tensor.dtype for slot, tensor in enumerate(tensors) if slot != self._seeds]
        roles = roles_of(given)
        self._lay_outs = [role.lay_out for role in roles]
        self._conversions = [
            (place, roles[place].convert, dtype)
            for place, (tensor, dtype) in enumerate(zip(flatten(given).tensors, dtypes, strict=True))
            if tensor.dtype != dtype
        ]

    def normalise(self, tensors: list[Tensor]) -> list[Tensor]:
        """Do to the tensors what `make_call` did to the first call's."""
        for place, convert, dtype in self._conversions:
            tensors[place] = convert(tensors[place], dtype)
        if not are_contiguous(tensors):
            tensors = [lay_out(tensor) for lay_out, tensor in zip(self._lay_outs, tensors, strict=True)]
        if self._seeds is not None:
            tensors.insert(self._seeds, draw_seeds(self._seed_count, self.plan.form.device))
        return tensors


class _Trip:
    """A route at one batch's sizes."""

    def __init__(self, route: _Route, tensors: list[Tensor], scalars: list[float]) -> None:
        self.route, self.fitted = route, route.plan.fit(tensors, scalars)
        self.facts: Facts | None = None

    def run(self, tensors: list[Tensor]) -> list[Tensor]:
        trained = self.route.wiring.trained
        self.route.guards.check(tensors, bool(trained))
        if trained:
            return list(_Function.apply(self, tensors, *[tensors[slot] for slot in trained]))
        return self.fitted.forward(tensors, False)[0]


class _Function(torch.autograd.Function):
    """Its inputs are only the tensors that need a gradient, since autograd spends time on each."""

    @staticmethod
    def forward(ctx: Any, trip: _Trip, tensors: list[Tensor], *trained: Tensor) -> tuple[Tensor, ...]:
        ys, hidden = trip.fitted.forward(tensors, True)
        ctx.trip = trip
        trip.facts = trip.route.wiring.save(ctx, tensors, ys, [hidden], trip.facts)
        return tuple(ys)

    @staticmethod
    def backward(ctx: Any, *output_grads: Tensor | None) -> tuple[Tensor | None, ...]:
        fitted, route = ctx.trip.fitted, ctx.trip.route
        plan, wiring = route.plan, route.wiring
        tensors, hidden, dys = wiring.restore(ctx, output_grads)
        if not wiring.wanted:
            grads = []
        elif torch.is_grad_enabled() or is_traced() or not ops.are_plain(dys):
            settings = (plan.form.layout, fitted.batch.scalars, ",".join(plan.backends), plan.form.schedule)
            grads = ops.backward_op(dys, hidden, wiring.wanted, tensors, *settings)
        else:
            grads = fitted.backward(tensors, hidden, dys)
        return None, None, *wiring.complete(tensors[0], dys, grads)
