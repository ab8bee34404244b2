"""Make the optimiser for a wrapped model: its settings, and which parameters go together."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from m2a.rows.optimizer import M2AOptimizer
from m2a.wrapper.config import check_choice
from m2a.wrapper.model import M2AModel
from m2a.wrapper.rates import BIAS_LR, default_table_lr


def create_optimizer(
    model: nn.Module,
    lr: float = 1e-3,
    *,
    table_lr: float | None = None,
    bias_lr: float | None = None,
    weight_decay: float = 0.0,
    table_decay: float = 0.0,
    shrinkage: float = 0.0,
    id_counts: Mapping[str, Any] | None = None,
    betas: tuple[float, float] = (0.9, 0.999),
    eps: float = 1e-8,
    max_grad_norm: float | None = None,
    row_wise: bool = True,
    second_moment: str = "row",
) -> torch.optim.Optimizer:
    """Return an optimiser for all that trains in the model, whose step costs the same for any number of ids.

    Rows that are not in the batch do not move. `GradScaler`, `clip_grad_norm_(model.parameters(), ...)`, `zero_grad`
    and schedulers work as with any optimiser. Create it again after `add_ids`, or after changing what trains.

    While it lives, a table's `.grad` is [touched ids, width], and no other optimiser may step on the tables. A penalty
    on a table, or an operation between `.grad` and a tensor of the table's shape, makes that step's gradient dense; the
    latter raises under FSDP2 and in `torch._foreach_*`. In a compiled model, `torch.autograd.grad` gives a table no
    gradient, and `backward(inputs=...)` gives it one even if it is not named.

    Args:
        model: an M2AModel, or a module around one, such as DDP's
        table_lr: for the fine modules' rows: 3e-3 with `table` storage and 3e-2 with `projected`, unless given.
            A LoRA for each id takes `lr`.
        bias_lr: for the logit biases: 5e-2, unless given
        weight_decay: AdamW's, on shared matrices
        table_decay, shrinkage: each step multiplies a touched row by 1 − its lr·(table_decay + shrinkage/n). For a
            LoRA's row, shrinkage pulls towards the row with which it started, in which only B is zero.
        id_counts: n for each id, by attribute, usually its number of training samples. Without it, n is the number
            of steps that the row has taken.
        max_grad_norm: clip inside `step`. Leave it out if the training loop clips.
        row_wise: False trains the tables with plain AdamW, as the paper does, at a cost that grows with them
        second_moment: Adam keeps one for each "row", or as usual for each "number", which takes one more table and
            runs without the CUDA kernel
    """
    wrapped = [module for module in model.modules() if isinstance(module, M2AModel)]
    if len(wrapped) != 1:
        raise TypeError(f"the {type(model).__name__} holds {len(wrapped)} M2A models; expected one from get_m2a_model")
    config, tables = wrapped[0].m2a_config, wrapped[0].tables
    check_choice("second_moment", second_moment, ("row", "number"))
    if table_lr is None:
        table_lr = default_table_lr(lr, config.fine_kind, config.storage)
    bias_lr = BIAS_LR if bias_lr is None else bias_lr
    rates = {"lr": lr, "table_lr": table_lr, "bias_lr": bias_lr, "eps": eps}
    for name, value in {
        **rates,
        "weight_decay": weight_decay,
        "table_decay": table_decay,
        "shrinkage": shrinkage,
    }.items():
        if not 0 <= value < math.inf:
            raise ValueError(f"{name} is {value}; expected a finite number of at least 0")
    if len(betas) != 2 or not all(0 <= beta < 1 for beta in betas):
        raise ValueError(f"betas is {betas}; expected two numbers, each at least 0 and less than 1")
    if max_grad_norm is not None and not max_grad_norm > 0:
        raise ValueError(f"max_grad_norm is {max_grad_norm}; expected more than 0, or None for no clipping")
    if shrinkage and not row_wise:
        raise ValueError("shrinkage acts on touched rows, so it needs row_wise=True; table_decay works without it")
    counts = {name: _counts(name, given, config.counts) for name, given in (id_counts or {}).items()}

    in_tables = set(tables.parameters())
    shared = {name: p for name, p in model.named_parameters() if p.requires_grad and p not in in_tables}
    groups: list[dict[str, Any]] = [
        {"params": [p for p in shared.values() if p.ndim > 1], "weight_decay": weight_decay},
        {"params": [p for p in shared.values() if p.ndim <= 1], "weight_decay": 0.0},
    ]
    groups = [group for group in groups if group["params"]]
    by_group = {}
    for table in tables.of():
        if table.weight.requires_grad:
            by_group[len(groups)] = table
            rate = table_lr if table in tables.fine else bias_lr
            groups.append({"params": [table.weight], "lr": rate, "weight_decay": table_decay, "shrinkage": shrinkage})
    if not groups:
        raise ValueError("the model has no trainable parameter")

    return M2AOptimizer(
        groups,
        {"lr": lr, "betas": tuple(betas), "eps": eps, "weight_decay": weight_decay},
        tables=by_group,
        row_wise=row_wise,
        by_number=second_moment == "number",
        id_counts=counts,
        skippable=wrapped[0].general_parameters(),
        max_grad_norm=max_grad_norm,
        kernels=wrapped[0]._owner,
    )


def _counts(attribute: str, given: Any, sizes: dict[str, int]) -> Tensor:
    check_choice("a key of id_counts", attribute, tuple(sizes))
    counts = torch.tensor(given.tolist() if hasattr(given, "tolist") else given, dtype=torch.float32, device="cpu")
    if counts.shape != (sizes[attribute],) or not (counts >= 0).all():
        raise ValueError(
            f"id_counts[{attribute!r}] has shape {list(counts.shape)}; expected {sizes[attribute]} counts, all ≥ 0"
        )
    return counts.clamp(min=1)
