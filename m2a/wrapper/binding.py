"""Turn a call's checked ids into what its layers need: gathered rows, and a gate for the general module."""

import warnings
from collections.abc import Mapping, Sequence

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

from m2a.rows.compat import is_sharded
from m2a.rows.gradients import send
from m2a.rows.tables import IdTable, Tables
from m2a.wrapper.compat import children_of, parameters_of
from m2a.wrapper.config import M2AConfig, active_attributes
from m2a.wrapper.layers import Adapter
from m2a.wrapper.row_layout import logit_terms
from m2a.wrapper.scope import Binding

_UNMATCHED = 8  # training samples, after which an attribute whose ids were all unknown is reported


class Binder:
    """Holds what is the same for every call. `adapters` are the fine ones, in the order of a row."""

    def __init__(self, config: M2AConfig, adapters: list[Adapter], removed: Mapping[str, set[int]]) -> None:
        self.counts, self.adapters, self.projected = config.counts, adapters, config.storage == "projected"
        self.shapes = [shape for adapter in adapters for shape in adapter.shapes]
        self.sizes = [rows * columns for rows, columns in self.shapes]
        # Contiguous factors are quicker to check in each layer, and for Kronecker terms that takes a small copy.
        self.stacked = config.fine_kind == "kron" and len(set(self.shapes)) == 1
        self.multi_valued, self.logit_factors = set(config.multi_valued), config.logit_factors
        self.columns = {name: list(self.counts).index(name) for name in active_attributes(config)}
        self.removed = {name: torch.tensor(sorted(numbers)) for name, numbers in removed.items() if numbers}
        self.unmatched = dict.fromkeys(self.columns, 0)

    def resolve(self, ids: Tensor, unknown: str, hide_rate: float = 0.0) -> Tensor:
        """Return the ids whose rows will serve: [active attributes, samples], and then slots if `ids` has them."""
        if hide_rate > 0:  # A list is hidden whole, or the general module would learn only from short ones.
            ids = ids.masked_fill(torch.rand((*ids.shape[:2], 1)[: ids.ndim], device=ids.device) < hide_rate, -1)
        columns = [self._column(name, ids[:, column], unknown) for name, column in self.columns.items()]
        return torch.stack(columns) if columns else ids.transpose(0, 1)[:0]

    def bind(
        self, tables: Tables, ids: Tensor, device: torch.device, unknown: str, *, recomputed: bool = False
    ) -> tuple[Binding | None, Tensor | None]:
        """Return the binding, if there are fine modules, and the bias for the logits, if there is one.

        Args:
            ids: from `resolve`
            recomputed: some blocks may be checkpointed
        """
        columns, samples = list(ids.unbind()), ids.shape[1]
        if ids.ndim == 3:
            named = zip(self.columns, columns, strict=True)
            columns, ids = [own if name in self.multi_valued else own[:, 0] for name, own in named], ids.amax(2)
        biases = [self._rows(*own, device, unknown) for own in zip(tables.bias, columns, strict=False)]
        bias = logit_terms(biases, self.logit_factors) if biases else None
        if not self.adapters:
            return None, bias

        # Ids on the CPU can be read for free, so modules that no sample uses can be skipped.
        readable = ids.is_cpu and not torch.compiler.is_compiling()
        missing = torch.zeros_like(ids, dtype=torch.bool) if unknown == "mean" else ids < 0
        gate = None
        if unknown != "mean" and not (readable and _may_skip_general(tables) and not missing.any()):
            gate = send(missing.sum(0, dtype=torch.float32), device)

        binding = Binding(samples, [], [], gate, device=device)
        if not (readable and not torch.is_grad_enabled() and missing.numel() and missing.all()):
            binding.ids = list(send(torch.arange(samples, device=ids.device).masked_fill(missing, -1), device).unbind())
            for index, (table, column) in enumerate(zip(tables.fine, columns, strict=True)):
                binding.rows.append(self._factors(self._rows(table, column, device, unknown), index, recomputed))
        return binding, bias

    def watch(self, tables: Tables, ids: Tensor) -> None:
        """Warn of training in which no id matches. Once one has, nothing is read any more."""
        for name in list(self.unmatched):
            if not any(table.weight.requires_grad for table in tables.of(name)):
                continue
            self.unmatched[name] += len(ids)
            if (ids[:, self.columns[name]] >= 0).any():
                del self.unmatched[name]
            elif (samples := self.unmatched[name]) >= _UNMATCHED:
                del self.unmatched[name]
                warnings.warn(
                    f"none of the first {samples} training samples has a known id for {name!r}, so its adapters are "
                    "not learning. Check that the data's names are those in M2AConfig",
                    stacklevel=2,
                )

    def _factors(self, rows: Tensor, attribute: int, recomputed: bool) -> Tensor | Sequence[Tensor]:
        """One product and one split serve all layers, so the backward pass has one concatenation."""
        samples = rows.shape[0]
        if self.projected:
            # Reentrant checkpointing would run the product's backward pass once for each block.
            maps = None if recomputed or torch.compiler.is_compiling() else self._maps(attribute, rows.device)
            if maps is None:
                return rows
            with torch.autocast(rows.device.type, enabled=False):
                rows = F.linear(rows.to(maps[0].dtype), torch.cat(maps))
        if self.stacked:
            return rows.view(samples, len(self.shapes), *self.shapes[0]).transpose(0, 1).contiguous().unbind()
        parts = rows.split(self.sizes, dim=1)
        return [part.view(samples, *shape) for part, shape in zip(parts, self.shapes, strict=True)]

    def _maps(self, attribute: int, device: torch.device) -> list[Tensor] | None:
        """Return each adapter's map from a row to its D, or None if some can be used only where their layer runs."""
        lists = [children_of(adapter)["fine_map"] for adapter in self.adapters]
        maps = [parameters_of(own).get(str(attribute)) for own in lists]
        whole = all(type(each) is nn.Parameter and each.device == device and each.numel() for each in maps)
        return maps if whole and device.type != "meta" and not any(map(is_sharded, lists)) else None  # type: ignore[return-value]

    def _column(self, attribute: str, ids: Tensor, unknown: str) -> Tensor:
        removed = self.removed[attribute].to(ids.device) if attribute in self.removed else None
        if removed is not None:
            ids = ids.masked_fill(torch.isin(ids, removed), -1)
        if unknown == "random" and self._live(attribute):
            drawn = torch.randint(self._live(attribute), (len(ids), 1)[: ids.ndim], device=ids.device)
            if removed is not None:
                # The k-th live id is k plus the number of removed ids before it.
                live_before = removed - torch.arange(len(removed), device=ids.device)
                drawn = drawn + torch.searchsorted(live_before, drawn, right=True)
            ids = torch.where(ids < 0 if ids.ndim == 1 else (ids < 0).all(1, keepdim=True), drawn, ids)
        return ids

    def _live(self, attribute: str) -> int:
        return self.counts[attribute] - (len(self.removed[attribute]) if attribute in self.removed else 0)

    def _rows(self, table: IdTable, ids: Tensor, device: torch.device, unknown: str) -> Tensor:
        """A Kronecker module is linear in its row, so the mean of rows gives the mean of their modules."""
        if ids.ndim == 1:
            rows = table(ids, device)
        else:
            known = send((ids >= 0).sum(1, keepdim=True).clamp(min=1), device)
            rows, ids = table(ids.flatten(), device).unflatten(0, ids.shape).sum(1) / known, ids.amax(1)
        if unknown == "mean":  # Removed rows are zero.
            mean = table.weight.detach().sum(0) / max(1, self._live(table.attribute))
            rows = torch.where(send(ids < 0, device)[:, None], send(mean, device), rows)
        return rows


def _may_skip_general(tables: Tables) -> bool:
    """A skipped module gets no gradient instead of zeros. Our optimiser allows for that; DDP would wait for it."""
    if not torch.is_grad_enabled():
        return True
    by_row = any(table.by_row and table.weight.requires_grad for table in tables.fine)
    return by_row and not (dist.is_available() and dist.is_initialized())
