"""Rewrite the tables in docs/benchmarks.md, and its plot, from the files in benchmarks/results/."""

import json
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from m2a.bench.cases import GRID, HEADLINE, ON_GPU
from m2a.bench.contenders import labelled
from m2a.bench.table import best_pytorch, describe
from m2a_kernels.backends import FAST

ROOT = Path(__file__).parent.parent
PAGE, PLOT = ROOT / "docs" / "benchmarks.md", ROOT / "docs" / "speed.png"
MARK = "<!-- Everything below is written by benchmarks/report.py. -->"
Results = dict[str, Any]
SPLIT_RIVALS = {"best": "Best PyTorch", "lora": "Plain LoRA", "peft": "PEFT", "frozen": "Frozen"} | {
    label: f"`{label}`" for name, backend in FAST.items() if backend.device == "cuda" for label in labelled(name)
}


def table(title: str, header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    body = list(rows)
    lines = [header, ["---", *["---:"] * (len(header) - 1)], *body]
    return f"### {title}\n\n" + "".join(f"| {' | '.join(line)} |\n" for line in lines) if body else ""


def relative(values: Results, name: str, to: str = "m2a") -> str:
    if name not in values:
        return ""
    first, second = (value["ms"] if isinstance(value, dict) else value for value in (values[name], values[to]))
    return f"{first / second:.2f}" if first < 10 * second else f"{first / second:.0f}"


def ms(time: Results) -> str:
    return f"{float(format(time['ms'], '.3g')):,g} ±{time['noise']:.0%}"


def megabytes(count: int) -> str:
    return f"{count / 1e6:.1f}"


def layers(results: Results) -> dict[str, Results]:
    recorded = results.get("layer", {})
    cases = [case for case in ON_GPU + GRID if str(case) in recorded]
    return {str(case): {"tokens": case.batch * case.seq, "forward": {}} | recorded[str(case)] for case in cases}


def layer_rows(results: Results) -> Iterator[list[str]]:
    for name, case in layers(results).items():
        times = case["times"] | {"best": best_pytorch(case["times"])}
        forward = case["forward"] and case["forward"] | {"best": best_pytorch(case["forward"])}
        rivals = [relative(times, rival) for rival in ("best", "lora", "peft", "frozen", "dense", "m2a, no ids")]
        rate = f"{case['tokens'] / times['m2a']['ms']:.0f}"
        yield [name, ms(times["m2a"]), rate, *rivals, relative(forward, "best"), relative(forward, "lora")]


def split_rows(results: Results, part: str) -> Iterator[list[str]]:
    """`part` is "device" or "host"."""
    key = f"{part}_ms"
    for name, case in layers(results).items():
        if "host_ms" not in case["times"]["m2a"]:
            continue
        times = case["times"] | {"best": best_pytorch(case["times"], key)}
        ours = times["m2a"].get(key)
        cells = [ms({"ms": ours, "noise": times["m2a"][f"{part}_noise"]}) if ours else "not captured"]
        for rival in SPLIT_RIVALS:
            if rival not in times or not ours:
                cells.append("")
            else:
                cells.append(f"{times[rival][key] / ours:.2f}" if key in times[rival] else "not captured")
        yield [name, *cells]


def memory_rows(results: Results) -> Iterator[list[str]]:
    for name, case in layers(results).items():
        if "lora" in case["times"] and case["forward"]:
            best = next(rival for rival, time in case["times"].items() if time is best_pytorch(case["times"]))
            kinds = (case["saved_bytes"], case["peak_bytes"])
            yield [name, *(c for k in kinds for c in (megabytes(k["m2a"]), relative(k, "lora"), relative(k, best)))]


def step_rows(results: Results) -> Iterator[list[str]]:
    for name, case in results.get("step", {}).items():
        times, peaks = case["times"], case.get("peak_bytes")
        others = [relative(times, rival) for rival in ("peft", "peft, an adapter each", "reference", "dense")]
        yield [name, ms(times["m2a"]), *others, *(megabytes(peaks[key]) if peaks else "" for key in ("m2a", "peft"))]


def serving_rows(results: Results) -> Iterator[list[str]]:
    for name, case in results.get("serving", {}).items():
        rivals = [relative(case[kind], rival) for kind in ("times", "step_ms") for rival in ("one lora", "peft")]
        yield [name, ms(case["times"]["m2a"]), f"{case['tokens_per_second']['m2a']:,.0f}", *rivals]


def train_rows(results: Results) -> Iterator[list[str]]:
    for name, run in results.get("train", {}).items():
        scores = [f"{run[key]:.1%}" if key in run else "" for key in ("dev_accuracy", "test_accuracy")]
        yield [name, f"{run['rows']:,}", run["backend"], run["precision"], f"{run['seconds']:.0f}", *scores]


def growth_rows(results: Results) -> Iterator[list[str]]:
    kinds = [("growth", "Tokens, ", "large", "small"), ("ids", "1,000 to 1,000,000 ids: ", "million", "thousand")]
    for section, label, large, small in kinds:
        for name, case in results.get(section, {}).items():
            times, peaks = case["times"], case["peak_bytes"]
            ratios = times[large]["ms"] / times[small]["ms"], peaks[large] / peaks[small]
            yield [label + name, ms(times[small]), ms(times[large]), *(f"{ratio:.2f}" for ratio in ratios)]


def kernel_rows(results: Results) -> Iterator[list[str]]:
    for dtype, case in results.get("kernels", {}).items():
        rates = {name: case["operations"][name] / time["ms"] / 1e6 for name, time in case["times"].items()}
        both = ("Kronecker, forward", "Kronecker, backward")
        total = sum(case["operations"][name] for name in both) / sum(case["times"][name]["ms"] for name in both)
        for name, rate in ({"Kronecker, both passes": total / 1e6} | rates).items():
            shares = [f"{rate / rates[whole]:.0%}" for whole in ("peak", "our GEMM", "PyTorch's GEMM")]
            yield [f"{name}, {dtype}", f"{rate:.0f}", *shares]


def tables(results: Results) -> str:
    fastkron = results.get("fastkron", {})
    parts = [
        table(
            "One projection: time",
            [
                "Case",
                "M2A, ms",
                "Tokens a ms",
                "Best PyTorch",
                "Plain LoRA",
                "PEFT",
                "Frozen",
                "Dense",
                "Ours, no ids",
                "Forward: best PyTorch",
                "Forward: plain LoRA",
            ],
            layer_rows(results),
        ),
        *(
            table(
                f"One projection: {part} time", ["Case", "M2A, ms", *SPLIT_RIVALS.values()], split_rows(results, part)
            )
            for part in ("device", "host")
        ),
        table(
            "One projection: memory",
            ["Case", "Saved, MB", "Plain LoRA", "Best PyTorch", "Peak, MB", "Plain LoRA", "Best PyTorch"],
            memory_rows(results),
        ),
        table(
            "A whole training step",
            [
                "Case",
                "M2A, ms",
                "PEFT",
                "PEFT, an adapter each",
                "Reference backend",
                "Dense",
                "Peak, MB",
                "PEFT's, MB",
            ],
            step_rows(results),
        ),
        table(
            "`generate_batch`",
            ["Case", "M2A, ms", "Tokens a second", "Ours, one LoRA", "PEFT", "A step: ours, one LoRA", "A step: PEFT"],
            serving_rows(results),
        ),
        table(
            "Training on a table",
            ["Data and backbone", "Rows", "Backend", "Precision", "Seconds", "Dev accuracy", "Test accuracy"],
            train_rows(results),
        ),
        table(
            "Stages of `on_gpu.py`",
            ["Stage", "Seconds", "Result"],
            ([name, str(stage["seconds"]), stage["status"]] for name, stage in results.get("stages", {}).items()),
        ),
        table("Growth", ["From, to", "Small, ms", "Large, ms", "Time ratio", "Peak ratio"], growth_rows(results)),
        table("Kernels", ["Kernel", "GFLOP/s", "Of peak", "Of our GEMM", "Of PyTorch's GEMM"], kernel_rows(results)),
        table(
            "Beside FastKron, forward",
            ["Case", "M2A, ms", "FastKron"],
            ([name, ms(case["times"]["m2a"]), relative(case["times"], "fastkron")] for name, case in fastkron.items()),
        ),
    ]
    return f"## {describe(results['hardware'])}\n\n" + "\n".join(part for part in parts if part)


def plotted(results: Results) -> list[str]:
    """Return the cases to draw, or none if a run was cut short or had no PEFT."""
    recorded, names = (
        layers(results),
        [str(case) for case in (ON_GPU[:3] if "gpu" in results["hardware"] else HEADLINE)],
    )
    return names if all(name in recorded and "peft" in recorded[name]["times"] for name in names) else []


def plot(results: Results) -> None:
    recorded, names = layers(results), plotted(results)
    bars = {
        "best": ("M2A, best PyTorch", "#b0b0b0"),
        "peft": ("One LoRA, PEFT", "#e69f00"),
        "m2a": ("M2A, our kernels", "#0072b2"),
        "m2a, no ids": ("One LoRA, our kernels", "#9ccbe8"),
    }
    figure = Figure(figsize=(9, 2.5), layout="constrained")
    for axes, name in zip(figure.subplots(1, len(names), sharey=True), names, strict=True):
        times = recorded[name]["times"] | {"best": best_pytorch(recorded[name]["times"])}
        labels, colours = zip(*bars.values(), strict=True)
        axes.bar_label(axes.barh(labels, [times[key]["ms"] for key in bars], color=colours), fmt="%.3g", padding=2)
        axes.set(xlabel="ms, forward and backward", ylim=(len(bars) - 0.5, -0.5), xmargin=0.2)
        axes.set_title(name, fontsize=10)
        axes.spines[["top", "right"]].set_visible(False)
    figure.suptitle(f"One projection, two attributes. {describe(results['hardware'])}", fontsize=10)
    figure.savefig(PLOT, dpi=110)


def main() -> None:
    machines = [json.loads(path.read_text()) for path in sorted((ROOT / "benchmarks" / "results").glob("*.json"))]
    machines.sort(key=lambda results: ("gpu" not in results["hardware"], -len(layers(results))))
    introduction = PAGE.read_text().partition(MARK)[0]
    PAGE.write_text(f"{introduction}{MARK}\n\n" + "\n".join(map(tables, machines)))
    plot(next(filter(plotted, machines)))


if __name__ == "__main__":
    main()
