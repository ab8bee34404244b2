"""Count the training recipe's kernels as compiled for an H100, and ESTIMATE their time. It needs no GPU.

    python benchmarks/counts.py [bert bert_rank_128 llama] [--only kron shrink | --markdown]

A recipe is query, key and value in one call, forward and backward. The base GEMMs are left out, for PEFT as for us.
It is in bf16, with fp32 factors and a frozen base; `dry_run.attention` has its terms. BERT is 768 wide. Llama is 4096
wide, and its key and value 1024. The exit status is 1 if a target is missed. `counting.py` says what each column
counts, and `estimates.py` has the model of time.
"""

import argparse
import sys
from pathlib import Path
from typing import NamedTuple

sys.path.insert(0, str(Path(__file__).parents[1]))
sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from benchmarks import estimates
from benchmarks.counting import Kernel, count_step
from m2a_kernels.checks.offline import RECIPES


class Batch(NamedTuple):
    """`share` is the most of PEFT's estimated time that the recipe may take, if it has such a target."""

    title: str
    samples: int
    seq_len: int
    share: float | None


BATCHES = {
    "bert": Batch("BERT, the paper's factors", 32, 512, 0.85),
    "bert_rank_128": Batch("BERT, the paper's factors, rank 128", 32, 512, None),
    "llama": Batch("Llama, the paper's factors", 16, 512, 0.85),
    "bert_side_4": Batch("BERT, side 4", 32, 512, 0.85),
    "llama_side_4": Batch("Llama, side 4", 16, 512, 0.85),
    "bert_lora_each": Batch("BERT, a LoRA for each id", 32, 512, 0.85),
    "llama_lora_each": Batch("Llama, a LoRA for each id", 16, 512, 0.85),
}
TARGETS = {
    "fewer than 2 programs on a multiprocessor": lambda kernel: kernel.resident >= 2,
    "L2 traffic over 2.5× the unique bytes": lambda kernel: kernel.l2 <= 2.5 * kernel.unique,
    "shared traffic over 10× the unique bytes": lambda kernel: kernel.shared <= 10 * kernel.unique,
    "more than 4 barriers in a step": lambda kernel: kernel.barriers <= 4,
    "a blocking load in a loop with a product": lambda kernel: not kernel.blocking_loads,
    "a spill": lambda kernel: not kernel.spilled,
    "a race": lambda kernel: not kernel.races,
}
COLUMNS = {
    "Programs resident": lambda kernel: str(kernel.resident),
    "Unique MB": lambda kernel: f"{kernel.unique / 1e6:.1f}",
    "L2 / unique": lambda kernel: f"{kernel.l2 / kernel.unique:.2f}",
    "Shared / unique": lambda kernel: f"{kernel.shared / kernel.unique:.1f}",
    "Barriers": lambda kernel: str(kernel.barriers),
    "Blocking loads": lambda kernel: str(kernel.blocking_loads),
    "Spills": lambda kernel: str(kernel.spilled),
    "Races": lambda kernel: str(kernel.races),
    "Bank conflicts": lambda kernel: f"{kernel.conflicts:.2f}",
}
SUMMARY = ["Adapters", "Estimated µs", "PEFT's, estimated", "Share of PEFT's time (less is better)"]


def count(name, only=()):
    return count_step(RECIPES[name], BATCHES[name].samples, BATCHES[name].seq_len, only)


def peft_time(name):
    case, batch = RECIPES[name], BATCHES[name]
    projections = [(output.d_out, output.ranks[0] if output.ranks else 0) for output in case.outputs]
    return estimates.peft_time(batch.samples * batch.seq_len, case.d_in, projections)


def kernel_misses(steps):
    kernels = [step for step in steps if isinstance(step, Kernel)]
    return [f"{kernel.name} has {miss}" for kernel in kernels for miss, holds in TARGETS.items() if not holds(kernel)]


def time_misses(name, steps):
    share, target = sum(step.time for step in steps) / peft_time(name), BATCHES[name].share
    return [f"the estimate is {share:.2f}× PEFT's, over {target}×"] if target and share > target else []


def rows_of(name, steps, *, totals=True):
    """Return a table's cells, with its heading."""
    blank, rows = [""] * len(COLUMNS), [["Launch", *COLUMNS, "Estimated µs"]]
    for step in steps:
        cells = [cell(step) for cell in COLUMNS.values()] if isinstance(step, Kernel) else blank
        rows.append([step.name, *cells, f"{step.time:.0f}"])
    if totals:
        total, peft = sum(step.time for step in steps), peft_time(name)
        rows.append([f"All: {total / peft:.2f}× PEFT's time", *blank, f"{total:.0f}"])
        rows.append(["PEFT, one LoRA with bf16 adapters", *blank, f"{peft:.0f}"])
    return rows


def summary_of(name, steps):
    """Return a recipe's row of the table in docs/gpu.md."""
    total, peft = sum(step.time for step in steps), peft_time(name)
    return [BATCHES[name].title, f"{total:.0f}", f"{peft:.0f}", f"{total / peft:.2f}"]


def markdown(rows):
    heading, *lines = ("| " + " | ".join(row) + " |" for row in rows)
    return "\n".join([heading, "|" + "---|" * len(rows[0]), *lines])


def plain(rows, steps):
    """Align the table, and add what whoever tunes a kernel needs: its size, and the time of each limit."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ["  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]) for row in rows]
    for kernel in (step for step in steps if isinstance(step, Kernel)):
        size = f"{kernel.programs:6} programs, {kernel.warps} warps, {kernel.registers:3} registers"
        limits = ", ".join(f"{limit} {time:.0f}" for limit, time in kernel.limits.items())
        lines.append(f"  {kernel.name:20}{size}, {kernel.shared_memory / 1024:3.0f} KB; µs of {limits}")
    return "\n".join(lines)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("recipes", nargs="*", help=f"some of {', '.join(BATCHES)}; by default all")
    form = parser.add_mutually_exclusive_group()
    form.add_argument("--only", nargs="+", default=(), metavar="KERNEL", help="count just these, without totals")
    form.add_argument("--markdown", action="store_true", help="print just the totals, as the table in docs/gpu.md")
    options = parser.parse_args()
    if unknown := set(options.recipes) - set(BATCHES):
        parser.error(f"there is no recipe {', '.join(sorted(unknown))}; expected some of {', '.join(BATCHES)}")

    misses, summary = [], [SUMMARY]
    for name in options.recipes or BATCHES:
        steps = count(name, options.only)
        if options.only:
            steps = [step for step in steps if isinstance(step, Kernel)]
            if not steps:
                parser.error(f"{name} launches no kernel called {' or '.join(options.only)}")
        if options.markdown:
            summary.append(summary_of(name, steps))
        else:
            batch, rows = BATCHES[name], rows_of(name, steps, totals=not options.only)
            print(f"{batch.title}, {batch.samples}×{batch.seq_len} tokens\n{plain(rows, steps)}\n", flush=True)
        own = kernel_misses(steps) + ([] if options.only else time_misses(name, steps))
        misses += [f"{name}: {miss}" for miss in own]
    if options.markdown:
        print(markdown(summary))
    for miss in misses:
        print(f"MISSED {miss}", file=sys.stderr)
    return int(bool(misses))


if __name__ == "__main__":
    sys.exit(main())
