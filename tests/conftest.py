import gc
import os
from pathlib import Path

import pytest
import torch
from hypothesis import settings
from matplotlib.figure import Figure

# Triton reads this when a kernel is defined, so it must be set before any is imported.
if not torch.cuda.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")

# Compiling takes seconds for each model, so a test of it names a compiler itself.
os.environ.setdefault("M2A_BLOCK_COMPILER", "none")

# TRL reports each trainer that is made.
os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="module", autouse=True)
def cheap_collections():
    """Hide the libraries' objects from the collector. `Trainer` runs it at every start, for longer than a tiny run."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def blank_pictures(request, monkeypatch):
    """Pictures are built, but rendering one takes longer than a tiny run. Wider fixtures still get real ones."""
    if not request.node.get_closest_marker("renders"):
        monkeypatch.setattr(Figure, "savefig", lambda figure, path, **_: Path(path).write_bytes(b""))
