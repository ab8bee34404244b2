"""Stage 2's loss. The tasks' heads lie end to end in one layer, and a row sees only its own task's part."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from m2a.training.collator import M2ACollator, Row
from m2a.training.objective import Batch, Objective

# A logit that gives a probability of exactly 0, and is finite even in fp16.
RULED_OUT = -1e4


def meta_loss(logits: Tensor, labels: Tensor, weights: Tensor, owners: Tensor, entropy_weight: float) -> Tensor:
    """Return each row's m·CE + λ·m·(−1/|C| Σ_c log p_c), where C is its own task's classes.

    Args:
        logits: [rows, all tasks' classes]
        labels: [rows], among all tasks' classes
        weights: [rows], m
        owners: [all tasks' classes], the task of each
    """
    own = owners == owners[labels, None]
    log_p = logits.masked_fill(~own, RULED_OUT).log_softmax(1)
    cross_entropy = F.nll_loss(log_p, labels, reduction="none")
    return weights * (cross_entropy - entropy_weight * (log_p * own).sum(1) / own.sum(1))


class WeightCollator(M2ACollator):
    def __call__(self, rows: Sequence[Row]) -> dict[str, Tensor]:
        return super().__call__(rows) | {"weight": torch.tensor([row["weight"] for row in rows])}


@dataclass
class MetaObjective(Objective):
    """Trains with `meta_loss`. The dev loss is plain cross-entropy."""

    owners: Tensor
    entropy_weight: float

    def _logits(self, model: nn.Module, batch: Batch) -> Tensor:
        return model(**{name: batch[name] for name in batch.keys() - {"labels", "weight"}}).logits.float()

    def loss(self, model: nn.Module, batch: Batch, counts: Tensor, *, separation: bool = False) -> Tensor:
        logits = self._logits(model, batch)
        owners = self.owners.to(logits.device)
        return meta_loss(logits, batch["labels"], batch["weight"], owners, self.entropy_weight).sum() / counts[0]

    def evaluate(self, model: nn.Module, batch: Batch, view: str) -> Any:
        labels = batch["labels"]
        owners = self.owners.to(labels.device)
        logits = self._logits(model, batch).masked_fill(owners != owners[labels, None], RULED_OUT)
        return F.cross_entropy(logits, labels), logits, labels
