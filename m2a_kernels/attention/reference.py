"""Attention in plain PyTorch, a segment at a time: the specification, and the way where there is no kernel.

For one head, with M the dropout mask divided by 1 − dropout, and S = −∞ where a query does not see a key:

    S = scale · q kᵀ        L = log Σⱼ exp S        P = exp(S − L)        y = (P ⊙ M) v

The backward pass gets P from the saved L. The mean of dy vᵀ ⊙ M under P is y · dy, so

    dv = (P ⊙ M)ᵀ dy        dS = P ⊙ (dy vᵀ ⊙ M − y · dy)        dq = scale · dS k        dk = scale · dSᵀ q

In the mask of dropout.py a row is token · heads + head, and a column is the key's place in its segment.
"""

from collections.abc import Iterator
from itertools import pairwise

import torch
from torch import Tensor, einsum

from m2a_kernels.attention.settings import Settings, check_segments
from m2a_kernels.dropout import keep_mask


def forward(
    q: Tensor, k: Tensor, v: Tensor, cu_seqlens: Tensor, seed: Tensor | None, settings: Settings
) -> tuple[Tensor, Tensor]:
    """Return y, and L as [tokens, heads]. Autograd can differentiate this too."""
    dtype, (q, k, v) = q.dtype, _widen(q, k, v)
    ys, log_sums = [], []
    with torch.autocast(q.device.type, enabled=False):
        for tokens, scores, mask in _segments(q, k, cu_seqlens, seed, settings):
            ys.append(einsum("ihgj,jhd->ihgd", scores.softmax(-1) * mask, v[tokens]))
            log_sums.append(scores.logsumexp(-1))
    return torch.cat(ys).flatten(1, 2).to(dtype).contiguous(), torch.cat(log_sums).flatten(1).contiguous()


def backward(
    dy: Tensor,
    y: Tensor,
    log_sums: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens: Tensor,
    seed: Tensor | None,
    settings: Settings,
) -> tuple[Tensor, Tensor, Tensor]:
    dq, dk, dv = q.new_empty(q.shape), k.new_empty(k.shape), v.new_empty(v.shape)
    dy, y, q, k, v = _widen(dy, y, q, k, v)
    dy, y, log_sums, queries = (_grouped(each, k) for each in (dy, y, log_sums, q))
    with torch.autocast(q.device.type, enabled=False):
        for tokens, scores, mask in _segments(q, k, cu_seqlens, seed, settings):
            weights = (scores - log_sums[tokens, ..., None]).exp()
            mean = (y[tokens] * dy[tokens]).sum(-1, keepdim=True)
            slopes = settings.scale * weights * (einsum("ihgd,jhd->ihgj", dy[tokens], v[tokens]) * mask - mean)
            dq[tokens] = einsum("ihgj,jhd->ihgd", slopes, k[tokens]).flatten(1, 2)
            dk[tokens] = einsum("ihgj,ihgd->jhd", slopes, queries[tokens])
            dv[tokens] = einsum("ihgj,ihgd->jhd", weights * mask, dy[tokens])
    return dq, dk, dv


def _segments(
    q: Tensor, k: Tensor, cu_seqlens: Tensor, seed: Tensor | None, settings: Settings
) -> Iterator[tuple[slice, Tensor, Tensor | float]]:
    """Yield each segment's tokens, and its S and M as [queries, key_heads, group, keys]."""
    check_segments(cu_seqlens, len(q), settings.longest)
    heads = q.shape[1]
    for start, end in pairwise([0, *cu_seqlens.tolist()]):  # The first is empty, so that there always is one.
        place = torch.arange(end - start, device=q.device)
        behind = place[:, None, None, None] - place
        unseen = (behind.abs() >= (settings.window or end)) | ((behind < 0) & settings.causal)
        scores = settings.scale * einsum("ihgd,jhd->ihgj", _grouped(q[start:end], k), k[start:end])
        mask: Tensor | float = 1.0
        if seed is not None:
            keep = keep_mask(seed, len(place) * heads, len(place), settings.dropout, start * heads)
            mask = keep.view(scores.shape).to(scores.dtype) / (1 - settings.dropout)
        yield slice(start, end), scores.masked_fill(unseen, -torch.inf), mask


def _grouped(tensor: Tensor, k: Tensor) -> Tensor:
    return tensor.unflatten(1, (k.shape[1], tensor.shape[1] // k.shape[1]))


def _widen(*tensors: Tensor) -> list[Tensor]:
    return [tensor.to(torch.promote_types(tensor.dtype, torch.float32)) for tensor in tensors]
