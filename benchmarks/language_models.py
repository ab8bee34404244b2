"""Language models for the benchmarks: their shapes, ours as we would train it, and PEFT's as it runs fastest."""

import peft
import torch
import transformers as hf

import m2a
from m2a.runs.backbone import choose_attention

SMOLLM = {
    "vocab_size": 49152,
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_hidden_layers": 30,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "tie_word_embeddings": True,
}
LLAMA_1B = {
    "vocab_size": 128256,
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 16,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "tie_word_embeddings": True,
}
LLAMA_8B = LLAMA_1B | {
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "tie_word_embeddings": False,
}
RANK, IDS = 16, 100_000


def llama(sizes, device, dtype):
    """Return a model with random weights, so that nothing is downloaded."""
    torch.manual_seed(0)
    with device:
        return hf.AutoModelForCausalLM.from_config(hf.LlamaConfig(**sizes, eos_token_id=None), dtype=dtype)


def with_ids(backbone, attributes):
    config = m2a.M2AConfig(attributes, rank=RANK, coarse_targets="all-linear", storage="projected", kron_side=4)
    return m2a.get_m2a_model(backbone, config)


def with_peft(backbone, **options):
    """Adapters in the backbone's dtype are faster and smaller than PEFT's default, which is fp32."""
    config = peft.LoraConfig(r=RANK, target_modules="all-linear", **options)
    return peft.get_peft_model(backbone, config, autocast_adapter_dtype=False)


def best_attention(backbone):
    """In bf16 on a CPU, plain attention is faster than PyTorch's fused one, whose backward pass is slow."""
    choose_attention(backbone, "bf16" if backbone.dtype == torch.bfloat16 else "fp32", 512)
    return backbone


def compile_blocks(model, *, dynamic):
    for module in model.modules():
        if isinstance(module, hf.modeling_layers.GradientCheckpointingLayer):
            module.compile(dynamic=dynamic)
    return model


@torch.compile(dynamic=True)
def _loss_and_gradient(logits, labels):
    logs = logits.float().log_softmax(1)
    hits = torch.arange(logits.shape[1], device=logits.device) == labels[:, None]
    return -logs.gather(1, labels[:, None]).sum(), (logs.exp() - hits.float()).to(logits.dtype)


def chunked_loss(model, tokens, mask=None):
    """The rival's loss. It holds a chunk of logits at a time, and takes their gradient at once."""
    backbone = model.get_base_model()
    states = backbone.model(tokens, attention_mask=mask, use_cache=False).last_hidden_state[:, :-1].flatten(0, 1)
    weight, labels, rows = backbone.lm_head.weight, tokens[:, 1:].flatten(), 2048 if tokens.is_cuda else 256
    if mask is not None:  # The padding is on the right.
        real = mask[:, 1:].flatten().bool()
        states, labels = states[real], labels[real]
    total, gradients = 0, []
    with torch.no_grad():
        for own, targets in zip(states.split(rows), labels.split(rows), strict=True):
            loss, gradient = _loss_and_gradient(own @ weight.T, targets)
            total += loss
            gradients.append(gradient @ weight)
            del gradient
    through = (states * torch.cat(gradients)).sum()
    return (total + (through - through.detach())) / len(labels)
