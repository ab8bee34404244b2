"""`m2a check`: show the environment and the backends, and test the kernels as far as this machine allows."""

import argparse
import importlib.metadata
import importlib.util
import os
import platform
import subprocess
import sys
import tempfile
import time
from typing import TYPE_CHECKING

from m2a_kernels import backends

if TYPE_CHECKING:
    from m2a_kernels.checks.runner import Tally

_DTYPES: tuple[str, ...] = ("bfloat16", "float16", "float32")
_SPEED_UP = "Packed attention and the loss"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--quick", action="store_true", help="only the training recipe at real widths, in one dtype")
    parser.epilog = (
        "With a GPU, runs the conformance checks on it. Without one, runs them on the cpu backend, and compiles the "
        "GPU kernels. Ends with what it could not test, and exits with 1 if anything fails."
    )


def run(args: argparse.Namespace) -> int:
    import torch

    from m2a_kernels.checks.runner import Tally

    gpu = f"cuda:{torch.cuda.current_device()}" if torch.cuda.is_available() else None
    tally = Tally()
    _print_environment(gpu)
    usable = _find_backends(gpu, tally)
    if gpu:
        _check_gpu(usable, gpu, args.quick, tally)
    else:
        _check_cpu(usable, args.quick, tally)
        _compile_triton(args.quick, tally)
        _list_cuda(tally)
    if args.quick:
        tally.untested.append("Other dtypes, odd shapes and most hazards: --quick leaves them out")
    print(f"\n{tally.summary()}")
    return int(tally.failed > 0)


def _print_environment(gpu: str | None) -> None:
    import torch

    rows = {"python": f"{platform.python_version()} on {platform.platform()}"}
    for package in ("m2a", "torch", "triton", "transformers"):
        rows[package] = _version(package) or "not installed"
    rows["CUDA"] = torch.version.cuda or "not in this build of PyTorch"
    rows["CPU"] = f"{platform.machine()}, {torch.backends.cpu.get_cpu_capability()}, {torch.get_num_threads()} threads"
    rows["GPU"] = "none"
    if gpu:
        card = torch.cuda.get_device_properties(gpu)
        rows["GPU"] = f"{card.name}, sm_{card.major}{card.minor}, {card.total_memory / 2**30:.0f} GiB ({gpu})"
    print("Environment")
    for name, value in rows.items():
        print(f"  {name:<14}{value}")


def _version(package: str) -> str | None:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return None


def _find_backends(gpu: str | None, tally: "Tally") -> list[str]:
    """Print which backends can run, and return the fast ones to check: the GPU's if there is one."""
    import torch

    from m2a_kernels.call import ProjectionShape

    shapes = (ProjectionShape(768, 768, (16,), ((32, 24, 24, 32),)),)
    print(f"\nBackends\n  {'reference':<14}available")
    usable = []
    for name, backend in backends.FAST.items():
        device = gpu if backend.device == "cuda" else backend.device
        reason = backends.refusal(name, torch.device(device), torch.float32, shapes) if device else "there is no GPU"
        print(f"  {name:<14}{f'not available: {reason}' if reason else 'available'}")
        if reason and device and _was_built(name):
            tally.fail(f"the {name} extension was built, but cannot be used: {reason}")
        if reason:
            tally.untested.append(f"The {name} backend has not run: {reason}")
        elif gpu and device != gpu:
            tally.untested.append(f"The {name} backend has not run: set CUDA_VISIBLE_DEVICES= to check it")
        else:
            usable.append(name)
    if gpu is None:
        tally.untested.append("There is no GPU, so no GPU kernel has run, and neither has the CUDA Adam step")
    return usable


def _was_built(name: str) -> bool:
    """A backend's extension, where it has one, is named after it."""
    return importlib.util.find_spec(f"m2a_kernels._{name}") is not None


