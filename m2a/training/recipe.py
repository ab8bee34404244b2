"""What is minimised, and how the tables are updated."""

import math
from dataclasses import dataclass, fields, replace
from typing import Any

LM_ROWS = ("all", "labelled", "unlabelled")


@dataclass(frozen=True, kw_only=True)
class M2ARecipe:
    """The settings of `M2ATrainer` that `TrainingArguments` does not have.

        L(view) = task loss + lm_weight · LM loss
        L       = L(personal) + general_weight · L(general) + kl_weight · KL(personal ‖ general)

    The default is one view and no LM loss. `M2ARecipe.paper()` is the paper's recipe.

    Args:
        lm_weight: Weight of the masked or next-token loss beside a classification or regression loss.
        lm_rows: The rows that give that loss: "all", "labelled" or "unlabelled".
        mask_rate: Share of an encoder's tokens that are masked. None is 0.15 with an LM loss and 0 without.
        general_weight: Weight of the general view's own loss.
        kl_weight: Weight of the KL term on class distributions, or of the squared distance in regression.
        token_kl_weight: Weight of the KL term on token distributions, when the task is language modelling.
        temperature: Softens both class distributions in the KL term, which is multiplied by its square.
        detach_personal: Whether the KL term leaves the personal view alone.
        hide_rate: Chance that an id is treated as unknown in a training step. None takes the model's own.
        separation_epochs: Most epochs of the second phase, which trains only the general module.
        patience: Stop a phase after this many evaluations with no improvement. None never stops early.
        table_lr: Learning rate of the ids' rows. None takes `create_optimizer`'s default.
        bias_lr: The same for the ids' logit biases.
        shrinkage: Weight decay of an id's row, divided by the number of training rows that have the id.
        row_wise: False trains the tables with plain AdamW, as dense parameters.
    """

    lm_weight: float = 0.0
    lm_rows: str = "all"
    mask_rate: float | None = None
    general_weight: float = 0.0
    kl_weight: float = 0.0
    token_kl_weight: float = 0.0
    temperature: float = 1.0
    detach_personal: bool = True
    hide_rate: float | None = None
    separation_epochs: float = 0.0
    patience: int | None = None
    table_lr: float | None = None
    bias_lr: float | None = None
    shrinkage: float = 0.0
    row_wise: bool = True

    def __post_init__(self) -> None:
        if self.lm_rows not in LM_ROWS:
            raise ValueError(f"lm_rows is {self.lm_rows!r}; expected one of {LM_ROWS}")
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
