"""The drop-in layer."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from m2a_kernels.compat import is_hooked
from m2a_kernels.factors import factor_shapes
from m2a_kernels.functional import m2a_adapters, m2a_linear
from m2a_kernels.terms import Kron, LoRA


class M2ALinear(nn.Module):
    """A linear layer with a shared LoRA and, for each attribute, a Kronecker adapter for each id.

    A new layer equals its base. The base's parameters are left as they are: freeze them to train the adapters alone.
    Those are `a`, `b`, `c[k]` and `d[k]`, in float32 unless the base is float64. An unknown id gets no fallback.

    Args:
        base: the layer to adapt. A plain `nn.Linear` is fused with the adapters. Any other layer that has
            `in_features` and `out_features` (quantised, hooked or subclassed) runs its own forward.
        num_ids: the number of ids of each attribute
        rank: LoRA's rank, or 0 for no LoRA
        dropout: on LoRA's input, in training mode
        shapes: (p, q, m, n) of the Kronecker factors; by default `factor_shapes(d_in, d_out)`
    """

    def __init__(
        self,
        base: nn.Linear,
        num_ids: int | Sequence[int] = (),
        *,
        rank: int = 16,
        lora_scale: float = 1.0,
        kron_scale: float = 1.0,
        dropout: float = 0.0,
        shapes: tuple[int, int, int, int] | None = None,
        backend: str = "auto",
    ) -> None:
        super().__init__()
        if not hasattr(base, "in_features") or not hasattr(base, "out_features"):
            raise TypeError(f"base is a {type(base).__name__}; expected a layer with in_features and out_features")
        self.in_features, self.out_features = base.in_features, base.out_features
        counts = [num_ids] if isinstance(num_ids, int) else list(num_ids)
        if any(count < 1 for count in counts):
            raise ValueError(f"num_ids is {num_ids}; expected at least one id for each attribute")
        if rank < 0:
            raise ValueError(f"rank is {rank}; expected 0 or more")
        if not 0 <= dropout < 1:
            raise ValueError(f"dropout is {dropout}; expected at least 0 and less than 1")
        p, q, m, n = shapes or factor_shapes(self.in_features, self.out_features)
        if (p * q, m * n) != (self.in_features, self.out_features):
            raise ValueError(f"shapes is {shapes}; expected p·q = {self.in_features} and m·n = {self.out_features}")

        weight = next(base.parameters(), torch.empty(0))
        dtype = torch.float64 if weight.dtype == torch.float64 else torch.float32

        def factor(*shape: int, fan_in: int = 0) -> nn.Parameter:
            values = torch.zeros(shape, dtype=dtype, device=weight.device)
            return nn.Parameter(values.uniform_(-(fan_in**-0.5), fan_in**-0.5) if fan_in else values)

        self.base = base
        self.a = factor(rank, self.in_features, fan_in=self.in_features) if rank else None
        self.b = factor(self.out_features, rank) if rank else None
        self.c = nn.ParameterList(factor(p, m, fan_in=p) for _ in counts)
        self.d = nn.ParameterList(factor(count, q, n) for count in counts)
        self.lora_scale, self.kron_scale, self.dropout, self.backend = lora_scale, kron_scale, dropout, backend

    def forward(self, x: Tensor, ids: Tensor | None = None, *, cu_seqlens: Tensor | None = None) -> Tensor:
        """Return the adapted output.

        Args:
            x: [batch, ..., d_in], or [tokens, d_in] with `cu_seqlens`
            ids: [batch, attributes], or [batch] for one attribute; −1 for unknown. In evaluation mode, leaving it out
                means that all are unknown.
        """
        if x.ndim > 3:
            return self.forward(x.flatten(1, -2), ids, cu_seqlens=cu_seqlens).unflatten(1, x.shape[1:-1])
        lora = []
        if self.a is not None and self.b is not None:
            lora.append(LoRA(self.a, self.b, self.lora_scale, self.dropout if self.training else 0.0))
        kron = self._kron_terms(ids)
        base = self.base
        if is_plain(base):
            return m2a_linear(
                x, base.weight, base.bias, lora=lora, kron=kron, cu_seqlens=cu_seqlens, backend=self.backend
            )
        return m2a_adapters(x, lora=lora, kron=kron, base=base(x), cu_seqlens=cu_seqlens, backend=self.backend)

    def extra_repr(self) -> str:
        return f"num_ids={[len(table) for table in self.d]}, rank={0 if self.a is None else len(self.a)}"

    def _kron_terms(self, ids: Tensor | None) -> list[Kron]:
        attributes = len(self.d)
        if ids is None:
            if self.training and attributes:
                raise ValueError("ids is missing in training mode; pass -1 for the samples that have none")
            return []
        if not isinstance(ids, Tensor):
            raise TypeError(f"ids is a {type(ids).__name__}; expected a tensor")
        columns = ids[:, None] if ids.ndim == 1 else ids
        if columns.ndim != 2 or columns.shape[1] != attributes:
            raise ValueError(f"ids has shape {list(ids.shape)}; expected [batch, {attributes}]")
        return [Kron(self.c[k], self.d[k], columns[:, k], self.kron_scale) for k in range(attributes)]


def is_plain(layer: nn.Module, kinds: tuple[type, ...] = (nn.Linear,)) -> bool:
    """Tell whether calling the layer does nothing but multiply by its weight and add its bias."""
    return type(layer) in kinds and type(layer.weight) is nn.Parameter and not is_hooked(layer)
