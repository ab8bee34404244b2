"""Load a pretrained classifier or language model and its tokenizer, in a precision that suits the machine."""

import os
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForSequenceClassification,
    AutoTokenizer,
    BitsAndBytesConfig,
)

from m2a.training.lm_head import is_causal
from m2a.wrapper.saving import OTHER_BACKBONE
from m2a_kernels.backends import refusal

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def choose_precision(asked: str) -> str:
    """Resolve "auto" to bf16 where the hardware multiplies it natively; elsewhere bf16 is far slower than fp32."""
    on_gpu = torch.cuda.is_available()
    if asked == "fp16" and not on_gpu:
        raise ValueError("--precision fp16 needs a GPU; on a CPU use bf16 or fp32")
    if asked != "auto":
        return asked
    native = (
        torch.cuda.is_bf16_supported(including_emulation=False) if on_gpu else torch.cpu._is_avx512_bf16_supported()
    )
    return "bf16" if native else "fp32"


def check_backend(backend: str, precision: str) -> None:
    """Refuse a backend that cannot run on this machine, before any model is loaded."""
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    if backend not in ("auto", "reference") and (reason := refusal(backend, device, DTYPES[precision], ())):
        raise ValueError(f"--backend {backend} cannot run here: {reason}")


def locate(model: str) -> str:
    """Return a name that finds the same backbone from any working folder."""
    return str(Path(model).resolve()) if Path(model).is_dir() else model


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0]


def _unavailable(model: str, error: Exception) -> ValueError:
    cause = _first_line(error)
    if isinstance(error, SafetensorError):
        return ValueError(f"cannot load the backbone {model!r}: its *.safetensors weights are damaged ({cause})")
    return ValueError(f"cannot load the backbone {model!r}; give --model a Hugging Face name or a folder ({cause})")


def load_tokenizer(model: str, *, of_run: bool = False) -> Any:
    """Return a backbone's tokenizer or, with `of_run`, that in a run's `tokenizer` folder."""
    try:
        tokenizer = AutoTokenizer.from_pretrained(model)
    except Exception as error:  # A damaged file raises whatever its parser does; tokenizers has no class of its own.
        if of_run:
            raise ValueError(f"{model} is damaged: {_first_line(error)}") from error
        raise _unavailable(model, error) from error
    # Given no vocabulary, transformers makes a tokenizer of the special tokens and at most two more.
    if len(tokenizer) - len(tokenizer.added_tokens_decoder) <= 2:
        raise ValueError(f"{model} has no vocabulary, such as tokenizer.json, so every word would be unknown")
    return tokenizer


def load_classifier(model: str, outputs: int, dtype: torch.dtype) -> Any:
    """Return the backbone with a head of `outputs` logits, or with one regression output."""
    try:
        classifier, loading = AutoModelForSequenceClassification.from_pretrained(
            model,
            num_labels=outputs,
            problem_type="regression" if outputs == 1 else "single_label_classification",
            ignore_mismatched_sizes=True,  # A fine-tuned checkpoint has a head for its own classes.
            use_safetensors=True,
            dtype=dtype,
            output_loading_info=True,
        )
    except Exception as error:  # As for the tokenizer.
        raise _unavailable(model, error) from error
    # The head and the pooler train, so they may start at random.
    body = f"{classifier.base_model_prefix}."
    _refuse_random(model, loading, lambda name: name.startswith(body) and ".pooler." not in name)
    return classifier


def four_bits(dtype: torch.dtype | None) -> Any:
    """Return the `quantization_config` of `--load-in-4bit`. With no `dtype`, its layers compute in float32."""
    if find_spec("bitsandbytes") is None:
        raise ValueError("a backbone in 4 bits needs the package bitsandbytes; install it with pip")
    return BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=dtype)


