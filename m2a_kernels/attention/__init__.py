"""Attention over packed segments, at a cost that grows with each segment's length and not with the row's.

It is internal. Both kernels compile whole, and with dynamic shapes a new number of segments or a new longest one needs
no new compilation. Neither has second derivatives.
"""

from m2a_kernels.attention.functional import attend, refusal

__all__ = ["attend", "refusal"]
