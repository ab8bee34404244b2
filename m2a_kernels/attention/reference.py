"""Attention in plain PyTorch, a segment at a time: the specification."""

from itertools import pairwise

import torch
from torch import Tensor

from m2a_kernels.dropout import keep_mask


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens: Tensor,
    seed: Tensor | None,
    scale: float,
    causal: bool,
    window: int,
    dropout: float,
) -> Tensor:
    heads, group, wide = q.shape[1], q.shape[1] // k.shape[1], torch.promote_types(q.dtype, torch.float32)
    outputs = []
    for start, end in pairwise(cu_seqlens.tolist()):
        keys, values = (each[start:end].to(wide).repeat_interleave(group, 1) for each in (k, v))
        place = torch.arange(end - start, device=q.device)
        behind = place[:, None] - place
        seen = (behind >= 0 if causal else behind == behind) & (behind.abs() < (window or end))
        scores = scale * torch.einsum("ihd,jhd->ihj", q[start:end].to(wide), keys)
        weights = scores.masked_fill(~seen[:, None], -torch.inf).softmax(-1)
        if seed is not None:
            keep = keep_mask(seed, end * heads, end - start, dropout)[start * heads :]
            weights = weights * keep.view_as(weights) / (1 - dropout)
        outputs.append(torch.einsum("ihj,jhd->ihd", weights, values))
    return torch.cat(outputs).to(q.dtype).contiguous()
