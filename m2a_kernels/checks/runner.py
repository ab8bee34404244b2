"""Run named checks on each backend, schedule and dtype, and keep count of what passed, failed and was not tested."""

import multiprocessing
import os
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from dataclasses import dataclass, field
from typing import NamedTuple
from unittest import SkipTest

import torch

from m2a_kernels.backends import FAST
from m2a_kernels.checks import conformance, gpu
from m2a_kernels.checks.problem import NotApplicable, Target
from m2a_kernels.checks.speed_up import SPEED_UP_CHECKS

_MAX_WORKERS = 12
_GPU_BYTES_PER_WORKER = 4 * 2**30


class Task(NamedTuple):
    check: str
    backend: str
    device: str
    dtype: str
    schedule: str


class Outcome(NamedTuple):
    status: str  # "passed", "skipped", "not applicable" or "FAILED"
    detail: str = ""


def tasks_for(checks: Iterable[str], backends: Sequence[str], device: str, dtypes: Sequence[str]) -> list[Task]:
    return [
        Task(check, backend, device, dtype, schedule)
        for check in checks
        for backend in backends
        for dtype in dtypes
        for schedule in FAST[backend].schedules
    ]


def speed_up_tasks(device: str, dtypes: Sequence[str]) -> list[Task]:
    return [Task(check, "speed_up", device, dtype, "auto") for check in SPEED_UP_CHECKS for dtype in dtypes]


def attempt(task: Task) -> Outcome:
    checks = conformance.CHECKS | conformance.WIDE_CHECKS | conformance.QUICK_CHECKS | gpu.GPU_CHECKS | gpu.HUGE_CHECKS
    checks |= SPEED_UP_CHECKS
    try:
        checks[task.check](Target(task.backend, torch.device(task.device), getattr(torch, task.dtype), task.schedule))
    except SkipTest as reason:
        return Outcome("not applicable" if isinstance(reason, NotApplicable) else "skipped", str(reason))
    except Exception as error:
        return Outcome("FAILED", f"{type(error).__name__}: {' '.join(str(error).split())}")
    return Outcome("passed")


def workers_for(device: str | torch.device) -> int:
    """Most of the time on a cold GPU goes to Triton's compiler, so work is spread over as many processes as fit."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(1, min(_MAX_WORKERS, cores, torch.cuda.mem_get_info(device)[0] // _GPU_BYTES_PER_WORKER))


def worker_pool(workers: int) -> ProcessPoolExecutor:
    return ProcessPoolExecutor(workers, multiprocessing.get_context("spawn"), _start_worker)


def in_processes(tasks: list[Task], workers: int) -> Iterator[Outcome]:
    pool = worker_pool(workers)
    try:
        for future in [pool.submit(attempt, task) for task in tasks]:
            try:
                yield future.result()
            except BrokenProcessPool:
                yield Outcome("FAILED", "a worker process crashed before this check finished")
    finally:
        pool.shutdown(cancel_futures=True)


def _start_worker() -> None:
    torch.set_num_threads(1)


@dataclass
class Tally:
    """What a run has found so far. `untested` has a line for each thing that it could not test."""

    passed: int = 0
    failed: int = 0
    untested: list[str] = field(default_factory=list)

    def fail(self, reason: str) -> None:
        self.failed += 1
        print(f"  FAILED: {reason}", flush=True)

    def report(self, title: str, tasks: list[Task], outcomes: Iterable[Outcome]) -> None:
        """Print each check that fails or is skipped as it ends, then a count for each target."""
        print(f"\n{title} ({len(tasks)} checks)", flush=True)
        counts: dict[str, Counter[str]] = {}
        for task, (status, detail) in zip(tasks, outcomes, strict=True):
            target = f"{task.backend} {task.dtype} {task.schedule}".removesuffix(" auto")
            counts.setdefault(target, Counter())[status] += 1
            if status in ("skipped", "FAILED"):
                print(f"  {status} {task.check} on {target}: {detail}", flush=True)
            if status == "skipped":
                self.untested.append(f"{task.check} on {task.backend}: {detail}")
        for target, count in sorted(counts.items()):
            print(f"  {target:<26}{', '.join(f'{number} {status}' for status, number in count.items())}")
            self.passed += count["passed"]
            self.failed += count["FAILED"]

    def summary(self) -> str:
        lines = ["Not tested", *(f"  {line}" for line in dict.fromkeys(self.untested)), ""] if self.untested else []
        if self.failed:
            verdict = f"{self.failed} FAILED"
        elif not self.passed:
            verdict = "Nothing could be checked."
        else:
            verdict = "All checks that ran passed." if self.untested else "All checks passed."
        return "\n".join([*lines, verdict])
