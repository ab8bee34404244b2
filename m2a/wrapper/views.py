"""What one combination of ids adds to a backbone, as plain terms. Merging and exporting start from these."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from m2a.wrapper import weights
from m2a.wrapper.compat import execution_device
from m2a.wrapper.layers import AdaptedLayer
from m2a.wrapper.scope import Binding
from m2a_kernels import Kron, LoRA


class View(NamedTuple):
    """All that the adapters do to one sample. Its tensors are detached, and may share the model's memory.

    Args:
        terms: by layer name, the terms of each of its adapters: one, or a fused layer's query's and value's. A LoRA has
            no ids, gate or dropout, and a Kronecker term's table has one row. Those that do not apply are left out.
        bias: [labels], for the logits
    """

    terms: dict[str, list[list[LoRA | Kron]]]
    bias: Tensor | None


@torch.no_grad()
def view_of(backbone: nn.Module, binding: Binding | None, bias: Tensor | None) -> View:
    """`binding` and `bias` are those of one sample. Under FSDP2 every rank must call this."""
    terms = {}
    for layer in backbone.modules():
        if isinstance(layer, AdaptedLayer):
            adapters = weights.plain_copy(layer.adapters) if weights.has_shards(layer.adapters) else layer.adapters
            device = execution_device(layer.base)
            terms[layer.name] = [_plain_terms(adapter, binding, device) for adapter in adapters]
    return View(terms, None if bias is None else bias[0])


def over_inputs(layer: AdaptedLayer, matrix: Tensor) -> Tensor:
    """Give a matrix a column for each of the layer's inputs. An embedding's adapter has one token's alone."""
    return matrix if layer.token is None else F.pad(matrix, (layer.token, layer.num_embeddings - layer.token - 1))


def _plain_terms(adapter: Any, binding: Binding | None, device: torch.device) -> list[LoRA | Kron]:
    lora, kron = adapter.terms(binding)
    terms: list[LoRA | Kron] = []
    for term in [*lora, *kron]:
        if term.ids is not None and term.ids[0] < 0:
            continue
        if isinstance(term, Kron):
            c = term.c.detach().to(device)
            terms.append(Kron(c, term.d.detach().to(c), term.ids.to(device), term.scale))
        elif times := 1.0 if term.gate is None else float(term.gate):
            a, b = (factor.detach().reshape(factor.shape[-2:]).to(device) for factor in (term.a, term.b))
            terms.append(LoRA(a, b, term.scale * times))
    return terms
