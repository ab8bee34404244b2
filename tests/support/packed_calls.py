"""Batches with padding, and a comparison of a model that packs them with one that does not."""

import copy
import functools
from contextlib import contextmanager
from unittest import mock

import torch
from support.tiny_models import randomise, tiny_model, tokens
from support.wrapped_models import IDS, assert_same, gradients, wrapped

import m2a
from m2a.speed.packing import attention
from m2a.speed.parts import PARTS

LENGTHS = (7, 2, 5, 1)
POSITIONS = torch.cat([torch.arange(length) for length in LENGTHS])[None]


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


@functools.cache
def models(family="llama", task="clm"):
    """For tests that change neither."""
    return pair(wrapped(family, task))


def plain_lora(family="llama", task="clm"):
    return randomise(m2a.get_m2a_model(tiny_model(family, task), m2a.M2AConfig(rank=2)))


def _changed(name, index, value):
    batch = with_labels(padded())
    batch[name][index] = value
    return batch


_LEFT = padded(left=True)
ORDINARY = {
    "a label on padding": _changed("labels", (1, 2), 5),
    "a shifted label on padding": with_labels(padded()) | {"shift_labels": tokens()},
    "a first label after padding": _LEFT | {"labels": _LEFT["input_ids"].where(_LEFT["input_ids"] > 0, -100)},
    "left padding without labels": _LEFT,
    "a hole": _changed("attention_mask", (0, 3), 0),
    "an empty row": _changed("attention_mask", 3, 0),
    "a mask of four dimensions": padded() | {"attention_mask": torch.ones(4, 1, 7, 7, dtype=torch.bool)},
    "a cache": padded() | {"use_cache": True},
    "the config's cache": padded() | {"use_cache": None},
    "another direction": padded() | {"is_causal": False},
    "an unknown keyword": padded() | {"weights": torch.ones(4, 7)},
}
