"""Merge one view of a wrapped model into its weights, so that it runs without m2a."""

from collections import ChainMap
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from m2a.wrapper import weights
from m2a.wrapper.compat import offload_hook
from m2a.wrapper.layers import AdaptedLayer
from m2a.wrapper.origin import MERGED
from m2a.wrapper.targets import find_output, is_transposed
from m2a.wrapper.views import View, over_inputs
from m2a.wrapper.weights import Slot
from m2a.wrapper.wrapping import is_quantised, unwrap
from m2a_kernels import Kron, LoRA


@torch.no_grad()
def merge(backbone: Any, view: View, head: list[str]) -> Any:
    """Return a plain copy of the backbone that computes what the view's sample gets."""
    for layer in _adapted(backbone):
        # FSDP2 hides the class of a quantised weight, but not its shape.
        d_in = layer.in_features if layer.token is None else layer.num_embeddings
        packed = is_quantised(layer.weight) or layer.weight.numel() != d_in * layer.out_features
        if packed or type(layer.weight) not in (nn.Parameter, DTensor):
            raise ValueError(
                f"cannot merge into {layer.name}, which is quantised or flattened. "
                "Save the adapters, load them on a plain copy of the backbone, and merge that"
            )
    merged, bias = weights.plain_copy(backbone), view.bias
    outputs = [] if bias is None or not bias.any() else [merged.get_submodule(find_output(merged, head))]
    outputs = [getattr(layer, "base", layer) for layer in outputs]
    if outputs and outputs[0].bias is None:
        raise ValueError(f"cannot merge the logit bias: {type(merged).__name__}'s head has no bias to hold it")
    changes = [Slot(layer.base, "weight") for layer in _adapted(merged)] + [Slot(layer, "bias") for layer in outputs]
    if weights.any_tied(merged, changes):
        weights.untie(merged)
    for layer in _adapted(merged):
        if not any(view.terms[layer.name]):
            continue
        deltas: list[Any] = [sum(map(_delta, terms)) for terms in view.terms[layer.name]]
        delta = torch.cat([deltas[0], torch.zeros_like(deltas[0]), deltas[1]]) if layer.fused else deltas[0]
        delta = over_inputs(layer, delta)
        _add(Slot(layer.base, "weight"), delta.t() if is_transposed(layer) else delta, layer.name)
        setattr(layer.base, MERGED, True)
    if bias is not None and outputs:
        _add(Slot(outputs[0], "bias"), bias, "the head")
    unwrap(merged)
    for name, parameter in merged.named_parameters():
        if not parameter.is_meta:
            _check_finite(parameter, name)
    return merged


def _adapted(backbone: nn.Module) -> list[Any]:
    return [module for module in backbone.modules() if isinstance(module, AdaptedLayer)]


def _add(slot: Slot, delta: Tensor, path: str) -> None:
    """The sum is a new tensor, as the old one may be shared. If that was offloaded, this one is in host memory."""
    old = slot.read()
    new = (old + delta.to(old.device)).to(old.dtype).contiguous()
    _check_finite(new, f"{path}.{slot.name}")
    if slot.offloaded:
        hook = offload_hook(slot.module)
        hook.weights_map = ChainMap({slot.name: new}, hook.weights_map)
        hook.tied_params_names.discard(slot.name)
    else:
        setattr(slot.module, slot.name, nn.Parameter(new))


def _check_finite(tensor: Tensor, name: str) -> None:
    if not tensor.isfinite().all():
        raise ValueError(f"merging would put non-finite values in {name} ({tensor.dtype}); nothing was changed")


def _delta(term: LoRA | Kron) -> Tensor:
    """Return the change to the weight, [d_out, d_in]."""
    product = term.b @ term.a if isinstance(term, LoRA) else torch.kron(term.c, term.d[0].contiguous()).t()
    return product * term.scale
