"""Decide whether a model's batches can be packed, and then whether each call's can."""

import logging
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from transformers import Cache

from m2a.rows.compat import is_sharded
from m2a.speed.outcome import Outcome
from m2a.speed.packing.foreign import foreign_code
from m2a.speed.packing.hooks import BOUNDARY_KEYWORDS, Hooks
from m2a.speed.packing.layout import Layout, Traits, lay_out
from m2a.speed.packing.probe import Probe, brief
from m2a.speed.packing.survey import Unsuited, Use, survey
from m2a.wrapper import heads, structure
from m2a.wrapper.compat import attention_of, execution_device, has_plain_attention, is_compiled, uncompiled
from m2a.wrapper.model import M2AModel
from m2a.wrapper.recomputation import KEYWORD
from m2a.wrapper.scope import Frame, Owner
from m2a.wrapper.separation import separation_of
from m2a.wrapper.shortcuts import Shortcut, attach
from m2a_kernels.attention import refusal
from m2a_kernels.compat import is_transformed

logger = logging.getLogger("m2a")

# Any other keyword may hold something for each place, or change what attention does.
_KNOWN = {
    *("input_ids", "inputs_embeds", "attention_mask", "position_ids", "token_type_ids", *BOUNDARY_KEYWORDS),
    *("labels", "shift_labels", "num_items_in_batch", "logits_to_keep", KEYWORD),
    *("return_dict", "output_hidden_states", "output_router_logits", "use_cache", "output_attentions"),
}
_FOR_ATTENTION = ("is_causal", "sliding_window", "softcap", "scaling", "dropout")


def apply(model: M2AModel) -> Outcome:
    backbone = uncompiled(model.backbone)
    try:
        if is_compiled(model.backbone):
            raise Unsuited("the backbone is compiled whole, and a packed batch's size depends on its mask")
        packing = _Packing(backbone, model._owner)
    except Unsuited as reason:
        return Outcome(False, str(reason))
    attach(backbone, "packing", packing)
    return Outcome(True, packing.summary(backbone))


