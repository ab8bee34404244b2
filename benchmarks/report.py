"""Rewrite the tables in docs/benchmarks.md, and its plot, from the files in benchmarks/results/.

The tables show the hardest rivals. The files also have the others, forward passes alone, and what autograd saves.
"""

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
SPLIT_RIVALS = {"best": "PyTorch", "lora": "plain LoRA", "peft": "PEFT", "frozen": "the frozen layer"} | {
    label: f"`{label}`" for name, backend in FAST.items() if backend.device == "cuda" for label in labelled(name)
}
KERNELS = ("Kronecker, forward", "Kronecker, backward", "LoRA, forward", "LoRA, backward", "our GEMM", "PyTorch's GEMM")


def table(title: str, header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """Leave out a column that is empty, and a table without rows."""
    columns = [column for column in zip(header, *rows, strict=True) if any(column[1:])]
    if not columns:
        return ""
    heading, *body = ("| " + " | ".join(line) + " |\n" for line in zip(*columns, strict=True))
    return f"### {title}\n\n{heading}|---|{'---:|' * (len(columns) - 1)}\n{''.join(body)}"


def lead(ratio: float) -> str:
    """Say how M2A compares with a rival that takes `ratio` times as long."""
    factor = max(ratio, 1 / ratio)
    if round(factor, 2) == 1:
        return "level"
    return f"{factor:.{2 if factor < 10 else 0}f}× {'faster' if ratio > 1 else 'slower'}"


def against(times: Results, rival: str) -> str:
    return lead(times[rival]["ms"] / times["m2a"]["ms"]) if rival in times else ""


def ms(time: Results) -> str:
    return f"{float(format(time['ms'], '.3g')):,g} ±{time['noise']:.0%}"


def megabytes(peaks: Results, name: str) -> str:
    return f"{peaks[name] / 1e6:,.{1 if peaks[name] < 1e8 else 0}f}" if name in peaks else ""


def layers(results: Results) -> dict[str, Results]:
    recorded = results.get("layer", {})
    return {str(case): recorded[str(case)] for case in ON_GPU + GRID + ON_CPU if str(case) in recorded}


def layer_rows(results: Results) -> Iterator[list[str]]:
    for name, case in layers(results).items():
        times, peaks = case["times"] | {"best": best_pytorch(case["times"])}, case.get("peak_bytes", {})
        rivals = [against(times, rival) for rival in ("best", "lora", "peft", "m2a, no ids")]
        yield [name, ms(times["m2a"]), *rivals, megabytes(peaks, "m2a"), megabytes(peaks, "lora")]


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
                cells.append(lead(times[rival][key] / ours) if key in times[rival] else "not captured")
        yield [name, *cells]


def step_rows(results: Results) -> Iterator[list[str]]:
    for name, case in results.get("step", {}).items():
        times, peaks = case["times"], case.get("peak_bytes", {})
        rivals = [against(times, rival) for rival in ("peft", "peft, an adapter each", "dense")]
        yield [name, ms(times["m2a"]), *rivals, megabytes(peaks, "m2a"), megabytes(peaks, "peft")]


def best_peft(values: Results, key: Callable[[Any], float] = float) -> Results:
    """Add the best of PEFT's settings by this measure."""
    return values | {"best": min((value for name, value in values.items() if name.startswith("peft")), key=key)}


def time_and_peak(case: Results) -> tuple[Results, Results]:
    return best_peft(case["times"], itemgetter("ms")), best_peft(case["peak_bytes"])


def speed_up_rows(results: Results) -> Iterator[list[str]]:
    for name, case in results.get("speed_up", {}).items():
        times, peaks = time_and_peak(case)
        rivals = [against(times, rival) for rival in ("peft", "best", "peft, Liger")]
        yield [name, ms(times["m2a"]), *rivals, *(megabytes(peaks, key) for key in ("m2a", "peft", "best"))]


def trainer_rows(results: Results) -> Iterator[list[str]]:
    for name, case in results.get("trainers", {}).items():
        rates = best_peft(case["tokens_per_second"], lambda rate: -rate)
        rivals = [lead(rates["m2a"] / rates[rival]) for rival in ("peft", "best")]
        yield [
            name,
            f"{rates['m2a']:,.0f}",
            *rivals,
            *(f"{case['start_up_seconds'][key]:.0f}" for key in ("m2a", "peft")),
        ]


def part_rows(results: Results) -> Iterator[list[str]]:
    for name, case in results.get("parts", {}).items():
        for variant, time in case["times"].items():
            yield [name if variant == "m2a" else variant, ms(time), megabytes(case["peak_bytes"], variant)]


def serving_rows(results: Results) -> Iterator[list[str]]:
    for name, case in results.get("serving", {}).items():
        rivals = [against(case["times"], rival) for rival in ("peft", "one lora")]
        yield [name, f"{case['tokens_per_second']['m2a']:,.0f}", *rivals]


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
            yield [label + name, *(f"{ratio:.2f}×" for ratio in ratios)]


def kernel_rows(results: Results) -> Iterator[list[str]]:
    for dtype, case in results.get("kernels", {}).items():
        rates = {name: case["operations"][name] / time["ms"] / 1e6 for name, time in case["times"].items()}
        shares = [f"{rates[name] / rates['peak']:.0%}" for name in KERNELS]
        yield [dtype, f"{rates['peak']:.0f}", *shares]


def tables(results: Results) -> str:
    fastkron = results.get("fastkron", {})
    split_header = ["Case", "ms", *(f"Against {rival}" for rival in SPLIT_RIVALS.values())]
    parts = [
        table(
            "A language model's step, with `speed_up`",
            ["Case", "ms", "Against PEFT", "Against PEFT's best", "Against Liger", "Peak MB", "PEFT's", "PEFT's best"],
            speed_up_rows(results),
        ),
        table(
            "Trainers on real text",
            ["Case", "Tokens a second", "Against PEFT", "Against PEFT's best", "Start-up seconds", "PEFT's"],
            trainer_rows(results),
        ),
        table("Each part of `speed_up`", ["Case", "ms", "Peak MB"], part_rows(results)),
        table(
            "One projection",
            [
                "Case",
                "ms",
                *(f"Against {rival}" for rival in ("PyTorch", "plain LoRA", "PEFT", "our LoRA")),
                "Peak MB",
                "Plain LoRA's",
            ],
            layer_rows(results),
        ),
        *(
            table(f"One projection: {part} time", split_header, split_rows(results, part))
            for part in ("device", "host")
        ),
        table(
            "Other steps",
            ["Case", "ms", "Against PEFT", "Against PEFT, an adapter each", "Against dense", "Peak MB", "PEFT's"],
            step_rows(results),
        ),
        table(
            "`generate_batch`", ["Case", "Tokens a second", "Against PEFT", "Against our LoRA"], serving_rows(results)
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
        table("Growth", ["From, to", "Time", "Peak memory"], growth_rows(results)),
        table("Share of the CPU's peak rate", ["dtype", "Peak GFLOP/s", *KERNELS], kernel_rows(results)),
        table(
            "Beside FastKron",
            ["Forward pass", "ms", "Against FastKron"],
            ([name, ms(case["times"]["m2a"]), against(case["times"], "fastkron")] for name, case in fastkron.items()),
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
        "best": ("PEFT's fastest or smallest setting:\ncompiled, chunked loss", "#f3cf80"),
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
