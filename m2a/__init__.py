"""A private adapter for every user, on unmodified Hugging Face models.

Exports load on first use, so that the command line starts without importing torch.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from m2a.config import M2AConfig
    from m2a.model import M2AModel, get_m2a_model
    from m2a.optimizer import create_optimizer
    from m2a.training import M2ACollator, M2ARecipe, M2ATrainer
    from m2a.transfer import TransferTask, train_transfer

__all__ = [
    "M2ACollator",
    "M2AConfig",
    "M2AModel",
    "M2ARecipe",
    "M2ATrainer",
    "TransferTask",
    "create_optimizer",
    "get_m2a_model",
    "train_transfer",
]

_HOMES = {
    "M2ACollator": "m2a.training",
    "M2AConfig": "m2a.config",
    "M2AModel": "m2a.model",
    "M2ARecipe": "m2a.training",
    "M2ATrainer": "m2a.training",
    "TransferTask": "m2a.transfer",
    "create_optimizer": "m2a.optimizer",
    "get_m2a_model": "m2a.model",
    "train_transfer": "m2a.transfer",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'm2a' has no attribute {name!r}")
    return getattr(importlib.import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
