"""The specification: the formula in plain, factored PyTorch, differentiated by autograd. It runs on any device.

On packed input it copies a table's row for each token. For a LoRA with ids that is r times the memory of x and y, so
give it padded input.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from m2a_kernels.call import Call
from m2a_kernels.dropout import keep_mask
from m2a_kernels.ranges import checked_ids, sample_of_token
from m2a_kernels.terms import Kron, LoRA, output_width, tables_of


def project(call: Call) -> list[Tensor]:
    """Return each projection's output, with x's leading sizes."""
    lead = call.x.shape[:-1]
    if call.cu_seqlens is None:
        x = call.x if call.x.ndim == 3 else call.x[:, None]
        sample = torch.arange(lead[0], device=x.device)
    else:  # Each token of a packed batch becomes a sample of its own.
        x = call.x[:, None]
        sample = sample_of_token(call.cu_seqlens, lead[0])

    ys = []
    drawn = 0
    for projection in call.projections:
        if projection.weight is not None:
            y = F.linear(call.x, projection.weight, projection.bias)
        elif projection.base is not None:
            y = projection.base.clone()
        else:
            y = x.new_zeros(*lead, output_width(projection))
        for index, lora in enumerate(projection.lora):
            ids = None
            if lora.ids is not None:
                ids = checked_ids(lora.ids, getattr(lora, tables_of(lora)[0]).shape[0], f"lora[{index}]")
            y = y + _lora(x, lora, ids, sample, None if call.seeds is None else call.seeds[drawn]).reshape_as(y)
            drawn += 1
        for index, kron in enumerate(projection.kron):
            y = y + _kron(x, kron, checked_ids(kron.ids, kron.d.shape[0], f"kron[{index}]"), sample).reshape_as(y)
        ys.append(y)
    return ys


def _lora(x: Tensor, term: LoRA, ids: Tensor | None, sample: Tensor, seed: Tensor | None) -> Tensor:
    """Return scale · gate · dropout(x) Aᵀ Bᵀ for x of [batch, seq, d_in]."""
    if seed is not None and term.dropout > 0:
        keep = keep_mask(seed, x.shape[0] * x.shape[1], x.shape[2], term.dropout)
        x = torch.where(keep.view_as(x), x, 0)
    if ids is not None and term.gate is not None:
        ids = torch.where(term.gate != 0, ids, -1)  # A closed gate reads no row, as in the kernels.
    hidden = _product(x, term.a, ids, sample) * (term.scale / (1 - term.dropout))
    if ids is not None:
        hidden = torch.where(ids[sample, None, None] >= 0, hidden, 0)
    if term.gate is not None:
        gate = term.gate[sample, None, None]
        hidden = torch.where(gate != 0, hidden * gate, 0).to(x.dtype)
    return _product(hidden, term.b, ids, sample)


def _product(x: Tensor, factor: Tensor, ids: Tensor | None, sample: Tensor) -> Tensor:
    """Return x Fᵀ, where F is a shared factor, or each sample's row of a table."""
    if ids is None or factor.ndim == 2:
        return F.linear(x, factor.to(x.dtype))
    return x @ _gathered(factor, ids, sample).to(x.dtype).mT


def _gathered(table: Tensor, ids: Tensor, sample: Tensor) -> Tensor:
    """Return table[ids[sample]], with zeros for id −1."""
    # An embedding sums the gradients of repeated rows in a fixed order; plain indexing does not.
    rows = torch.where(ids[:, None] >= 0, F.embedding(ids.clamp(min=0), table.flatten(1)), 0)
    rows = rows.to(torch.promote_types(rows.dtype, torch.float32))  # so that a sample's tokens are summed in fp32
    return F.embedding(sample, rows).unflatten(1, table.shape[1:])


def _kron(x: Tensor, term: Kron, ids: Tensor, sample: Tensor) -> Tensor:
    """Return scale · x kron(c, d[ids]): each token is read as a p×q matrix X, and its result is Cᵀ X D."""
    batch, seq, _ = x.shape
    (p, m), q = term.c.shape, term.d.shape[1]
    d = _gathered(term.d, ids, sample).to(x.dtype)
    t = term.c.to(x.dtype).T @ x.view(batch, seq, p, q)
    return (t.reshape(batch, seq * m, q) @ d) * term.scale
