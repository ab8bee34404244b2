"""What a backend plans for: all that stays the same from one batch to the next."""

from collections.abc import Sequence
from typing import overload

import torch
from torch import Tensor

from m2a_kernels.call import Call, flatten, unflatten
from m2a_kernels.terms import Term, output_width


class Form:
    """A validated call without its memory, which knows where each of its parts will be in the calls to come.

    Args:
        wanted: the slots, of x or of factors, whose gradients the backward pass computes

    Attributes:
        call: on the meta device. Its strides, its scales, and its numbers of tokens, samples and rows mean nothing.
        tensors: those of `call`, by slot
        widths: each projection's d_out
        rank: the sum of all terms' `thin_rank`
    """

    def __init__(self, call: Call, schedule: str, wanted: Sequence[int] = ()) -> None:
        tensors, self.layout, scalars = flatten(call)
        self.device, self.dtype, self.schedule, self.wanted = call.x.device, call.x.dtype, schedule, tuple(wanted)
        self.tensors = [torch.empty(tensor.shape, dtype=tensor.dtype, device="meta") for tensor in tensors]
        self.call = unflatten(self.tensors, self.layout, scalars)
        self.d_in = call.x.shape[-1]
        self.widths = [output_width(projection) for projection in call.projections]
        self.rank = call.rank
        self._slots = {id(tensor): slot for slot, tensor in enumerate(self.tensors)}

    @overload
    def slot(self, tensor: Tensor) -> int: ...

    @overload
    def slot(self, tensor: Tensor | None) -> int | None: ...

    def slot(self, tensor: Tensor | None) -> int | None:
        """Return the place of one of `call`'s tensors among a pass's `tensors`."""
        return None if tensor is None else self._slots[id(tensor)]

    def grad(self, tensor: Tensor) -> int | None:
        """Return the place of its gradient among the backward pass's `grads`, or None if that is not wanted."""
        slot = self.slot(tensor)
        return self.wanted.index(slot) if slot in self.wanted else None

    def scale(self, term: Term) -> int:
        """Return the place of a term's scale among `Batch.scalars`."""
        parts = self.call.parts
        return sum(len(part.SCALARS) for part in parts[: parts.index(term)])
