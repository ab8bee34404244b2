"""Trainers and wrappers of their own get packed calls, and the same updates."""

import datasets
import pytest
import torch
import torch.distributed as dist
import transformers
import trl
from support.packed_calls import LENGTHS, padded, pair, segments_seen, spied, with_labels
from support.tiny_models import randomise, tiny_model, tokens
from support.tiny_runs import tiny_tokenizer
from support.wrapped_models import IDS, LABELS, assert_same, gradients, snapshot, wrapped
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from trl.trainer.sft_trainer import DataCollatorForLanguageModeling

import m2a
from m2a.training import M2ACollator, M2ARecipe

TEXTS = [row[:length] for row, length in zip(tokens().tolist(), LENGTHS, strict=True)]
STEPS = {"max_steps": 2, "per_device_train_batch_size": 4, "train_sampling_strategy": "sequential", "bf16": False}
STEPS |= {"use_cpu": True, "report_to": [], "disable_tqdm": True, "save_strategy": "no"}
STEPS |= {"learning_rate": 0.01, "adam_epsilon": 0.01}


def rows(**columns):
    return datasets.Dataset.from_dict({"input_ids": TEXTS, **columns})


def trained_alike(model, trainer_of):
    """Return the sorted lengths of the segments that attention got."""
    models, changes = pair(model), []
    with spied() as attend:
        for each in models:
            before = snapshot(each)
            trainer_of(each).train()
            changes.append({name: tensor - before[name] for name, tensor in snapshot(each).items()})
    assert_same(*changes, 1e-3)
    return {tuple(sorted(call.args[3].diff().tolist())) for call in attend.call_args_list}


@pytest.mark.parametrize("family", ["bert", "llama"])
def test_m2a_trainer_with_two_views(family, tmp_path):
    def trainer_of(model):
        args, collator = transformers.TrainingArguments(tmp_path, **STEPS), M2ACollator(tiny_tokenizer(family), model)
        data = rows(attribute_ids=IDS.tolist(), **{"labels": LABELS.tolist()} if family == "bert" else {})
        recipe = M2ARecipe(general_weight=0.5)
        return m2a.M2ATrainer(model, args, train_dataset=data, data_collator=collator, recipe=recipe)

    model = wrapped(family, "clm" if family == "llama" else "classification")
    assert trained_alike(model, trainer_of) == {tuple(sorted(2 * LENGTHS))}


@pytest.mark.parametrize(
    ("flat", "noise", "segments"), [(False, None, {(1, 2, 5, 7)}), (True, None, {(1, 2, 5, 7)}), (False, 5.0, set())]
)
def test_trl_with_padding_without_and_with_neftune(flat, noise, segments, tmp_path):
    def trainer_of(model):
        args = trl.SFTConfig(tmp_path, padding_free=flat, max_length=None, neftune_noise_alpha=noise, **STEPS)
        return trl.SFTTrainer(model, args, train_dataset=rows(), processing_class=tiny_tokenizer("llama"))

    model = randomise(m2a.get_m2a_model(tiny_model("llama", "clm"), m2a.M2AConfig(rank=2)))
    assert trained_alike(model, trainer_of) == segments


def test_trls_flat_batches_with_ids(tmp_path):
    flatten = DataCollatorForLanguageModeling(pad_token_id=0, padding_free=True)

    def trainer_of(model):
        return trl.SFTTrainer(
            model,
            trl.SFTConfig(tmp_path, remove_unused_columns=False, **STEPS),
            train_dataset=rows(attribute_ids=IDS.tolist()),
            data_collator=lambda rows: flatten(rows) | {"attribute_ids": IDS},
            processing_class=tiny_tokenizer("llama"),
        )

    assert trained_alike(wrapped("llama", "clm"), trainer_of) == {(1, 2, 5, 7)}


@pytest.fixture
def one_rank():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield init_device_mesh("cpu", (1,))
    dist.destroy_process_group()


def test_a_model_is_sharded_after_speed_up_and_not_before(one_rank):
    (fast, plain), late = pair(wrapped("llama", "clm")), wrapped("llama", "clm")
    for model in (fast, late):
        for layer in model.model.layers:
            fully_shard(layer, mesh=one_rank)
        fully_shard(model, mesh=one_rank, ignored_params=set(model.tables.parameters()))
    assert "before sharding" in m2a.speed_up(late)["packing"].detail
    with spied() as attend:
        for model in (fast, plain):
            model(**with_labels(padded())).loss.backward()
    assert segments_seen(attend) == LENGTHS
    found = {name: each.full_tensor() if isinstance(each, DTensor) else each for name, each in gradients(fast).items()}
    assert_same(found, gradients(plain), 1e-4)


def test_all_parts_together_agree():
    fast, plain = wrapped("llama", "clm").train(), wrapped("llama", "clm").train()
    report = m2a.speed_up(fast, without={"blocks"} & m2a.speed.parts.PARTS.keys())
    assert report["loss"].applied and report["packing"].applied
    with spied() as attend:
        losses = [model(**with_labels(padded())).loss for model in (fast, plain)]
    torch.stack(losses).sum().backward()
    assert segments_seen(attend) == LENGTHS
    assert_same(*losses)
    assert_same(gradients(fast), gradients(plain), 1e-4)
