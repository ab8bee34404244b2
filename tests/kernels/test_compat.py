"""Each private name of PyTorch that the kernels use still does what they rely on."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.autograd.forward_ad import dual_level
from torch.utils.flop_counter import FlopCounterMode

from m2a_kernels import compat

TRACERS = {
    "compile": lambda function, x: torch.compile(function, fullgraph=True, backend="eager")(x),
    "jit": lambda function, x: torch.jit.trace(function, x, check_trace=False)(x),
    "vmap": lambda function, x: torch.func.vmap(function)(x),
}


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize("tracer", TRACERS)
def test_a_tracer_is_seen(tracer):
    def function(x):
        return x + int(compat.is_traced())

    assert TRACERS[tracer](function, torch.zeros(1)).item() == 1
    assert function(torch.zeros(1)).item() == 0


@pytest.mark.parametrize(
    "mode", [FakeTensorMode, lambda: FlopCounterMode(display=False), dual_level], ids=["fake", "counter", "forward"]
)
def test_a_mode_is_seen(mode):
    with mode():
        assert compat.is_traced()
    assert not compat.is_traced()


def test_only_transforms_count_as_transforms():
    def function(x):
        return x + int(compat.is_transformed())

    with dual_level():
        assert compat.is_transformed()
    with FlopCounterMode(display=False):
        assert not compat.is_transformed()
    assert [TRACERS[name](function, torch.zeros(1)).item() for name in ("vmap", "compile")] == [1, 0]


def test_a_write_changes_the_version():
    x = torch.zeros(2)
    assert compat.version_of(x) == compat.version_of(x) != compat.version_of(x[:1].add_(1)) == compat.version_of(x)
    with torch.inference_mode():
        assert compat.version_of(torch.zeros(2)) is None


def test_the_compiler_calls_a_constant_function_once_and_does_not_look_inside():
    calls = []

    @compat.constant_when_compiled
    def untraceable():
        calls.append(torch.ones(2).numpy().tobytes())
        return len(calls)

    compiled = torch.compile(lambda x: x + untraceable(), fullgraph=True, backend="eager")
    assert [compiled(torch.zeros(())).item() for _ in range(2)] == [1, 1] and len(calls) == 1


@pytest.mark.parametrize("precision", ["tf32", "ieee"])
@pytest.mark.parametrize("owner", [torch.backends.cuda.matmul, torch.backends], ids=["matmul", "inherited"])
def test_the_precision_is_the_one_that_pytorch_reports(matmul, owner, precision):
    matmul.fp32_precision = "none"
    owner.fp32_precision = precision
    assert compat.matmul_precision() == matmul.fp32_precision == precision


def test_a_gradient_with_no_storage_is_told_from_zeros():
    x, seen = torch.ones(2, requires_grad=True), []
    y = x * 2
    y.register_hook(lambda gradient: seen.append(compat.has_no_storage(gradient)))
    y.sgn().sum().backward()
    assert seen == [True] and not compat.has_no_storage(torch.zeros(2))


def test_an_assertion_carries_its_message():
    compat.assert_on_device(torch.tensor(True), "the reason")
    with pytest.raises(RuntimeError, match="the reason"):
        compat.assert_on_device(torch.tensor(False), "the reason")


@pytest.mark.skipif(not Path("/proc/cpuinfo").exists(), reason="reads Linux's list of CPU features")
def test_matrix_units_are_those_that_linux_lists():
    assert compat.cpu_has_matrix_units() is ("amx_tile" in Path("/proc/cpuinfo").read_text().split())


@pytest.mark.parametrize("kind", ["forward", "forward_pre", "full_backward", "full_backward_pre"])
def test_each_kind_of_hook_is_seen(kind):
    layer = nn.Linear(1, 1)
    with getattr(layer, f"register_{kind}_hook")(lambda *arguments: None):
        assert compat.is_hooked(layer)
    assert not compat.is_hooked(layer)


def test_a_replaced_forward_is_seen():
    layer = nn.Linear(1, 1)
    layer.forward = torch.neg
    assert compat.is_hooked(layer)


def test_no_other_module_reaches_for_a_private_name():
    package = Path(compat.__file__).parent
    private = re.compile(r"\btorch(\.\w+)*(\.| import (.*, )?)_[A-Za-z]")
    assert [path for path in package.rglob("*.py") if private.search(path.read_text())] == [package / "compat.py"]


@pytest.mark.parametrize("backend", ["auto", "reference"])
def test_eager_use_does_not_load_dynamo(backend):
    program = f"""
import sys, torch
from m2a_kernels import *
from m2a_kernels.dispatch import record_backends
print("torch._dynamo" in sys.modules)
layer = M2ALinear(torch.nn.Linear(4, 4), 2, dropout=0.1, backend={backend!r})
with record_backends() as ran:
    layer(torch.ones(2, 4), torch.tensor([1]), cu_seqlens=torch.tensor([0, 2])).sum().backward()
print(ran[0], "torch._dynamo" in sys.modules)
"""
    printed = subprocess.check_output([sys.executable, "-c", program], text=True)
    assert printed.split() == ["False", "cpu" if backend == "auto" else backend, "False"]


def test_importing_the_package_after_torch_registers_the_operators():
    subprocess.run([sys.executable, "-c", "import torch, m2a_kernels; torch.ops.m2a.forward.default"], check=True)
