"""The settings of `m2a transfer`. The command line reads them, so PyTorch is not imported here."""

import math
from dataclasses import dataclass, fields
from numbers import Real
from typing import Any

from m2a.runs.settings import TRANSFER, Machine, Settings, refuse_idle
from m2a.training.declaring import check_choices, setting
from m2a.wrapper.rates import default_table_lr

REPORT_FILE = "transfer.json"
PICTURE_FILE = "transfer.png"
# The folder of the one model that serves every task.
SHARED = "shared"

# The settings of `m2a train` that apply here, to both trained stages.
TRAINING = (
    *("model", "max_length", "rank", "coarse_scale", "fine_scale", "dropout", "backbone_dropout", "train_backbone"),
    *("epochs", "seed", "batch_size", "accumulate", "lr", "table_lr", "weight_decay", "schedule", "warmup", "clip"),
    *("evals_per_epoch", "patience", "best_by", "kron_side", "fine_kind", "fine_rank"),
)


@dataclass(frozen=True, kw_only=True)
class Method:
    """How the tasks share."""

    method: str = setting(
        "meta-dtl",
        "method",
        "all three stages, or a baseline: one shared model, or each task alone",
        choices=("meta-dtl", "multi-task", "single"),
    )
    task_attribute: bool = setting(False, "method", "make the task an M2A attribute, so that one model serves them all")
    shared_epochs: float = setting(3, "method", "most passes over all tasks together")
    task_lr: float | None = setting(
        None, "method", "--lr for fine-tuning each task, with --table-lr in proportion; try a tenth of --lr"
    )
    entropy_weight: tuple[float, ...] = setting(
        (0.1, 0.5), "method", "λ; of several values, the best on dev is kept; 0 is the ablation"
    )
    weighting: str = setting(
        "mean",
        "method",
        "a row's weight: (α + β)/2, α·β, β alone (the ablation), α alone, or 1",
        choices=("mean", "product", "class", "instance", "none"),
    )
    label_position: str = setting(
        "segment",
        "method",
        "for the prototypes, a label's name is a second segment or a prefix",
        choices=("segment", "prefix"),
    )
    pooling: str = setting(
        "mean", "method", "for the prototypes, the mean over tokens or the first token", choices=("mean", "first")
    )

    def __post_init__(self) -> None:
        check_choices(self)
        if not 0 < self.shared_epochs < math.inf:
            raise ValueError(f"shared_epochs is {self.shared_epochs}; expected more than 0")
        if self.task_lr is not None and not 0 < self.task_lr < math.inf:
            raise ValueError(f"task_lr is {self.task_lr}; expected more than 0")
        if self.task_lr is not None and self.method != "meta-dtl":
            raise ValueError(f"the method {self.method!r} has one stage, so task_lr does not apply: use --lr")
        if not self.entropy_weight or not all(0 <= value < math.inf for value in self.entropy_weight):
            raise ValueError(f"entropy_weight is {self.entropy_weight}; expected finite numbers, each 0 or more")
        if self.task_attribute and self.method == "single":
            raise ValueError("the method 'single' shares nothing between tasks, so it has no task attribute")

    def fine_tuning(self, training: Settings) -> Settings:
        """Return the settings of each task's own stage."""
        if self.task_lr is None:
            return training
        unset = default_table_lr(training.lr, training.fine_kind, training.storage)
        table_lr = unset if training.recipe.table_lr is None else training.recipe.table_lr
        return training.changed(lr=self.task_lr, table_lr=table_lr * self.task_lr / training.lr)


def split_options(options: dict[str, Any]) -> tuple[Method, Settings, Machine]:
    """Sort keyword arguments into the three kinds of settings."""
    kinds = ([field.name for field in fields(Method)], TRAINING, [field.name for field in fields(Machine)])
    known = [name for names in kinds for name in names]
    if unknown := [name for name in options if name not in known]:
        raise TypeError(f"there is no setting {unknown[0]!r}; expected some of {sorted(known)}")
    method, training, machine = ({name: options[name] for name in names if name in options} for names in kinds)
    if (weights := method.get("entropy_weight")) is not None:
        method["entropy_weight"] = (weights,) if isinstance(weights, Real) else tuple(dict.fromkeys(weights))
    settings = TRANSFER.changed(**training)
    refuse_idle(settings, training, None if method.get("task_attribute") else "--task-attribute")
    return Method(**method), settings, Machine(**machine)
