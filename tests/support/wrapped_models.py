"""Wrapped tiny models in which every module matters, and ways to compare them."""

import torch
from support.tiny_models import randomise, tiny_model

import m2a
from m2a.rows.gradients import RowWeight, take_rows

# Not in alphabetical order, and with an unknown id in each column and a repeated one.
ATTRIBUTES = {"user": 5, "item": 3}
IDS = torch.tensor([[4, 0], [1, -1], [-1, 2], [4, 1]])
LABELS = torch.tensor([0, 2, 1, 1])


def wrapped(
    family="bert", task="classification", *, dtype=torch.float32, backend="auto", fresh=False, sizes=(), **settings
):
    config = m2a.M2AConfig(**{"attributes": ATTRIBUTES, "rank": 2, "id_dim": 4, **settings})
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(1)
        backend = "reference" if dtype == torch.float64 else backend
        model = m2a.get_m2a_model(tiny_model(family, task, **dict(sizes)).to(dtype), config, backend=backend)
    return model if fresh else randomise(model)


def snapshot(model):
    return {name: tensor.clone() for name, tensor in model.state_dict().items()}


def gradients(model):
    """Return every trainable parameter's gradient as a dense tensor, in either mode of the tables."""

    def dense(p):
        if p.grad is None:
            return torch.zeros_like(p)
        return torch.zeros_like(p).index_add_(0, *take_rows(p)) if isinstance(p, RowWeight) else p.grad.clone()

    return {name: dense(p) for name, p in model.named_parameters() if p.requires_grad}


def assert_same(actual, expected, tolerance=2e-5):
    """Compare tensors, or dicts of them, relative to the size of each expected one."""
    if not isinstance(expected, dict):
        actual, expected = {"": actual}, {"": expected}
    assert actual.keys() == expected.keys()
    for name, tensor in expected.items():
        assert actual[name].shape == tensor.shape, name
        error, size = (actual[name].double() - tensor.double()).norm().item(), tensor.double().norm().item()
        assert error <= tolerance * size, f"{name}: error {error:.3g}, size {size:.3g}"
