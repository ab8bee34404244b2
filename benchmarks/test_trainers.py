"""A hundred steps on real text, in each side's own trainer. Give the folder of the data sets as `--data`.

Each contender has a process and an empty compiler cache of its own, and they take turns step by step. The weights are
random, so only the models' configs and tokenizers are downloaded.
"""

import multiprocessing
import os
import time
from functools import partial

import numpy as np
import pandas as pd
import peft
import pytest
import torch
import transformers as hf

import m2a
from benchmarks.language_models import IDS, RANK, best_attention, chunked_loss, compile_blocks, with_ids, with_peft
from m2a.runs.backbone import DTYPES
from m2a.runs.settings import DEFAULT_MODEL
from m2a.training import M2ACollator, M2ATrainer

LANGUAGE_MODEL = "HuggingFaceTB/SmolLM2-135M"
WARM_UP = 5  # Steps that count as start-up. So does any later one that compiles, as for a first batch with no padding.
SENTENCES, REVIEWS = 8, 32


def arguments(folder, precision, batch_size, *, grouped):
    return {
        "output_dir": str(folder),
        "num_train_epochs": 1,
        "per_device_train_batch_size": batch_size,
        "learning_rate": 1e-4,
        "train_sampling_strategy": "group_by_length" if grouped else "random",
        "bf16": precision == "bf16",
        "use_cpu": not torch.cuda.is_available(),
        "save_strategy": "no",
        "logging_strategy": "no",
        "disable_tqdm": True,
    }


def our_trainer(model, name, rows, args):
    report = m2a.speed_up(model)
    assert report["packing"].applied and report["blocks"].applied, report
    collator = M2ACollator(hf.AutoTokenizer.from_pretrained(name), model)
    return M2ATrainer(model, hf.TrainingArguments(**args), train_dataset=rows, data_collator=collator)


def language_model(precision):
    return hf.AutoModelForCausalLM.from_config(hf.AutoConfig.from_pretrained(LANGUAGE_MODEL), dtype=DTYPES[precision])


def our_language_model(rows, folder, precision):
    args = arguments(folder, precision, SENTENCES, grouped=False)
    return our_trainer(with_ids(language_model(precision), {"author": IDS}), LANGUAGE_MODEL, rows, args)


def as_loaded(backbone):
    return backbone


def sft(rows, folder, precision, *, attention=best_attention, flattened=False, compiled=False):
    import datasets
    import trl

    model = with_peft(attention(language_model(precision)))
    args = trl.SFTConfig(
        **arguments(folder, precision, SENTENCES, grouped=not flattened),
        padding_free=flattened,
        max_length=None,
        pad_to_multiple_of=None,
        gradient_checkpointing=False,
    )
    return trl.SFTTrainer(
        compile_blocks(model, dynamic=True) if compiled else model,
        args,
        train_dataset=datasets.Dataset.from_list([{"input_ids": row["input_ids"]} for row in rows]),
        processing_class=hf.AutoTokenizer.from_pretrained(LANGUAGE_MODEL),
    )


class ChunkedTrainer(hf.Trainer):
    def compute_loss(self, model, inputs, **kwargs):
        return chunked_loss(model, inputs["input_ids"], inputs["attention_mask"])


def plain_trainer(rows, folder, precision, *, kind=hf.Trainer):
    """It computes the logits once, where TRL's loss computes them twice to save memory."""
    model = with_peft(best_attention(language_model(precision)))
    tokenizer = hf.AutoTokenizer.from_pretrained(LANGUAGE_MODEL)
    tokenizer.pad_token = tokenizer.eos_token
    return kind(
        compile_blocks(model, dynamic=True),
        hf.TrainingArguments(**arguments(folder, precision, SENTENCES, grouped=True)),
        train_dataset=[{"input_ids": row["input_ids"]} for row in rows],
        data_collator=hf.DataCollatorForLanguageModeling(tokenizer, mlm=False),
    )


def classifier(precision):
    config = hf.AutoConfig.from_pretrained(DEFAULT_MODEL, num_labels=5)
    return hf.AutoModelForSequenceClassification.from_config(config, dtype=DTYPES[precision])


def our_classifier(rows, folder, precision):
    config = m2a.M2AConfig({"critic": IDS}, rank=RANK, storage="projected", kron_side=4)
    args = arguments(folder, precision, REVIEWS, grouped=False)
    return our_trainer(m2a.get_m2a_model(classifier(precision), config), DEFAULT_MODEL, rows, args)


def peft_classifier(rows, folder, precision, *, attention=best_attention, compiled=False):
    """It adapts and trains the modules that M2A does by default."""
    targets, head = ["query", "value", "intermediate.dense"], ["classifier", "pooler"]
    config = peft.LoraConfig(r=RANK, target_modules=targets, modules_to_save=head)
    model = peft.get_peft_model(attention(classifier(precision)), config, autocast_adapter_dtype=False)
    return hf.Trainer(
        compile_blocks(model, dynamic=True) if compiled else model,
        hf.TrainingArguments(**arguments(folder, precision, REVIEWS, grouped=True), label_names=["labels"]),
        train_dataset=[{name: row[name] for name in ("input_ids", "labels")} for row in rows],
        processing_class=hf.AutoTokenizer.from_pretrained(DEFAULT_MODEL),
    )


