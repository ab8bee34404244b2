"""A learned vector for each id, which is the cheapest way to give a language model an author."""

from typing import Any

import torch
from torch import Tensor

from m2a.rows.optimizer import M2AOptimizer
from m2a.rows.tables import IdTable


class Vectors:
    """Rows that start at zero, with the optimiser that M2A's own rows have."""

    def __init__(self, model: Any, ids: int, rate: float) -> None:
        weight = torch.zeros(ids, model.config.hidden_size, device=model.device)
        self.table = IdTable("vectors", 0, weight, on_host=False)
        self.optimizer = M2AOptimizer(
            [{"params": [self.table.weight], "lr": rate, "shrinkage": 0.0}],
            {"betas": (0.9, 0.999), "eps": 1e-8, "weight_decay": 0.0},
            tables={0: self.table},
            row_wise=True,
            by_number=False,
            id_counts={},
            skippable=(),
            max_grad_norm=None,
            kernels=model,
        )

    def added_to(self, states: Tensor, ids: Tensor, places: slice) -> Tensor:
        """Return `states` [samples, tokens, width] with each sample's vector added at `places`."""
        chosen = states.new_zeros(states.shape[1], 1)
        chosen[places] = 1
        return states + chosen * self.table(ids[:, 0], states.device).to(states.dtype)[:, None]
