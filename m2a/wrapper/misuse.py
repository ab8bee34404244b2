"""Stop other libraries where they would leave the adapters out with no error. They are known by what they read."""

from typing import Any

# A module that reads a layer's weight to compute that layer itself, with its library's name and the remedy.
_BYPASSING = {
    "liger_kernel.": ("Liger Kernel", "Apply Liger without this kernel (for a head, fused_linear_cross_entropy=False)"),
    "trl.trainer.utils": ("TRL", "Leave that layer out of the targets, or use m2a.M2ATrainer"),
}
# These read the model's dtype only when they have no ref_model, and are about to load the backbone as one.
_LOADING_A_REFERENCE = ("trl.trainer.dpo_trainer", "trl.trainer.kto_trainer")
_ZERO_AT_FIRST = (".coarse_b", ".coarse_d", ".general_b")


def refuse_bypass(reader: str, layer: str) -> None:
    """`reader` is the module whose code asks for an adapted layer's weight."""
    for prefix, (library, remedy) in _BYPASSING.items():
        if reader.startswith(prefix):
            raise RuntimeError(
                f"{library} uses the weight of {layer} without calling that layer, which would leave its adapter out. "
                f"{remedy}"
            )


def refuse_bare_reference(reader: str, model: Any) -> None:
    """`reader` is the module whose code asks for the model's dtype."""
    if reader in _LOADING_A_REFERENCE and _has_trained(model):
        raise ValueError(
            "this model's adapters are trained, and TRL's trainer would take the bare backbone for its reference. "
            "Use m2a.trl.DPOTrainer, whose reference is the model as it is now, or pass a ref_model"
        )


def _has_trained(model: Any) -> bool:
    started_at_zero = [parameter for name, parameter in model.named_parameters() if name.endswith(_ZERO_AT_FIRST)]
    for table in model.tables.of():
        nonzero = table.weight.detach().any(0)
        started_at_zero.append(nonzero if table.initial is None else nonzero[(table.initial == 0).to(nonzero.device)])
    return any(not tensor.is_meta and tensor.any() for tensor in started_at_zero)
