"""Run a few tokens both packed and in the ordinary way, to learn whether a model gives the same."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from m2a.speed.packing.layout import Layout, Traits, lay_out
from m2a.wrapper.compat import remove_recorders
from m2a.wrapper.scope import Frame, Owner, within
from m2a.wrapper.structure import arguments_of

_LENGTHS = (3, 7, 5)
_TOLERANCE, _HALF_TOLERANCE = 2e-3, 6e-2  # of a token's states, on average. The first allows for TF32.


class Probe:
    def __init__(self, backbone: Any, stack: Any, owner: Owner, device: torch.device, dtype: torch.dtype) -> None:
        self.backbone, self.stack, self.owner, self.device = backbone, stack, owner, device
        self.tolerance = _TOLERANCE if dtype.itemsize > 2 else _HALF_TOLERANCE

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """Leave no trace in the model's modes, hooks or config, or in the random numbers."""
        config, modes = self.backbone.config, [(module, module.training) for module in self.backbone.modules()]
        unset = getattr(config, "pad_token_id", 0) is None  # A decoder's classifier may get one only later.
        devices = [] if self.device.type == "cpu" else [self.device]
        try:
            self.backbone.eval()
            if unset:
                config.pad_token_id = 0
            with (
                torch.no_grad(),
                torch.autocast(self.device.type, enabled=False),
                torch.random.fork_rng(devices, device_type=self.device.type),
            ):
                yield
        finally:
            remove_recorders(self.backbone)
            if unset:
                config.pad_token_id = None
            for module, training in modes:
                module.training = training

    def batch(self, padding: str | None, *, marked: bool = False) -> dict[str, Any]:
        """`padding` is the side that has it, if any. Unless it is `marked`, only the mask shows it."""
        config, shape = self.backbone.config, (len(_LENGTHS), max(_LENGTHS))
        words = self.stack.get_input_embeddings().num_embeddings
        tokens = torch.randint(words // 8, words // 2, shape, generator=torch.Generator().manual_seed(0), device="cpu")
        place = torch.arange(shape[1], device="cpu").expand(shape)
        batch = {"input_ids": tokens}
        if padding is not None:
            real = (place if padding == "right" else place.flip(1)) < place.new_tensor(_LENGTHS)[:, None]
            batch["attention_mask"] = real.long()
            if marked:
                batch["input_ids"] = tokens.where(real, getattr(config, "pad_token_id", 0))
        if "token_type_ids" in arguments_of(self.stack):
            batch["token_type_ids"] = (place > 1).long() * (getattr(config, "type_vocab_size", 2) > 1)
        settings = {"return_dict": True, "output_hidden_states": True, "output_attentions": False, "use_cache": False}
        if hasattr(config, "output_router_logits"):
            settings["output_router_logits"] = True
        return {name: tensor.to(self.device) for name, tensor in batch.items()} | settings

    def run(self, batch: Mapping[str, Any], layout: Layout | None = None) -> Any:
        return within(Frame(self.owner, None, disabled=True, layout=layout), self.backbone, **batch)

    def fault(self, padding: str | None, traits: Traits) -> str | None:
        """Return how a packed call differs from the ordinary one, or None if it does not."""
        batch = self.batch(padding, marked=traits.seeks)
        unlabelled = {"labels": torch.full_like(batch["input_ids"], -100)}
        layout = lay_out(batch | unlabelled, batch["input_ids"], None, traits, self.backbone.config)
        if isinstance(layout, str):
            return layout
        # Other tokens in the middle row, and other values at padded places, must not reach the other rows at all. That
        # shows what the noise of 16 bits would hide.
        other = batch | {"input_ids": batch["input_ids"].clone()}
        other["input_ids"][1] += 1
        refilled = layout._replace(filler=-3.0)
        try:
            expected, actual, moved = (
                _tensors(self.run(*call)) for call in ([batch], [batch, layout], [other, refilled])
            )
        except Exception as error:
            return f"a trial raised {brief(error)}"
        if [each.shape for each in actual.values()] != [each.shape for each in expected.values()]:
            return "its outputs have other shapes when it is packed"

        real = torch.ones_like(layout.positions, dtype=torch.bool) if layout.real is None else layout.real
        # An expert's rounding may depend on how many tokens it gets.
        strict = self.tolerance if "output_router_logits" in batch else _TOLERANCE
        for name, ordinary in expected.items():
            ours, again = actual[name], moved[name]
            if ordinary.ndim > 2 and ordinary.shape[:2] == real.shape:
                at = real.to(ours.device)
                same = _gap(ours[at], ordinary[at]) <= self.tolerance
                same &= _gap(again[::2][at[::2]], ours[::2][at[::2]]) <= strict
            elif ordinary.ndim == 2:  # A few logits are too noisy to compare, unlike the states that they come from.
                same = len(ours) == len(real) and _gap(again[::2], ours[::2]) <= strict
            else:
                same = _gap(ours.reshape(1, -1), ordinary.reshape(1, -1)) <= self.tolerance
            if not same:
                return f"its {name.partition('.')[0]} would change"
        return None


def brief(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())[:120]}"


def _tensors(output: Mapping[str, Any]) -> dict[str, Tensor]:
    groups = {name: value if isinstance(value, (tuple, list)) else [value] for name, value in output.items()}
    groups.pop("router_logits", None)  # They show in the auxiliary loss.
    named = {f"{name}.{number}": each for name, group in groups.items() for number, each in enumerate(group)}
    return {name: each for name, each in named.items() if isinstance(each, Tensor)}


def _gap(actual: Tensor, expected: Tensor) -> float:
    """Each row counts alike, as a few tokens' states can be a thousand times the size of the rest."""
    actual, expected = actual.flatten(1).float(), expected.flatten(1).float()
    return float(((actual - expected).norm(dim=1) / expected.norm(dim=1).clamp(min=1e-20)).mean())
