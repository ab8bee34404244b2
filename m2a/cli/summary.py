"""What the terminal says of a finished run: its scores beside the baselines, and what they mean."""

import math
from collections.abc import Iterator
from typing import Any

from m2a.cli import options
from m2a.runs.metrics import BASELINE_NAMES, VIEW_NAMES
from m2a.runs.picture import kept_evaluation

_RIVALS = {"ids_alone": "the ids alone", "majority": "the majority class", "mean": "the mean label"}
_STANDARD_ERRORS = 2


def _comparisons(report: dict[str, Any]) -> Iterator[str]:
    model, loss = report["dev"]["personal"], "log-loss" if report["classes"] else "RMSE"
    beaten = []
    for name, rival in report["baselines"].items():
        lost = ["accuracy"] if report["classes"] and model["accuracy"] <= rival["accuracy"] else []
        lost += [loss] if rival["lead"] <= 0 else []
        if lost:
            yield f"The model does not beat {_RIVALS[name]} in {' or '.join(lost)}."
        elif rival["lead"] <= _STANDARD_ERRORS * rival["lead_error"] or model["rows"] < 2:
            yield f"The model's lead over {_RIVALS[name]} may be chance: it is small for {model['rows']} dev rows."
        else:
            beaten.append(_RIVALS[name])
    if beaten:
        yield f"The model beats {' and '.join(beaten)}."


def _worth_of_ids(report: dict[str, Any]) -> Iterator[str]:
    """Compare a language model with itself: before training, and with its ids hidden."""
    if any(rival["lead"] <= 0 for rival in report["baselines"].values()):
        yield "Training did not lower the perplexity."
    if (hidden := report["dev"].get("general")) is None:
        return
    gain = f"The ids lower the perplexity by {-math.expm1(-max(0, hidden['lead'])):.1%}"
    if hidden["lead"] <= 0:
        yield "The ids do not lower the perplexity."
    elif hidden["lead"] <= _STANDARD_ERRORS * hidden["lead_error"] or hidden["rows"] < 2:
        yield f"{gain}, which may be chance: it is small for {hidden['rows']} dev rows."
    else:
        yield f"{gain}."


def _cautions(report: dict[str, Any]) -> Iterator[str]:
    rows = report["rows"]["dev"]
    for name, count in report["dev_unknown_ids"].items():
        if count:
            yield f"In the dev set, {count} of {rows} rows have an unknown {options.printable(name)}."
    if any((empty := report["empty_texts"]).values()):
        yield f"The text is empty in {empty['train']} training rows and {empty['dev']} dev rows."


def training_summary(report: dict[str, Any]) -> str:
    """Put a run's `metrics.json` into words."""
    views = VIEW_NAMES if len(report["dev"]) > 1 else {"personal": "no ids"}
    scores = {f"model, {views[view]}": values for view, values in report["dev"].items()}
    scores |= {BASELINE_NAMES[name]: values for name, values in report["baselines"].items()}
    compare = _worth_of_ids if "perplexity" in report["dev"]["personal"] else _comparisons
    lines = ["On the dev set:", options.score_table(scores), *compare(report), *_cautions(report)]
    lines.append(
        f"Trained on {report['rows']['train']} rows in {report['seconds']:.0f} s, on the {report['backend']} backend "
        f"in {report['precision']}. Kept the checkpoint of epoch {kept_evaluation(report, 'personal')['epoch']:.3g}."
    )
    return "\n".join(lines)
