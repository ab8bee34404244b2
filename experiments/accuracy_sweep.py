"""Test the accuracy guarantee on random calls, most of them tiny: that is where an error is a matter of luck.

    python -m experiments.accuracy_sweep [--backend cpu] [--calls 10000] [--first 0] [--thin]

Call number i is the same on every machine, so `--first i --calls 1` repeats it. Exits with 1 if the guarantee breaks.
"""

import argparse
import random
import sys
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

import torch

from m2a_kernels.backends import FAST
from m2a_kernels.checks import accuracy
from m2a_kernels.checks.cases import Case, Output
from m2a_kernels.checks.problem import Target

DTYPES = (torch.float32, torch.bfloat16, torch.float16)


def draw(number: int, backend: str, *, thin: bool = False) -> tuple[Case, Target]:
    """Half of the calls have no narrow size, though many come close; a third have only a token or two.

    With `thin`, LoRA's factors may be tables, and the Kronecker terms are narrow.
    """
    rng = random.Random(number)
    least, longest = rng.choice((1, accuracy.NARROW)), rng.choice((2, 60, 60))

    def size(largest: int, least: int = 1) -> int:
        return round(least * (largest / least) ** rng.random() ** 2)

    p, q, m, n = (size(24, least) for _ in range(4))
    if thin:
        q, m = size(8, least), size(8, least)
        p, n = size(40, 2 * m), size(40, 2 * q)
    ranks = tuple(size(40, least) for _ in range(rng.randint(0, 2)))
    kron = tuple(
        rng.choice([(p, q, m, n), (p, q, m, n) if thin else (q, p, n, m)]) for _ in range(rng.randint(not ranks, 3))
    )
    source = rng.choice(("weight", "transposed", "base", "none"))
    output = Output(m * n, ranks, kron, source, rng.random() < 0.5, (rng.randint(0, 2),), rng.choice((0.0, 0.3)))
    if thin:
        output = replace(output, tables=tuple(rng.choice(("ab", "ab", "a", "b", "")) for _ in ranks))
    packed, samples = rng.random() < 0.5, size(6)
    first = size(longest)
    lengths = (first, *(size(longest) - 1 if packed else first for _ in range(samples - 1)))
    ids = tuple(rng.randint(-1, 4) for _ in range(samples))
    case = Case(p * q, (output,) * rng.choice((1, 1, 2)), lengths, packed, rng.random() < 0.5, ids=ids)
    device = torch.device(FAST[backend].device)
    return case, Target(backend, device, rng.choice(DTYPES), rng.choice(FAST[backend].schedules))


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description="Test the accuracy guarantee on random calls.")
    parser.add_argument("--backend", choices=tuple(FAST), default="cpu")
    parser.add_argument("--calls", type=int, default=10_000)
    parser.add_argument("--first", type=int, default=0, help="the number of the first call")
    parser.add_argument("--thin", action="store_true", help="a LoRA for each id, and narrow Kronecker terms")
    args = parser.parse_args(argv)

    counts: Counter[str] = Counter()
    worst_share = worst_epsilons = 0.0
    for number in range(args.first, args.first + args.calls):
        case, target = draw(number, args.backend, thin=args.thin)
        errors = accuracy.measure(case, target, number)
        beyond = {name: error for name, error in errors.items() if not error.within_rule}
        for error in errors.values():
            small = accuracy.is_small(error, case)
            counts["small" if small else "other"] += 1
            worst_share = max(worst_share, 0 if small else error.ours / error.limit)
        for name, epsilons in accuracy.in_epsilons(beyond, case, target, number).items():
            error = beyond[name]
            excused = accuracy.is_excused(error, case, epsilons)
            counts["excused" if excused else "broken"] += 1
            worst_epsilons = max(worst_epsilons, epsilons)
            print(
                f"call {number}, {name}, {target.dtype}, {int(error.exact.count_nonzero())} non-zero elements: "
                f"{error.ours / error.limit:.2f}× the rule's limit, {epsilons:.2f} ε{'' if excused else ', BROKEN'}",
                flush=True,
            )
    print(f"{counts['small'] + counts['other']:,} results of {args.calls:,} calls on the {args.backend} backend.")
    print(f"{counts['other']:,} are not small; the worst of them is at {worst_share:.2f} of the rule's limit.")
    print(f"{counts['excused']:,} small ones exceed the rule and keep the second limit.")
    print(f"The worst beyond the rule errs by {worst_epsilons:.2f} ε; the second limit is {accuracy.EPSILONS:g} ε.")
    print(f"{counts['broken']:,} break the guarantee.")
    return int(counts["broken"] > 0)


if __name__ == "__main__":
    sys.exit(main())
