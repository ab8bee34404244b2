"""`speed_up`, which applies each part that suits a model, and its report."""

import logging
from collections.abc import Callable, Iterable

from m2a.speed import blocks, packing, projections
from m2a.speed.loss import part as loss
from m2a.speed.outcome import Outcome
from m2a.wrapper.model import M2AModel
from m2a.wrapper.shortcuts import shortcuts_of

logger = logging.getLogger("m2a")

# In the order in which they are applied. Each attaches a shortcut under its name, or changes nothing.
PARTS: dict[str, Callable[[M2AModel], Outcome]] = {
    "projections": projections.apply,
    "loss": loss.apply,
    "packing": packing.apply,
    "blocks": blocks.apply,
}


class Report(dict[str, Outcome]):
    """Each part's outcome, by name. Printed, it has a line for each."""

    def __repr__(self) -> str:
        return "\n".join(f"{name}: {'' if applied else 'not applied: '}{why}" for name, (applied, why) in self.items())


def speed_up(model: M2AModel, *, without: str | Iterable[str] = ()) -> Report:
    """Make the model's training steps faster, in place, and return what was applied and what could not be.

    Args:
        without: parts to leave out
    """
    if not isinstance(model, M2AModel):
        raise TypeError(
            f"the model is a {type(model).__name__}; expected what m2a.get_m2a_model returns. "
            "For a plain LoRA, wrap it with an M2AConfig that has no attributes"
        )
    without = {without} if isinstance(without, str) else set(without)
    if unknown := without - PARTS.keys():
        raise ValueError(f"without has {min(map(str, unknown))!r}; the parts are {list(PARTS)}")
    report = Report()
    for name, apply in PARTS.items():
        if name in shortcuts_of(model.backbone):
            report[name] = Outcome(True, "applied by an earlier call")
        else:
            report[name] = Outcome(False, "left out on request") if name in without else apply(model)
    logger.info("%s", report)
    return report
