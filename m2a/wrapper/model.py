"""The wrapped model, and its calls."""

import contextlib
import logging
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from transformers.loss.loss_utils import ForSequenceClassificationLoss

from m2a.rows.compat import in_backward_pass
from m2a.wrapper import caches, from_peft, heads, recomputation, serving, shortcuts
from m2a.wrapper.compat import caller_module, execution_device, uncompiled
from m2a.wrapper.config import M2AConfig, check_chance
from m2a.wrapper.id_token import check_token
from m2a.wrapper.ids import as_keys
from m2a.wrapper.inputs import Inputs, signature_of
from m2a.wrapper.misuse import refuse_bare_reference
from m2a.wrapper.packing import complete, keep_segments_apart, segments
from m2a.wrapper.persistence import Persistence
from m2a.wrapper.scope import Binding, Frame, innermost_block, is_disabled, opened, scope, within
from m2a.wrapper.separation import separation_of
from m2a.wrapper.stand_in import named_after

logger = logging.getLogger("m2a")

Ids = Tensor | Mapping[str, Any]


def get_m2a_model(
    model: nn.Module, config: M2AConfig, *, backend: str = "auto", host_tables: bool = False
) -> "M2AModel":
    """Add M2A's modules to a Hugging Face model, in place, and freeze the rest. The result starts out equal to it.

    Args:
        model: may be a `PeftModel`, whose LoRA becomes the coarse module; `rank` rises to that LoRA's if it is lower.
            Use only the result afterwards.
        backend: passed to `m2a_kernels`
        host_tables: keep the tables and their optimiser state in host memory, wherever the model goes. Neither this
            nor `backend` is saved.
    """
    if from_peft.is_peft(model):
        return from_peft.take_over(model, config, M2AModel, backend=backend, host_tables=host_tables)
    return M2AModel(model, config, backend=backend, host_tables=host_tables)


