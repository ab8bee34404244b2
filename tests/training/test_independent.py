import pytest
import torch
from support.tiny_models import tiny_model, tokens
from support.tiny_runs import tiny_tokenizer
from support.wrapped_models import assert_same
from transformers import TrainingArguments

import m2a
from m2a.training import IndependentTrainer

# Three steps of two batches of two. Bo misses the second step, and cy the first.
USERS = ["ann", "bo", "ann", "ann", "cy", "ann", "stranger", "cy", "bo", "cy", "ann", "bo"]


def build(task, **settings):
    config = m2a.M2AConfig.independent({"user": ["ann", "bo", "cy"]}, fine_rank=2, **settings)
    return m2a.get_m2a_model(tiny_model("llama", task), config)


def trainer(model, folder, rows=(), recipe=None, **changes):
    options = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2, "num_train_epochs": 1}
    options |= {"learning_rate": 0.01, "lr_scheduler_type": "constant", "weight_decay": 0.5, "adam_epsilon": 0.01}
    options |= {"max_grad_norm": 0, "train_sampling_strategy": "sequential", "save_steps": 1}
    args = TrainingArguments(str(folder), use_cpu=True, disable_tqdm=True, report_to=[], **options | changes)
    return IndependentTrainer(model, args, recipe=recipe, train_dataset=rows, processing_class=tiny_tokenizer("gpt2"))


@pytest.mark.parametrize("task", ["clm", "classification"])
def test_each_user_ends_as_if_trained_alone_with_adamw_and_a_run_resumes(task, tmp_path):
    rows = [{"input_ids": x[: 3 + i % 5], "user": USERS[i]} for i, x in enumerate(tokens(12).tolist())]
    rows = rows if task == "clm" else [row | {"labels": None if i == 2 else i % 3} for i, row in enumerate(rows)]
    model = build(task)
    start, together = model.tables.fine[0].weight.detach().clone(), trainer(model, tmp_path, rows)
    together.train()

    for number, user in enumerate(["ann", "bo", "cy"]):
        alone = build(task).train()
        optimizer = torch.optim.AdamW(alone.tables.parameters(), lr=0.01, eps=0.01, weight_decay=0.5)
        for step in range(3):
            if own := [row for row in rows[4 * step : 4 * step + 4] if row["user"] == user]:
                batch = together.data_collator(own)
                batch.setdefault("labels", batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100))
                alone(**batch).loss.backward()
                optimizer.step()
                optimizer.zero_grad()
        assert_same(*((each.tables.fine[0].weight - start)[number] for each in (model, alone)), 1e-4)

    resumed = build(task)
    trainer(resumed, tmp_path, rows).train(str(tmp_path / "checkpoint-2"))
    assert torch.equal(resumed.tables.fine[0].weight, model.tables.fine[0].weight)


@pytest.mark.parametrize(
    ("settings", "changes", "reason"),
    [
        ({"general": True}, {}, "general_a trains for all"),
        ({}, {"max_grad_norm": 1.0}, "pass max_grad_norm=0"),
        ({}, {"recipe": m2a.M2ARecipe(row_wise=False)}, "moves ids that are absent"),
    ],
)
def test_what_would_tie_users_together_is_refused(settings, changes, reason, tmp_path):
    with pytest.raises(ValueError, match=reason):
        trainer(build("clm", **settings), tmp_path, **changes)
