"""What a call has besides its tensors, and the check of its boundaries."""

from typing import NamedTuple

import torch
from torch import Tensor

from m2a_kernels.compat import assert_on_device
from m2a_kernels.ranges import check_boundaries


class Settings(NamedTuple):
    """The arguments of `attend` of these names, where a `window` of 0 is none."""

    longest: int
    scale: float
    causal: bool
    window: int
    dropout: float


def check_segments(cu_seqlens: Tensor, tokens: int, longest: int) -> None:
    """Raise on the CPU, and elsewhere assert on the device."""
    # With a 0 in front, one segment is no special case to the compiler.
    lengths = cu_seqlens.long().diff(prepend=cu_seqlens.new_zeros(1, dtype=torch.int64))
    fits = ((lengths >= 0) & (lengths <= longest)).all()
    if not cu_seqlens.is_cpu:
        # A number in this message would be compiled in.
        message = "cu_seqlens must rise from 0 to the number of tokens, by at most `longest` at a time"
        return assert_on_device(fits & (cu_seqlens[0] == 0) & (cu_seqlens[-1] == tokens), message)
    check_boundaries(cu_seqlens, tokens)
    if not fits:
        raise ValueError(f"longest is {longest}, but cu_seqlens has a segment of {lengths.max()} tokens")
