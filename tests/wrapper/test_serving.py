"""Continuous batching gives each request what `generate` gives it alone."""

import gc

import pytest
import torch
from support.tiny_models import tiny_model, tokens, wrap
from support.wrapped_models import wrapped
from torch.fx.experimental.proxy_tensor import make_fx
from transformers import CompileConfig, ContinuousBatchingConfig

from m2a.wrapper import serving
from m2a_kernels import dispatch

IDS = torch.tensor([[4, 0], [1, -1], [-1, 2], [4, 1], [0, 0], [-1, -1], [2, 2]])
PROMPTS = [row[:length].tolist() for row, length in zip(tokens(7, 23), [5, 23, 1, 9, 2, 17, 9], strict=True)]
GREEDY = {"max_new_tokens": 4, "do_sample": False}
PAGE = "page_size" if hasattr(ContinuousBatchingConfig, "page_size") else "block_size"
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.fixture(autouse=True)
def no_collecting(monkeypatch):
    """transformers collects garbage twice a call, which takes longer than these models do."""
    monkeypatch.setattr(gc, "collect", lambda *_: 0)


def language_model(family="llama", **settings):
    model = wrapped(family, "clm", **settings)
    model.backbone._supports_flash_attn = False
    return model


def small(**changes):
    """So few tokens and requests a step split prompts, and make requests join and leave."""
    sizes = {PAGE: 4, "num_blocks": 64, "max_batch_tokens": 16, "max_requests_per_batch": 3}
    return ContinuousBatchingConfig(**sizes | changes)


def together(model, prompts=PROMPTS, ids=IDS, batching=None, **settings):
    settings = GREEDY | {"continuous_batching_config": batching or small()} | settings
    return [each.generated_tokens for each in model.generate_batch(prompts, attribute_ids=ids, **settings).values()]


def alone(model, prompts=PROMPTS, ids=IDS):
    rows = [torch.tensor([prompt], device=model.device) for prompt in prompts]
    texts = [model.generate(row, attribute_ids=own[None], **GREEDY) for row, own in zip(rows, ids, strict=True)]
    return [text[0, len(prompt) :].tolist() for text, prompt in zip(texts, prompts, strict=True)]


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        pytest.param("llama", {}, marks=pytest.mark.exhaustive),
        ("llama", {"storage": "projected", "unknown": "mean"}),
        pytest.param(
            "llama", {"coarse": "kron", "fine_targets": ["q_proj", "v_proj", "down_proj"]}, marks=pytest.mark.exhaustive
        ),
        ("gpt2", {"fine_targets": ["c_attn", "lm_head"]}),
        ("llama", {"fine_kind": "lora"}),
    ],
)
def test_each_request_equals_generate_alone(family, settings):
    model = language_model(family, **settings)
    expected = alone(model)
    assert expected != alone(model, ids=IDS.roll(1, 0))
    with dispatch.record_backends() as used:
        assert together(model) == expected
    assert "reference" not in used


@pytest.mark.exhaustive
def test_lists_of_ids():
    model = language_model(multi_valued=["item"], kron_side=2)
    ids = model.encode_ids(user=IDS[:, 0], item=[[0, 1], [], 2, [0, 1, 2], [1], None, [2, 0]])
    assert together(model, ids=ids) == alone(model, ids=ids)


def test_equal_prompts_share_no_cache_between_ids():
    model, prompts, ids = language_model(), [PROMPTS[1]] * 5, IDS[[0, 1, 3, 4, 6]]
    expected = alone(model, prompts, ids)
    assert len(set(map(tuple, expected))) > 2
    batching = small(max_requests_per_batch=1, allow_block_sharing=True)
    assert together(model, prompts, ids, batching) == expected
    assert batching.allow_block_sharing


def test_a_request_keeps_its_ids_when_a_full_cache_makes_it_start_again():
    model = language_model()
    assert together(model, batching=small(num_blocks=10, max_requests_per_batch=7, safety_margin=0)) == alone(model)


@pytest.mark.exhaustive
def test_sampling_keeps_its_own_arguments():
    model = language_model()
    batching = small(per_request_processors=True)
    assert together(model, batching=batching, do_sample=True, top_k=1, temperature=2.0) == alone(model)


@pytest.mark.skipif(PAGE == "block_size", reason="this transformers returns only the first sequence of each prompt")
def test_further_sequences_have_their_prompts_ids():
    model = language_model()
    found = together(model, do_sample=True, top_k=1, num_return_sequences=2)
    assert found[::2] == found[1::2] == alone(model)


