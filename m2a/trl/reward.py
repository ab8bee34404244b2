"""Reward models."""

from m2a.trl.base import ComparesPairs
from m2a.trl.compat import trl


class RewardTrainer(ComparesPairs, trl.RewardTrainer):
    """`trl.RewardTrainer` for an `M2AModel` with one label, with the same arguments.

    The data has a column for each attribute, and both answers of a pair get its ids, hidden or not. An unknown id
    always takes the general module, whatever `model.unknown` is.
    """
