"""Tiny real architectures with random weights, and batches for them."""

import torch
import transformers

FAMILIES = ("bert", "roberta", "distilbert", "albert", "gpt2", "llama")
DECODERS = ("gpt2", "llama")
VOCAB = 64

_ENCODER = {
    "hidden_size": 24,
    "intermediate_size": 40,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "hidden_dropout_prob": 0.0,
    "attention_probs_dropout_prob": 0.0,
}
_SETTINGS = {
    "bert": _ENCODER,
    "roberta": _ENCODER,
    "albert": {**_ENCODER, "embedding_size": 12, "classifier_dropout_prob": 0.0},
    "distilbert": {
        **{"dim": 24, "hidden_dim": 40, "n_layers": 2, "n_heads": 4},
        **{"dropout": 0.0, "attention_dropout": 0.0, "seq_classif_dropout": 0.0},
    },
    "gpt2": {"n_embd": 24, "n_layer": 2, "n_head": 4, "resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0},
    "llama": {
        **{"hidden_size": 24, "intermediate_size": 40, "num_hidden_layers": 2},
        **{"num_attention_heads": 4, "num_key_value_heads": 2},
    },
}
_CLASSES = {
    "classification": transformers.AutoModelForSequenceClassification,
    "regression": transformers.AutoModelForSequenceClassification,
    "mlm": transformers.AutoModelForMaskedLM,
    "clm": transformers.AutoModelForCausalLM,
}


def tiny_model(family, task="classification", *, seed=0, **settings):
    """Return a model in evaluation mode, with no dropout, whose weights depend only on the arguments."""
    defaults = {
        "vocab_size": VOCAB,
        "max_position_embeddings": 80,
        "initializer_range": 0.2,
        "num_labels": 1 if task == "regression" else 3,
        **{"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2},
        **_SETTINGS.get(family, _ENCODER),
    }
    config = transformers.AutoConfig.for_model(family, **{**defaults, **settings})
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        return _CLASSES[task].from_config(config).eval()


def tokens(batch=4, length=7, *, seed=0):
    """Return input_ids without special tokens."""
    return torch.randint(3, VOCAB, (batch, length), generator=torch.Generator().manual_seed(seed))


def randomise(model, *, seed=0):
    """Give the factors that start at zero random values, so that every module and every id matters."""
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if name.endswith(("coarse_b", "coarse_d", "general_b")) or name.startswith("tables."):
                parameter.copy_(0.5 * torch.randn(parameter.shape, generator=generator))
    return model
