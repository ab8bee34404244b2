"""AdamW for the shared parameters, and Adam by row for the tables."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, distribute_tensor

from m2a.rows.compat import is_sharded
from m2a.rows.dense import DenseSteps
from m2a.rows.gradients import send, take_rows
from m2a.rows.tables import SHARDED, IdTable, check_fits
from m2a_kernels.row_adam import row_adam_step


class Kernels(Protocol):
    """Has the model's backend, which may be set at any time, and does not keep the model in memory."""

    backend: str


@dataclass
class _Setup:
    """What is no part of `state_dict`. Parameters are known by their place, since sharding puts others there."""

    tables: dict[int, IdTable]
    row_wise: bool
    by_number: bool
    id_counts: dict[str, Tensor]
    dense: list[DenseSteps]
    max_grad_norm: float | None
    kernels: Kernels


class M2AOptimizer(torch.optim.Optimizer):
    """Made by `create_optimizer`. With `row_wise`, its tables are in row mode for as long as it lives.

    Args:
        tables: by the number of the group that holds each one's weight, and nothing else
        by_number: a row has a second moment for each of its numbers, and not one for all
        skippable: parameters that a forward pass leaves out when their gradient would be zero
    """

    def __init__(
        self,
        groups: list[dict[str, Any]],
        defaults: dict[str, Any],
        *,
        tables: dict[int, IdTable],
        row_wise: bool,
        by_number: bool,
        id_counts: dict[str, Tensor],
        skippable: Iterable[nn.Parameter],
        max_grad_norm: float | None,
        kernels: Kernels,
    ) -> None:
        if row_wise and tables:
            if any(map(is_sharded, tables.values())):
                raise ValueError(SHARDED)
            weights = [table.weight for table in tables.values()]
            size = sum(w.nbytes + (w if by_number else w[:, 0]).nbytes + w[:, 0].nbytes for w in weights)
            check_fits("The tables' optimiser state", size, weights[0].device)
        super().__init__(groups, defaults)
        optional = set(skippable)
        places = [{place for place, p in enumerate(group["params"]) if p in optional} for group in groups]
        dense = list(map(DenseSteps, places))
        self._setup = _Setup(tables, row_wise, by_number, id_counts, dense, max_grad_norm, kernels)
        for table in tables.values():
            table.enter_row_mode(self) if row_wise else table.leave_row_mode()

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_setup": self._setup}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if "_setup" in state and self._setup.row_wise:  # This is a copy, and not `load_state_dict`.
            for table in self._setup.tables.values():
                table.enter_row_mode(self)

    def state_dict(self) -> dict[str, Any]:
        """As for any optimiser. No two tensors share memory, which some formats refuse."""
        saved = super().state_dict()
        state = saved["state"]
        return saved | {
            "state": {i: own | {"step": own["step"].clone()} if "step" in own else own for i, own in state.items()}
        }

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """As for any optimiser. If loading the model reordered a table's rows, its state is reordered likewise."""
        tables, groups = self._setup.tables, state_dict["param_groups"]
        # In states from release 0.1.0, a table's group has a second parameter, which has no state.
        groups = [group | {"params": group["params"][:1]} if i in tables else group for i, group in enumerate(groups)]
        before = {i: self.state.get(table.weight, {}).get("exp_avg") for i, table in tables.items()}
        super().load_state_dict({**state_dict, "param_groups": groups})
        for index, table in tables.items():
            state = self.state.get(table.weight, {})
            # accelerate loads an optimiser's own state into it, before the checkpoint's.
            if state.get("exp_avg") is not before[index] and not isinstance(table.weight, DTensor) and state:
                table.reorder(state)

    def zero_grad(self, set_to_none: bool = True) -> None:
        if not set_to_none:
            return super().zero_grad(set_to_none)
        for group in self.param_groups:
            for parameter in group["params"]:
                parameter.grad = None

    @torch.compiler.disable
    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:  # type: ignore[override]
        loss, setup = None, self._setup
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        for index, table in setup.tables.items():
            replaced = table.weight is not self.param_groups[index]["params"][0] and not is_sharded(table)
            if replaced or (setup.row_wise and self not in table.owners()):
                raise RuntimeError(
                    f"the table of {table.attribute!r} was extended, replaced or handed to another optimiser after "
                    "this one was made; call create_optimizer again"
                )
        if all(p.grad is None for group in self.param_groups for p in group["params"]):
            return loss
        if setup.max_grad_norm is not None:
            _clip(
                [p for group in self.param_groups for p in group["params"] if p.grad is not None], setup.max_grad_norm
            )
        for index, group in enumerate(self.param_groups):
            own = setup.tables.get(index)
            if index == len(setup.dense):  # From `add_param_group`.
                setup.dense.append(DenseSteps(set()))
            if own is None:
                setup.dense[index](group, self.state)
            elif setup.row_wise:
                self._step_rows(group, own)
            else:
                self._step_whole_table(group, own, setup.dense[index])
        return loss

    def _step_whole_table(self, group: dict[str, Any], table: IdTable, step: DenseSteps) -> None:
        """Decay and momentum would move the rows that `trainable_ids` leaves out."""
        weight = group["params"][0]
        before = None if table.trainable_ids is None else weight.clone()
        step(group, self.state)
        if before is not None and table.trainable_ids is not None:
            trains = torch.zeros(len(weight), 1, dtype=torch.bool, device=weight.device)
            trains.index_fill_(0, send(table.trainable_ids, weight.device), True)
            if isinstance(weight, DTensor):
                trains = distribute_tensor(trains, weight.device_mesh, weight.placements)
            weight.copy_(torch.where(trains, weight, before))

    def _step_rows(self, group: dict[str, Any], table: IdTable) -> None:
        rows = take_rows(table.weight)
        if rows is None:
            return
        if table.weight.element_size() < 4:
            table.float()  # TRL casts whatever trains on a quantised base to bf16, in which steps cannot be counted.
        weight, state, (ids, grad) = table.weight, self.state[table.weight], rows
        if table.trainable_ids is not None:  # A penalty on the table reaches every row.
            places = torch.isin(ids, table.trainable_ids.cpu()).nonzero()[:, 0]
            ids, grad = ids[places], grad.index_select(0, send(places, grad.device))
        second = weight.shape if self._setup.by_number else weight.shape[:1]
        if not state:
            state["exp_avg"] = torch.zeros_like(weight)
            state["exp_avg_sq"], state["row_steps"] = weight.new_zeros(second), weight.new_zeros(len(weight))
        if state["exp_avg"].shape != weight.shape or "row_steps" not in state or state["exp_avg_sq"].shape != second:
            raise RuntimeError(
                f"the optimiser's state for {table.attribute!r} was loaded from a run with other ids, or with another "
                "row_wise or second_moment; resume with that run's ids and settings, or start with a new optimiser"
            )
        there, lr, decay = send(ids, weight.device), float(group["lr"]), None
        if group["weight_decay"] or group["shrinkage"]:
            counts = self._setup.id_counts.get(table.attribute)
            seen = state["row_steps"][there] + 1 if counts is None else send(counts[ids], weight.device).to(weight)
            shrinkage = group["shrinkage"] / seen
            decay = group["weight_decay"] + shrinkage
        moments = state["exp_avg"], state["exp_avg_sq"], state["row_steps"]
        settings = {"lr": lr, "betas": group["betas"], "eps": group["eps"], "decay": decay}
        row_adam_step(weight, *moments, there, grad.to(weight), **settings, backend=self._setup.kernels.backend)
        if group["shrinkage"] and table.initial is not None:  # A LoRA whose A shrank to zero could not learn again.
            table.initial = send(table.initial, weight.device)
            weight.index_add_(0, there, (lr * shrinkage).clamp(max=1)[:, None] * table.initial)


def _clip(params: list[Any], max_norm: float) -> None:
    """Like `clip_grad_norm_`, but some parameters may be sharded and others not."""
    kinds = [[p for p in params if isinstance(p.grad, DTensor) == sharded] for sharded in (False, True)]
    norms = [nn.utils.get_total_norm([p.grad for p in kind]) for kind in kinds if kind]
    norms = [norm.full_tensor() if isinstance(norm, DTensor) else norm for norm in norms]
    total = torch.stack([norm.to(norms[0].device) for norm in norms]).norm()
    for kind in kinds:
        if kind:
            nn.utils.clip_grads_with_norm_(kind, max_norm, total)