def train(build, rows, folder, precision, pipe):
    """Send each step's seconds, its real tokens and whether it was start-up, and wait for the next turn."""
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(folder / "compiled")
    tokens, since, graphs = [], [0.0], []

    def wait():
        pipe.recv()
        since[0] = time.perf_counter()

    class TakeTurns(hf.TrainerCallback):
        def on_step_end(self, args, state, control, **kwargs):
            if torch.cuda.is_available():
                torch.cuda.synchronize()
            graphs.append(torch._dynamo.utils.counters["stats"]["unique_graphs"])
            starting = state.global_step <= WARM_UP or graphs[-1] != graphs[-2]
            pipe.send((time.perf_counter() - since[0], tokens[state.global_step - 1], starting))
            wait()

    def counting(batch):
        tokens.append(sum(len(row["input_ids"]) for row in batch))
        return collate(batch)

    pipe.send("imported")
    wait()
    trainer = build(rows, folder, precision)
    collate, trainer.data_collator = trainer.data_collator, counting
    trainer.add_callback(TakeTurns)
    trainer.train()


def race(contenders, rows, steps, folder, precision):
    context, pipes, processes = multiprocessing.get_context("spawn"), {}, []
    try:
        for number, (name, build) in enumerate(contenders.items()):
            pipes[name], theirs = context.Pipe()
            processes.append(context.Process(target=train, args=(build, rows, folder / str(number), precision, theirs)))
            processes[-1].start()
            theirs.close()  # If it dies, reading then raises.
        for pipe in pipes.values():
            pipe.recv()
        names, taken = list(contenders), {name: [] for name in contenders}
        for step in range(WARM_UP + steps):
            for name in names[step % len(names) :] + names[: step % len(names)]:
                pipes[name].send("go")
                taken[name].append(pipes[name].recv())
    finally:
        for process in processes:
            process.kill()
    assert {sum(step[1] for step in own) for own in taken.values()} == {sum(len(row["input_ids"]) for row in rows)}
    results = {"tokens_per_second": {}, "start_up_seconds": {}, "start_up_steps": {}}
    for name, own in taken.items():
        seconds, tokens, starting = map(np.array, zip(*own, strict=True))
        results["tokens_per_second"][name] = round(float(tokens[~starting].sum() / seconds[~starting].sum()), 1)
        results["start_up_seconds"][name] = round(float(seconds[starting].sum()), 1)
        results["start_up_steps"][name] = int(starting.sum())
    print(f"\n{results}")
    return results


@pytest.fixture
def steps(request):
    return request.config.getoption("steps")


@pytest.fixture
def sample(request, steps):
    """Return as many rows of a data set as the steps take, with their tokens and an id for each."""
    if (data := request.config.getoption("data")) is None:
        pytest.skip("needs --data")

    def read(name, model, attribute, batch_size):
        table = pd.read_csv(data / name / "train.csv").sample((WARM_UP + steps) * batch_size, random_state=0)
        tokens = hf.AutoTokenizer.from_pretrained(model)(list(table["text"]), truncation=True, max_length=256).input_ids
        ids = pd.factorize(table[attribute])[0].tolist()
        return table, [{"input_ids": own, "attribute_ids": [n]} for own, n in zip(tokens, ids, strict=True)]

    return read


def test_language_model(precision, sample, steps, benchmark, record, tmp_path):
    _, rows = sample("sotu", LANGUAGE_MODEL, "author", SENTENCES)
    contenders = {
        "m2a": our_language_model,
        "peft": partial(sft, attention=as_loaded),
        "peft, compiled": partial(sft, compiled=True),
        "peft, compiled, no padding": partial(sft, compiled=True, flattened=True),
        "peft, Trainer, compiled": plain_trainer,
        "peft, Trainer, compiled, chunked loss": partial(plain_trainer, kind=ChunkedTrainer),
    }
    results = benchmark.pedantic(race, (contenders, rows, steps, tmp_path, precision))
    record("trainers", f"SmolLM2-135M, `sotu`, {steps} steps of {SENTENCES} sentences, {precision}", **results)


def test_classifier(precision, sample, steps, benchmark, record, tmp_path):
    table, rows = sample("critics", DEFAULT_MODEL, "critic", REVIEWS)
    rows = [row | {"labels": stars - 1} for row, stars in zip(rows, table["stars"].tolist(), strict=True)]
    contenders = {
        "m2a": our_classifier,
        "peft": partial(peft_classifier, attention=as_loaded),
        "peft, best attention": peft_classifier,
        "peft, compiled": partial(peft_classifier, compiled=True),
    }
    results = benchmark.pedantic(race, (contenders, rows, steps, tmp_path, precision))
    record("trainers", f"MiniLM, `critics`, {steps} steps of {REVIEWS} reviews, {precision}", **results)
