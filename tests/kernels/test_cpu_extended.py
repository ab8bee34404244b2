"""Which thin terms the CPU kernels sum inside the projection's own product, on vectors and on tiles."""

import pytest
import torch

from m2a_kernels import Kron, LoRA, m2a_linear
from m2a_kernels.backends import cpu


@pytest.mark.parametrize(
    ("name", "schedule", "kind"),
    [("avx512_bf16", "inside", "shared"), *(("amx", "auto", kind) for kind in ("shared", "gated", "table", "narrow"))],
)
def test_thin_terms_join_the_products_sum(name, schedule, kind):
    """257 is no bf16, so a term of −256 that was added to the rounded product would leave 0."""
    if name not in cpu.INSTRUCTION_SETS:
        pytest.skip(f"needs {name}")
    x = torch.ones(2, 16, 32, dtype=torch.bfloat16, requires_grad=True)
    eye, ids = torch.eye(32, dtype=torch.bfloat16), torch.tensor([0, 1])
    weight = 256 * eye + eye.roll(1, 0)
    terms = {
        "shared": {"lora": [LoRA(eye, -256 * eye)]},
        "gated": {"lora": [LoRA(eye, -256 * eye, gate=torch.ones(2))]},
        "table": {"lora": [LoRA(eye.repeat(2, 1, 1), -256 * eye.repeat(2, 1, 1), ids=ids)]},
        "narrow": {"kron": [Kron(torch.ones(8, 4), torch.full((2, 4, 8), -8.0), ids)]},
    }
    with cpu.using(name):
        y = m2a_linear(x, weight, **terms[kind], backend="cpu", schedule=schedule)
        assert torch.equal(y, x) and torch.equal(torch.autograd.grad(y, x, x)[0], x)
