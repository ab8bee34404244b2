"""The per-id parameters: one row for each id, holding its numbers for every layer."""

import itertools
import logging
import warnings
import weakref
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Self

import psutil
import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from m2a.rows import compat, guard
from m2a.rows.exchange import Exchange
from m2a.rows.gradients import dense_of, keep_dense, keep_rows, send
from m2a_kernels.compat import is_traced

logger = logging.getLogger("m2a")

# An operator cannot take a Python object, and a check must not keep one alive, so they find their table here.
_tables: "weakref.WeakValueDictionary[int, IdTable]" = weakref.WeakValueDictionary()
_keys = itertools.count()
# From this many bytes, an allocation is stated even to a user who has not set up logging.
_LARGE = 10**9

SHARDED = (
    "FSDP2 has sharded the tables, and row updates need them whole. Shard model.backbone, or pass "
    "ignored_params=set(model.tables.parameters()) to fully_shard, or use row_wise=False"
)


def check_fits(what: str, size: int, device: torch.device) -> None:
    """State the size in bytes of an allocation that grows with the number of ids, and refuse one that cannot fit."""
    logger.log(logging.WARNING if size >= _LARGE else logging.INFO, "%s: %s bytes on %s", what, f"{size:,}", device)
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        free = torch.cuda.mem_get_info(device)[0] + cached
    elif device.type == "cpu":
        free = psutil.virtual_memory().available
    else:
        return
    if size > free:
        other = ", or keep the tables in host memory with host_tables=True" if device.type != "cpu" else ""
        raise ValueError(
            f"{what} would take {size / 1e9:,.2f} GB on {device}, and {free / 1e9:,.2f} GB are free. "
            f'Use Kronecker modules with storage="projected", which keeps only id_dim numbers for an id{other}'
        )


class IdTable(nn.Module):
    """One attribute's rows, [ids, width].

    Attributes:
        by_row: whether it is in row mode, in which `weight.grad` has only the touched rows. That lasts as long as an
            optimiser that asked for it.
        trainable_ids: if not None, only these ids' rows get a gradient
        initial: [width], the row of a new id, or None for zeros. It is neither a parameter nor saved.
    """

    def __init__(
        self, attribute: str, column: int, weight: Tensor, *, on_host: bool, initial: Tensor | None = None
    ) -> None:
        super().__init__()
        self.attribute, self.column, self.on_host = attribute, column, on_host
        self.weight, self.initial = nn.Parameter(weight), initial
        self.trainable_ids: Tensor | None = None
        self._register()

    def _register(self) -> None:
        self.key = next(_keys)
        _tables[self.key] = self
        # Its gradient keeps the operator that takes the rows in a compiled graph.
        self.anchor = torch.zeros((), device="cpu", requires_grad=True)
        self.by_row, self.exchange = False, Exchange(self)
        self.computes_on: torch.device | None = None
        self._owners: list[Any] = []
        self._reordered: tuple[Tensor, Any] | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "exchange": None, "_owners": None, "_reordered": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._register()
        keep_dense(self.weight)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """`model.to(device)` leaves a host table where it is, and `model.half()` leaves any table in fp32."""

        def convert(tensor: Tensor) -> Tensor:
            probe = fn(tensor.new_empty(0))
            device = tensor.device if self.on_host else probe.device
            return tensor.to(device, torch.promote_types(probe.dtype, torch.float32))

        return super()._apply(convert, recurse)

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *args: Any) -> None:
        """accelerate's FSDP2 preparation assigns tensors that are on the GPU."""
        if self.on_host and type(state.get(f"{prefix}weight")) is Tensor and not compat.is_sharded(self):
            state[f"{prefix}weight"] = state[f"{prefix}weight"].cpu()
        super()._load_from_state_dict(state, prefix, *args)

    def extra_repr(self) -> str:
        return f"{self.attribute!r}, {list(self.weight.shape)}"

    def forward(self, ids: Tensor, device: torch.device) -> Tensor:
        """Return each sample's row on `device`, and zeros for −1."""
        weight, learners = self.weight, ids
        if self.trainable_ids is not None:
            learners = torch.where(torch.isin(ids, send(self.trainable_ids, ids.device)), ids, -1)
        trains = weight.requires_grad and torch.is_grad_enabled()
        if is_traced():
            anchor = self.anchor if trains and self.by_row else None
            return _gather_op(weight, ids, learners, anchor, self.key if trains else -1, device)
        if trains:
            return _Gather.apply(weight, ids, learners, self if self.start(weight, device) else None, device)
        return _gather(weight, ids, device)

    def start(self, weight: nn.Parameter, device: torch.device) -> bool:
        """Get ready for a backward pass, and return whether it is to keep rows."""
        vars(self)["computes_on"] = device
        if compat.is_sharded(self):
            if self.by_row:
                raise RuntimeError(SHARDED)
            return False
        if weight.is_cpu and device.type != "cpu" and _wait_for_loss_scale not in compat.hooks_of(weight):
            weight.register_post_accumulate_grad_hook(_wait_for_loss_scale)
        if self.by_row:
            keep_rows(weight)  # Loading may have assigned another.
        return self.exchange.start(weight) and self.by_row

    @torch.no_grad()
    def grow(self, count: int) -> None:
        self.weight.grad = None
        self.leave_row_mode()
        guard.watch(self.weight, partial(_refuse_retired, self.key, id(self.weight)))
        weight = torch.cat([self.weight, self.weight.new_zeros(count, self.weight.shape[1])])
        if self.initial is not None:
            weight[len(self.weight) :] = self.initial.to(weight)
        self.weight = nn.Parameter(weight, self.weight.requires_grad)

    # Row mode

    def enter_row_mode(self, owner: Optimizer) -> None:
        keep_rows(self.weight)
        self.by_row = True
        self._owners.append(guard.watch(owner, partial(_refuse_others, self.key), partial(_release, self.key)))

    def leave_row_mode(self) -> None:
        for end in self._owners:
            end()

    def owners(self) -> list[Optimizer]:
        return [alive[0] for end in self._owners if (alive := end.peek())]

    def mesh(self) -> Any:
        """Return that of the sharded parameters beside which the table trains, or None."""
        groups = [group for owner in self.owners() for group in owner.param_groups] if dist.is_initialized() else []
        return next((p.device_mesh for group in groups for p in group["params"] if isinstance(p, DTensor)), None)

    # An optimiser's state follows its rows

    def note_reordered(self, source: Tensor | Sequence[int]) -> None:
        """Say that row i was just loaded from a checkpoint's row `source[i]`, or from none if that is −1."""
        self._take_reordering()
        source = torch.as_tensor(source, device="cpu")
        if not torch.equal(source, torch.arange(len(source), device="cpu")):
            self._reordered = source, guard.watch(self, partial(_reorder_late, self.key, self.computes_on is None))

    def reorder(self, state: dict[str, Any]) -> None:
        """Do to an optimiser's state, which came with that checkpoint, what was done to the rows."""
        source = self._take_reordering()
        for name, value in state.items():
            if source is not None and isinstance(value, Tensor) and value.ndim:
                state[name] = value[source.to(value.device)]
                state[name][source < 0] = 0

    def _take_reordering(self) -> Tensor | None:
        if self._reordered is None:
            return None
        (source, end), self._reordered = self._reordered, None
        end()
        return source


