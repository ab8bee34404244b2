"""Take the padding out where a call enters the stack of layers, and put it back where it leaves.

No hook is on a block, so blocks are compiled and checkpointed as ever: each just sees a batch of one row. Heads see
the batch as it was given, with placeholders at padded places.
"""

import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from m2a.speed.packing.attention import WhilePacked
from m2a.speed.packing.layout import Layout
from m2a.wrapper.compat import ConfigView
from m2a.wrapper.packing import require
from m2a.wrapper.recomputation import KEYWORD
from m2a.wrapper.scope import Owner, scope, switch
from m2a.wrapper.structure import arguments_of

BOUNDARY_KEYWORDS = ("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k", "seq_idx")
_BY_TOKEN = ("input_ids", "inputs_embeds", "token_type_ids", "position_ids")
_READS_PADDING = (
    "the loss depends on outputs at padded places, which speed_up does not compute. Mask them out of the loss, "
    'pass labels= to the model, or use m2a.speed_up(model, without="packing")'
)
_OTHER_MASK = (
    "the model's layers get another attention_mask than its call had, by which speed_up has taken the padding out. "
    'Change the mask before the call, or use m2a.speed_up(model, without="packing")'
)


class Hooks:
    """All that packing puts into a backbone.

    Args:
        stack: the model that takes tokens
        body: the module in it that runs the layers, which may be itself. A pooler comes after it.
    """

    def __init__(self, stack: nn.Module, body: nn.Module, attention: list[Any], owner: Owner) -> None:
        self.attention = attention
        views: dict[int, WhilePacked] = {}
        for module in attention:
            module.config = views.setdefault(id(module.config), WhilePacked(module.config, owner))
        pack, restore = functools.partial(_pack, owner, arguments_of(stack)[1:]), functools.partial(_restore, owner)
        self.handles = [stack.register_forward_pre_hook(pack, with_kwargs=True)]
        # What is recorded on the way, such as each layer's states, is added to the output only by the stack.
        for module in dict.fromkeys((body, stack)):
            self.handles.append(module.register_forward_hook(restore, prepend=True))

    def remove(self) -> None:
        for handle in self.handles:
            handle.remove()
        for module in self.attention:
            if isinstance(module.config, ConfigView):
                module.config = module.config.viewed


def _layout(owner: Owner) -> Any:
    frame = scope.frame
    return frame.layout if frame is not None and frame.owner is owner else None


def _pack(owner: Owner, names: Sequence[str], stack: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if (layout := _layout(owner)) is None:
        return None
    kwargs = dict(zip(names, args, strict=False)) | kwargs
    if (mask := kwargs.get("attention_mask")) is not layout.mask:
        _check_mask(mask, layout)
    if kwargs.get("position_ids") is None:
        kwargs["position_ids"] = layout.positions
    for name in _BY_TOKEN:
        if kwargs.get(name) is not None:
            kwargs[name] = _packed(kwargs[name], layout)
    for name in BOUNDARY_KEYWORDS:  # Their numbers would have a block compiled again for each batch.
        kwargs.pop(name, None)
    # transformers makes no mask if it is given one of four dimensions. Any other attention than ours fails on this
    # one, as in a recomputation that has lost its frame, and so cannot join the segments silently.
    kwargs["attention_mask"] = layout.positions.new_empty(1, 1, 1, 0, dtype=torch.bool)

    outer: Any = scope.frame
    binding = outer.binding
    if binding is not None and binding.cu_seqlens is None:
        binding = replace(binding, cu_seqlens=layout.rows)
    switch(replace(outer, outer=outer, binding=binding, segments=layout.segments))
    if KEYWORD in kwargs:
        kwargs[KEYWORD] = scope.frame
    return (), kwargs


def _check_mask(mask: Any, layout: Layout) -> None:
    """On its way to the stack, a mask may have been moved or cast, but also changed by a subclass or a hook."""
    whole = torch.ones_like(layout.positions, dtype=torch.bool)
    if mask is not None and (not isinstance(mask, Tensor) or mask.shape != whole.shape):
        raise ValueError(_OTHER_MASK)
    given, expected = (whole if each is None else each.to(whole) for each in (mask, layout.real))
    require((given == expected).all(), _OTHER_MASK)


def _restore(owner: Owner, module: nn.Module, args: Any, output: Any) -> Any:
    if (layout := _layout(owner)) is None:
        return None
    frame: Any = scope.frame
    if frame.segments is not None:
        switch(frame.outer)
    return _restored(output, layout, {})


def _packed(tensor: Tensor, layout: Layout) -> Tensor:
    flat = tensor.expand(*layout.positions.shape, *tensor.shape[2:]).flatten(0, 1)
    return (flat if layout.places is None else flat.index_select(0, layout.places.to(flat.device)))[None]


def _restored(value: Any, layout: Layout, done: dict[int, Tensor], depth: int = 0) -> Any:
    """Give the batch's shape to all that has the one row's. Nested deeper, a router's logits are flat in both."""
    if isinstance(value, dict):
        for name in list(value):
            value[name] = _restored(value[name], layout, done, depth + 1)
        return value
    if isinstance(value, (tuple, list)):
        return type(value)(_restored(each, layout, done, depth + 1) for each in value)
    if not isinstance(value, Tensor):
        return value
    tokens = layout.positions.numel() if layout.places is None else len(layout.places)
    if id(value) not in done:
        if value.ndim > 2 and value.shape[:2] == (1, tokens):
            done[id(value)] = _spread(value.squeeze(0), layout).unflatten(0, layout.positions.shape)
        elif depth > 1 and value.ndim == 2 and len(value) == tokens:
            done[id(value)] = _spread(value, layout)
    return done.get(id(value), value)


def _spread(tokens: Tensor, layout: Layout) -> Tensor:
    if layout.places is None or layout.real is None:
        return tokens
    filler = torch.linspace(-layout.filler, layout.filler, tokens.shape[-1], device=tokens.device)
    spread = tokens.new_empty(layout.real.numel(), *tokens.shape[1:]).copy_(filler)
    spread.index_copy_(0, layout.places.to(tokens.device), tokens)
    if spread.requires_grad:
        spread.register_hook(functools.partial(_refuse_gradient_of_padding, layout.real))
    return spread


def _refuse_gradient_of_padding(real: Tensor, gradient: Tensor | None) -> None:
    """A loss that is computed outside the model shows only here which places it reads. A NaN may be 0 times ∞."""
    if gradient is not None:
        read = gradient.flatten(1).abs().amax(1) > 0
        require(~(read & ~real.flatten().to(read.device)).any(), _READS_PADDING)
