"""What M2A's kernels are measured against, in plain PyTorch. All take a padded x, [batch, seq, d_in], and known ids."""

from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from m2a_kernels import Kron, LoRA


def plain_lora(x: Tensor, weight: Tensor | None, bias: Tensor | None, lora: Sequence[LoRA]) -> Tensor:
    """The layer with LoRA terms and no ids. The scale is applied where it is cheapest, to the rank-sized product."""
    parts = [] if weight is None else [F.linear(x, weight, bias)]
    for term in lora:
        hidden = F.linear(F.dropout(x, term.dropout) if term.dropout else x, term.a)
        parts.append(F.linear(hidden * term.scale, term.b))
    return sum(parts[1:], parts[0])


def stacked_kron(x: Tensor, kron: Sequence[Kron]) -> Tensor:
    """Kronecker terms of one shape, stacked along q so that all take one pair of batched products."""
    c, d = _stack(kron)
    t = torch.bmm(c.T.expand(x.shape[0] * x.shape[1], -1, -1), x.reshape(x.shape[0] * x.shape[1], len(c), -1))
    return torch.bmm(t.view(len(x), -1, d.shape[1]), d).view(*x.shape[:2], -1)


def folded_kron(x: Tensor, kron: Sequence[Kron]) -> Tensor:
    """The same with the first product as one large one, which costs two transposed copies. Some machines prefer it."""
    c, d = _stack(kron)
    t = (x.unflatten(2, (len(c), -1)).mT @ c).mT
    return torch.bmm(t.reshape(len(x), -1, d.shape[1]), d).view(*x.shape[:2], -1)


def thin_kron(x: Tensor, kron: Sequence[Kron]) -> Tensor:
    """For narrow factors: the first product is a LoRA's, with kron(C, I) written out."""
    c, d = _stack(kron)
    t = F.linear(x, torch.kron(c.T.contiguous(), torch.eye(kron[0].d.shape[1], dtype=x.dtype, device=x.device)))
    return torch.bmm(t.view(len(x), -1, d.shape[1]), d).view(*x.shape[:2], -1)


def gathered_lora(x: Tensor, weight: Tensor, bias: Tensor | None, term: LoRA) -> Tensor:
    """A LoRA for each id, by batched products with each sample's factors."""
    a, b = _gather(term)
    return F.linear(x, weight, bias) + torch.bmm(torch.bmm(x, a.mT) * term.scale, b.mT)


def grouped_lora(x: Tensor, weight: Tensor, bias: Tensor | None, term: LoRA, ends: Tensor) -> Tensor:
    """The same by PyTorch's grouped GEMM. `ends` has the token at which each sample ends."""
    a, b = _gather(term)
    hidden = F.grouped_mm(x.flatten(0, 1), a.mT, offs=ends) * term.scale
    return F.linear(x, weight, bias) + F.grouped_mm(hidden, b.mT, offs=ends).unflatten(0, x.shape[:2])


def lora_in_turn(x: Tensor, weight: Tensor, bias: Tensor | None, term: LoRA) -> Tensor:
    """A pass for each sample, as PEFT must train them, but without the cost of switching its adapters."""
    passes = zip(x, *_gather(term), strict=True)
    return torch.stack([plain_lora(own, weight, bias, [LoRA(a, b, term.scale)]) for own, a, b in passes])


def best_pytorch(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    lora: Sequence[LoRA],
    kron: Sequence[Kron],
    form: Callable[[Tensor, Sequence[Kron]], Tensor] = stacked_kron,
) -> Tensor:
    """The factored form: the honest rival, timed both eager and compiled."""
    if weight is None and not lora:
        return form(x, kron)
    return plain_lora(x, weight, bias, lora) + form(x, kron)


def dense_kron(x: Tensor, kron: Sequence[Kron]) -> Tensor:
    """A full d_in × d_out matrix for each sample, as M2A is run without these kernels."""
    deltas = [term.c[None, :, None, :, None] * (term.d[term.ids] * term.scale)[:, None, :, None, :] for term in kron]
    return torch.bmm(x, sum(deltas[1:], deltas[0]).reshape(len(x), x.shape[2], -1))


def _gather(term: LoRA) -> tuple[Tensor, Tensor]:
    assert term.ids is not None
    return term.a.index_select(0, term.ids), term.b.index_select(0, term.ids)


def _stack(kron: Sequence[Kron]) -> tuple[Tensor, Tensor]:
    """Return c as [p, m·K], and the samples' rows as [batch, K·q, n]."""
    c = torch.stack([term.c for term in kron], dim=2).flatten(1)
    return c, torch.cat([term.d[term.ids] * term.scale for term in kron], dim=1)
