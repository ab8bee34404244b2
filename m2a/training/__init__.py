"""Train an M2A model with `transformers.Trainer`: the multitask loss, both views, and the separation phase."""

from typing import TYPE_CHECKING

from m2a.training.recipe import M2ARecipe
from m2a_kernels.lazy import exports

if TYPE_CHECKING:
    from m2a.training.collator import M2ACollator
    from m2a.training.independent import IndependentTrainer
    from m2a.training.trainer import M2ATrainer

__all__ = ["IndependentTrainer", "M2ACollator", "M2ARecipe", "M2ATrainer"]

__getattr__, __dir__ = exports(
    __name__, {"IndependentTrainer": "independent", "M2ACollator": "collator", "M2ATrainer": "trainer"}
)
