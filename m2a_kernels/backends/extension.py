"""Tell an extension that was built from other sources than this Python: it would misread its arguments."""

import ctypes
from pathlib import Path

# Raise it, here and in both binding.cpp files, whenever an operator's or a function's arguments change their meaning.
INTERFACE = 4


def is_stale(library: Path | str) -> bool:
    version = getattr(ctypes.CDLL(str(library)), "m2a_interface", None)
    return version is None or version() != INTERFACE
