"""TRL itself, which is optional, and the private marks that trainers leave on a model."""

from importlib import import_module
from typing import Any

from accelerate.utils import extract_model_from_parallel
from packaging.version import Version
from torch import nn

_NEEDS = "m2a.trl needs TRL 1.20 or later: pip install 'trl>=1.20'"

try:
    import trl as _trl
except ModuleNotFoundError as error:
    if error.name != "trl":
        raise
    raise ModuleNotFoundError(_NEEDS, name="trl") from None
if Version(_trl.__version__).release < (1, 20):
    raise ImportError(f"TRL is at {_trl.__version__}, and {_NEEDS}")

trl: Any = _trl
hash_module = import_module("trl.trainer.utils").hash_module


def unprepare(model: nn.Module) -> None:
    """Take off an earlier trainer's autocast. It would keep the next trainer from adding its own."""
    extract_model_from_parallel(model, keep_fp32_wrapper=False)
    vars(model).pop("_is_accelerate_prepared", None)