class M2AModel(Persistence):
    """A Hugging Face model with an adapter for every id. Attributes that it lacks are the backbone's.

    `get_m2a_model` makes one. Called directly, the class also takes `format_1_targets=True`, which adapts the layers
    that release 0.1.0 chose, so that its checkpoints can be resumed.

    Attributes:
        backbone: the Hugging Face model. Call the wrapper, which brings the ids.
        tables: the module that holds every per-id parameter
        m2a_config: a copy of the settings, kept up to date as ids are added and removed
    """

    # Trainer refuses a quantised model that is not PEFT's, taking it to have nothing to train.
    is_quantized = False

    def __init__(
        self, model: nn.Module, config: M2AConfig, *, backend: str = "auto", host_tables: bool = False, **private: Any
    ) -> None:
        super().__init__(model, config, backend=backend, host_tables=host_tables, **private)
        plain = uncompiled(model)
        self._inputs = Inputs(plain, self.m2a_config.attributes)
        self._generates = hasattr(plain, "generate")
        self._separation = separation_of(plain)
        self._has_tower = any(target.in_tower and target.fine for target in self._plan.targets)
        self._told_of_no_ids = False
        wrapper: Any = type(self)
        self._keeps_modules = wrapper is not M2AModel
        object.__setattr__(self, "__class__", named_after(wrapper, plain.__class__, signature_of))

    def forward(
        self,
        *args: Any,
        attribute_ids: Ids | None = None,
        hide_rate: float | None = None,
        skip_head: bool = False,
        **kwargs: Any,
    ) -> Any:
        """Run the backbone with each sample's adapters, and return its output.

        Args:
            attribute_ids: a list of names for each attribute, or int64 [batch, attributes] with −1 for an unknown id.
                With `multi_valued`, a name may be a list, and the tensor [batch, attributes, slots], padded with −1.
                A packed batch has a row for each segment. Left out, they are those of `use_ids`; without that, all are
                unknown in evaluation mode, and it is an error in training mode.
            hide_rate: replaces the setting of that name for this call, in either mode
            skip_head: run only the backbone's base model, whose output has `last_hidden_state`
        """
        kwargs, backbone = self._inputs.by_name(args, kwargs), self.backbone
        # A cache is of no use in training, and with one, checkpointed layers do not compile whole.
        if self.training and hasattr(backbone.config, "use_cache"):
            kwargs.setdefault("use_cache", False)
        if hide_rate is None:
            hide_rate = self.m2a_config.hide_rate if self.training else 0.0
        check_chance("hide_rate", hide_rate)

        frame, ids, bias = self._prepare(kwargs, attribute_ids, self.training, hide_rate)
        if self._adapted.takes_keyword and torch.is_grad_enabled():
            kwargs[recomputation.KEYWORD] = frame
        call = shortcuts.through(backbone, frame, backbone.base_model if skip_head else backbone)
        if bias is None or skip_head:
            output = within(frame, call, **kwargs)
        else:
            output = within(frame, self._with_logit_bias, call, bias, kwargs)
        if ids is not None:
            caches.stamp(output, ids)
        return output

    forward.is_generic = True  # type: ignore[attr-defined]

    @torch.no_grad()
    def generate(
        self, inputs: Tensor | None = None, *args: Any, attribute_ids: Ids | None = None, **kwargs: Any
    ) -> Any:
        """The backbone's `generate`, with a row of `attribute_ids` for each prompt. Left out, all ids are unknown."""
        if not self._generates:
            raise TypeError(f"{type(self.backbone).__name__} cannot generate; expected a language model")
        if kwargs.get("cache_implementation") == "paged":
            serving.refuse_manager(self)
        prompts = kwargs if inputs is None else {**kwargs, self._inputs.batched[0]: inputs}
        frame, ids, _ = self._prepare(prompts, attribute_ids, False, 0.0, packs=False)
        if frame.binding is not None and frame.binding.samples > 1:
            frame.binding.most_rows = {}
        positional = () if inputs is None and not args else (inputs, *args)  # SeamlessM4T takes no positional None.
        output = within(frame, self.backbone.generate, *positional, **kwargs)
        if ids is not None:
            caches.stamp(output, ids)
        return output

    def generate_batch(self, inputs: Any, *args: Any, attribute_ids: Ids | None = None, **kwargs: Any) -> Any:
        """transformers' continuous batching, with a row of `attribute_ids` for each list of tokens in `inputs`.

        Returns its `GenerationOutput`s by name, in the order of `inputs`, and raises if any request fails.
        Keywords are those of its `generate_batch` and of a `GenerationConfig`, and `max_new_tokens` is required. Tables
        in host memory switch CUDA graphs off.
        """
        frame, ids = self._new_frame(), None
        if self.m2a_config.attributes and not frame.disabled:
            given = self._standing(kwargs, len(inputs), training=False) if attribute_ids is None else attribute_ids
            ids = self._checked(given, len(inputs), execution_device(self.backbone))
        return serving.generate_batch(self, frame, self._binder, inputs, ids, *args, **kwargs)

    def init_continuous_batching(self, *args: Any, **kwargs: Any) -> Any:
        serving.refuse_manager(self)
        return self.backbone.init_continuous_batching(*args, **kwargs)

    def continuous_batching_context_manager(self, *args: Any, **kwargs: Any) -> Any:
        serving.refuse_manager(self)
        return self.backbone.continuous_batching_context_manager(*args, **kwargs)

    def use_ids(self, attribute_ids: Ids) -> contextlib.AbstractContextManager[None]:
        """Give these ids to the block's calls that bring none, the backbone's too. One row serves all samples.

        The block holds in this thread or asyncio task, and for the consumer of a generator that yields inside it. In a
        task, such as a Jupyter cell, a compiled call must bring its own ids. A direct call of the backbone is slower,
        hides no ids and checks no cache; it refuses a logit bias and gradient checkpointing.

        With `multi_valued`, one sample of a tensor is `ids[:1]`: `ids[0]` would be read as [samples, attributes].
        """
        device = execution_device(self.backbone)
        ids = self._checked(attribute_ids, 1, attribute_ids.device if isinstance(attribute_ids, Tensor) else device)
        served = self._binder.resolve(ids, self.unknown)

        def bind() -> Binding | None:
            if in_backward_pass():  # This is a recomputation, of a pass that may have had other ids.
                return None
            if self.m2a_config.logit_bias:
                raise ValueError("the backbone alone would leave out the logit bias; call the M2AModel")
            return self._binder.bind(self.tables, served, device, self.unknown, recomputed=True)[0]

        self._owner.had_standing_ids = True
        return opened(replace(self._new_frame(), standing=ids, bind=bind))

    def disable_adapter(self) -> contextlib.AbstractContextManager[None]:
        """Run the backbone without any adapter, within the block. A head, or a backbone, stays as it was trained."""
        return opened(replace(self._new_frame(), disabled=True))

    def train(self, mode: bool = True) -> Any:
        if mode and not self.training:
            for shortcut in shortcuts.shortcuts_of(self.backbone).values():
                shortcut.resume(self.backbone)
        return super().train(mode)

    def gradient_checkpointing_enable(self, *args: Any, **kwargs: Any) -> None:
        """As on the backbone. To compile the model whole, call this one, or the backbone's before wrapping."""
        self.backbone.gradient_checkpointing_enable(*args, **kwargs)
        recomputation.prepare(uncompiled(self.backbone))

    def activation_checkpointing_enable(self, *args: Any, **kwargs: Any) -> None:
        """The name of `gradient_checkpointing_enable` in later releases of transformers."""
        enable = getattr(self.backbone, "activation_checkpointing_enable", self.backbone.gradient_checkpointing_enable)
        enable(*args, **kwargs)
        recomputation.prepare(uncompiled(self.backbone))

    @property
    def base_model(self) -> Any:
        """The backbone's base model, taking `attribute_ids`. TRL calls it, and applies the LM head itself."""
        return _WithoutHead(self)

    @property
    def dtype(self) -> torch.dtype:
        """The one in which the backbone computes, although a head's parameters are float32."""
        if not torch.compiler.is_compiling():
            refuse_bare_reference(caller_module(), self)
        return heads.compute_dtype(self.backbone)

    @property
    def accepts_loss_kwargs(self) -> bool:
        """Tells Trainer whether the loss is already divided by the accumulated number of tokens."""
        return self._generates and getattr(self.backbone, "accepts_loss_kwargs", True)

    def _new_frame(self) -> Frame:
        return Frame(self._owner, scope.frame, disabled=is_disabled(self._owner))

    def _prepare(
        self, kwargs: dict[str, Any], given: Ids | None, training: bool, hide_rate: float, *, packs: bool = True
    ) -> tuple[Frame, Tensor | None, Tensor | None]:
        """Return a call's frame, the ids that a cache must have, and the bias for the logits. `kwargs` may grow."""
        frame, compiling = self._new_frame(), torch.compiler.is_compiling()
        recomputed = not compiling and torch.is_grad_enabled() and recomputation.capture_frames(self.backbone)
        if not self.m2a_config.attributes:
            if packs:
                self._separate(frame, kwargs, None)
            return frame, None, None

        inputs, bounds = self._inputs.first(kwargs), kwargs.get("cu_seq_lens_q") if packs else None
        rows, device = (1, self.backbone.device) if inputs is None else (inputs.shape[0], inputs.device)
        samples = rows if bounds is None else len(bounds) - 1
        if given is None:
            given = self._standing(kwargs, samples, training=training) if not frame.disabled else None
        ids = self._checked(given, samples, device)
        cu_seqlens = None
        if packs and inputs is not None:
            cu_seqlens = segments(ids.shape[0], inputs, kwargs.get("position_ids"), bounds)
            self._separate(frame, kwargs, cu_seqlens, inputs)
        elif len(ids) != rows:
            raise ValueError(f"attribute_ids has {len(ids)} rows; expected one for each of {rows} prompts")
        keys = None
        if not compiling:
            keys = ids.new_full(ids.shape[:2], caches.NO_ADAPTERS) if frame.disabled else as_keys(ids)
            caches.check(kwargs, keys)
        if frame.disabled:
            return frame, keys, None

        watches = training and not compiling and bool(self._binder.unmatched)
        if (token := self.m2a_config.id_token) is not None:
            check_token(kwargs, self.backbone, token, ids, cu_seqlens, reads=watches or not packs, trains=training)
        if watches:
            self._binder.watch(self.tables, ids)
        unknown = "general" if training else self.m2a_config.unknown
        served = self._binder.resolve(ids, unknown, hide_rate)
        if not packs and bool((served == served[:, :1]).all()):  # One row serves any batch, even one that shrinks.
            served = served[:, :1]
        frame.binding, bias = self._binder.bind(self.tables, served, device, unknown, recomputed=recomputed)
        if frame.binding is not None:
            frame.binding.cu_seqlens, frame.binding.repeats = cu_seqlens, True
            frame.binding.length = inputs.shape[1] if inputs is not None and inputs.ndim > 1 else None
            frame.binding.even_images = self._has_tower and _has_even_images(kwargs, self.backbone.config)
        return frame, keys, bias

    def _separate(self, frame: Frame, kwargs: dict[str, Any], bounds: Tensor | None, inputs: Any = None) -> None:
        """Leave a call's segments to a shortcut, or else to the backbone. `bounds` are those of packed samples."""
        backbone = self.backbone
        if bounds is not None:
            complete(kwargs, bounds, inputs, self._separation)
        for shortcut in shortcuts.shortcuts_of(backbone).values():
            if shortcut.separates(backbone, frame, kwargs, bounds):
                return
        if bounds is not None:
            keep_segments_apart(kwargs, bounds, inputs, backbone.config, self._separation)

    def _standing(self, kwargs: dict[str, Any], samples: int, *, training: bool) -> Tensor | None:
        """Return the ids of `use_ids`, for a call that brings none."""
        self._inputs.refuse_other_ids(kwargs)
        if self._owner.had_standing_ids and not torch.compiler.is_compiling() and in_backward_pass():
            raise RuntimeError("a checkpointed call cannot be recomputed with the ids of use_ids; pass attribute_ids")
        frame = innermost_block()
        while frame is not None and (frame.owner is not self._owner or frame.standing is None):
            frame = frame.outer
        if frame is not None and frame.standing is not None:
            ids = frame.standing
            return ids.expand(samples, *ids.shape[1:]) if len(ids) == 1 else ids
        if training:
            raise ValueError(
                "attribute_ids is missing in training mode. Check that the dataset and the collator keep that column "
                "(remove_unused_columns=False in a trainer), or pass -1 for ids that are unknown"
            )
        if not torch.compiler.is_compiling() and not self._told_of_no_ids:
            self._told_of_no_ids = True
            logger.warning(
                "This call has no attribute_ids, and no use_ids block is open in its thread, so every id is unknown. "
                "If you mean that, pass -1 or None for each. This is said once."
            )
        return None

    def _with_logit_bias(self, call: Any, bias: Tensor, kwargs: dict[str, Any]) -> Any:
        labels, as_dict = kwargs.pop("labels", None), kwargs.pop("return_dict", None)
        output = call(**kwargs, return_dict=True)
        if output.logits.shape != bias.shape:
            raise ValueError(f"logits are {list(output.logits.shape)}; logit_bias needs {list(bias.shape)}, unpacked")
        logits = output.logits + bias.to(output.logits.device)
        loss = None if labels is None else ForSequenceClassificationLoss(labels, logits, self.backbone.config)
        output = type(output)(**{**output, "loss": loss, "logits": logits})
        return output.to_tuple() if as_dict is False else output


class _WithoutHead:
    def __init__(self, model: M2AModel) -> None:
        self._model = model

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return M2AModel.forward(self._model, *args, skip_head=True, **kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._model.backbone.base_model, name)


def _has_even_images(kwargs: dict[str, Any], config: Any) -> bool:
    """A model without placeholders in its text, such as CLIP, takes an image for each row."""
    token, input_ids = getattr(config, "image_token_id", None), kwargs.get("input_ids")
    if token is None or input_ids is None:
        return input_ids is None or len(kwargs.get("pixel_values", input_ids)) == len(input_ids)
    counts = (input_ids == token).sum(1)
    return bool((counts == counts[0]).all())
