"""Turn a call's checked ids into what its layers need: gathered rows, and a gate for the general module."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from m2a.config import M2AConfig, active_attributes
from m2a.layers import Binding
from m2a.row_gradients import is_distributed
from m2a.tables import IdTable, Tables


class Binder:
    """Holds what is the same for every call."""

    def __init__(self, config: M2AConfig, widths: list[int], removed: Mapping[str, set[int]]) -> None:
        self.counts = config.counts
        self.widths = widths
        self.columns = {name: list(self.counts).index(name) for name in active_attributes(config)}
        self.removed = {name: torch.tensor(sorted(numbers)) for name, numbers in removed.items() if numbers}

    def bind(
        self,
        tables: Tables,
        ids: Tensor,
        device: torch.device,
        unknown: str,
        hide_rate: float,
        cu_seqlens: Tensor | None,
    ) -> tuple[Binding | None, Tensor | None]:
        """Return the binding, if there are fine modules, and the bias for the logits, if there is one."""
        if hide_rate > 0:
            ids = ids.masked_fill(torch.rand(ids.shape, device=ids.device) < hide_rate, -1)
        columns = {name: self._column(name, ids[:, column], unknown) for name, column in self.columns.items()}

        bias = None
        for table in tables.bias:
            rows = self._rows(table, columns[table.attribute], device, unknown)
            bias = rows if bias is None else bias + rows
        if not len(tables.fine):
            return None, bias

        # Ids on the CPU can be read for free, so modules that no sample uses can be skipped.
        readable = ids.device.type == "cpu" and not torch.compiler.is_compiling()
        missing = torch.stack(list(columns.values())) < 0
        if unknown == "mean":
            missing = torch.zeros_like(missing)
        gate: Tensor | None = missing.sum(0, dtype=torch.float32).to(device)
        if unknown == "mean" or (readable and _may_skip_general(tables) and not missing.any()):
            gate = None

        parts: list[Sequence[Tensor]] = []
        places: list[Tensor] = []
        if not (readable and not torch.is_grad_enabled() and missing.numel() and missing.all()):
            places = list(torch.arange(ids.shape[0], device=ids.device).masked_fill(missing, -1).to(device).unbind())
            for table in tables.fine:
                # One split for all layers: its backward is one concatenation.
                parts.append(self._rows(table, columns[table.attribute], device, unknown).split(self.widths, dim=1))
        return Binding(ids.shape[0], parts, places, gate, cu_seqlens), bias

    def _column(self, attribute: str, ids: Tensor, unknown: str) -> Tensor:
        removed = self.removed[attribute].to(ids.device) if attribute in self.removed else None
        if removed is not None:
            ids = ids.masked_fill(torch.isin(ids, removed), -1)
        if unknown == "random" and self._live(attribute):
            drawn = torch.randint(self._live(attribute), ids.shape, device=ids.device)
            if removed is not None:
                # The k-th live id is k plus the number of removed ids before it.
                live_before = removed - torch.arange(len(removed), device=ids.device)
                drawn = drawn + torch.searchsorted(live_before, drawn, right=True)
            ids = torch.where(ids < 0, drawn, ids)
        return ids

    def _live(self, attribute: str) -> int:
        return self.counts[attribute] - (len(self.removed[attribute]) if attribute in self.removed else 0)

    def _rows(self, table: IdTable, ids: Tensor, device: torch.device, unknown: str) -> Tensor:
        rows = table(ids, device)
        if unknown == "mean":
            # A module is linear in its row, so the mean row gives the mean module. Removed rows are zero.
            mean = table.weight.detach().sum(0) / max(1, self._live(table.attribute))
            rows = torch.where((ids < 0).to(device)[:, None], mean.to(device), rows)
        return rows


def _may_skip_general(tables: Tables) -> bool:
    """A skipped module gets no gradient instead of zeros. Our optimiser allows for that; DDP would wait for it."""
    by_row = any(table.gauge is not None and table.weight.requires_grad for table in tables.fine)
    return not torch.is_grad_enabled() or (by_row and not is_distributed())
