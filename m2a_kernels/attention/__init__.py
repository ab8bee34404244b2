"""Attention over packed segments, at a cost that grows with each segment's length and not with the row's."""

from m2a_kernels.attention.functional import attend, refusal

__all__ = ["attend", "refusal"]
