"""M2A written as in the paper: build each sample's whole weights, and run the plain backbone on that sample alone."""

import torch
from torch.func import functional_call
from transformers.pytorch_utils import Conv1D


class DenseModel:
    """Copies a wrapped model's trainable parameters, and shares no code with it.

    Args:
        plain: the same backbone, never wrapped
    """

    def __init__(self, wrapped, plain):
        self.plain, self.config = plain, wrapped.m2a_config
        self.parameters = {name: p.detach().clone().requires_grad_() for name, p in wrapped.state_dict().items()}
        self.adapters = list(dict.fromkeys(n.split(".fine_")[0].split(".coarse_")[0] for n in self.parameters))
        self.adapters = [name for name in self.adapters if name[:-1].endswith(".adapters.")]

    def logits(self, input_ids, attribute_ids):
        rows = []
        for tokens, ids in zip(input_ids, attribute_ids.tolist(), strict=True):
            logits = functional_call(self.plain, self.weights(ids), (tokens[None],)).logits
            for index, id_ in enumerate(self.active(ids)):
                if self.config.logit_bias and id_ >= 0:
                    logits = logits + self.parameters[f"tables.bias.{index}.weight"][id_]
            rows.append(logits)
        return torch.cat(rows)

    def active(self, ids):
        return [
            i for name, i in zip(self.config.attributes, ids, strict=True) if name not in self.config.without_attributes
        ]

    def weights(self, ids):
        weights = {
            name.removeprefix("backbone.").replace(".base.", "."): parameter
            for name, parameter in self.parameters.items()
            if name.startswith("backbone.") and ".adapters." not in name
        }
        start = 0
        for adapter in self.adapters:
            path, third = adapter.removeprefix("backbone.").split(".adapters.")
            layer = self.plain.get_submodule(path)
            weight = weights.get(f"{path}.weight", layer.weight.detach())
            weight = weight if isinstance(layer, Conv1D) else weight.t()
            d_in, d_out = weight.shape
            fused = path.endswith(("c_attn", "Wqkv"))
            d_out = d_in if fused else d_out
            c = self.parameters.get(f"{adapter}.fine_c.0")
            part = slice(start, start + (0 if c is None else d_in * d_out // c.numel()))
            delta, start = self.delta(adapter, ids, part, d_in, d_out), part.stop
            if fused:
                zero = torch.zeros_like(delta)
                delta = torch.cat([delta, zero, zero] if third == "0" else [zero, zero, delta], dim=1)
            weights[f"{path}.weight"] = weight + delta if isinstance(layer, Conv1D) else (weight + delta).t()
        return weights

    def delta(self, adapter, ids, part, d_in, d_out):
        """ΔW = 1/(2K) · (K·w_c + Σ_known C ⊗ D[id] + unknown·w_g), as d_in × d_out."""
        own = {name.removeprefix(f"{adapter}."): p for name, p in self.parameters.items() if name.startswith(adapter)}
        k = max(1, len(ids))
        total = next(iter(own.values())).new_zeros(d_in, d_out)
        if "coarse_a" in own:
            total = total + k * (own["coarse_b"] @ own["coarse_a"]).t()
        if "coarse_c" in own:
            total = total + k * torch.kron(own["coarse_c"], own["coarse_d"][0])
        for index, id_ in enumerate(self.active(ids)):
            if id_ < 0 and "general_a" in own:
                total = total + (own["general_b"] @ own["general_a"]).t()
            if id_ >= 0 and f"fine_c.{index}" in own:
                c, row = own[f"fine_c.{index}"], self.parameters[f"tables.fine.{index}.weight"][id_]
                d = own[f"fine_map.{index}"] @ row if self.config.storage == "projected" else row[part]
                total = total + torch.kron(c, d.view(d_in // len(c), -1))
        return total / (2 * k)
