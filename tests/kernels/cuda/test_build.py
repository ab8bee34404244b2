"""setup.py builds the CUDA extension with nvcc, with no GPU, or skips it with one line."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from support.cuda_host import ROOT
from torch.utils.cpp_extension import CUDA_HOME

from m2a_kernels.backends import cuda
from m2a_kernels.checks.cuda_resources import resources_of

# Runs setup.py without the CPU extension, which has its own tests and takes longer.
ONLY_CUDA = """
import runpy, setuptools
setup = setuptools.setup
setuptools.setup = lambda ext_modules, **rest: setup(ext_modules=[e for e in ext_modules if "cuda" in e.name], **rest)
runpy.run_path("setup.py")
"""
KERNELS = {"adam_on_rows", "expand", "factor_products", "reduce_by_id"} | {
    f"kron_and_shrink ({direction})" for direction in ("forward", "backward")
}


def build(folder, **environment):
    command = [sys.executable, "-c", ONLY_CUDA, "build_ext", "-b", folder, "-t", folder / "objects"]
    result = subprocess.run(command, cwd=ROOT, env=os.environ | environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout + result.stderr


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    if torch.version.cuda is None or not Path(CUDA_HOME or "", "bin", "nvcc").exists():
        pytest.skip("it needs nvcc and a CUDA build of PyTorch")
    folder = tmp_path_factory.mktemp("nvcc")
    log = build(folder, TORCH_CUDA_ARCH_LIST="8.0;9.0", NVCC_APPEND_FLAGS="-Xptxas=-v")
    (library,) = folder.glob("m2a_kernels/_cuda*.so")
    return library, log


def test_every_kernel_compiles_for_both_architectures_without_spills(built):
    library, log = built
    spills = re.findall(r"(\d+) bytes stack frame, (\d+) bytes spill stores, (\d+) bytes spill loads", log)
    assert spills == [("0", "0", "0")] * 2 * len(KERNELS)

    pytest.importorskip("triton")
    kernels = resources_of(library)
    assert [(k.target, k.kernel) for k in kernels] == [(t, k) for t in ("sm_80", "sm_90") for k in sorted(KERNELS)]
    assert all(k.spilled == 0 and k.registers > 0 and k.shared <= 48 * 1024 for k in kernels)


def test_library_loads_and_uses_only_the_stable_abi(built):
    library, _ = built
    program = f"""
import ctypes, torch
torch.ops.load_library({str(library)!r})
for name in ("forward", "backward", "row_adam"):
    assert torch._C._dispatch_has_kernel_for_dispatch_key(f"m2a_cuda::{{name}}", "CUDA")
assert torch.cuda.is_available() or ctypes.CDLL({str(library)!r}).m2a_cuda_probe()
"""
    subprocess.run([sys.executable, "-c", program], check=True)
    imported = subprocess.check_output([shutil.which("nm"), "-DCu", library], text=True)
    assert "aoti_torch_get_current_cuda_stream" in imported
    assert not re.findall(r"\b(?:at|c10|torch)::\S+", imported)


def test_without_nvcc_the_extension_is_skipped_with_one_line(tmp_path):
    log = build(tmp_path, CUDA_HOME=str(tmp_path))
    assert log.count("m2a: not building the CUDA extension: ") == 1
    assert not list(tmp_path.rglob("*.so"))


def test_refusal_says_what_to_do(monkeypatch):
    monkeypatch.setattr(cuda, "library_path", lambda: None)
    assert "NVIDIA GPUs" in cuda.unavailable.__wrapped__(torch.device("cpu"))
    assert "reinstall M2A with nvcc" in cuda.unavailable.__wrapped__(torch.device("cuda", 0))
