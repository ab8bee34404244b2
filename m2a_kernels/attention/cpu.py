"""The C++ kernel in csrc/cpu/attention.h, with the two passes of reference.py.

It takes any head size and strides. Scores and sums are fp32, but with `avx512_bf16` and `amx` the weights and their
gradients are rounded to bf16 before they are multiplied. Results repeat bit for bit with the same number of threads,
and a NaN or an infinity never leaves its segment.
"""

import struct

import torch
from torch import Tensor

from m2a_kernels.attention.settings import Settings, check_segments
from m2a_kernels.backends import cpu
from m2a_kernels.dropout import drop_threshold

_pack = struct.Struct("11q2d26q").pack  # `AttentionParams` in params.h


def forward(
    q: Tensor, k: Tensor, v: Tensor, cu_seqlens: Tensor, seed: Tensor | None, settings: Settings
) -> tuple[Tensor, Tensor]:
    y, log_sums = q.new_empty(q.shape), q.new_empty(q.shape[:2], dtype=torch.float32)
    _run([q, k, v, y], log_sums, cu_seqlens, seed, settings)
    return y, log_sums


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
    grads = q.new_empty(q.shape), k.new_empty(k.shape), v.new_empty(v.shape)
    _run([q, k, v, y, dy, *grads], log_sums, cu_seqlens, seed, settings)
    return grads


def _run(tensors: list[Tensor], log_sums: Tensor, cu_seqlens: Tensor, seed: Tensor | None, settings: Settings) -> None:
    (tokens, heads, size), (longest, scale, causal, window, dropout) = tensors[0].shape, settings
    log_sums, cu_seqlens = log_sums.contiguous(), cu_seqlens.contiguous()
    tensors = [_readable(tensor) for tensor in tensors]
    places = [number for tensor in tensors for number in (tensor.data_ptr(), *tensor.stride()[:2])]
    params = _pack(
        *(cpu.DTYPES.index(tensors[0].dtype), tokens, heads, tensors[1].shape[1], size, cu_seqlens.shape[0] - 1),
        *(longest, causal, window, 0 if seed is None else seed.item(), drop_threshold(dropout), scale, dropout),
        *(cu_seqlens.data_ptr(), log_sums.data_ptr(), *places, *[0] * (24 - len(places))),
    )
    try:
        cpu.attend(params, backward=len(tensors) > 4)
    except RuntimeError:  # The kernel checks the boundaries; this says what is wrong with them.
        check_segments(cu_seqlens, tokens, longest)
        raise


def _readable(tensor: Tensor) -> Tensor:
    return tensor.resolve_neg() if tensor.stride(2) == 1 else tensor.resolve_neg().contiguous()
