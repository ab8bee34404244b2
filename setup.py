"""Build the extensions. Everything else is in pyproject.toml."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import torch
from setuptools import Extension, setup
from torch.utils import cpp_extension
from torch.utils.cpp_extension import BuildExtension, CppExtension, get_cxx_compiler

# Only PyTorch's stable ABI, as of 2.11, is used: one build serves that release and all later ones.
STABLE_ABI = "-DTORCH_TARGET_VERSION=0x020b000000000000"
# No -march: each instruction set is the target of its own source file, and one is chosen at run time.
CPU_FLAGS = ["-O3", "-g0", "-ffp-contract=fast", "-fno-strict-aliasing", "-fvisibility=hidden"]


def files(folder: str, pattern: str) -> list[str]:
    return sorted(path.as_posix() for path in Path(folder).glob(pattern))


def skip(what: str, reason: str) -> None:
    print(f"m2a: not building {what}: {reason}", file=sys.stderr)


def cpu_extension() -> Extension | None:
    if shutil.which(get_cxx_compiler()) is None:
        skip("the CPU kernels", f"the C++ compiler {get_cxx_compiler()!r} was not found")
        return None
    return CppExtension(
        "m2a_kernels._cpu",
        files("csrc/cpu", "*.cpp"),
        depends=files("csrc/cpu", "*.h"),
        extra_compile_args={"cxx": [*CPU_FLAGS, STABLE_ABI]},
        py_limited_api=True,
    )


def cuda_extension() -> Extension | None:
    if torch.version.cuda is None:
        skip("the CUDA extension", f"PyTorch {torch.__version__} was built without CUDA")
        return None
    nvcc = Path(cpp_extension.CUDA_HOME or "/usr/local/cuda", "bin", "nvcc")
    if not nvcc.exists() or shutil.which(get_cxx_compiler()) is None:
        skip("the CUDA extension", "it needs a C++ compiler, and nvcc on the PATH or under CUDA_HOME")
        return None
    # PyTorch looks for the toolkit beside nvcc, which may be a link or a script. Only nvcc knows where it really is.
    settings = subprocess.run([nvcc, "--dryrun", "-E", "empty.cu"], capture_output=True, text=True).stderr
    here, major = re.search(r"_HERE_=(.+)", settings), re.search(r"__CUDACC_VER_MAJOR__=(\d+)", settings)
    if here is None or major is None:
        skip("the CUDA extension", f"{nvcc} does not run: {' '.join(settings.split()[-20:])}")
        return None
    if major[1] != torch.version.cuda.split(".")[0]:
        skip("the CUDA extension", f"{nvcc} is for CUDA {major[1]}, and PyTorch for CUDA {torch.version.cuda}")
        return None
    cpp_extension.CUDA_HOME = str(Path(here[1]).parent)
    if os.environ.get("TORCH_CUDA_ARCH_LIST", "") in ("", "native") and not torch.cuda.is_available():
        # With no card to ask: Ampere, Ada and Hopper, and PTX that the driver compiles for anything newer.
        os.environ["TORCH_CUDA_ARCH_LIST"] = "8.0;9.0+PTX"
    return cpp_extension.CUDAExtension(
        "m2a_kernels._cuda",
        files("csrc/cuda", "*.cpp") + files("csrc/cuda", "*.cu"),
        depends=files("csrc/cuda", "*.h") + files("csrc/cuda", "*.cuh"),
        extra_compile_args={"cxx": ["-O2", "-g0", "-fvisibility=hidden", "-DUSE_CUDA", STABLE_ABI], "nvcc": ["-O3"]},
        py_limited_api=True,
    )


setup(
    ext_modules=[extension for extension in (cpu_extension(), cuda_extension()) if extension is not None],
    cmdclass={"build_ext": BuildExtension.with_options(use_ninja=True)},
    options={"bdist_wheel": {"py_limited_api": "cp311"}},
)
