"""`m2a bench`: time every available backend and schedule beside the baselines."""

import argparse
import json
from pathlib import Path

FORMAT_VERSION = 1


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--out", type=Path, default=Path("m2a-bench.json"), help="the JSON to write (%(default)s)")
    parser.add_argument("--overwrite", action="store_true", help="replace that file if it exists")
    parser.add_argument("--device", choices=["cpu", "cuda"], help="the GPU by default, if there is one")
    parser.add_argument("--rounds", type=int, default=15, help="turns for each contender (%(default)s)")
    parser.add_argument("--quick", action="store_true", help="leave out the compiled, dense and PEFT rivals")


def run(args: argparse.Namespace) -> int:
    if args.rounds < 1:
        raise ValueError(f"--rounds is {args.rounds}; expected at least 1")
    if args.out.is_dir():
        raise ValueError(f"--out {args.out} is a folder; expected a file name")
    if args.out.exists() and not args.overwrite:
        raise ValueError(f"{args.out} exists; pass --overwrite, or another --out")

    import torch

    from m2a.bench import cases, table, timing

    if args.device == "cuda" and not torch.cuda.is_available():
        raise ValueError("--device is cuda, but PyTorch sees no GPU")
    device = torch.device(args.device or ("cuda" if torch.cuda.is_available() else "cpu"))
    facts = timing.hardware(device)
    print(f"{table.describe(facts)}. Medians of {args.rounds} turns; ± is half the interquartile range.")
    args.out.parent.mkdir(parents=True, exist_ok=True)
    results = {}
    for case in cases.ON_GPU if device.type == "cuda" else cases.ON_CPU:
        results[str(case)] = times = table.measure(case, device, args.rounds, quick=args.quick, backends=True)
        print(f"\n{table.lay_out(case, times)}", flush=True)
        report = {"format_version": FORMAT_VERSION, "hardware": facts, "cases": results}
        args.out.write_text(json.dumps(report, indent=1) + "\n")
    print(f"\nWrote {args.out}")
    return 0
