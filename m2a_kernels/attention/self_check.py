"""Compare PyTorch's packed attention with the reference on a tiny call, before `attend` first trusts it on a GPU."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import torch
from torch import Tensor

from m2a_kernels.attention import reference, varlen
from m2a_kernels.attention.settings import Settings

# This looks for a kernel that is broken, or that reads a window or a group of heads otherwise. Such errors are gross.
_TOLERANCE = 3e-2
# Each is (key heads, causal, window).
_CALLS = ((2, True, 0), (4, False, 0), (4, True, 0), (2, True, 3), (2, False, 3))
_BOUNDS, _LONGEST, _HEADS = (0, 131, 131, 132, 141), 131, 4
_verdicts: dict[tuple[torch.device, torch.dtype, int], str | None] = {}


def mismatch(device: torch.device, dtype: torch.dtype, head_size: int) -> str | None:
    """Return how the comparison failed, or None if it passed. It runs once for each set of arguments."""
    if device.type == "cuda" and device.index is None:
        device = torch.device("cuda", torch.cuda.current_device())
    key = (device, dtype, head_size)
    if key not in _verdicts:
        if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
            raise RuntimeError("packed attention checks itself at its first use; run one step before capturing a graph")
        # Gradient mode, inference mode, autocast, checkpointing's hooks and every tracer belong to a thread.
        with ThreadPoolExecutor(1) as thread:
            _verdicts[key] = thread.submit(_compare, *key).result()
    return _verdicts[key]


def _compare(device: torch.device, dtype: torch.dtype, head_size: int) -> str | None:
    generator = torch.Generator().manual_seed(0)
    bounds = torch.tensor(_BOUNDS, dtype=torch.int32, device="cpu")
    for key_heads, causal, window in _CALLS:
        settings = Settings(_LONGEST, 1.5 * head_size**-0.5, causal, window, 0.0)
        shapes = [(_BOUNDS[-1], heads, head_size) for heads in (_HEADS, _HEADS, key_heads, key_heads)]
        values = [torch.randn(shape, generator=generator, device="cpu").to(dtype) for shape in shapes]
        dy, q, k, v = (value.double() for value in values)
        y, log_sums = reference.forward(q, k, v, bounds, None, settings)
        expected = y, *reference.backward(dy, y, log_sums, q, k, v, bounds, None, settings)
        try:
            with torch.cuda.device(device) if device.type == "cuda" else nullcontext():
                actual = _solve([value.to(device) for value in values], bounds.to(device), settings)
        except Exception as error:
            return f"PyTorch's packed attention raised {type(error).__name__}: {' '.join(str(error).split())}"
        for name, result, exact in zip(("y", "dq", "dk", "dv"), actual, expected, strict=True):
            difference = ((result - exact).norm() / exact.norm()).item()
            if not difference <= _TOLERANCE:
                return (
                    f"PyTorch's packed attention failed its self-check in {dtype}: {name} differs from the reference "
                    f"by {difference:.2g} of its size"
                )
    return None


def _solve(values: list[Tensor], bounds: Tensor, settings: Settings) -> list[Tensor]:
    dy, (q, k, v) = values[0], (value.requires_grad_() for value in values[1:])
    # Autograd's own thread for this GPU may be the one that is waiting.
    with torch.autograd.set_multithreading_enabled(False):
        y = varlen.attend(q, k, v, bounds, settings)
        return [result.detach().cpu().double() for result in (y, *torch.autograd.grad(y, (q, k, v), dy))]
