"""A private adapter for every user, on unmodified Hugging Face models."""

from typing import TYPE_CHECKING

from m2a import trl as trl
from m2a_kernels.lazy import exports

if TYPE_CHECKING:
    from m2a.runs.loading import load
    from m2a.speed.parts import speed_up
    from m2a.training import M2ACollator, M2ARecipe, M2ATrainer
    from m2a.transfer import TransferTask, train_transfer
    from m2a.wrapper.config import M2AConfig
    from m2a.wrapper.model import M2AModel, get_m2a_model
    from m2a.wrapper.optimizer import create_optimizer

__all__ = [
    "M2ACollator",
    "M2AConfig",
    "M2AModel",
    "M2ARecipe",
    "M2ATrainer",
    "TransferTask",
    "create_optimizer",
    "get_m2a_model",
    "load",
    "speed_up",
    "train_transfer",
]

__getattr__, __dir__ = exports(
    __name__,
    {
        "M2ACollator": "training",
        "M2AConfig": "wrapper.config",
        "M2AModel": "wrapper.model",
        "M2ARecipe": "training",
        "M2ATrainer": "training",
        "TransferTask": "transfer",
        "create_optimizer": "wrapper.optimizer",
        "get_m2a_model": "wrapper.model",
        "load": "runs.loading",
        "speed_up": "speed.parts",
        "train_transfer": "transfer",
    },
)
