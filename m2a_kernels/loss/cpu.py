"""`fold` by the C++ kernel in csrc/cpu/loss.h."""

import struct

from torch import Tensor

from m2a_kernels.backends import cpu
from m2a_kernels.loss.fold import Running
from m2a_kernels.loss.head import Head

_pack = struct.Struct("7P4q2f").pack


def fold(tile: Tensor, first: int, head: Head, running: Running) -> None:
    addresses = (each.data_ptr() for each in (tile, *running))
    cpu.fold(_pack(*addresses, *tile.shape, running.pull.shape[1], first, head.scale, head.cap or 0.0), tile.dtype)
