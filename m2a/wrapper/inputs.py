"""The arguments of a call: which the wrapper takes, and how many samples they hold."""

import functools
import inspect
from collections.abc import Iterable, Mapping, Sequence
from inspect import Parameter
from typing import Any

from torch import Tensor

_TEXT = ("input_ids", "attention_mask")
_OWN = {"attribute_ids": None, "hide_rate": None, "skip_head": False}
_ALWAYS = (*_TEXT, "labels", "token_type_ids", "position_ids", "inputs_embeds")
_BATCHED = ("input_ids", "inputs_embeds", "decoder_input_ids", "decoder_inputs_embeds", "encoder_outputs")


@functools.cache
def signature_of(backbone: Any) -> inspect.Signature:
    """Return the signature of the wrapper's `forward`, for a class of backbone."""
    given = list(inspect.signature(backbone.forward).parameters.values())[1:]
    names = [each.name for each in given if each.kind in (Parameter.POSITIONAL_OR_KEYWORD, Parameter.KEYWORD_ONLY)]
    positional = _TEXT if not names or names[0] == "input_ids" else tuple(names)
    defaults = {each.name: each.default for each in given if each.default is not Parameter.empty} | _OWN
    keywords = [name for name in dict.fromkeys((*_OWN, *names, *_ALWAYS)) if name not in positional]
    if "labels" not in names and any("label" in name or name == "start_positions" for name in names):
        keywords.remove("labels")  # Trainer would wait for it as well as for the backbone's own.
    return inspect.Signature(
        [
            Parameter("self", Parameter.POSITIONAL_OR_KEYWORD),
            *(Parameter(name, Parameter.POSITIONAL_OR_KEYWORD, default=defaults.get(name)) for name in positional),
            *(Parameter(name, Parameter.KEYWORD_ONLY, default=defaults.get(name)) for name in keywords),
            Parameter("kwargs", Parameter.VAR_KEYWORD),
        ]
    )


class Inputs:
    """Reads the calls of one backbone."""

    def __init__(self, backbone: Any, attributes: Iterable[str]) -> None:
        parameters = signature_of(backbone.__class__).parameters
        self.positional = [name for name, each in parameters.items() if each.kind is each.POSITIONAL_OR_KEYWORD][1:]
        self.batched = (getattr(backbone, "main_input_name", "input_ids"), *_BATCHED)
        spellings = ["ids", "attributes", "attribute_id", "adapter_names", "adapter_name"]
        spellings += [name + ending for name in attributes for ending in ("", "s", "_id", "_ids")]
        self.mistaken = [name for name in spellings if name not in parameters]

    def by_name(self, args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
        if len(args) > len(self.positional):
            raise TypeError(f"the model takes {self.positional} by position, and was given {len(args)} arguments")
        for name, value in zip(self.positional, args, strict=False):
            if name in kwargs:
                raise TypeError(f"{name} is given both by position and by name")
            kwargs[name] = value
        return {name: value for name, value in kwargs.items() if value is not None or name not in _ALWAYS}

    def refuse_other_ids(self, kwargs: Mapping[str, Any]) -> None:
        """For a call without ids. Most backbones ignore a keyword that they do not know."""
        for name in self.mistaken:
            if kwargs.get(name) is not None:
                raise TypeError(
                    f"the call has {name}=, which M2A does not read, so every id would be unknown; "
                    'pass attribute_ids={"<attribute>": [a name for each sample]}'
                )

    def first(self, kwargs: Mapping[str, Any]) -> Tensor | None:
        """Return an input whose rows are the batch's."""
        for name in self.batched:
            value = kwargs.get(name)
            if value is not None:
                return value[0] if name == "encoder_outputs" else value
        return next((value for value in kwargs.values() if isinstance(value, Tensor) and value.ndim), None)