class Tables(nn.Module):
    """All that grows with the number of ids: a table of fine factors and one of logit biases for each attribute."""

    def __init__(self, fine: list[IdTable], bias: list[IdTable]) -> None:
        super().__init__()
        self.fine: Any = nn.ModuleList(fine)
        self.bias: Any = nn.ModuleList(bias)

    def satisfy_ddp(self, device: torch.device) -> None:
        """DDP refuses a model in which only what it ignores trains. This parameter is empty, and gets no gradient."""
        self.for_ddp = nn.Parameter(torch.empty(0, dtype=torch.float32, device=device))

    def of(self, attribute: str | None = None) -> list[IdTable]:
        """Return one attribute's tables, or all."""
        return [table for table in (*self.fine, *self.bias) if attribute in (None, table.attribute)]


def _release(key: int) -> None:
    table = _tables.get(key)
    if table is not None:
        table._owners = [end for end in table._owners if end.alive]
        if not table._owners:
            table.by_row = False
            keep_dense(table.weight)


def _refuse_others(key: int, optimizer: Optimizer) -> None:
    """Another optimiser would take the touched rows for the whole gradient, and a fused one read past their end."""
    table = _tables.get(key)
    if table is None or optimizer in table.owners() or not guard.holds(optimizer, id(table.weight)):
        return
    if table.weight.requires_grad or table.weight.grad is not None:
        raise RuntimeError(
            f"{type(optimizer).__name__} cannot train tables that an optimiser from m2a.create_optimizer holds. "
            "Use that optimiser, or delete it first"
        )


def _refuse_retired(key: int, retired: int, optimizer: Optimizer) -> None:
    table = _tables.get(key)
    if table is None or not table.weight.requires_grad:
        return
    if guard.holds(optimizer, retired) and not guard.holds(optimizer, id(table.weight)):
        raise RuntimeError(
            f"add_ids replaced the table of {table.attribute!r} after this {type(optimizer).__name__} was made, so its "
            "rows would not train; call create_optimizer again, or make your own optimiser again"
        )


