"""Whole training steps: forward, backward and the optimiser, with a frozen backbone and without `speed_up`."""

import copy
from unittest import mock

import peft
import pytest
import torch
import transformers as hf

import m2a
from benchmarks.language_models import SMOLLM, best_attention, llama
from m2a.bench.memory import peak_bytes
from m2a.bench.rivals import dense_kron
from m2a.bench.steps import MINILM, YELP, bert, draw_ids, m2a_step, peft_bert_step, peft_step, reviews, stepper
from m2a.data.labels import Labels
from m2a.runs.backbone import DTYPES, load_classifier
from m2a.runs.fit import make_trainer
from m2a.runs.preparing import model_config
from m2a.runs.run import Run
from m2a.runs.settings import DEFAULT_MODEL, PRESETS, Machine
from m2a_kernels import Kron
from m2a_kernels.backends import reference

TINY = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 128}


def preset_step(preset, batch, folder, backend, precision):
    """Return what `m2a train` does for one batch, from masking to clipping and the update."""
    settings, tokenizer = PRESETS[preset], hf.AutoTokenizer.from_pretrained(DEFAULT_MODEL)
    config = model_config({name: list(map(str, range(count))) for name, count in YELP.items()}, settings)
    model = m2a.get_m2a_model(load_classifier(str(folder), 5, DTYPES[precision]), config, backend=backend)
    rows = [{"input_ids": [0], "attribute_ids": ids.tolist()} for ids in draw_ids(YELP, 1000)]
    run = Run(model, tokenizer, None, Labels(), settings, precision)
    trainer = make_trainer(run, Machine(progress=False), folder / "run", rows, None)
    optimizer = trainer.create_optimizer()

    def passes(model):
        trainer.state.global_step += 1
        given = iter([batch | {"attribute_ids": draw_ids(YELP, 16)}])
        (inputs,), counts = trainer.get_batch_samples(given, 1, batch["labels"].device)
        yield trainer.compute_loss(model, inputs, num_items_in_batch=counts)
        torch.nn.utils.clip_grad_norm_(model.parameters(), settings.clip)

    return stepper(model, optimizer, passes)


def densely(step):
    """Run a step of a model on the reference backend with a dense matrix for each sample."""

    def kron(x, term, ids, sample):
        delta = dense_kron(x, [Kron(term.c, term.d, ids.clamp(min=0), term.scale)])
        return delta * (ids >= 0)[:, None, None]

    return mock.patch.object(reference, "_kron", kron)(step)


def peaks(steps, device):
    return {name: peak_bytes(step, device) for name, step in steps.items()}


@pytest.mark.parametrize("preset", ["default", "paper"])
def test_preset(preset, precision, device, in_turns, record, tmp_path):
    """The trainer's own step, beside one pass of PEFT at the preset's rank."""
    hf.BertForMaskedLM(hf.BertConfig(**MINILM)).save_pretrained(tmp_path)  # The paper's recipe needs an LM head.
    batch = reviews(device)
    steps = {
        "m2a": preset_step(preset, batch, tmp_path, "auto", precision),
        "peft": peft_bert_step(best_attention(bert(MINILM, device, DTYPES[precision])), batch, PRESETS[preset].rank),
        "dense": densely(preset_step(preset, batch, tmp_path, "reference", precision)),
    }
    name = f"MiniLM, `--preset {preset}`, {precision}"
    record("step", name, times=in_turns(steps), peak_bytes=peaks(steps, device))


@pytest.mark.parametrize(("model", "sizes", "storage"), [("MiniLM", MINILM, "projected"), ("tiny", TINY, "table")])
def test_a_million_ids(model, sizes, storage, device, in_turns, record):
    batch = reviews(device)
    steps = {
        name: m2a_step(bert(sizes, device), batch, {"user": count}, storage=storage)
        for name, count in {"million": 1_000_000, "thousand": 1_000}.items()
    }
    record("ids", f"{model}, `{storage}`", times=in_turns(steps, at_least=25), peak_bytes=peaks(steps, device))


def test_smollm(precision, device, in_turns, record):
    backbone = best_attention(llama(SMOLLM, device, DTYPES[precision]))
    tokens = torch.randint(1000, 30000, (8, 64), device=device)
    batch, targets = {"input_ids": tokens, "labels": tokens}, ["q_proj", "v_proj", "up_proj"]
    config = peft.LoraConfig(r=16, target_modules=targets)
    each = peft.get_peft_model(copy.deepcopy(backbone), config, adapter_name="0", autocast_adapter_dtype=False)
    for user in range(1, 8):
        each.add_adapter(str(user), copy.copy(config), autocast_adapter_dtype=False)
    adapters = [parameter for name, parameter in each.named_parameters() if "lora_" in name]

    def one_pass_each(model):
        for user, row in enumerate(tokens):
            model.set_adapter(str(user))
            yield model(input_ids=row[None], labels=row[None], use_cache=False).loss

    ours = {"rank": 16, "coarse_targets": targets, "fine_targets": targets[:2]}
    steps = {
        "m2a": m2a_step(copy.deepcopy(backbone), batch, {"user": 8}, torch.arange(8)[:, None], **ours),
        "peft": peft_step(backbone, batch | {"use_cache": False}, 16, targets),
        "peft, an adapter each": stepper(each, torch.optim.AdamW(adapters, lr=1e-4, fused=True), one_pass_each),
    }
    name = f"SmolLM2-135M, 8 users, 8×64, {precision}"
    record("step", name, times=in_turns(steps), peak_bytes=peaks(steps, device))


def test_decoding(device, in_turns, record):
    """PEFT gets bf16 adapters, and is not merged: a server with many users cannot merge."""
    backbone = hf.AutoModelForCausalLM.from_pretrained("HuggingFaceTB/SmolLM2-135M", dtype=torch.bfloat16).to(device)
    config = peft.LoraConfig(r=16, target_modules=["q_proj", "v_proj", "up_proj"])
    rival = peft.get_peft_model(copy.deepcopy(backbone), config, autocast_adapter_dtype=False).eval()
    # Both get copies: as loaded, the weights are mapped from their file, where they are not aligned.
    model = m2a.get_m2a_model(copy.deepcopy(backbone), m2a.M2AConfig({"user": 8}, rank=16)).eval()
    settings = {"max_new_tokens": 24, "min_new_tokens": 24, "do_sample": False, "pad_token_id": 0}
    prompt = {"input_ids": torch.randint(1000, 30000, (1, 8), device=device)}
    steps = {
        "m2a": lambda: model.generate(**prompt, attribute_ids={"user": [3]}, **settings),
        "peft": lambda: rival.generate(**prompt, **settings),
    }
    name = "SmolLM2-135M, decoding 24 tokens for one user, bf16"
    record("step", name, times=in_turns(steps, at_least=41), peak_bytes=peaks(steps, device))


def test_host_time(device, in_turns, record):
    """So narrow a model takes no time but Python's, as a real one does on a fast GPU."""
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 12, "num_attention_heads": 2}
    batch = reviews(device, 4, 2)
    steps = {
        "m2a": m2a_step(bert(sizes, device), batch, YELP, rank=4, storage="projected", hide_rate=0.2),
        "peft": peft_bert_step(bert(sizes, device), batch, 4),
    }
    record("step", "Python alone: 12 layers of width 16, 4×2", times=in_turns(steps), peak_bytes=peaks(steps, device))