def test_a_replayed_graph_gets_each_steps_ids(monkeypatch):
    """As with a CUDA graph, padded batches of one size replay one recording, and none of our Python runs again."""
    model, graphs, replays = language_model(), {}, []

    def recording(step, **_):
        def run(runner, batch, *buffers):
            key = batch["input_ids"].shape, batch["read_index"][0].shape
            if key not in graphs:
                graphs[key] = make_fx(lambda: step(runner, batch, *buffers), _error_on_data_dependent_ops=False)()
            else:
                replays.append(graphs[key]())

        return run

    ids = IDS.abs()  # On the CPU alone, Python looks whether any id is unknown.
    expected = alone(model, ids=ids)
    # PyTorch 2.11, built for CUDA but without a GPU, crashes in `backward` if it first traced in a thread now gone.
    make_fx(torch.neg)(torch.ones(1))
    monkeypatch.setattr(torch, "compile", recording)
    padding = {"q_padding_interval_size": 16, "kv_padding_interval_size": 256, "use_cuda_graph": False}
    batching = small(varlen_compile_config=CompileConfig(), decode_compile_config=CompileConfig(), **padding)
    assert together(model, ids=ids, batching=batching, warmup=False) == expected
    assert len(replays) > len(graphs)


@needs_gpu
@pytest.mark.parametrize("graphs", [False, True])
@pytest.mark.parametrize("asynchronous", [False, True])
@pytest.mark.parametrize("storage", ["table", "projected"])
def test_on_a_gpu(graphs, asynchronous, storage):
    model = language_model(storage=storage).cuda()
    batching = small(use_cuda_graph=graphs, use_async_batching=asynchronous)
    assert together(model, batching=batching) == alone(model)


@needs_gpu
def test_host_tables_are_served_without_graphs():
    model = language_model()
    for table in model.tables.of():
        table.on_host = True
    assert together(model.cuda()) == alone(model)
    with pytest.raises(ValueError, match="host memory"):
        together(model, batching=small(use_cuda_graph=True))


def test_blocks_reach_the_batching_thread():
    model = language_model()
    with model.use_ids({"user": [4], "item": [1]}):
        assert together(model, ids=None) == alone(model, ids=IDS[[3] * 7])
    with model.disable_adapter():
        plain = alone(model)
        assert together(model) == plain
    assert together(model, ids=None) == alone(model, ids=IDS[[5] * 7]) != plain


@pytest.mark.exhaustive
def test_a_model_without_attributes_is_one_lora_for_all():
    model = language_model(attributes={})
    assert together(model, ids=None) == alone(model)


def test_the_model_is_left_as_it_was():
    model = language_model(dropout=0.5)
    expected = alone(model)
    assert together(model.train()) == expected
    assert all(module.training for module in model.modules())
    assert alone(model.eval()) == expected
    assert together(model, [], IDS[:0]) == []


def test_a_failure_in_the_batching_thread_is_raised():
    model = language_model()
    with pytest.raises(RuntimeError, match="continuous batching failed at req_0: index out of range"):
        together(model, [[1000]], IDS[:1])
    assert model.config._attn_implementation == "sdpa"


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda model: together(model, ids=IDS[:2]), "2 rows; expected one for each of 7 prompts"),
        (lambda model: together(model, ids=IDS + 9), "has ids 0 to 4"),
        (lambda model: together(model, ["Once upon"], IDS[:1]), "prompt 0 is 'Once upon'; expected a list"),
        (lambda model: together(model, [5, 6], IDS[:2]), "prompt 0 is 5"),
        (lambda model: together(model, [[5], []], IDS[:2]), r"prompt 1 is \[\]"),
        (lambda model: together(model, ids=None, user_ids=[1] * 7), "user_ids"),
        (lambda model: together(model, max_tokens=3), "no setting 'max_tokens'"),
        (lambda model: together(model, num_beams=2), "cannot follow num_beams=2"),
        (lambda model: together(model, min_new_tokens=3), "cannot follow min_new_tokens=3"),
        (lambda model: together(model, stop_strings=["."]), "cannot follow stop_strings"),
        (lambda model: together(model, forced_eos_token_id=0), "cannot follow forced_eos_token_id=0"),
        (lambda model: together(model, max_new_tokens=None, max_length=30), "pass max_new_tokens"),
        (lambda model: together(model, persistent_manager=True), "persistent_manager"),
        (lambda model: model.init_continuous_batching(), "use model.generate_batch"),
        (lambda model: model.continuous_batching_context_manager(), "use model.generate_batch"),
        (lambda model: model.generate(tokens(), cache_implementation="paged"), "use model.generate_batch"),
        (lambda model: together(wrapped()), "cannot generate"),
        (
            lambda model: together(wrap(tiny_model("gpt_neo", "clm", num_layers=2, attention_types=[[["global"], 2]]))),
            "cannot keep them apart",
        ),
    ],
)
def test_refusals(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call(language_model())


def test_a_penalty_of_the_checkpoints_is_not_dropped_in_silence():
    model = language_model()
    expected = alone(model, PROMPTS[:1], IDS[:1])
    model.generation_config.repetition_penalty = 3.0
    with pytest.raises(ValueError, match="pass repetition_penalty=None"):
        together(model)
    assert together(model, PROMPTS[:1], IDS[:1], repetition_penalty=None, min_length=0) == expected


def test_a_request_of_unknown_origin_gets_nobodys_ids():
    with pytest.raises(RuntimeError, match="cannot tell which prompt"):
        serving._number_of("request-7")
