"""What M2A's kernels are measured against, in plain PyTorch. All take a padded x, [batch, seq, d_in]."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from m2a_kernels import Kron, LoRA


def plain_lora(x: Tensor, weight: Tensor, bias: Tensor | None, lora: Sequence[LoRA]) -> Tensor:
    """The layer with LoRA terms and no ids. The scale is applied where it is cheapest, to the rank-sized product."""
    y = F.linear(x, weight, bias)
    for term in lora:
        hidden = F.linear(F.dropout(x, term.dropout) if term.dropout else x, term.a)
        y = y + F.linear(hidden * term.scale, term.b)
    return y


def stacked_kron(x: Tensor, kron: Sequence[Kron]) -> Tensor:
    """Kronecker terms of one shape, stacked along q so that all take one pair of products. Ids must be known."""
    batch, seq, _ = x.shape
    (p, m), (_, q, n) = kron[0].c.shape, kron[0].d.shape
    c = torch.stack([term.c for term in kron], dim=2).view(p, m * len(kron))
    d = torch.cat([term.d[term.ids] * term.scale for term in kron], dim=1)
    t = torch.bmm(c.T.expand(batch * seq, -1, -1), x.reshape(batch * seq, p, q))
    return torch.bmm(t.view(batch, seq * m, len(kron) * q), d).view(batch, seq, m * n)


def best_pytorch(x: Tensor, weight: Tensor, bias: Tensor | None, lora: Sequence[LoRA], kron: Sequence[Kron]) -> Tensor:
    """The factored form: the honest rival, timed both eager and compiled."""
    return plain_lora(x, weight, bias, lora) + stacked_kron(x, kron)


def dense(x: Tensor, weight: Tensor, bias: Tensor | None, lora: Sequence[LoRA], kron: Sequence[Kron]) -> Tensor:
    """A full d_in × d_out matrix for each sample, as M2A is run without these kernels."""
    y = plain_lora(x, weight, bias, lora)
    deltas = [torch.einsum("pm,bqn->bpqmn", term.c, term.d[term.ids] * term.scale) for term in kron]
    return y + torch.bmm(x, sum(deltas[1:], deltas[0]).reshape(len(x), x.shape[2], y.shape[2]))
