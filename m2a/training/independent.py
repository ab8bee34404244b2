"""Train many users' adapters in one batch, each as if it were alone."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from transformers import TrainerCallback

from m2a import M2AModel
from m2a.rows.gradients import scale_rows
from m2a.training.objective import IGNORE, Batch
from m2a.training.trainer import M2ATrainer


class _WithinEachId(TrainerCallback):
    """The loss is a mean over the step. A row's gradient comes from its id's samples alone, so one factor mends it."""

    def __init__(self, model: M2AModel) -> None:
        self.model, self.factors = model, torch.empty(0)

    def on_pre_optimizer_step(self, *args: Any, **kwargs: Any) -> None:
        for table in self.model.tables.of():
            scale_rows(table.weight, self.factors)


class IndependentTrainer(M2ATrainer):
    """An `M2ATrainer` in which no id's result depends on another's data. It takes `M2AConfig.independent`.

    An id gets the gradient of the mean loss of its own samples in a step, and AdamW's update, with `weight_decay`. An
    id that is absent from a step does not move. Learning rates, early stopping, the steps that `GradScaler` skips and
    random draws are shared. Batches must be padded, and not packed.
    """

    def __init__(self, model: M2AModel, *args: Any, **kwargs: Any) -> None:
        super().__init__(model, *args, **kwargs)
        config, recipe, rows = model.m2a_config, self.recipe, set(model.tables.parameters())
        shared = [name for name, each in model.named_parameters() if each.requires_grad and each not in rows]
        for fault, reason in (
            (shared, f"{min(shared, default='')} trains for all; use M2AConfig.independent, or train_only_ids"),
            (len(config.attributes) != 1 or config.multi_valued, "a sample does not have exactly one id"),
            (self.args.max_grad_norm, "clipping takes the norm of all ids' gradients; pass max_grad_norm=0"),
            (not recipe.row_wise, "row_wise=False moves ids that are absent"),
            (recipe.separation_epochs, "the separation phase trains a shared module"),
            (recipe.lm_weight and self.objective.task != "lm", "lm_weight adds a mean over all ids' tokens"),
            (self.objective.auxiliary, "the backbone's auxiliary loss is taken over the whole batch"),
            (self.optimizer is not None, "it was given an optimiser; leave that out"),
        ):
            if fault:
                raise ValueError(f"IndependentTrainer cannot keep the ids independent: {reason}")
        self._within = _WithinEachId(model)
        self.add_callback(self._within)

    def _row_settings(self) -> dict[str, Any]:
        return {"table_decay": self.args.weight_decay, "second_moment": "number"}

    def get_batch_samples(self, epoch_iterator: Iterator, num_batches: int, device: torch.device) -> Any:
        batches, counts = super().get_batch_samples(epoch_iterator, num_batches, device)
        (size,) = self._m2a.m2a_config.counts.values()
        totals = torch.zeros(size + 1, dtype=torch.int64, device=device)  # The first is for unknown ids.
        for batch in batches:
            ids, own = batch.get("attribute_ids"), self._terms_by_row(batch)
            if not isinstance(ids, Tensor) or ids.shape != (len(own), 1):
                raise ValueError("IndependentTrainer needs padded batches, whose attribute_ids are a tensor [rows, 1]")
            # The model itself refuses an id that is out of range.
            totals.index_add_(0, (ids[:, 0].to(device) + 1).clamp(0, size), own.to(device, torch.int64))
        if self.args.world_size > 1:
            totals = self.accelerator.reduce(totals, "sum")
        self._within.factors = totals.sum() / totals[1:].clamp(min=1)
        return batches, counts

    def _terms_by_row(self, batch: Batch) -> Tensor:
        """Return how many of the loss's terms each row has: its predicted tokens, or 1 if it has a label."""
        if self.objective.task == "lm":
            return (batch["targets"] != IGNORE).sum(1)
        return ~batch["labels"].isnan() if self.objective.task == "regression" else batch["labels"] != IGNORE