def _reorder_late(key: int, untrained: bool, optimizer: Optimizer) -> None:
    """If the table had not trained before it was loaded, an optimiser's state for it can only be the checkpoint's."""
    table = _tables.get(key)
    if table is None or not guard.holds(optimizer, id(table.weight)):
        return
    state = optimizer.state.get(table.weight, {})
    tensors = [value for value in state.values() if isinstance(value, Tensor) and value.ndim]
    by_id = all(type(value) is Tensor and value.shape[1:] == table.weight.shape[1:] for value in tensors)
    if untrained and (by_id or optimizer in table.owners()):
        table.reorder(state)
    elif table._take_reordering() is not None and tensors:
        warnings.warn(
            f"the rows of {table.attribute!r} were reordered to match ids by name, but {type(optimizer).__name__}'s "
            "state for them was not. If that state came with the checkpoint, resume with the ids in their old order",
            stacklevel=2,
        )


def _wait_for_loss_scale(weight: Tensor) -> None:
    if type(weight.grad) is Tensor and weight.grad.is_cpu:
        weight.grad = weight.grad.as_subclass(compat.WaitsForLossScale)


def _gather(weight: Tensor, ids: Tensor, device: torch.device) -> Tensor:
    if ids.is_cpu and len(ids) and ids.min() >= 0:
        return send(weight.index_select(0, send(ids, weight.device)), device)
    ids = send(ids, weight.device)
    return send(weight.index_select(0, ids.clamp(min=0)).masked_fill_((ids < 0)[:, None], 0), device)


class _Gather(torch.autograd.Function):
    """Given a table, the backward pass hands it the rows' gradients, under the ids in `learners`."""

    @staticmethod
    def forward(ctx: Any, weight: Tensor, ids: Tensor, learners: Tensor, table: Any, device: torch.device) -> Tensor:
        # Not save_for_backward: reentrant checkpointing runs this node for each layer, and the first would free it.
        ctx.learners, ctx.table, ctx.weight, ctx.whole = learners, table, weight, (weight.shape, weight.device)
        return _gather(weight, ids, device)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:  # type: ignore[override]
        if ctx.table is None or not compat.accumulates(ctx.weight):
            return dense_of(ctx.learners, grad, *ctx.whole), None, None, None, None
        ctx.table.exchange.add((ctx.learners.cpu(), grad.detach()))
        return None, None, None, None, None


@torch.library.custom_op("m2a_model::gather_rows", mutates_args=(), tags=(torch.Tag.cudagraph_unsafe,))
def _gather_op(
    weight: Tensor, ids: Tensor, learners: Tensor, anchor: Tensor | None, key: int, device: torch.device
) -> Tensor:
    """`_Gather` for a compiler. An anchor asks for rows, and the key is −1 if the table does not train."""
    table = _tables.get(key)
    if table is not None and table.weight.requires_grad and not table.start(table.weight, device) and table.by_row:
        raise RuntimeError(
            "DDP wraps a module around the M2A model, and so averages whole tables, which compiled row updates cannot "
            "give it. Wrap the M2A model itself, or use row_wise=False"
        )
    return _gather(weight, ids, device)


@_gather_op.register_fake
def _(weight: Tensor, ids: Tensor, learners: Tensor, anchor: Tensor | None, key: int, device: torch.device) -> Tensor:
    return weight.new_empty((ids.shape[0], weight.shape[1]), device=device)


@torch.library.custom_op("m2a_model::keep_rows", mutates_args=(), tags=(torch.Tag.cudagraph_unsafe,))
def _keep_op(grad: Tensor, learners: Tensor, key: int) -> Tensor:
    """Returns the anchor's gradient. The inputs are copied, because a compiled graph uses their memory again."""
    table = _tables[key]
    table.exchange.add((learners.to("cpu", copy=True), grad.clone()))
    return torch.zeros_like(table.anchor)


@_keep_op.register_fake
def _(grad: Tensor, learners: Tensor, key: int) -> Tensor:
    return torch.empty((), device="cpu")


# An operator too, because Inductor would add with atomics, in any order.
@torch.library.custom_op("m2a_model::spread_rows", mutates_args=())
def _spread_op(ids: Tensor, grad: Tensor, shape: list[int], device: torch.device) -> Tensor:
    return dense_of(ids, grad, torch.Size(shape), device)


@_spread_op.register_fake
def _(ids: Tensor, grad: Tensor, shape: list[int], device: torch.device) -> Tensor:
    return grad.new_empty(shape, device=device)


def _remember(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    weight, _, learners, anchor, key, _ = inputs
    ctx.learners, ctx.by_row, ctx.key, ctx.whole = learners, anchor is not None, key, (weight.shape, weight.device)


def _gather_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    if ctx.by_row:
        return None, None, None, _keep_op(grad, ctx.learners, ctx.key), None, None
    return _spread_op(ctx.learners, grad, *ctx.whole), None, None, None, None, None


_gather_op.register_autograd(_gather_backward, setup_context=_remember)
