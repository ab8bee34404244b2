"""Continuous batching of 64 requests from different users out of a million, beside one LoRA for all.

The model has SmolLM2-135M's shape and random weights, so nothing is downloaded.
"""

import copy

import peft
import pytest
import torch
import transformers as hf

import m2a
from benchmarks.language_models import SMOLLM, llama
from m2a.runs.backbone import DTYPES

TARGETS = ["q_proj", "v_proj", "up_proj"]
USERS, REQUESTS = 1_000_000, 64
PAGE = "page_size" if hasattr(hf.ContinuousBatchingConfig, "page_size") else "block_size"


def backbone_on(device, dtype):
    backbone = llama(SMOLLM, device, dtype).eval()
    backbone._supports_flash_attn = False  # transformers would switch to it where it can, and fetch it from the Hub.
    return backbone


def adapted(backbone, attributes, **settings):
    config = m2a.M2AConfig(attributes, rank=16, storage="projected", coarse_targets=TARGETS, **settings)
    model = m2a.get_m2a_model(copy.deepcopy(backbone), config).eval()
    with torch.no_grad():
        for table in model.tables.fine:
            table.weight.normal_()
    return model


def workload(graphs, new_tokens):
    """Return the prompts, their ids, and the settings. No request ends early."""
    prompts = [torch.randint(1000, 30000, (4 + number % 9,)).tolist() for number in range(REQUESTS)]
    generation = hf.GenerationConfig(max_new_tokens=new_tokens, do_sample=False, pad_token_id=0)
    sizes = {PAGE: 16, "num_blocks": REQUESTS * (2 + new_tokens // 16) * 2, "max_batch_tokens": 512}
    if graphs:
        sizes |= {"q_padding_interval_size": 64, "kv_padding_interval_size": 8192}
    batching = hf.ContinuousBatchingConfig(**sizes, use_cuda_graph=graphs, use_async_batching=graphs)
    settings = {"generation_config": generation, "continuous_batching_config": batching, "warmup": False}
    return prompts, torch.randperm(USERS)[:REQUESTS, None], settings


@pytest.fixture(params=[False, True], ids=["eager", "graphs"])
def graphs(request, device):
    """CUDA graphs come with asynchronous batching, as they do by default under FlashAttention."""
    if request.param and device.type != "cuda":
        pytest.skip("needs a GPU")
    return request.param


def test_each_request_equals_generate_alone(graphs, device):
    model = adapted(backbone_on(device, torch.float32), {"user": USERS})
    prompts, ids, settings = workload(graphs, 6)
    prompts = prompts[:8] * (REQUESTS // 8)  # Only their ids tell the texts of one prompt apart.
    texts = [each.generated_tokens for each in model.generate_batch(prompts, attribute_ids=ids, **settings).values()]
    assert len(set(map(tuple, texts))) > REQUESTS * 0.9
    for prompt, own, text in zip(prompts, ids, texts, strict=True):
        given = torch.tensor([prompt], device=device)
        alone = model.generate(given, attribute_ids=own[None], generation_config=settings["generation_config"])
        assert alone[0, len(prompt) :].tolist() == text


def test_throughput(precision, graphs, device, in_turns, record):
    """A call's time includes making its cache and its graphs. `step_ms` is that of one step of decoding."""
    backbone, new_tokens = backbone_on(device, DTYPES[precision]), 64 if device.type == "cuda" else 12
    prompts, ids, settings = workload(graphs, new_tokens)
    config = peft.LoraConfig(r=16, target_modules=TARGETS)
    rival = peft.get_peft_model(copy.deepcopy(backbone), config, autocast_adapter_dtype=False).eval()
    paces = {}

    def serving(name, model, **own):
        def serve():
            results = model.generate_batch(prompts, record_timestamps=True, **own, **settings).values()
            assert [len(each.generated_tokens) for each in results] == [new_tokens] * REQUESTS
            paces.setdefault(name, []).append(torch.tensor(list(results)[-1].timestamps, dtype=torch.float64).diff())

        return name, serve

    steps = dict(
        [
            serving("m2a", adapted(backbone, {"user": USERS}), attribute_ids=ids),
            serving("one lora", adapted(backbone, {})),
            serving("peft", rival),
        ]
    )
    times = in_turns(steps, at_least=9)
    step_ms = {name: round(torch.cat(each).median().item() * 1e3, 3) for name, each in paces.items()}
    rates = {name: round(REQUESTS * new_tokens / each["ms"] * 1e3, 1) for name, each in times.items()}
    name = f"SmolLM2-135M, {REQUESTS} users, {new_tokens} new tokens, {precision}{', CUDA graphs' * graphs}"
    print(f"\n{name}: tokens a second {rates}, ms a step {step_ms}")
    record("serving", name, times=times, tokens_per_second=rates, step_ms=step_ms)
