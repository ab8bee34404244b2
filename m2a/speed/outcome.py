"""What a part of `speed_up` says of itself."""

from typing import NamedTuple


class Outcome(NamedTuple):
    """`detail` is what now happens, or else why the part was left out."""

    applied: bool
    detail: str
