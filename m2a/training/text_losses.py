"""A trainer whose evaluation gives each text's loss, so that a perplexity does not depend on the batches."""

from typing import Any

import torch
from torch import Tensor, nn

from m2a.training.objective import Batch
from m2a.training.trainer import M2ATrainer


class TextLossTrainer(M2ATrainer):
    """Its predictions are `Objective.text_losses`, and every text counts as labelled."""

    def prediction_step(  # type: ignore[override]
        self, model: nn.Module, inputs: Batch, prediction_loss_only: bool, ignore_keys: Any = None
    ) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
        with torch.no_grad(), self.accelerator.autocast():
            losses = self.objective.text_losses(model, self._prepare_inputs(inputs), self._view)
        total, tokens = losses.sum(0)
        return total / tokens, losses, losses.new_zeros(len(losses), dtype=torch.int64)
