"""The public functions."""

from collections.abc import Sequence

from torch import Tensor

from m2a_kernels.call import Call
from m2a_kernels.entry import project
from m2a_kernels.terms import Kron, LoRA, Projection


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

    x is float32, bfloat16 or float16, and autocast works as it does for `nn.Linear`. Each gradient has its parameter's
    dtype. A table's is dense here; it is the model wrapper that updates only the rows that a batch touched.

    Args:
        x: [batch, seq, d_in], [batch, d_in], or [tokens, d_in] with `cu_seqlens`
        weight: [d_out, d_in], frozen or trainable. A transposed or sliced one is not copied.
        bias: [d_out]
        lora, kron: any number of terms. Their factors have x's dtype or float32. A LoRA with `ids` takes each sample's
            A, its B, or both from a table.
        cu_seqlens: [segments + 1], where each sample of a packed batch starts, and last the number of tokens. A
            segment may be empty. Ids and gates are then [segments].
        backend: "auto", "reference", "cpu", "triton" or "cuda". One asked for by name raises if it cannot run.
        schedule: "inside" folds the adapters into the projection's own product, and "beside" adds them to the
            library's. The `triton` and `cpu` backends have both, and "auto" lets them choose.
    """
    if weight is None:
        raise TypeError("weight is None; expected a tensor. m2a_adapters computes the adapter terms alone")
    return project(Call(x, [Projection(weight, bias, lora, kron)], cu_seqlens), backend, schedule, numbered=False)[0]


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
    return project(Call(x, [Projection(None, None, lora, kron, base)], cu_seqlens), backend, numbered=False)[0]


def m2a_projections(
    x: Tensor,
    projections: Sequence[Projection],
    *,
    cu_seqlens: Tensor | None = None,
    backend: str = "auto",
    schedule: str = "auto",
) -> list[Tensor]:
    """Return `m2a_linear` or `m2a_adapters` for several projections of one input, such as query, key and value."""
    return project(Call(x, projections, cu_seqlens), backend, schedule)
