"""Change a backbone in place: swap in adapted layers, and build the tables that go with them."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from m2a.rows.tables import IdTable, Tables, check_fits
from m2a.wrapper import heads, recomputation, shortcuts
from m2a.wrapper.compat import children_of, execution_device
from m2a.wrapper.config import M2AConfig, active_attributes
from m2a.wrapper.layers import AdaptedLayer, Adapter, Group
from m2a.wrapper.row_layout import draw_logit_factors, initial_row, row_width
from m2a.wrapper.scope import Owner
from m2a.wrapper.targets import Target, find_groups, find_head, find_targets


@dataclass
class Plan:
    """What wrapping will do. Making one checks the settings against the backbone, and changes nothing.

    Args:
        width: of a fine table's row, or 0
        labels: how many logits have a bias, or 0
        bias_width: of a bias table's row, or 0
    """

    targets: list[Target]
    head: list[str]
    width: int
    labels: int
    bias_width: int


def make_plan(backbone: Any, config: M2AConfig, targets: list[Target] | None = None) -> Plan:
    """`targets` are those of a saved model, which no default may change."""
    if not isinstance(backbone, nn.Module) or not hasattr(backbone, "config"):
        raise TypeError(
            f"the model is a {type(backbone).__name__}; expected a Hugging Face model. "
            "m2a_kernels.M2ALinear adapts other modules"
        )
    check_unwrapped(backbone)
    if config.logit_bias and not is_classifier(backbone):
        raise ValueError(f"logit_bias needs a model for sequence classification, not a {type(backbone).__name__}")
    if config.train_backbone and getattr(backbone, "is_quantized", False):
        raise ValueError("train_backbone is set, but a quantised backbone cannot train; load it unquantised")
    if any(getattr(getattr(p, "quant_state", None), "packing_format_for_cpu", False) for p in backbone.parameters()):
        raise ValueError(
            "bitsandbytes has repacked this model's 4-bit weights for inference, and no gradient passes through them; "
            "load it again, and wrap it before its first forward pass"
        )
    targets = find_targets(backbone, config) if targets is None else targets
    labels: Any = backbone.config.num_labels if config.logit_bias else 0  # type: ignore[union-attr]
    bias_width = labels * (1 + config.logit_factors)
    return Plan(targets, find_head(backbone, config), row_width(targets, config), labels, bias_width)


def check_unwrapped(backbone: nn.Module) -> None:
    if any(isinstance(module, AdaptedLayer) for module in backbone.modules()):
        raise ValueError("the model is already wrapped, as wrapping changes it in place; load or copy a fresh one")


def is_classifier(backbone: nn.Module) -> bool:
    return any(cls.__name__.endswith("ForSequenceClassification") for cls in type(backbone).__mro__)


def build_tables(backbone: nn.Module, config: M2AConfig, plan: Plan, *, on_host: bool, empty: bool) -> Tables:
    """With `empty`, the tables have shapes but no memory, and the caller assigns their weights."""
    like = _like(backbone)
    if on_host or empty:
        like["device"] = torch.device("meta" if empty else "cpu")
    columns, counts, active = list(config.attributes), config.counts, active_attributes(config)
    ids, width = sum(counts[name] for name in active), plan.width + plan.bias_width
    check_fits(f"The tables ({ids:,} ids × {width:,} numbers)", ids * width * like["dtype"].itemsize, like["device"])

    def build(name: str, width: int, initial: Tensor | None = None) -> IdTable:
        weight = (
            torch.zeros(counts[name], width, **like) if initial is None else initial.to(**like).repeat(counts[name], 1)
        )
        return IdTable(name, columns.index(name), weight, on_host=on_host, initial=initial)

    fine = [build(name, plan.width, initial_row(name, plan.targets, config)) for name in active if plan.width]
    bias = [build(name, plan.bias_width) for name in active if plan.bias_width]
    for table in bias:
        draw_logit_factors(table.weight.detach(), table.attribute, plan.labels)
    return Tables(fine, bias)


@dataclass
class Adapted:
    """What `adapt` made.

    Args:
        trained: the backbone's parameters that train
        fine: the adapters that have a part of each row, in the row's order
        takes_keyword: whether the backbone can be given `recomputation.KEYWORD`
    """

    trained: list[nn.Parameter]
    fine: list[Adapter]
    takes_keyword: bool


def adapt(backbone: nn.Module, config: M2AConfig, plan: Plan, owner: Owner) -> Adapted:
    for module in backbone.modules():
        # On such a CPU, bitsandbytes repacks 4-bit weights at the first evaluation, and then silently drops gradients.
        if hasattr(module, "support_avx512bf16_for_cpu"):
            module.support_avx512bf16_for_cpu = False  # type: ignore[assignment]

    names = find_groups(backbone, plan.targets)
    trained, swaps = heads.promote(backbone, plan.head), {}
    fine: list[Adapter] = []
    for target in plan.targets:
        base = backbone.get_submodule(target.name)
        adapters = [Adapter(target, config, len(fine) + i, _like(base)) for i in range(2 if target.fused else 1)]
        fine += adapters if target.fine else []
        swaps[base] = AdaptedLayer(base, target, adapters, owner)
        trained += [parameter for adapter in adapters for parameter in adapter.parameters()]
    _swap(backbone, swaps)

    for group in names:
        layers = [layer for layer in map(backbone.get_submodule, group) if type(layer) in (nn.Linear, AdaptedLayer)]
        Group(layers, owner)
    takes_keyword = recomputation.listen_for_keyword(backbone, [each.name for each in plan.targets if each.fine])
    recomputation.prepare(backbone)

    if config.train_backbone:
        trained = list(backbone.parameters())
    return Adapted([parameter for parameter in trained if not is_quantised(parameter)], fine, takes_keyword)


def unwrap(backbone: Any) -> None:
    """Undo `adapt`, in place."""
    shortcuts.undo(backbone)
    for module in backbone.modules():
        if isinstance(group := vars(module).get("group"), Group):
            group.dissolve()
    _swap(backbone, {layer: layer.base for layer in backbone.modules() if isinstance(layer, AdaptedLayer)})
    recomputation.undo(backbone)
    heads.demote(backbone)
    for parameter in backbone.parameters():
        parameter.requires_grad_(not is_quantised(parameter))


def _swap(backbone: nn.Module, swaps: dict[Any, Any]) -> None:
    """Replace layers wherever they stand: one may have several parents, or several names in one."""
    for parent in list(backbone.modules()):
        for name, child in list(children_of(parent).items()):
            if child in swaps:
                setattr(parent, name, swaps[child])


def is_quantised(parameter: Any) -> bool:
    """bitsandbytes can store packed weights under a float dtype, and int8 weights are floats until they move."""
    return type(parameter).__name__ in ("Params4bit", "Int8Params") or not parameter.is_floating_point()


def _like(module: nn.Module) -> dict[str, Any]:
    """Adapters are fp32 on any base but a float64 one."""
    dtype = torch.float64 if next(module.parameters()).dtype == torch.float64 else torch.float32
    return {"device": execution_device(module), "dtype": dtype}