def _check_cpu(names: list[str], quick: bool, tally: "Tally") -> None:
    from m2a_kernels.checks import conformance, runner

    # On a CPU without bfloat16 instructions, PyTorch takes over ten minutes for these widths in that dtype.
    checks, dtypes = (conformance.QUICK_CHECKS, ("float32",)) if quick else (conformance.CHECKS, _DTYPES)
    if tasks := runner.tasks_for(checks, names, "cpu", dtypes):
        tally.report("Conformance on the CPU", tasks, map(runner.attempt, tasks))
        tasks = runner.speed_up_tasks("cpu", dtypes)
        tally.report(_SPEED_UP, tasks, map(runner.attempt, tasks))


def _check_gpu(names: list[str], gpu: str, quick: bool, tally: "Tally") -> None:
    import torch

    from m2a_kernels.checks import runner
    from m2a_kernels.checks.conformance import CHECKS, QUICK_CHECKS, WIDE_CHECKS
    from m2a_kernels.checks.gpu import GPU_CHECKS, HUGE_CHECKS, QUICK_GPU_CHECKS

    if not names:
        tally.fail("there is a GPU, but no GPU backend is available")
        return
    workers, dtypes = runner.workers_for(gpu), _DTYPES
    if not torch.cuda.is_bf16_supported(including_emulation=False):
        dtypes = _DTYPES[1:]
        tally.untested.append("bfloat16: this GPU lacks it")
    half = dtypes[:1]
    stages = [("The training recipe on the GPU", [*QUICK_CHECKS, *QUICK_GPU_CHECKS], half, workers)]
    if not quick:
        stages = [
            ("The training recipe on the GPU", [*QUICK_CHECKS], half, workers),
            ("Conformance on the GPU", [*WIDE_CHECKS, *CHECKS], dtypes, workers),
            ("Streams, graphs and other hazards of a GPU", [*GPU_CHECKS], half, max(1, workers // 2)),
            ("Offsets past 2**31", [*HUGE_CHECKS], half, 1),
        ]
    for title, checks, stage_dtypes, count in stages:
        tasks = runner.tasks_for(checks, names, gpu, stage_dtypes)
        tally.report(title, tasks, runner.in_processes(tasks, count))
    tasks = runner.speed_up_tasks(gpu, half if quick else dtypes)
    tally.report(_SPEED_UP, tasks, runner.in_processes(tasks, workers))


def _compile_triton(quick: bool, tally: "Tally") -> None:
    if _version("triton") is None:
        tally.untested.append("Compiling the Triton kernels: Triton is not installed")
        return
    print(f"\nTriton kernels, compiled for {'sm_90 with an empty cache' if quick else 'each target'}", flush=True)
    # Triton decides at import whether it interprets or compiles.
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", "m2a_kernels.backends.triton.offline"]
    with tempfile.TemporaryDirectory() as cache:
        if quick:
            command.append("--quick")
            environment["TRITON_CACHE_DIR"] = cache
        start = time.monotonic()
        with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True) as compiler:
            for line in compiler.stdout or ():
                print(f"  {line}", end="", flush=True)
        seconds = time.monotonic() - start
    if compiler.returncode:
        tally.fail("a kernel does not compile, or exceeds a limit")
        return
    tally.passed += 1
    if quick:
        print(f"  Cold compile time: {seconds:.0f} s. With a GPU, each case and schedule has a process of its own.")


def _list_cuda(tally: "Tally") -> None:
    from m2a_kernels.backends import cuda
    from m2a_kernels.checks.cuda_resources import resources_of

    library = cuda.library_path()
    if library is None:
        tally.untested.append("Loading the CUDA extension: it was not built")
        return
    print("\nCUDA extension, as compiled when it was installed")
    try:
        cuda.operators()
    except OSError as error:
        tally.fail(f"the cuda extension was built, but does not load: {error.__cause__ or error}")
        return
    if _version("triton") is None:
        print("  It loads. Listing its kernels takes a tool that Triton ships.")
        return
    try:
        kernels = resources_of(library)
    except (OSError, subprocess.CalledProcessError) as error:
        tally.fail(f"its kernels cannot be read: {error}")
        return
    print(f"  {'target':<8}{'kernel':<28}{'registers':>10}{'spilled':>9}{'shared':>8}")
    for target, name, registers, spilled, shared in kernels:
        print(f"  {target:<8}{name:<28}{registers:>10}{spilled:>9}{shared:>8}")
