"""The picture of a run: dev curves and baselines, a confusion matrix, and accuracy by how often an id was seen."""

import warnings
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from m2a.runs.metrics import BASELINE_NAMES, VIEW_NAMES

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_COLOURS = {"personal": "#1f6fb2", "general": "#e08214"}
_BASELINE_LINES = {"ids_alone": ("#2e8b57", "--"), "majority": ("0.45", ":"), "mean": ("0.45", ":")}
_MAX_CLASSES_SHOWN = 20
_MAX_ATTRIBUTES_SHOWN = 3


def shortened(name: str) -> str:
    name = " ".join(name.split())
    return name if len(name) <= 18 else name[:17] + "…"


def kept_evaluation(report: dict[str, Any], view: str) -> dict[str, Any]:
    """Return the entry of `history` that scored the saved model. Separation can move the general view further on."""
    loss = "log_loss" if report["classes"] or "perplexity" in report["dev"][view] else "rmse"
    best = report.get("best_step")
    entries = [entry for entry in report["history"] if view in entry and (not best or entry.get("step", best) == best)]
    return min(entries, key=lambda entry: abs(entry[view][loss] - report["dev"][view][loss]))


def _draw_curve(axes: "Axes", report: dict[str, Any], metric: str, title: str) -> None:
    for view in report["dev"]:
        points = [(entry["epoch"], entry[view][metric]) for entry in report["history"] if view in entry]
        name = VIEW_NAMES[view] if len(report["dev"]) > 1 else "no ids"
        axes.plot(*zip(*points, strict=True), "o-", color=_COLOURS[view], label=name)
    for name, scores in report.get("baselines", {}).items():
        if name in _BASELINE_LINES:  # A language model before training is so far off that it would flatten the curves.
            colour, dashes = _BASELINE_LINES[name]
            axes.axhline(scores[metric], color=colour, linestyle=dashes, label=BASELINE_NAMES[name])
    kept = [
        (entry["epoch"], entry[view][metric]) for view in report["dev"] for entry in [kept_evaluation(report, view)]
    ]
    axes.plot(*zip(*kept, strict=True), "o", color="black", markersize=13, fillstyle="none", label="kept checkpoint")
    joint = [entry["epoch"] for entry in report["history"] if entry["phase"] == "joint"]
    if len(joint) < len(report["history"]):
        axes.axvspan(joint[-1], report["history"][-1]["epoch"], color="0.92", label="separation")
    axes.set(title=title, xlabel="epoch")
    axes.margins(0.08)


def _draw_confusion(axes: "Axes", report: dict[str, Any]) -> None:
    counts = np.array(report["confusion"])
    shown = np.sort(np.argsort(-counts.sum(1), kind="stable")[:_MAX_CLASSES_SHOWN])
    shares = (counts / np.maximum(counts.sum(1, keepdims=True), 1))[np.ix_(shown, shown)]
    axes.imshow(shares, cmap="Blues", vmin=0, vmax=1, aspect="auto")
    names = [shortened(report["classes"][index]) for index in shown]
    slant: dict[str, Any] = {"rotation": 45, "ha": "right"} if sum(map(len, names)) > 30 else {}
    axes.set_xticks(range(len(names)), names, **slant)
    axes.set_yticks(range(len(names)), names)
    if len(shown) <= 10:
        for (row, column), share in np.ndenumerate(shares):
            count = str(counts[shown[row], shown[column]])
            axes.text(column, row, count, ha="center", va="center", color="white" if share > 0.6 else "black")
    part = f" ({len(shown)} commonest classes)" if len(shown) < len(counts) else ""
    axes.set(title=f"Dev confusion{part}", xlabel="predicted", ylabel="true")


def _draw_times_seen(axes: "Axes", attribute: str, views: dict[str, Any], metric: str, name: str) -> None:
    for offset, (view, groups) in zip((-0.2, 0.2), views.items(), strict=True):
        heights = [scores[metric] for scores in groups.values()]
        axes.bar(np.arange(len(groups)) + offset, heights, 0.4, color=_COLOURS[view], label=VIEW_NAMES[view])
    ticks = [f"{group}\nn={scores['rows']}" for group, scores in views["personal"].items()]
    axes.set_xticks(range(len(ticks)), ticks, fontsize=8)
    axes.set(title=f"Dev {name} by {shortened(attribute)}", xlabel="training rows with the same id")


def draw_run(report: dict[str, Any], path: Path) -> None:
    """Draw a run's `metrics.json`."""
    import matplotlib  # Here, so that the commands that draw nothing start sooner.
    from matplotlib.figure import Figure

    classes = bool(report["classes"])
    attributes = list(report["by_times_seen"].items())[:_MAX_ATTRIBUTES_SHOWN]
    panels = (3 if classes else 1) + len(attributes)
    columns = 2 if panels == 4 else min(panels, 3)
    rows = -(-panels // columns)
    # Class and column names are the user's text: a `$` in one is not mathematics.
    style: Any = {"text.parse_math": False, "text.usetex": False, "axes.spines.top": False, "axes.spines.right": False}
    with matplotlib.rc_context(style), warnings.catch_warnings():
        warnings.filterwarnings("ignore", message="Glyph .* missing")
        figure = Figure(figsize=(4.6 * columns, 3.6 * rows + 0.4), layout="constrained")
        grid = (figure.add_subplot(rows, columns, index + 1) for index in range(panels))
        metric, name = ("accuracy", "accuracy") if classes else ("rmse", "RMSE")
        if "perplexity" in report["dev"]["personal"]:
            metric = name = "perplexity"
        _draw_curve(next(grid), report, metric, f"Dev {name} ({'higher' if classes else 'lower'} is better)")
        if classes:
            _draw_curve(next(grid), report, "log_loss", "Dev log-loss (lower is better)")
            _draw_confusion(next(grid), report)
        for attribute, views in attributes:
            _draw_times_seen(next(grid), attribute, views, metric, name)
        entries = figure.axes[0].get_legend_handles_labels()
        figure.legend(*entries, loc="outside upper center", ncols=3 * columns - 1, frameon=False)
        figure.savefig(path, dpi=110)
