import os

import torch
from hypothesis import settings

# Triton reads this when a kernel is defined, so it must be set before any is imported.
if not torch.cuda.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")

# Compiling takes seconds for each model, so a test of it names a compiler itself.
os.environ.setdefault("M2A_BLOCK_COMPILER", "none")

# TRL reports each trainer that is made.
os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")
