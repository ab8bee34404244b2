"""The dropout mask. It is a function of a seed and a position, so kernels regenerate it and never store it.

Every backend computes this same function, in 32-bit unsigned arithmetic:

    key  = mix(mix(token ^ low 32 bits of seed) + high 32 bits of seed)
    keep = mix(key + column · COLUMN_STEP) >> 8 ≥ drop_threshold(dropout)

Kept elements are divided by 1 − dropout.
"""

import torch
from torch import Tensor

COLUMN_STEP = 0x61C88647
# The multipliers and shifts of `_mix` are a result of the Hash Prospector project's search for low-bias hashes.
MIX_FIRST = 0x21F0AAAD
MIX_SECOND = 0x735A2D97
_LOW = 0xFFFFFFFF


def draw_seeds(count: int, device: torch.device) -> Tensor:
    """Draw from the device's own generator, which gradient checkpointing rewinds and CUDA graphs advance."""
    return torch.randint(0, 2**62, (count,), device=device)


def drop_threshold(dropout: float) -> int:
    return int(dropout * 2**24)


def keep_mask(seed: Tensor, tokens: int, width: int, dropout: float, first: int = 0) -> Tensor:
    """Return bool [tokens, width]: which elements of x one term keeps, from token number `first` on."""
    token = torch.arange(first, first + tokens, device=seed.device)
    column = torch.arange(width, device=seed.device)
    key = _mix(_mix(token ^ seed) + (seed >> 32))
    return _mix(key[:, None] + column * COLUMN_STEP) >> 8 >= drop_threshold(dropout)


def _mix(value: Tensor) -> Tensor:
    value = value & _LOW
    value = ((value ^ (value >> 16)) * MIX_FIRST) & _LOW
    value = ((value ^ (value >> 15)) * MIX_SECOND) & _LOW
    return value ^ (value >> 15)
