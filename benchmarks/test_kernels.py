"""Each CPU kernel beside the machine's peak and the library's GEMM, and the Kronecker product beside FastKron.

The peak is that of multiply-adds on registers alone. A kernel's rate counts useful operations, and includes its Python
call. The recorded FastKron is `pyfastkron` 1.1.
"""

import pytest
import torch

from m2a.bench.cases import Case
from m2a.bench.contenders import OURS, Contenders
from m2a_kernels import Kron, LoRA, m2a_adapters, m2a_linear
from m2a_kernels.backends import cpu

TOKENS, WIDTH, RANK = 2048, 768, 128
SPIN_STEPS = 500_000


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=["fp32", "bf16"])
def test_share_of_peak(dtype, device, in_turns, record, request):
    if device.type != "cpu" or (dtype == torch.bfloat16 and cpu.instruction_set() not in cpu.BF16_SETS):
        pytest.skip("needs a CPU that multiplies this dtype natively")
    tensors = Contenders(Case(rank=RANK, dtype=dtype), device, quick=True)
    x, weight, dy = tensors.x, tensors.weight, tensors.dy
    ((a, b),) = [(term.a, term.b) for term in tensors.lora]
    lora = m2a_adapters(x, lora=[LoRA(a, b)])
    kron = m2a_adapters(x, kron=tensors.whole.kron)
    kron_product = 2 * 2 * TOKENS * 24 * WIDTH  # one of the small products, for both attributes
    lora_product = 2 * TOKENS * RANK * WIDTH

    def backward(y):
        return lambda: torch.autograd.grad(y, tensors.leaves, dy, retain_graph=True, allow_unused=True)

    work = {
        "Kronecker, forward": (lambda: m2a_adapters(x, kron=tensors.whole.kron), 2 * kron_product),
        "Kronecker, backward": (backward(kron), 5 * kron_product),
        "LoRA, forward": (lambda: m2a_adapters(x, lora=[LoRA(a, b)]), 2 * lora_product),
        "LoRA, backward": (backward(lora), 4 * lora_product),
        "our GEMM": (lambda: m2a_linear(x, weight, schedule="inside"), 2 * TOKENS * WIDTH**2),
        "PyTorch's GEMM": (lambda: x.detach() @ weight.T, 2 * TOKENS * WIDTH**2),
        "peak": (lambda: cpu.spin(SPIN_STEPS, dtype), cpu.spin(SPIN_STEPS, dtype)),
    }
    times = in_turns({name: step for name, (step, _) in work.items()})
    record("kernels", request.node.callspec.id, times=times, operations={name: n for name, (_, n) in work.items()})


def test_beside_fastkron(device, in_turns, record):
    """FastKron has no table, so all samples share one id; its forward pass is what is compared."""
    fastkron = pytest.importorskip("pyfastkron.fastkrontorch")
    case = Case(attributes=1, ids="alike", part="kron", training=False)
    tensors = Contenders(case, device, quick=True)
    (term,) = tensors.whole.kron
    x, c, d = tensors.x.detach(), term.c.detach(), term.d.detach()
    flat, row = x.flatten(0, 1), d[term.ids[0]]
    steps = {
        OURS: lambda: m2a_adapters(x, kron=[Kron(c, d, term.ids)]),
        "fastkron": lambda: fastkron.gemkm(flat, [c, row]).view_as(x),
    }
    torch.testing.assert_close(*(step() for step in steps.values()), rtol=1e-4, atol=1e-4)
    record("fastkron", str(case).removesuffix(", decoding"), times=in_turns(steps))
