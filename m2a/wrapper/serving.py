"""Serve requests with different ids through transformers' continuous batching.

A batch's tokens lie in one buffer, which has a row for each logits processor's arguments. We take one more row, for the
numbers of the batch's requests. Whatever brings a step its tokens, be it an asynchronous copy or the replay of a CUDA
graph, then brings their owners with them.
"""

import copy
import re
from collections.abc import Sequence
from numbers import Integral
from typing import Any

import torch
from torch import Tensor
from transformers import ContinuousBatchingConfig, GenerationConfig
from transformers.generation.continuous_batching import ContinuousMixin

from m2a.wrapper.binding import Binder
from m2a.wrapper.compat import attention_of, uncompiled
from m2a.wrapper.config import as_list
from m2a.wrapper.id_token import warn_of_no_token
from m2a.wrapper.scope import Binding, Frame, within
from m2a.wrapper.separation import separation_of

_OPTIONS = ("record_timestamps", "progress_bar", "warmup")
# Continuous batching ignores these settings, or gives their processors none of a request's earlier tokens.
_NEUTRAL = {
    **dict.fromkeys(("num_beams", "repetition_penalty", "encoder_repetition_penalty", "guidance_scale"), 1),
    **dict.fromkeys(("min_length", "min_new_tokens", "no_repeat_ngram_size", "encoder_no_repeat_ngram_size"), 0),
    **dict.fromkeys(("stop_strings", "max_time", "bad_words_ids", "sequence_bias", "begin_suppress_tokens")),
    **dict.fromkeys(("forced_bos_token_id", "forced_eos_token_id", "force_words_ids", "constraints", "dola_layers")),
    **dict.fromkeys(("exponential_decay_length_penalty", "watermarking_config")),
    **dict.fromkeys(("penalty_alpha", "token_healing", "output_scores", "output_logits"), 0),
}
_REQUEST = re.compile(r"req_(\d+)(__child#\d+)*|__warmup_.*")


@torch.no_grad()
def generate_batch(
    model: Any,
    frame: Frame,
    binder: Binder,
    inputs: Sequence[Any],
    ids: Tensor | None,
    /,
    generation_config: GenerationConfig | None = None,
    continuous_batching_config: ContinuousBatchingConfig | None = None,
    **settings: Any,
) -> dict[str, Any]:
    """Do `M2AModel.generate_batch`, given checked ids, or None if the call needs none."""
    backbone = uncompiled(model.backbone)
    _check_backbone(backbone)
    prompts = [_tokens(prompt, number) for number, prompt in enumerate(inputs)]
    if ids is not None and len(ids) != len(prompts):
        raise ValueError(f"attribute_ids has {len(ids)} rows; expected one for each of {len(prompts)} prompts")
    token = model.m2a_config.id_token
    if ids is not None and token is not None and not all(token in prompt for prompt in prompts):
        warn_of_no_token(token)
    options = {name: settings.pop(name) for name in _OPTIONS if name in settings}
    persistent = settings.pop("persistent_manager", False)
    generation = _generation(backbone.generation_config if generation_config is None else generation_config, settings)
    batching = copy.deepcopy(continuous_batching_config or ContinuousBatchingConfig())

    served = None if ids is None or not binder.adapters else binder.resolve(ids.cpu(), model.unknown)
    if served is not None:
        # transformers finds a cached prefix by its tokens alone, whoever's adapters made it.
        batching.allow_block_sharing &= bool((served == served[:, :1]).all())
        if any(table.weight.device != backbone.device for table in model.tables.fine):
            if any(batching.cuda_graph_booleans):
                raise ValueError("a CUDA graph cannot read tables in host memory; leave use_cuda_graph out")
            batching.use_cuda_graph = False
    runner = backbone if served is None and not frame.disabled else _Runner(model, frame, binder, served)
    if persistent and runner is not backbone:
        raise ValueError("persistent_manager would keep this call's ids for the next one; leave it out")

    modes, attention = [(module, module.training) for module in model.modules()], attention_of(backbone.config)
    try:
        results = runner.generate_batch(prompts, generation, batching, persistent_manager=persistent, **options)
    finally:
        for module, training in modes:
            module.training = training
        if attention_of(backbone.config) != attention:  # transformers puts it back only if its thread had started.
            backbone.set_attn_implementation(attention)
    _check_results(results, len(prompts) * (generation.num_return_sequences or 1))
    return results


def refuse_manager(model: Any) -> None:
    if model.m2a_config.attributes:
        raise ValueError(
            "transformers' own continuous batching has no way to give a request its ids; "
            "use model.generate_batch(prompts, attribute_ids=...)"
        )


