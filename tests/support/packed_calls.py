"""Batches with padding, and a comparison of a model that packs them with one that does not."""

import copy
from contextlib import contextmanager
from unittest import mock

import torch
from support.tiny_models import tokens
from support.wrapped_models import IDS, assert_same, gradients

import m2a
from m2a.speed.packing import attention
from m2a.speed.parts import PARTS

LENGTHS = (7, 2, 5, 1)


def pack(model):
    return m2a.speed_up(model, without=PARTS.keys() - {"packing"})["packing"]


def pair(model):
    """Return a copy that packs, and the model, both in training mode."""
    fast = copy.deepcopy(model.train())
    outcome = pack(fast)
    assert outcome.applied, outcome
    return fast, model


def padded(lengths=LENGTHS, *, left=False, seed=0):
    real = torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]
    real = real.flip(1) if left else real
    return {"input_ids": tokens(*real.shape, seed=seed) * real, "attention_mask": real.long(), "attribute_ids": IDS}


def with_labels(batch):
    """Label each token that follows a real one."""
    real = batch["attention_mask"].bool()
    return batch | {"labels": batch["input_ids"].where(real & real.roll(1, 1), -100)}


@contextmanager
def spied():
    """Yield a mock that has each call of the packed attention."""
    with mock.patch.object(attention, "attend", wraps=attention.attend) as attend:
        yield attend


def segments_seen(attend):
    """Return the lengths of the segments that all calls had, or None if there was no call."""
    (lengths,) = {tuple(call.args[3].diff().tolist()) for call in attend.call_args_list} or {None}
    return lengths


def results(model, batch):
    """Return the outputs at real places, and the gradients of the model's loss or else of one made from them."""
    model.zero_grad()
    output, mask = model(**batch), batch.get("attention_mask")
    states = output.get("hidden_states", ())
    found = {name: value for name, value in output.items() if isinstance(value, torch.Tensor)}
    found |= {f"states {number}": each for number, each in enumerate(states)}
    if mask is not None and mask.ndim == 2:
        found = {name: value[mask.bool()] if value.ndim == 3 else value for name, value in found.items()}
    found.get("loss", sum(value.sin().sum() for value in found.values())).backward()
    return found, gradients(model)


def assert_agree(fast, plain, batch, segments, tolerance=1e-4):
    """`segments` are the lengths that attention must get, or None if the call must take the ordinary path."""
    with spied() as attend:
        actual = results(fast, batch)
    assert segments_seen(attend) == segments
    for ours, expected in zip(actual, results(plain, batch), strict=True):
        assert_same(ours, expected, tolerance if segments else 0)
