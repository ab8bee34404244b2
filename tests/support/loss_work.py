"""A batch with few labels, and a record of what the loss of `speed_up` computed."""

import torch
from support.tiny_models import randomise, tokens
from support.wrapped_models import IDS, assert_same, gradients, wrapped

import m2a
from experiments import tiny_architectures
from m2a.speed.loss.logits import Source
from m2a.speed.parts import PARTS
from m2a_kernels.loss import functional

LABELS = tokens().masked_fill(torch.ones(4, 7).tril(1).bool(), -100)
LABELLED = int((LABELS[:, 1:] != -100).sum())
CALL = {"input_ids": tokens(), "attribute_ids": IDS, "labels": LABELS}


def record_work(monkeypatch):
    """Return a list that gets the number of tokens of each pass over tiles, and "all" when all logits are computed."""
    done, chunk, read = [], functional._chunk, Source.read
    monkeypatch.setattr(functional, "CPU_TILE", functional.Tile(64, 24, 64))
    monkeypatch.setattr(functional, "_chunk", lambda x, *rest: done.append(len(x)) or chunk(x, *rest))
    monkeypatch.setattr(Source, "read", lambda source: done.append("all") or read(source))
    return done


def loss_outcome(model):
    return m2a.speed_up(model, without=PARTS.keys() - {"loss"})["loss"]


def with_fast_loss(model):
    assert loss_outcome(model).applied
    return model


def pair(family="llama", task="clm", **settings):
    fast, plain = (wrapped(family, task, **settings).train() for _ in range(2))
    assert loss_outcome(fast).applied
    return fast, plain


def step(model, loss_of=lambda output: output.loss, **changes):
    model.zero_grad()
    loss = loss_of(model(**CALL | changes))
    loss.backward()
    return gradients(model) | {"loss": loss.detach()}


def agree(models, tolerance=2e-5, **options):
    actual, expected = (step(model, **options) for model in models)
    assert actual["loss"].dtype == expected["loss"].dtype
    assert_same(actual, expected, tolerance)


def architecture(kind, name, **settings):
    config = m2a.M2AConfig({}, rank=2)
    return randomise(m2a.get_m2a_model(tiny_architectures.build(kind, name, **settings), config, backend="reference"))
