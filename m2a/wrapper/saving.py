"""Describe a backbone for a save, make a fresh one ready for what was saved, and move the saved tensors into it."""

import warnings
from collections.abc import Collection, Mapping
from typing import Any

from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from m2a.wrapper import fingerprint, weights
from m2a.wrapper.checkpoint import Base, Description, Frozen
from m2a.wrapper.compat import plain_class, plain_name, uncompiled
from m2a.wrapper.layers import AdaptedLayer
from m2a.wrapper.origin import Origin, is_first_rank
from m2a.wrapper.targets import Target, released_targets, widths
from m2a.wrapper.wrapping import is_classifier

_ADVICE = "Use the backbone, task and number of labels that it was trained with"
OTHER_BACKBONE = "these adapters were trained on another backbone"  # how that warning starts


def describe_base(model: Any, origin: Origin, stored: Collection[str]) -> Base:
    """`stored` names the tensors that are saved whole. The fingerprint is of the others."""
    backbone = uncompiled(model.backbone)
    tokens = [origin.tokens, len(weights.embeddings(backbone)[0].weight)] if origin.tokens else [0, 0]
    others = {name: slot for name, slot in weights.slots(model).items() if name not in stored}
    return Base(
        architecture=plain_class(backbone).__name__,
        dtype=str(model.dtype).removeprefix("torch."),
        tokens=None if tokens[0] == tokens[1] else tokens,
        tied=weights.is_tied(backbone),
        settings=origin.settings(backbone),
        fingerprint=fingerprint.take(backbone, {n: slot for n, slot in others.items() if n.startswith("backbone.")}),
    )


def labels_of(backbone: Any, head: list[str]) -> list[str] | None:
    """Return the names of the classes, if the model has any."""
    names = getattr(backbone.config, "id2label", None) or {}
    if not (head or is_classifier(backbone)) and names == {0: "LABEL_0", 1: "LABEL_1"}:
        return None
    return [names.get(index, f"LABEL_{index}") for index in range(len(names))] or None


def set_labels(config: Any, labels: list[str]) -> None:
    config.id2label = dict(enumerate(labels))
    config.label2id = {label: index for index, label in enumerate(labels)}


def without_removed(
    tensors: dict[str, Tensor], tables: nn.Module, removed: Mapping[str, list[int]]
) -> dict[str, Tensor]:
    """A stock optimiser's momentum can move a row after its id was removed."""
    tensors = dict(tensors)
    for path, table in tables.named_modules(prefix="tables"):
        name, numbers = f"{path}.weight", removed.get(getattr(table, "attribute", ""))
        if numbers and tensors[name][numbers].any():
            tensors[name] = tensors[name].clone()
            tensors[name][numbers] = 0
    return tensors


def prepare(backbone: Any, saved: Description) -> tuple[list[Target], list[str] | None]:
    """Give a fresh backbone the saved one's tokens and ties, and return the targets and the head."""
    if any(isinstance(module, AdaptedLayer) for module in backbone.modules()):
        raise ValueError("the model is already wrapped; load a fresh backbone, or use load_weights")
    if saved.targets is None or saved.head is None:
        return released_targets(backbone, saved.config), None
    modules = {plain_name(path): module for path, module in backbone.named_modules(remove_duplicate=False)}
    _refuse(
        [f"the model has no {n}" for n in [*(target.name for target in saved.targets), *saved.head] if n not in modules]
    )

    per_token, problems = weights.embeddings(backbone), []
    resized = False
    if saved.base.tokens and per_token:
        (before, after), now = saved.base.tokens, len(per_token[0].weight)
        resized = now == before or now < after
    for target in saved.targets:
        layer = modules[target.name]
        found = widths(layer) if isinstance(layer, (nn.Linear, Conv1D, nn.Embedding)) else f"a {type(layer).__name__}"
        expected = (target.d_in, target.d_out * (3 if target.fused else 1))
        if found != expected and not (resized and layer in per_token):
            problems.append(f"{target.name} had the widths {expected}, and the model's is {found}")
    _refuse(problems)

    if resized:
        weights.stop_offloading(backbone, [weights.Slot(module, "weight") for module in per_token])
        backbone.resize_token_embeddings(after, mean_resizing=False)
    if not saved.base.tied and weights.is_tied(backbone):
        weights.untie(backbone)
    return saved.targets, saved.head


def required(trained: set[str], head: list[str], saved: Description, tensors: Collection[str]) -> set[str]:
    """In format 1, the layers of a head that were quantised did not train, and their weights were not saved."""
    paths = tuple(f"backbone.{path}." for path in head)
    if saved.targets is not None or not any(name.startswith(paths) for name in tensors):
        return trained
    return {name for name in trained if not (name.startswith(paths) and name.endswith(".weight"))}


def check_tensors(
    model: nn.Module, tensors: Mapping[str, Tensor], frozen: Mapping[str, Frozen], needed: Collection[str]
) -> None:
    """Refuse saved tensors that do not fit the model, before any is copied."""
    slots = weights.slots(model, aliases=True)
    problems = [f"{name} is missing" for name in sorted(needed) if name not in tensors]
    for name, (values, rows) in [*((name, (tensor, None)) for name, tensor in tensors.items()), *frozen.items()]:
        if name not in slots:
            problems.append(f"the model has no {name}")
            continue
        shape, own = list(values.shape), list(slots[name].tensor.shape)
        if rows is not None:
            shape[0] = max(int(rows.max()) + 1, own[0])
        if shape != own:
            problems.append(f"{name} is {shape}, and the model's is {own}")
    _refuse(problems)


def copy_into(model: Any, tensors: Mapping[str, Frozen]) -> None:
    slots = weights.slots(model, aliases=True)
    weights.stop_offloading(uncompiled(model.backbone), [slots[name] for name in tensors])
    for name, (values, rows) in tensors.items():
        slots[name].write(values, rows)


def restore_base(model: Any, origin: Origin, saved: Description) -> None:
    """Bring back the labels and the settings, and warn if this is another backbone."""
    backbone = uncompiled(model.backbone)
    if saved.labels is not None and len(saved.labels) == len(getattr(backbone.config, "id2label", None) or ()):
        set_labels(backbone.config, saved.labels)
    differences = origin.restore_settings(backbone, saved.base.settings)
    # Until FSDP has sharded a model, the other ranks may have no real weights.
    if is_first_rank() and (
        names := fingerprint.differing(backbone, weights.slots(model, aliases=True), saved.base.fingerprint)
    ):
        differences.append(f"{len(names)} of {len(saved.base.fingerprint)} frozen tensors differ, such as {names[0]}")
    if differences:
        warnings.warn(
            f"{OTHER_BACKBONE} ({saved.backbone or 'one without a name'}), so "
            f"predictions will not be the same: {'; '.join(differences)}",
            stacklevel=4,
        )


def _refuse(problems: list[str]) -> None:
    if problems:
        more = f"; and {len(problems) - 3} more" if len(problems) > 3 else ""
        raise ValueError(f"the checkpoint does not fit this model: {'; '.join(problems[:3])}{more}. {_ADVICE}")
