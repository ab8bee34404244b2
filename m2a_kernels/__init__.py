"""Fused projections with a shared LoRA and a Kronecker adapter for each id."""

from m2a_kernels.factors import factor_shapes
from m2a_kernels.functional import m2a_adapters, m2a_linear, m2a_projections
from m2a_kernels.layer import M2ALinear
from m2a_kernels.terms import Kron, LoRA, Projection

__all__ = [
    "Kron",
    "LoRA",
    "M2ALinear",
    "Projection",
    "factor_shapes",
    "m2a_adapters",
    "m2a_linear",
    "m2a_projections",
]
