"""`speed_up`, which applies each part that suits a model, and its report."""

import logging
from collections.abc import Callable, Iterable

from m2a.speed import blocks, packing, projections
from m2a.speed.loss import part as loss
from m2a.speed.outcome import Outcome
from m2a.wrapper.model import M2AModel
from m2a.wrapper.shortcuts import detach, shortcuts_of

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

    Results change only by rounding, and in what dropout draws. The parts are:

    - `projections`: layers that read one input, such as gate and up, share a call
    - `loss`: a language model's loss is computed without holding all logits
    - `packing`: the layers skip padding
    - `blocks`: training runs the transformer's blocks compiled, or with Liger's kernels

    With `loss`, `output.logits` is computed when it is first read, and a head that trains is copied in each call. With
    `packing`, outputs at padded places are placeholders; if your loss reads them, pass `without="packing"`. A call with
    a cache is not packed, so in evaluation pass `use_cache=False`.

    Args:
        without: parts to leave out. Any that an earlier call applied are taken out again.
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
        if name in without:
            detach(model.backbone, name)
            report[name] = Outcome(False, "left out on request")
        elif (earlier := shortcuts_of(model.backbone).get(name)) is not None:
            report[name] = Outcome(True, f"as after an earlier call: {earlier.detail}")
        else:
            report[name] = outcome = apply(model)
            if outcome.applied:
                shortcuts_of(model.backbone)[name].detail = outcome.detail
    logger.info("%s", report)
    return report
