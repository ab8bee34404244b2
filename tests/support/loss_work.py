"""A batch with few labels, and a record of what the loss of `speed_up` computed."""

import torch
from support.tiny_models import tokens

import m2a
from m2a.speed.loss.logits import Source
from m2a.speed.parts import PARTS
from m2a_kernels.loss import functional

LABELS = tokens().masked_fill(torch.ones(4, 7).tril(1).bool(), -100)
LABELLED = int((LABELS[:, 1:] != -100).sum())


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
