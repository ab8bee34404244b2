"""Train an M2A model with `transformers.Trainer`: the multitask loss, both views, and the separation phase."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from m2a.training.recipe import M2ARecipe

if TYPE_CHECKING:
    from m2a.training.collator import M2ACollator
    from m2a.training.trainer import M2ATrainer

__all__ = ["M2ACollator", "M2ARecipe", "M2ATrainer"]

# Imported on first use, so that `m2a --help` can show the defaults without loading PyTorch.
_MODULES = {"M2ACollator": "collator", "M2ATrainer": "trainer"}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)
