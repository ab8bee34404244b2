"""What is minimised, and how the tables are updated."""

import math
from dataclasses import dataclass, fields, replace
from typing import Any

from m2a.training.declaring import check_choices, setting
from m2a.wrapper.rates import BIAS_LR, TABLE_LR

_ROWS, _LOSS = "the ids' rows", "loss"


@dataclass(frozen=True, kw_only=True)
class M2ARecipe:
    """The settings of `M2ATrainer` that `TrainingArguments` does not have.

        L(view) = task loss + lm_weight · LM loss
        L       = L(personal) + general_weight · L(general) + kl_weight · KL(personal ‖ general)

    The personal view is the model with ids, and the general view is the model with ids hidden. The default is one view
    and no LM loss. `M2ARecipe.paper()` is the paper's recipe. `m2a train --help-all` shows each field's help.
    For a language model the KL term's weight is `token_kl_weight`, which is 0 in both recipes; `kl_weight` is ignored.
    """

    lm_weight: float = setting(0.0, _LOSS, "weight of the masked or next-token loss beside the task's own")
    lm_rows: str = setting("all", _LOSS, "the rows that give that loss", choices=("all", "labelled", "unlabelled"))
    mask_rate: float | None = setting(
        None, _LOSS, "share of an encoder's tokens that are masked; unset is 0.15 with an LM loss and 0 without"
    )
    general_weight: float = setting(0.0, _LOSS, "weight of a second loss, with ids hidden")
    kl_weight: float = setting(0.0, _LOSS, "weight of KL(with ids ‖ ids hidden); in regression, the squared distance")
    token_kl_weight: float = setting(0.0, None, "the same on token distributions, when the task is language modelling")
    temperature: float = setting(1.0, _LOSS, "softens both sides of the KL term, which is multiplied by its square")
    detach_personal: bool = setting(True, _LOSS, "the KL term moves only the prediction with ids hidden")
    hide_rate: float | None = setting(  # None takes the model's own.
        None, _LOSS, "chance that an id is hidden in a step, which trains the fallback for unknown ids"
    )
    separation_epochs: float = setting(0.0, _LOSS, "most epochs of a second phase that trains only that fallback")
    patience: int | None = setting(None, "training", "stop a phase after this many evaluations with no improvement")
    table_lr: float | None = setting(
        None,
        _ROWS,
        f"their learning rate; unset is {TABLE_LR['projected']}, {TABLE_LR['table']} with --storage table, "
        "and --lr with --no-row-wise or --fine-kind lora",
    )
    bias_lr: float | None = setting(None, _ROWS, f"the same for the per-id biases; unset is {BIAS_LR} or --lr")
    shrinkage: float = setting(0.0, _ROWS, "weight decay of an id's row, divided by its number of training rows")
    row_wise: bool = setting(True, _ROWS, "update only the rows in the batch, in place of plain AdamW on all")

    def __post_init__(self) -> None:
        check_choices(self)
        for field in fields(self):
            value = getattr(self, field.name)
            if isinstance(value, int | float) and not 0 <= value < math.inf:
                raise ValueError(f"{field.name} is {value}; expected a finite number, 0 or more")
        for name in ("mask_rate", "hide_rate"):
            if (getattr(self, name) or 0) >= 1:
                raise ValueError(f"{name} is {getattr(self, name)}; expected less than 1")
        for name in ("temperature", "patience"):
            if getattr(self, name) == 0:
                raise ValueError(f"{name} is 0; expected more than 0")

    @classmethod
    def paper(cls, **changes: Any) -> "M2ARecipe":
        """Return the paper's recipe with `changes`, such as `kl_weight=0` for an ablation."""
        recipe = cls(
            lm_weight=0.5,
            general_weight=0.5,
            kl_weight=1.0,
            hide_rate=0.0,
            separation_epochs=10,
            patience=3,
            shrinkage=0.0,
            row_wise=False,
        )
        return replace(recipe, **changes)
