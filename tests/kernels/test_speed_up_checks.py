"""What `m2a check` asks of packed attention and the loss."""

import pytest
import torch

from m2a_kernels.attention import cpu as attention_kernel
from m2a_kernels.attention import ops
from m2a_kernels.checks import speed_up
from m2a_kernels.checks.problem import Target
from m2a_kernels.loss import fold, functional

CPU = Target("speed_up", torch.device("cpu"), torch.float32)
DEVICES = ["cpu", *["cuda:0"] * torch.cuda.is_available()]


@pytest.mark.parametrize("check", speed_up.SPEED_UP_CHECKS)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize("device", DEVICES)
def test_the_kernels_pass(device, dtype, check):
    speed_up.SPEED_UP_CHECKS[check](Target("speed_up", torch.device(device), dtype))


def test_a_wrong_or_missing_attention_kernel_fails(monkeypatch):
    real = attention_kernel.backward
    monkeypatch.setattr(attention_kernel, "backward", lambda *call: real(*call[:-1], call[-1]._replace(window=69)))
    with pytest.raises(AssertionError, match="dq has a relative error"):
        speed_up.packed_attention(CPU)
    monkeypatch.setattr(ops, "cpu_kernel", lambda dtype: "it was left out")
    with pytest.raises(AssertionError, match="it was left out"):
        speed_up.packed_attention(CPU)


def test_a_wrong_or_missing_loss_kernel_fails(monkeypatch):
    def wrong(tile, first, head, running):
        fold.fold_in_pytorch(tile, first, head._replace(cap=None), running)

    monkeypatch.setattr(functional, "fold_for", lambda device, dtype: wrong)
    with pytest.raises(AssertionError, match="y has a relative error"):
        speed_up.loss_of_a_head(CPU)
    monkeypatch.setattr(speed_up, "fold_for", lambda device, dtype: fold.fold_in_pytorch)
    with pytest.raises(AssertionError, match="does not load"):
        speed_up.loss_of_a_head(CPU)
