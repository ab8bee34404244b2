"""A language model's head on its own."""

import copy
import inspect
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, AutoModelForMaskedLM, PreTrainedModel
from transformers.models.auto.modeling_auto import MODEL_FOR_MASKED_LM_MAPPING_NAMES


def is_causal(config: Any) -> bool:
    """Return whether this kind of backbone predicts the next token, not masked ones."""
    return config.model_type not in MODEL_FOR_MASKED_LM_MAPPING_NAMES or getattr(config, "is_decoder", False)


class _Output(tuple[Tensor]):
    """A transformer's output in which all is None but the last hidden state, whichever fields a family reads."""

    def __getattr__(self, name: str) -> Tensor | None:
        if name.startswith("_"):
            raise AttributeError(name)
        return self[0] if name == "last_hidden_state" else None


class _GivenStates(nn.Module):
    """Takes a transformer's place, and returns its `inputs_embeds` as the last hidden state."""

    def __init__(self, replaced: nn.Module) -> None:
        super().__init__()
        vars(self)["_replaced"] = replaced

    def __getattr__(self, name: str) -> Any:
        """OPT calls its transformer's `decoder`, and Falcon-H1 reads a scale there."""
        if name.startswith("_"):
            raise AttributeError(name)
        value = getattr(self._replaced, name)
        return _GivenStates(value) if isinstance(value, nn.Module) else value

    def forward(self, *args: Any, inputs_embeds: Tensor, **kwargs: Any) -> Any:
        return _Output([inputs_embeds])


class LMHead(nn.Module):
    """Maps hidden states [tokens, width] to logits [tokens, vocabulary], sharing a language model's parameters.

    Each family builds its head differently, so this runs the model's own `forward` without its transformer.
    """

    def __init__(self, language_model: PreTrainedModel) -> None:
        super().__init__()
        self.headless = copy.copy(language_model)
        given = _GivenStates(language_model.base_model)
        self.headless._modules = {**language_model._modules, language_model.base_model_prefix: given}
        self.last_layer = language_model.get_output_embeddings()

    def forward(self, states: Tensor) -> Tensor:
        # The class's own method: a wrapper stored on the instance would be bound to the whole model.
        output = type(self.headless).forward(self.headless, inputs_embeds=states[None])
        return output.logits[0].to(states.device)


def has_auxiliary_loss(config: Any) -> bool:
    """Tell whether a language model adds to its own loss, as a mixture of experts does to balance its routers."""
    parts = (config, config.get_text_config())
    return any(getattr(part, name, None) for part in parts for name in ("output_router_logits", "z_loss_coefficient"))


def own_head(language_model: PreTrainedModel) -> nn.Module:
    """Return its `LMHead` or, where only the whole model gives the logits or the loss, an identity for those."""
    takes_states = "inputs_embeds" in inspect.signature(type(language_model).forward).parameters
    separable = takes_states and language_model.base_model is not language_model
    return LMHead(language_model) if separable and not has_auxiliary_loss(language_model.config) else nn.Identity()


def load_lm_head(classifier: PreTrainedModel, device: torch.device | None = None) -> LMHead | None:
    """Return the frozen LM head of the checkpoint that `classifier` came from, or None if it has no pretrained one.

    It goes to `device`, or else to the classifier's embeddings, which it shares if they are tied and on that device.
    """
    if not classifier.name_or_path:
        return None
    embeddings: Any = classifier.get_input_embeddings()
    loader: Any = AutoModelForCausalLM if is_causal(classifier.config) else AutoModelForMaskedLM
    model, loading = loader.from_pretrained(
        classifier.name_or_path, dtype=embeddings.weight.dtype, use_safetensors=True, output_loading_info=True
    )
    if any(not key.startswith(f"{model.base_model_prefix}.") for key in loading["missing_keys"]):
        return None
    model.requires_grad_(False).eval()
    output, own = model.get_output_embeddings(), embeddings.weight
    device = device or (torch.device("cpu") if own.is_meta else own.device)
    if output.weight is model.get_input_embeddings().weight and own.device == device:
        output.weight = own
    if hasattr(model.config, "output_router_logits"):
        model.config.output_router_logits = False
    return LMHead(model).to(device)