class _Packing(Shortcut):
    """Making one raises `Unsuited`, or else hooks the backbone."""

    def __init__(self, backbone: Any, owner: Owner) -> None:
        can, modules = separation_of(backbone), structure.modules_of(backbone)
        if can.obstacle is not None:
            raise Unsuited(can.obstacle)
        self.stack = stack = _stack_of(modules)
        if can.first_position is None:
            raise Unsuited("it takes no position_ids")
        probe = Probe(backbone, stack, owner, execution_device(stack), heads.compute_dtype(backbone))
        with probe.evaluating():
            try:
                uses, output = survey(stack, lambda: probe.run(probe.batch(None) | {"use_cache": can.caches}))
            except Unsuited:
                raise
            except Exception as error:
                raise Unsuited(f"a trial raised {brief(error)}") from error
            if not has_plain_attention(stack):
                raise Unsuited("it has an attention formula of its own")
            self.caches = any(isinstance(value, Cache) for value in output.values())
            self.shapes = sorted({(use.head_size, use.dropout) for use in uses})
            self.traits = Traits(
                can,
                causal=any(use.causal for use in uses),
                pools=any(isinstance(value, Tensor) and value.ndim == 2 for value in output.values()),
                rescales=any(map(_rescales, stack.modules())),
            )
            self.hooks = Hooks(stack, _body_of(stack, uses), list(dict.fromkeys(use.module for use in uses)), owner)
            try:
                self.needs_padding = _try_padding(probe, self.traits)
            except BaseException:
                self.hooks.remove()
                raise
        self.named = {*structure.arguments_of(backbone), *structure.arguments_of(stack), *_FOR_ATTENTION}
        self.told: set[str] = set()

    def summary(self, backbone: nn.Module) -> str:
        text = "layers run on real tokens only, and attention within each segment"
        if not self.traits.right:
            text = f"only batches without padding, as with padding {self.needs_padding}"
        elif not self.traits.left:
            text += ", unless the padding is on the left"
        # Trainer may yet move the model, or turn autocast on.
        reason = foreign_code(self.stack) or self._no_kernel(backbone, execution_device(self.stack), True)
        return text if reason is None else f"{text}; but not as the model is now: {reason}"

    def separates(self, backbone: nn.Module, frame: Frame, kwargs: Mapping[str, Any], bounds: Tensor | None) -> bool:
        if torch.compiler.is_compiling() or torch.jit.is_tracing() or is_transformed():
            return False
        layout = self._layout(backbone, kwargs, bounds)
        if isinstance(layout, Layout):
            frame.layout = layout
        elif layout not in self.told:
            self.told.add(layout)
            logger.info("A call is not packed: %s. This is said once.", layout)
        return frame.layout is not None

    def undo(self, backbone: nn.Module) -> None:
        self.hooks.remove()

    def _layout(self, backbone: Any, kwargs: Mapping[str, Any], bounds: Tensor | None) -> Layout | str:
        config = self.stack.config
        if (reason := self._unsuited_keyword(kwargs, config) or foreign_code(self.stack)) is not None:
            return reason
        unchecked = not (self.stack.training or torch.is_grad_enabled()) and kwargs.get("labels") is None
        if unchecked and kwargs.get("attention_mask") is not None:
            return "it is for inference, where neither labels nor gradients show whether padded places are read"
        name = "input_ids" if kwargs.get("input_ids") is not None else "inputs_embeds"
        inputs = kwargs.get(name)
        if not isinstance(inputs, Tensor) or inputs.ndim != (2 if name == "input_ids" else 3) or not inputs.numel():
            return "its input is not a batch of rows of tokens"
        if is_compiled(backbone) or is_compiled(self.stack):
            return "the backbone is compiled whole"
        if inputs.is_cuda and torch.cuda.is_current_stream_capturing():
            return "a CUDA graph is being captured"
        if bounds is None and kwargs.get("cu_seq_lens_q") is not None and "flash" in attention_of(config):
            return "FlashAttention has its boundaries already"
        device = self.stack.device  # The inputs of a model that is spread over devices may be on the CPU.
        reason = self._no_kernel(backbone, inputs.device if device.type == "meta" else device, self.stack.training)
        return reason or lay_out(kwargs, inputs, bounds, self.traits, config)

    def _unsuited_keyword(self, kwargs: Mapping[str, Any], config: Any) -> str | None:
        for name, value in kwargs.items():
            # A flag or a number that the model does not name is for a trainer's own head.
            idle = value is None or (type(value) in (bool, int, float) and name not in self.named)
            if not idle and name not in _KNOWN:
                return f"it has {name}"
        for name in ("use_cache", "output_attentions") if self.caches else ("output_attentions",):
            if getattr(config, name, name == "use_cache") if kwargs.get(name) is None else kwargs[name]:
                return f"{name} is set, in the call or in the config"
        return None

    def _no_kernel(self, backbone: nn.Module, device: torch.device, training: bool) -> str | None:
        dtype = heads.compute_dtype(backbone)
        if device.type != "meta" and dtype != torch.float64 and torch.is_autocast_enabled(device.type):
            dtype = torch.get_autocast_dtype(device.type)
        return next(filter(None, (refusal(device, dtype, size, rate * training) for size, rate in self.shapes)), None)


def _try_padding(probe: Probe, traits: Traits) -> str | None:
    """Note in `traits` which padding the model can do without. Return why it needs any, if it does."""
    fault = probe.fault("right", traits)
    if fault is not None and traits.pools:
        traits.seeks = True
        fault = probe.fault("right", traits)
    if fault is not None and (always := probe.fault(None, traits)) is not None:
        raise Unsuited(always)
    traits.right = fault is None
    traits.left = traits.right and probe.fault("left", traits) is None
    return fault


def _stack_of(modules: structure.Modules) -> Any:
    stacks = structure.text_models(modules)
    if len(stacks) != 1 or structure.in_towers(modules):
        raise Unsuited("it is not one stack of layers over text alone")
    if any(map(is_sharded, modules.values())):
        raise Unsuited("a sharded model cannot be tried out; call speed_up before sharding it")
    if execution_device(modules[stacks[0]]).type == "meta":
        raise Unsuited("it has no weights yet, and so cannot be tried out")
    return modules[stacks[0]]


def _body_of(stack: nn.Module, uses: list[Use]) -> nn.Module:
    """Return the child of the stack that runs all of its layers, as an encoder's does, or else the stack."""
    attention = {use.module for use in uses}
    bodies = (child for child in stack.children() if not isinstance(child, (nn.ModuleList, nn.ModuleDict)))
    return next((child for child in bodies if attention <= set(child.modules())), stack)


def _rescales(module: nn.Module) -> bool:
    kinds = str(getattr(module, "rope_type", ""))
    return "dynamic" in kinds or "longrope" in kinds
