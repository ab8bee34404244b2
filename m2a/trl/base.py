"""What the trainers add to TRL's. These classes stand before TRL's among a trainer's bases."""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from m2a.trl.batches import PACKED, WithIds, check_ids
from m2a.trl.compat import unprepare
from m2a.wrapper.layers import Adapter
from m2a.wrapper.model import M2AModel
from m2a.wrapper.optimizer import create_optimizer
from m2a.wrapper.rates import BIAS_LR, TABLE_LR

if TYPE_CHECKING:
    _Trainer: Any
else:
    _Trainer = object

_USUAL_LR = inspect.signature(create_optimizer).parameters["lr"].default


def check_model(model: Any) -> None:
    if not isinstance(model, M2AModel):
        raise TypeError(f"model is a {type(model).__name__}; wrap it with m2a.get_m2a_model first")


class KeepsIds(_Trainer):
    """Gives the model each sample's ids, and trains the tables row by row."""

    _pairs = False

    def __init__(self, model: M2AModel, *args: Any, **kwargs: Any) -> None:
        check_model(model)
        given = inspect.signature(super().__init__).bind(model, *args, **kwargs).arguments
        if given.get("peft_config") is not None:
            raise ValueError("peft_config is given, but an M2A model has its adapters already; leave it out")
        self._m2a, self._has_ids = model, bool(model.m2a_config.attributes)
        self._stock_collator = given.get("data_collator") is None
        unprepare(model)
        # On a quantised base, TRL rounds all that trains to bf16, in which small updates are lost.
        values = {parameter: parameter.data for parameter in model.parameters() if parameter.requires_grad}
        try:
            super().__init__(model, *args, **kwargs)
        finally:
            for parameter, value in values.items():
                if parameter.dtype != value.dtype:
                    parameter.data = value.to(parameter.device)

    @property
    def data_collator(self) -> Any:
        return WithIds(self._collator, self._m2a, self._pairs) if self._has_ids else self._collator

    @data_collator.setter
    def data_collator(self, collator: Any) -> None:
        self._collator = collator

    def create_accelerator_and_postprocess(self) -> None:
        super().create_accelerator_and_postprocess()
        if self.is_fsdp_enabled or self.is_deepspeed_enabled:
            raise ValueError("m2a.trl's trainers do not shard a model; use DDP, or m2a.M2ATrainer with FSDP2")
        if self.args.ddp_find_unused_parameters is None:
            self.args.ddp_find_unused_parameters = False

    def _prepare_dataset(self, dataset: Any, *args: Any, **kwargs: Any) -> Any:
        if self._has_ids and self._stock_collator:
            check_ids(self._m2a, dataset)
        return super()._prepare_dataset(dataset, *args, **kwargs)

    def _set_signature_columns_if_needed(self) -> None:
        super()._set_signature_columns_if_needed()
        ours = ["attribute_ids", PACKED, *self._m2a.m2a_config.attributes]
        self._signature_columns: list[str] = list(dict.fromkeys([*self._signature_columns, *ours]))

    def create_optimizer(self, *args: Any, **kwargs: Any) -> torch.optim.Optimizer:
        """Return `m2a.create_optimizer`'s in place of AdamW. The rows' rates keep their usual ratio to the others'."""
        settings, config = self.args, self._m2a.m2a_config
        is_adamw = settings.optim in ("adamw_torch", "adamw_torch_fused") and self.optimizer_cls_and_kwargs is None
        if self.optimizer is None and is_adamw:
            ratio = settings.learning_rate / _USUAL_LR
            self.optimizer: Any = create_optimizer(
                self._m2a,
                lr=settings.learning_rate,
                table_lr=None if config.fine_kind == "lora" else ratio * TABLE_LR[config.storage],
                bias_lr=ratio * BIAS_LR,
                weight_decay=settings.weight_decay,
                betas=(settings.adam_beta1, settings.adam_beta2),
                eps=settings.adam_epsilon,
            )
        return super().create_optimizer(*args, **kwargs)


class ComparesPairs(KeepsIds):
    """Scores both answers of a pair with the same adapters, so nothing random is left to the model."""

    _pairs = True

    def __init__(self, model: M2AModel, *args: Any, **kwargs: Any) -> None:
        super().__init__(model, *args, **kwargs)
        for module in model.modules() if self.args.disable_dropout else ():
            if isinstance(module, Adapter):  # TRL finds only `nn.Dropout`.
                module.dropout = 0.0

    def compute_loss(self, model: nn.Module, inputs: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
        rate = self._m2a.m2a_config.hide_rate
        if self._has_ids and self._m2a.training and rate:
            ids = inputs["attribute_ids"]
            hidden = torch.rand((len(ids) // 2, ids.shape[1], 1)[: ids.ndim], device=ids.device) < rate
            inputs = self._with_ids(inputs, ids.masked_fill(torch.cat([hidden, hidden]), -1)) | {"hide_rate": 0.0}
        with as_in_training(self._m2a):
            return super().compute_loss(model, inputs, *args, **kwargs)

    def _with_ids(self, inputs: dict[str, Any], ids: torch.Tensor) -> dict[str, Any]:
        """Return the batch with these ids in place of its own."""
        return {**inputs, "attribute_ids": ids}


@contextmanager
def as_in_training(model: Any) -> Iterator[None]:
    """Serve unknown ids by the general module in evaluation mode too."""
    if not isinstance(model, M2AModel):
        yield
        return
    unknown, model.unknown = model.unknown, "general"
    try:
        yield
    finally:
        model.unknown = unknown
