"""Compare a GPU backend with the reference on a tiny call, before `auto` first trusts it on a kind of card."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import torch
from torch import Tensor

from m2a_kernels.backends import load, reference
from m2a_kernels.call import Call, batch_of, flatten
from m2a_kernels.form import Form
from m2a_kernels.terms import Kron, LoRA, Projection

# This looks for a broken build, driver or compiler, whose errors are gross. The float32 limit allows for TF32.
_TOLERANCE = {torch.float32: 1e-2, torch.float16: 1e-2, torch.bfloat16: 3e-2}
_P, _Q, _RANK, _TOKENS = 4, 16, 16, 21
_WIDTH = _P * _Q
_SHAPES = {
    "x": (_TOKENS, _WIDTH),
    "a": (_RANK, _WIDTH),
    "b": (_WIDTH, _RANK),
    "c": (_P, _P),
    "d": (3, _Q, _Q),
    "a_table": (3, _RANK, _WIDTH),
    "b_table": (3, _WIDTH, _RANK),
    "c_narrow": (_Q, _P),
    "d_narrow": (3, _P, _Q),
    "weight": (_WIDTH, _WIDTH),
    "bias": (_WIDTH,),
    "dy": (_TOKENS, _WIDTH),
}
_TRAINED = ("x", "a", "b", "a_table", "b_table", "c", "d", "c_narrow", "d_narrow")
_verdicts: dict[tuple[str, str, torch.dtype, str], str | None] = {}


def mismatch(name: str, device: torch.device, dtype: torch.dtype, schedule: str = "auto") -> str | None:
    """Return how the backend failed the comparison, or None if it passed. It runs once for each kind of card."""
    key = (name, torch.cuda.get_device_name(device) if device.type == "cuda" else device.type, dtype, schedule)
    if key not in _verdicts:
        if _capturing(device):
            _verdicts[key] = _compare_in_new_process(name, device, dtype, schedule)
        else:
            # Gradient mode, inference mode, autocast, checkpointing's hooks and every tracer belong to a thread.
            with ThreadPoolExecutor(1) as thread:
                _verdicts[key] = thread.submit(compare, name, device, dtype, schedule).result()
    return _verdicts[key]


def compare(name: str, device: torch.device, dtype: torch.dtype, schedule: str) -> str | None:
    """Only the schedule in use is compared: a fault in another one should not cost the whole backend."""
    generator = torch.Generator().manual_seed(0)
    values = {
        key: (torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu") / 4).to(dtype)
        for key, shape in _SHAPES.items()
    }
    expected = _solve_exactly(values)
    try:
        with torch.cuda.device(device) if device.type == "cuda" else nullcontext():
            actual = _solve(name, {key: value.to(device) for key, value in values.items()}, schedule)
    except Exception as error:
        return f"its self-check raised {type(error).__name__}: {' '.join(str(error).split())}"
    for key, exact in expected.items():
        difference = ((actual[key] - exact).norm() / exact.norm()).item()
        if not difference <= _TOLERANCE[dtype]:
            return (
                f"it failed its self-check in {dtype}: {key} differs from the reference by {difference:.2g} of its "
                "size. Run `m2a check`, and report what it prints"
            )
    return None


def _call(values: dict[str, Tensor]) -> Call:
    """A packed batch with an empty segment, a repeated id, an unknown id, an unused row, a closed gate and dropout."""
    device = values["x"].device
    gate = torch.tensor([1, 1, 0, 0.5], dtype=torch.float32, device=device)
    ids = torch.tensor([2, 0, -1, 2], device=device)
    lora = [LoRA(values["a"], values["b"], 0.5, 0.25, gate), LoRA(values["a_table"], values["b_table"], ids=ids)]
    kron = [Kron(values["c"], values["d"], ids, 2.0), Kron(values["c_narrow"], values["d_narrow"], ids)]
    bounds = torch.tensor([0, 17, 17, 18, _TOKENS], dtype=torch.int32, device=device)
    seeds = torch.tensor([0x1234_5678_9ABC_DEF0, 0], device=device)
    return Call(values["x"], [Projection(values["weight"], values["bias"], lora, kron)], bounds, seeds)


def _solve_exactly(values: dict[str, Tensor]) -> dict[str, Tensor]:
    wide = {key: value.double().requires_grad_(key in _TRAINED) for key, value in values.items()}
    (y,) = reference.project(_call(wide))
    grads = torch.autograd.grad(y, [wide[key] for key in _TRAINED], wide["dy"])
    return {"y": y.detach()} | {f"d{key}": grad for key, grad in zip(_TRAINED, grads, strict=True)}


def _solve(name: str, values: dict[str, Tensor], schedule: str) -> dict[str, Tensor]:
    """Call the kernels directly. Autograd would need its thread for this GPU, which may be the one that is waiting."""
    call = _call(values)
    tensors, _, scalars = flatten(call)
    wanted = [slot for key in _TRAINED for slot, tensor in enumerate(tensors) if tensor is values[key]]
    passes, batch = load(name).Passes(Form(call, schedule, wanted)), batch_of(call.x, call.cu_seqlens, scalars)
    grads = [torch.full_like(values[key], torch.nan) for key in _TRAINED]
    y, hidden = torch.full_like(values["dy"], torch.nan), call.x.new_empty(_TOKENS, call.rank)
    passes.forward(batch, tensors, [y], hidden)
    passes.backward(batch, tensors, hidden, [values["dy"]], grads)
    results = {"y": y} | {f"d{key}": grad for key, grad in zip(_TRAINED, grads, strict=True)}
    return {key: result.cpu().double() for key, result in results.items()}


def _capturing(device: torch.device) -> bool:
    if device.type != "cuda":
        return False
    with torch.cuda.device(device):
        return torch.cuda.is_current_stream_capturing()


def _compare_in_new_process(name: str, device: torch.device, dtype: torch.dtype, schedule: str) -> str | None:
    """While a CUDA graph is being captured, no thread of this process may wait for the GPU."""
    program = (
        f"import sys; sys.path[:] = {[str(entry) for entry in sys.path]!r}; import torch, {__name__} as check; "
        f"sys.exit(check.compare({name!r}, torch.device('{device}'), {dtype}, {schedule!r}))"
    )
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    if result.returncode == 0:
        return None
    last_line = result.stderr.strip().rpartition("\n")[2]
    return f"checked in another process because a CUDA graph is being captured, {last_line or 'it crashed'}"
