"""The loss of `speed_up` under trainers and wrappers, which all touch a model's output."""

import datasets
import pytest
import torch
import torch.distributed as dist
import transformers
import trl
from support.loss_work import LABELLED, LABELS, record_work, with_fast_loss
from support.tiny_models import tokens
from support.tiny_runs import tiny_tokenizer
from support.wrapped_models import ATTRIBUTES, IDS, assert_same, gradients, snapshot, wrapped
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel
from trl.trainer.sft_trainer import DataCollatorForLanguageModeling

import m2a
from experiments import tiny_architectures
from m2a.training.objective import Objective

ROWS = {"input_ids": tokens().tolist(), "attribute_ids": IDS.tolist(), "labels": LABELS.tolist()}
STEPS = {"max_steps": 2, "per_device_train_batch_size": 2, "gradient_accumulation_steps": 2, "save_strategy": "no"}
STEPS |= {"use_cpu": True, "report_to": [], "disable_tqdm": True, "learning_rate": 0.01, "adam_epsilon": 0.01}


@pytest.fixture
def work(monkeypatch):
    return record_work(monkeypatch)


def changes(trainer):
    before = snapshot(trainer.model)
    trainer.train()
    return {name: tensor - before[name] for name, tensor in snapshot(trainer.model).items()}


@pytest.mark.parametrize(("bf16", "tolerance"), [(False, 1e-3), (True, 5e-2)])
def test_the_stock_trainer_reads_logits_only_for_metrics(tmp_path, work, bf16, tolerance):
    data, args = datasets.Dataset.from_dict(ROWS), transformers.TrainingArguments(tmp_path, bf16=bf16, **STEPS)
    fast, plain = (
        transformers.Trainer(model, args, train_dataset=data, eval_dataset=data)
        for model in (with_fast_loss(wrapped("llama", "clm")), wrapped("llama", "clm"))
    )
    assert_same(changes(fast), changes(plain), tolerance)
    assert fast.evaluate()["eval_loss"] == pytest.approx(plain.evaluate()["eval_loss"], rel=tolerance)
    assert "all" not in work and sum(work) == 3 * LABELLED
    assert_same(*(torch.from_numpy(each.predict(data).predictions) for each in (fast, plain)), tolerance)


def test_m2a_trainer_with_an_auxiliary_loss(tmp_path, work):
    def train(prepare):
        backbone = tiny_architectures.build("causal", "mixtral", output_router_logits=True, router_aux_loss_coef=0.5)
        torch.manual_seed(0)
        model = prepare(m2a.get_m2a_model(backbone, m2a.M2AConfig(ATTRIBUTES, rank=2)))
        args = transformers.TrainingArguments(tmp_path, **STEPS)
        return changes(m2a.M2ATrainer(model, args, train_dataset=datasets.Dataset.from_dict(ROWS)))

    assert_same(train(with_fast_loss), train(lambda model: model), 1e-3)
    assert "all" not in work and sum(work) == 2 * LABELLED


def test_trl_keeps_its_own_head_and_gets_the_same_result(tmp_path, work):
    pad = DataCollatorForLanguageModeling(pad_token_id=0)

    def train(model):
        trainer = trl.SFTTrainer(
            model,
            trl.SFTConfig(tmp_path, remove_unused_columns=False, bf16=False, **STEPS),
            train_dataset=datasets.Dataset.from_dict(ROWS),
            data_collator=lambda rows: pad(rows) | {"attribute_ids": torch.tensor([r["attribute_ids"] for r in rows])},
            processing_class=tiny_tokenizer("llama"),
        )
        return changes(trainer)

    assert_same(train(with_fast_loss(wrapped("llama", "clm"))), train(wrapped("llama", "clm")), 1e-3)
    assert "all" not in work


@pytest.fixture
def one_rank(tmp_path):
    dist.init_process_group("gloo", f"file://{tmp_path / 'store'}", rank=0, world_size=1)
    yield
    dist.destroy_process_group()


def whole_gradients(model):
    return {name: g.full_tensor() if isinstance(g, DTensor) else g for name, g in gradients(model).items()}


def sharded(model, tail):
    """With `tail`, the head is a unit with the last norm, whose weights only the head's hook brings back."""
    options = {"mesh": init_device_mesh("cpu", (1,)), "reshard_after_forward": True}
    if tail:
        fully_shard([model.backbone.model.norm, model.lm_head], **options)
    return fully_shard(model, ignored_params=set(model.tables.parameters()), **options)


@pytest.mark.parametrize("settings", [{}, {"train_backbone": True}])
@pytest.mark.parametrize("reads", [False, True])
@pytest.mark.parametrize(
    "wrap",
    [
        DistributedDataParallel,
        lambda model: DistributedDataParallel(model, find_unused_parameters=True),
        lambda model: sharded(model, tail=False),
        lambda model: sharded(model, tail=True),
    ],
)
def test_ddp_and_fsdp(one_rank, work, wrap, reads, settings):
    fast, plain = (
        with_fast_loss(wrapped("llama", "clm", **settings)).train(),
        wrapped("llama", "clm", **settings).train(),
    )
    outputs = []
    for model in (wrap(fast), plain):
        for _ in range(2):
            output = model(tokens(), attribute_ids=IDS, labels=LABELS)
            (output.loss + output.logits.square().mean() if reads else output.loss).backward()
        outputs.append(output)
    assert_same(whole_gradients(fast), gradients(plain))
    assert work == 2 * ([LABELLED, "all"] if reads else [LABELLED])
    assert_same(outputs[0].logits, outputs[1].logits)


@pytest.mark.parametrize("settings", [{}, {"train_backbone": True}])
@pytest.mark.parametrize("tail", [False, True])
def test_the_objective_under_fsdp(one_rank, work, tail, settings):
    fast, plain = (wrapped("llama", "clm", **settings).train() for _ in range(2))
    for model in (sharded(with_fast_loss(fast), tail), plain):
        objective = Objective(m2a.M2ARecipe(hide_rate=0.0), "lm", model.config, None, torch.nn.Identity(), True)
        objective.labels_defer_logits = model is fast
        batch = objective.prepare({"input_ids": tokens(), "attribute_ids": IDS, "labels": LABELS})
        objective.loss(model, batch, objective.count(batch)).backward()
    assert_same(whole_gradients(fast), gradients(plain))
    assert work == [LABELLED]
