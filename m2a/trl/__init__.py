"""TRL's trainers, for data with id columns. TRL is imported when one of them is first used.

A cell has an id's name, a list of names for a multi-valued attribute, or None. A column `attribute_ids` of numbers
works too. AdamW is replaced by `m2a.create_optimizer`; another `optim` is used as given, on whole tables.
"""

from typing import TYPE_CHECKING

from m2a_kernels.lazy import exports

if TYPE_CHECKING:
    from m2a.trl.dpo import DPOTrainer
    from m2a.trl.reward import RewardTrainer
    from m2a.trl.sft import SFTTrainer

__all__ = ["DPOTrainer", "RewardTrainer", "SFTTrainer"]

__getattr__, __dir__ = exports(__name__, {"DPOTrainer": "dpo", "RewardTrainer": "reward", "SFTTrainer": "sft"})