def load_language_model(model: str, dtype: torch.dtype, *, in_4bit: bool = False) -> Any:
    """Return the backbone with its own head, which predicts the next token."""
    try:
        config = AutoConfig.from_pretrained(model, trust_remote_code=False)
    except Exception as error:  # As for the tokenizer.
        raise _unavailable(model, error) from error
    # transformers would load BERT as a causal model too, and each token would then see the one that it predicts.
    if config.is_encoder_decoder or not is_causal(config):
        raise ValueError(
            f"--task lm needs a model that predicts the next token, such as GPT-2 or Llama; {model!r} is a "
            f"{config.model_type}, which has an encoder"
        )
    options: dict[str, Any] = {}
    if in_4bit:  # Weights are quantised where they will stay.
        device = int(os.environ.get("LOCAL_RANK", "0")) if torch.cuda.is_available() else "cpu"
        options = {"quantization_config": four_bits(dtype), "device_map": {"": device}}
    loader: Any = AutoModelForCausalLM
    try:
        backbone, loading = loader.from_pretrained(
            model, ignore_mismatched_sizes=True, use_safetensors=True, dtype=dtype, output_loading_info=True, **options
        )
    except Exception as error:
        raise _unavailable(model, error) from error
    _refuse_random(model, loading, lambda name: True)
    return backbone


def _refuse_random(model: str, loading: dict[str, Any], is_frozen: Callable[[str], bool]) -> None:
    faults = dict.fromkeys(loading["missing_keys"], "is not in its weights") | {
        name: f"is {list(stored)} in its weights and {list(expected)} by its config.json"
        for name, stored, expected in loading["mismatched_keys"]
    }
    if names := sorted(filter(is_frozen, faults)):
        more = f", and {len(names) - 1} more tensors did not load" if len(names) > 1 else ""
        raise ValueError(f"the backbone {model!r} would be partly random: {names[0]} {faults[names[0]]}{more}")


@contextmanager
def refusing_another_backbone(advice: str) -> Iterator[None]:
    """Make it an error to load adapters on other frozen weights than they were trained with."""
    with warnings.catch_warnings():
        warnings.filterwarnings("error", OTHER_BACKBONE)
        try:
            yield
        except UserWarning as warning:
            raise ValueError(f"{warning}. {advice}") from None


def _check_vocabulary(backbone: Any, tokenizer: Any) -> None:
    """Refuse a tokenizer of a larger model. Added tokens are let pass: some published models have no row for them."""
    rows = getattr(backbone.config.get_text_config(), "vocab_size", None)
    if rows is not None and (tokens := len(tokenizer) - len(tokenizer.added_tokens_decoder)) > rows:
        raise ValueError(
            f"the tokenizer of {tokenizer.name_or_path} has {tokens} ordinary tokens, and the backbone "
            f"{backbone.name_or_path} has embeddings for {rows}; they are not of one model"
        )


def choose_attention(backbone: Any, precision: str, max_length: int) -> None:
    """Avoid PyTorch's fused CPU attention when training on short texts in bf16.

    Forward plus backward on an AMD EPYC, it took 3.2 times as long as plain attention at 30 tokens, 1.0 at 500.
    """
    if precision == "bf16" and max_length <= 512 and not torch.cuda.is_available():
        backbone.set_attn_implementation("eager")


def longest_input(backbone: Any, tokenizer: Any) -> int:
    """Return how many tokens the backbone can take, and refuse a tokenizer that is not its own."""
    _check_vocabulary(backbone, tokenizer)
    positions = getattr(backbone.config, "max_position_embeddings", tokenizer.model_max_length)
    # RoBERTa numbers its positions from after the padding id.
    embeddings = getattr(backbone.base_model, "embeddings", None)
    skipped = getattr(embeddings, "padding_idx", -1) + 1 if hasattr(embeddings, "position_embeddings") else 0
    return min(tokenizer.model_max_length, positions - skipped)


def switch_off_dropout(backbone: Any) -> None:
    for module in backbone.modules():
        if isinstance(module, torch.nn.Dropout):
            module.p = 0.0
        elif isinstance(getattr(module, "attention_dropout", None), float):
            module.attention_dropout = 0.0
