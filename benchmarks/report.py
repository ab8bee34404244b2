"""Rewrite the tables in docs/benchmarks.md, and its plot, from the files in benchmarks/results/."""

import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from operator import itemgetter
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from m2a.bench.cases import GRID, ON_CPU, ON_GPU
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
    cases = [case for case in ON_GPU + GRID + ON_CPU if str(case) in recorded]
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


def best_peft(values: Results, key: Callable[[Any], float] = float) -> Results:
    """Add the best of PEFT's settings by this measure."""
    return values | {"best": min((value for name, value in values.items() if name.startswith("peft")), key=key)}


def time_and_peak(case: Results) -> tuple[Results, Results]:
    return best_peft(case["times"], itemgetter("ms")), best_peft(case["peak_bytes"])


def speed_up_rows(results: Results) -> Iterator[list[str]]:
    for name, case in results.get("speed_up", {}).items():
        times, peaks = time_and_peak(case)
        sizes = [f"{peaks[key] / 1e6:,.0f}" for key in ("m2a", "peft", "best")]
        yield [name, ms(times["m2a"]), *(relative(times, rival) for rival in ("peft", "best", "peft, Liger")), *sizes]


def trainer_rows(results: Results) -> Iterator[list[str]]:
    for name, case in results.get("trainers", {}).items():
        rates = case["tokens_per_second"]
        for contender, rate in rates.items():
            ours, seconds = contender == "m2a", f"{case['start_up_seconds'][contender]:.0f}"
            title, lead = contender.replace("peft", "PEFT").replace("m2a", "M2A"), f"{rates['m2a'] / rate:.2f}"
            yield [name * ours, title, f"{rate:,.0f}", "" if ours else lead, seconds]


def part_rows(results: Results) -> Iterator[list[str]]:
    for name, case in results.get("parts", {}).items():
        times, peaks = case["times"], case["peak_bytes"]
        for variant, time in times.items():
            title = name if variant == "m2a" else variant
            yield [title, ms(time), relative(times, variant), f"{peaks[variant] / 1e6:,.0f}"]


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
            "A language model's step, with `speed_up`",
            ["Case", "M2A, ms", "PEFT", "PEFT's best", "PEFT with Liger", "Peak, MB", "PEFT's", "PEFT's best"],
            speed_up_rows(results),
        ),
        table(
            "Trainers on real text",
            ["Case", "Contender", "Tokens a second", "M2A is faster by", "Start-up, s"],
            trainer_rows(results),
        ),
        table("Each part of `speed_up`", ["Case", "ms", "Time ratio", "Peak, MB"], part_rows(results)),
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
            "Other steps, without `speed_up`",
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


def headline(machines: Sequence[Results]) -> tuple[str, Results]:
    """Return the step to draw and its machine: one in bf16 if there is any, and then one on a GPU."""
    steps = [(name, results) for results in machines for name in results.get("speed_up", {})]
    return max(steps, key=lambda step: ("bf16" in step[0], "gpu" in step[1]["hardware"], step[0].startswith("Llama")))


def plot(name: str, results: Results) -> None:
    times, peaks = time_and_peak(results["speed_up"][name])
    bars = {
        "peft": ("PEFT, one LoRA", "#e69f00"),
        "best": ("PEFT at its best: compiled, chunked loss", "#f3cf80"),
        "m2a": ("M2A, one LoRA and 100,000 users", "#0072b2"),
    }
    panels = {
        "Seconds a step": [times[key]["ms"] / 1e3 for key in bars],
        "Peak memory beyond the weights, GB": [peaks[key] / 1e9 for key in bars],
    }
    figure, (labels, colours) = Figure(figsize=(9, 2.2), layout="constrained"), zip(*bars.values(), strict=True)
    for axes, (title, values) in zip(figure.subplots(1, 2, sharey=True), panels.items(), strict=True):
        axes.bar_label(axes.barh(labels, values, color=colours), fmt="%.2f", padding=2)
        axes.set(xlabel=title, ylim=(len(bars) - 0.5, -0.5), xmargin=0.2)
        axes.spines[["top", "right"]].set_visible(False)
    figure.suptitle(f"A training step: {name}. Less is better.\n{describe(results['hardware'])}", fontsize=10)
    figure.savefig(PLOT, dpi=110)


def main() -> None:
    machines = [json.loads(path.read_text()) for path in sorted((ROOT / "benchmarks" / "results").glob("*.json"))]
    machines.sort(
        key=lambda results: ("gpu" not in results["hardware"], "speed_up" not in results, -len(layers(results)))
    )
    introduction = PAGE.read_text().partition(MARK)[0]
    PAGE.write_text(f"{introduction}{MARK}\n\n" + "\n".join(map(tables, machines)))
    plot(*headline(machines))


if __name__ == "__main__":
    main()
