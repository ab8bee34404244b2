"""Meta-DTL: classification tasks with different label sets help each other."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from m2a.transfer.stages import train_transfer
    from m2a.transfer.tasks import TransferTask

__all__ = ["TransferTask", "train_transfer"]

# Imported on first use, so that `m2a --help` can show the defaults without loading PyTorch.
_MODULES = {"TransferTask": "tasks", "train_transfer": "stages"}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)
