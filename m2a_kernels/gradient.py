"""The gradient, as far as it is the same in eager code and under the operator: what is saved, and who computes what.

    y = x Wᵀ + bias + base + Σ s·dropout(x) Aᵀ Bᵀ + Σ s·x kron(C, D)

LoRA, with s = scale·gate, x̃ = dropout(x), h = s·x̃ Aᵀ (saved) and g = s·dy B:

    dB = dyᵀ h        dA = gᵀ x̃        dx += dropout(g A)

Kronecker, with a token read as a p×q matrix X, Y = s·Cᵀ X D, T = Cᵀ X (saved if narrow) and U = s·dY Dᵀ:

    dX += C U        dC = Σ X Uᵀ        dD[id] = s·Σ Tᵀ dY over the tokens of that id

The kernels compute those and dx += dy W. The rest is a plain linear layer's.
"""

from collections.abc import Sequence
from operator import attrgetter, itemgetter
from typing import Any

from torch import Tensor

from m2a_kernels.call import Call, flatten, places_of, roles_of
from m2a_kernels.compat import has_no_storage
from m2a_kernels.roles import FACTOR, are_contiguous

_facts = attrgetter("shape", "dtype", "device")
# Those of each saved tensor, and the outputs' shapes.
Facts = tuple[list[Any], list[Any]]


class Wiring:
    """Made from a flat call's layout, and whether each slot needs a gradient.

    Attributes:
        trained: the slots that do
        wanted: those whose gradients the kernels compute
    """

    def __init__(self, layout: Sequence[int], needs: Sequence[bool]) -> None:
        places = places_of(layout)
        roles = roles_of(places)
        self.trained = [slot for slot, needed in enumerate(needs) if needed]
        self.wanted = [slot for slot, role in enumerate(roles) if needs[slot] and (slot == 0 or role is FACTOR)]
        self._lay_outs = [role.lay_out for role in roles]
        self._constant: list[int] = []
        unsaved: dict[int, int] = {}
        self._linear: list[tuple[int, str, int]] = []
        for number, projection in enumerate(places.projections):
            # A frozen key in a model's first layer needs no gradient, and attention then saves less.
            own: list[Any] = flatten(Call(places.x, [projection])).tensors
            if not any(needs[slot] for slot in own):
                self._constant.append(number)
            for name in projection.TENSORS:
                slot = getattr(projection, name)
                if slot is not None and needs[slot]:
                    self._linear.append((number, name, slot))
                if slot is not None and name != "weight":  # A base is as large as y, and the gradient needs neither.
                    unsaved[slot] = number
        saved = [len(roles), *(slot for slot in range(len(roles)) if slot not in unsaved)]
        self._pick_saved = itemgetter(*saved)
        self._sources = [
            len(saved) + unsaved[slot] if slot in unsaved else saved.index(slot) for slot in range(len(roles))
        ]

    def save(
        self, ctx: Any, tensors: Sequence[Tensor], ys: Sequence[Tensor], kept: Sequence[Any], facts: Facts | None = None
    ) -> Facts:
        """Save for the backward pass. Return the `facts`, which a later call of the same sizes may bring.

        `kept` starts with LoRA's rank-sized products, and has the operator's further outputs.
        """
        saved = self._pick_saved((*tensors, kept[0]))
        ctx.save_for_backward(*saved)
        ctx.facts = facts = facts or (list(map(_facts, saved)), [y.shape for y in ys])
        ctx.mark_non_differentiable(*[ys[number] for number in self._constant], *kept)
        ctx.set_materialize_grads(False)
        return facts

    def restore(self, ctx: Any, output_grads: Sequence[Tensor | None]) -> tuple[list[Tensor], Tensor, list[Tensor]]:
        """Return the tensors, with a projection's dy in the slots of its bias and its base; `hidden`; and each dy."""
        saved, (facts, shapes) = ctx.saved_tensors, ctx.facts
        if list(map(_facts, saved)) != facts:
            raise RuntimeError(
                "a tensor that M2A saved for the backward pass has another shape, dtype or device now; "
                "resize, cast or move a layer only after its backward pass"
            )
        dys = [
            saved[0].new_zeros(shape) if dy is None or has_no_storage(dy) else dy.contiguous()
            for dy, shape in zip(output_grads, shapes, strict=False)
        ]
        available = (*saved, *dys)
        tensors = [available[place] for place in self._sources]
        if are_contiguous(saved):
            return tensors, saved[0], dys
        # Hooks that offload saved tensors may bring them back with other strides.
        tensors = [lay_out(tensor) for lay_out, tensor in zip(self._lay_outs, tensors, strict=True)]
        return tensors, saved[0].contiguous(), dys

    def complete(self, x: Tensor, dys: Sequence[Tensor], computed: Sequence[Tensor]) -> Sequence[Tensor]:
        """Return the gradient of each trained slot, given the kernels'."""
        if not self._linear:
            return computed
        grads = dict(zip(self.wanted, computed, strict=True))
        for number, name, slot in self._linear:
            dy = dys[number]
            if name == "weight":
                grads[slot] = dy.flatten(0, -2).T @ x.flatten(0, -2)
            else:
                grads[slot] = dy.flatten(0, -2).sum(0) if name == "bias" else dy
        return [grads[slot] for slot in self.trained]
