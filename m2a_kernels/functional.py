"""The public functions."""

from collections.abc import Sequence

import torch
from torch import Tensor

from m2a_kernels import dispatch, ops
from m2a_kernels.backends import reference
from m2a_kernels.call import Call
from m2a_kernels.terms import Kron, LoRA, Projection
from m2a_kernels.validation import make_call


def m2a_linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    lora: Sequence[LoRA] = (),
    kron: Sequence[Kron] = (),
    cu_seqlens: Tensor | None = None,
    backend: str = "auto",
    schedule: str = "auto",
) -> Tensor:
    """Apply a linear layer with shared LoRA terms and each sample's own Kronecker terms.

        y[i] = x[i] Wᵀ + bias + Σ scale·gate[i]·dropout(x[i]) Aᵀ Bᵀ + Σ scale·x[i] kron(c, d[ids[i]])

    Args:
        x: [batch, seq, d_in], [batch, d_in], or [tokens, d_in] with `cu_seqlens`
        weight: [d_out, d_in]
        bias: [d_out]
        lora, kron: any number of terms. Their factors have x's dtype or float32.
        cu_seqlens: [segments + 1], where each sample of a packed batch starts, and last the number of tokens
        backend: "auto", "reference", "cpu", "triton" or "cuda". One asked for by name raises if it cannot run.
        schedule: "inside" folds the adapters into the projection's own product, and "beside" adds them to the
            library's. The `triton` and `cpu` backends have both, and "auto" lets them choose.
    """
    if weight is None:
        raise TypeError("weight is None; expected a tensor. m2a_adapters computes the adapter terms alone")
    call = make_call(x, [Projection(weight, bias, lora, kron)], cu_seqlens, schedule, numbered=False)
    return _run(x, call, backend)[0]


def m2a_adapters(
    x: Tensor,
    *,
    lora: Sequence[LoRA] = (),
    kron: Sequence[Kron] = (),
    base: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    backend: str = "auto",
) -> Tensor:
    """Return the adapter terms of `m2a_linear` alone, or added to `base`, the output of another layer on x."""
    call = make_call(x, [Projection(None, None, lora, kron, base)], cu_seqlens, "auto", numbered=False)
    return _run(x, call, backend)[0]


def m2a_projections(
    x: Tensor,
    projections: Sequence[Projection],
    *,
    cu_seqlens: Tensor | None = None,
    backend: str = "auto",
    schedule: str = "auto",
) -> list[Tensor]:
    """Return `m2a_linear` or `m2a_adapters` for several projections of one input, such as query, key and value."""
    return _run(x, make_call(x, projections, cu_seqlens, schedule, numbered=True), backend)


def _run(x: Tensor, call: Call, backend: str) -> list[Tensor]:
    chosen = dispatch.choose(call, backend)
    if chosen != "reference":
        ys = ops.project(call, chosen)
    else:
        if not torch.compiler.is_compiling():
            dispatch.note(chosen)
        ys = reference.project(call)
    return [y.view(*x.shape[:-1], y.shape[1]) for y in ys]