class _Runner(ContinuousMixin):
    """Stands in for the backbone, and opens a frame for each step in whichever thread runs it."""

    def __init__(self, model: Any, frame: Frame, binder: Binder, served: Tensor | None) -> None:
        self.backbone, self.tables, self.unknown = model.backbone, model.tables, model.unknown
        self.frame, self.binder = frame, binder
        self.served = None if served is None else served.to(self.backbone.device)
        self.all_known = served is not None and bool((served >= 0).all())
        self.adapts_head = not set(binder.adapters) <= set(self.backbone.base_model.modules())
        self.started = self.captures = False
        self.numbers: list[int] = []
        self.last: tuple[Any, Any] = None, None

    def __getattr__(self, name: str) -> Any:
        return getattr(self.backbone, name)

    def eval(self) -> "_Runner":
        self.backbone.eval()
        return self

    def init_continuous_batching(self, *args: Any, **kwargs: Any) -> Any:
        manager = super().init_continuous_batching(*args, **kwargs)
        if manager.model is not self:
            raise ValueError("the backbone has kept a manager; call destroy_cached_continuous_batching_manager()")
        chosen = manager.continuous_batching_config
        self.captures = any([*chosen.cuda_graph_booleans, chosen.varlen_compile_config, chosen.decode_compile_config])
        processors: Any = manager.logit_processor
        prepare = processors.prepare_tensor_args

        def prepare_with_numbers(requests_in_batch: list[Any], arg_storage: Tensor) -> Any:
            self.started, self.numbers = True, [_number_of(each.state.request_id) for each in requests_in_batch]
            row = torch.zeros(arg_storage.shape[1], dtype=torch.int32, device="cpu")
            row[: len(self.numbers)] = row.new_tensor(self.numbers)
            arg_storage[-1].copy_(row)
            return prepare(requests_in_batch, arg_storage)

        processors.tensors_required += 1
        processors.prepare_tensor_args = prepare_with_numbers
        return manager

    def __call__(self, **batch: Any) -> Any:
        # Before the first batch, transformers runs the model to learn the shapes that it caches.
        if self.served is None or not self.started:
            return within(Frame(self.frame.owner, None, disabled=True), self.backbone, **batch)
        binding, bounds = self._binding(batch["logits_processor_args"][-1]), batch["cu_seq_lens_q"]
        # A batch may be padded past its last boundary. Those tokens' results are dropped, so they can be anyone's.
        binding.cu_seqlens = torch.cat([bounds[:-1], bounds.new_full((1,), batch["input_ids"].shape[1])])
        kept = batch.pop("logits_to_keep", None) if self.adapts_head else None  # Boundaries count all tokens.
        output = within(Frame(self.frame.owner, None, binding), self.backbone, **batch)
        if kept is not None:
            output.logits = output.logits[:, kept]
        return output

    def _binding(self, numbers: Tensor) -> Binding:
        """Steps with the same requests share their rows, except in a graph, which must gather them at each replay."""
        key = None if self.captures else (self.numbers, len(numbers))
        if key is not None and key == self.last[0]:
            return self.last[1]
        assert self.served is not None
        binding, _ = self.binder.bind(self.tables, self.served.index_select(1, numbers), numbers.device, self.unknown)
        assert binding is not None
        if self.all_known:
            binding.gate = None
        if key is not None:
            self.last = key, binding
        return binding


def _number_of(request: str) -> int:
    """Return the place of a request's prompt. The made-up requests of a warm-up borrow the first one's ids."""
    found = _REQUEST.fullmatch(request)
    if found is None:
        raise RuntimeError(f"cannot tell which prompt the request {request!r} is for, in this version of transformers")
    return int(found[1] or 0)


def _check_backbone(backbone: Any) -> None:
    if not hasattr(backbone, "generate_batch"):
        raise TypeError(f"{type(backbone).__name__} cannot generate; expected a language model")
    can = separation_of(backbone)
    if can.obstacle is not None or not can.by_keywords:
        raise ValueError(
            f"continuous batching packs requests into one row, and {type(backbone).__name__} cannot keep them apart: "
            f"{can.obstacle or 'it does not pass the paged cache down to its attention'}. Use generate"
        )


def _tokens(prompt: Any, number: int) -> list[int]:
    tokens = as_list(prompt)
    if isinstance(prompt, Integral) or not tokens or not all(isinstance(token, Integral) for token in tokens):
        raise ValueError(
            f"prompt {number} is {prompt!r:.60}; expected a list of one or more token ids, without padding, "
            "as in tokenizer(texts).input_ids"
        )
    return tokens


def _generation(given: GenerationConfig, settings: dict[str, Any]) -> GenerationConfig:
    """transformers' `generate_batch` would ignore every keyword but `max_new_tokens`."""
    generation = copy.deepcopy(given)
    if unused := generation.update(**settings):
        raise TypeError(f"generate_batch has no setting {min(unused)!r}; expected attribute_ids or a generation's")
    for name, neutral in _NEUTRAL.items():
        if (value := getattr(generation, name, None)) not in (None, neutral, []):
            raise ValueError(
                f"continuous batching cannot follow {name}={value!r:.60}, which is set in this call or in the "
                f"generation config; use generate, or pass {name}=None"
            )
    if generation.max_new_tokens is None:
        raise ValueError("pass max_new_tokens: continuous batching ignores max_length, and would fill its cache")
    return generation


def _check_results(results: dict[str, Any], expected: int) -> None:
    """transformers only logs a failure, and returns the tokens that there were until then."""
    for name, result in results.items():
        if result.error is not None:
            raise RuntimeError(f"continuous batching failed at {name}: {result.error}")
    if len(results) != expected:
        raise RuntimeError(f"continuous batching returned {len(results)} of {expected} sequences; see its log")
