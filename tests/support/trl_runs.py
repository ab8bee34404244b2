"""Data and settings for TRL's trainers, and the plain loop with which they are compared."""

import copy

import datasets
import torch
import transformers
from support.tiny_models import VOCAB, tokens
from support.wrapped_models import assert_same, snapshot, wrapped
from tokenizers import Tokenizer, models, pre_tokenizers

import m2a

NAMES = {"user": ["ann", "bo", "007", "cy", "idle"], "item": ["x", "y", "z"]}
COLUMNS = {"user": ["cy", "bo", None, "cy", "007", "ann"], "item": ["x", "new", "z", "y", "x", "y"]}
EOS = 2
STEPS = {"max_steps": 2, "learning_rate": 0.01, "adam_epsilon": 0.01, "max_grad_norm": 0.1, "logging_steps": 1}
STEPS |= {"lr_scheduler_type": "constant", "save_strategy": "no", "bf16": False, "pad_to_multiple_of": 8}
STEPS |= {"use_cpu": True, "report_to": [], "disable_tqdm": True}
STEPS |= {"per_device_train_batch_size": 3, "gradient_accumulation_steps": 2, "per_device_eval_batch_size": 6}


def tokenizer():
    words = Tokenizer(models.WordLevel({f"w{i}": i for i in range(VOCAB) if i != EOS} | {"</s>": EOS}, "w1"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="w0", eos_token="</s>")


def texts(lengths, seed):
    return [row[:length] for row, length in zip(tokens(6, 12, seed=seed).tolist(), lengths, strict=True)]


def spelled(rows):
    return ["".join(f"w{token} " for token in row) for row in rows]


PROMPTS, CHOSEN, REJECTED = texts((2, 1, 3, 1, 2, 4), 1), texts((4, 1, 2, 1, 7, 1), 2), texts((1, 3, 2, 5, 1, 2), 3)


def pairs():
    columns = {"prompt": spelled(PROMPTS), "chosen": spelled(CHOSEN), "rejected": spelled(REJECTED)}
    return datasets.Dataset.from_dict(columns | COLUMNS)


def named(family="llama", task="clm", **settings):
    return wrapped(family, task, **{"attributes": NAMES, **settings})


def ids(number, columns=COLUMNS):
    return {name: [values[number]] for name, values in columns.items()}


def log_probs(model, text, attribute_ids):
    """Return that of each token but the first, from a call with this text alone."""
    text = torch.tensor([text])
    logits = model(text, attribute_ids=attribute_ids).logits
    return logits[0, :-1].log_softmax(1).gather(1, text[0, 1:, None])[:, 0]


def losses(trainer):
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]


def assert_trains_like_a_loop(model, trainer_of, loss_of):
    """Each of the trainer's two steps must have all of the data. `loss_of` takes a model."""
    plain, before = copy.deepcopy(model).train(), snapshot(model)
    trainer = trainer_of(model)
    trainer.train()
    rate = {"table": 0.03, "projected": 0.3}[model.m2a_config.storage]
    optimizer = m2a.create_optimizer(plain, lr=0.01, table_lr=rate, eps=0.01, max_grad_norm=0.1)
    expected = []
    for _ in range(2):
        (loss := loss_of(plain)).backward()
        optimizer.step()
        optimizer.zero_grad()
        expected.append(loss.item())
    assert_same(torch.tensor(losses(trainer)), torch.tensor(expected), 1e-4)
    assert_same(*({name: t - before[name] for name, t in snapshot(each).items()} for each in (model, plain)), 3e-3)
    assert model.tables.fine[0].by_row
    assert all(entry["grad_norm"] > 0.1 for entry in trainer.state.log_history if "grad_norm" in entry)
    return trainer
