"""Build the extensions. Everything else is in pyproject.toml."""

import shutil
import sys
from pathlib import Path

from setuptools import Extension, setup
from torch.utils.cpp_extension import BuildExtension, CppExtension, get_cxx_compiler

# Only PyTorch's stable ABI, as of 2.11, is used: one build serves that release and all later ones.
STABLE_ABI = "-DTORCH_TARGET_VERSION=0x020b000000000000"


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
        # No -march: each instruction set is a target of its own source file, and one is chosen at run time.
        extra_compile_args={"cxx": ["-O3", "-g0", "-ffp-contract=fast", "-fvisibility=hidden", STABLE_ABI]},
        py_limited_api=True,
    )


def cuda_extension() -> Extension | None:
    return None


setup(
    ext_modules=[extension for extension in (cpu_extension(), cuda_extension()) if extension is not None],
    cmdclass={"build_ext": BuildExtension.with_options(use_ninja=True)},
    options={"bdist_wheel": {"py_limited_api": "cp311"}},
)
