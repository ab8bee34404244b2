"""A compiler that counts, and pairs of models of which one has its blocks compiled."""

import torch
from support.tiny_models import randomise, tiny_model, tokens
from support.wrapped_models import ATTRIBUTES, IDS, LABELS, assert_same, gradients, wrapped
from torch._dynamo import lookup_backend, register_backend

import m2a
from m2a.speed.parts import PARTS

EVERYWHERE = {"coarse_targets": "all-linear", "storage": "projected"}
graphs = []


@register_backend
def m2a_counting(graph, inputs):
    graphs.append(graph)
    return graph.forward


@register_backend
def m2a_counting_aot(graph, inputs):
    graphs.append(graph)
    return lookup_backend("aot_eager")(graph, inputs)


@register_backend
def m2a_failing(graph, inputs):
    graphs.append(graph)
    raise OSError("the disk is full")


def use_compiler(monkeypatch, name):
    monkeypatch.setenv("M2A_BLOCK_COMPILER", name)
    graphs.clear()


def only(model, *parts):
    return m2a.speed_up(model, without=[name for name in PARTS if name not in parts])


def pair(family="llama", task="clm", parts=("projections", "blocks"), **settings):
    """Return a model after `speed_up`, and its like without, both in training mode."""
    fast, plain = (wrapped(family, task, **settings).train() for _ in range(2))
    report = only(fast, *parts)
    assert report["blocks"].applied, report
    return fast, plain


def with_dropout(family, task, **settings):
    rates = {"hidden_dropout_prob": 0.2, "attention_probs_dropout_prob": 0.2, "attention_dropout": 0.2}
    torch.manual_seed(1)
    config = m2a.M2AConfig(**{"attributes": ATTRIBUTES, "rank": 2, "dropout": 0.2, **settings})
    return randomise(m2a.get_m2a_model(tiny_model(family, task, **rates), config)).train()


def layers(model):
    return model.backbone.model.layers


def batch(model, rows=4, length=7):
    given = {"input_ids": tokens(rows, length)}
    given["labels"] = given["input_ids"] if hasattr(model, "lm_head") else LABELS.repeat(3)[:rows]
    columns = len(model.m2a_config.attributes)
    return given | ({"attribute_ids": IDS.repeat(3, 1)[:rows, :columns].clone()} if columns else {})


def step(model, given, seed=0):
    """Return the loss and the gradients."""
    model.zero_grad()
    torch.manual_seed(seed)
    loss = model(**given).loss
    loss.backward()
    return gradients(model) | {"loss": loss.detach()}


def assert_same_step(fast, plain, rows=4, length=7, **changes):
    given = batch(fast, rows, length) | changes
    assert_same(step(fast, given), step(plain, given))


def compiled_calls(run):
    """Return how often `run` enters compiled code."""
    with torch.autograd.profiler.profile() as profile:
        run()
    return sum(event.name().startswith("Torch-Compiled Region") for event in profile.kineto_results.events())
