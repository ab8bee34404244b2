"""The mask's statistics, seen through the CPU kernels."""

import pytest
import torch

from m2a_kernels import LoRA, m2a_adapters


def masks(dropout, terms=1):
    eye = torch.eye(256)
    lora = [LoRA(eye, eye, scale=1 - dropout, dropout=dropout)] * terms
    return m2a_adapters(torch.ones(2000, 256), lora=lora, backend="cpu").round()


def correlation(first, second):
    return torch.corrcoef(torch.stack([first.flatten(), second.flatten()]))[0, 1].abs()


@pytest.mark.parametrize("dropout", [0.1, 0.5, 0.9])
def test_elements_are_dropped_independently_at_the_stated_rate(dropout):
    torch.manual_seed(0)
    mask = masks(dropout)
    deviation = (dropout * (1 - dropout)) ** 0.5
    for dims, count in [((0, 1), mask.numel()), (0, 2000), (1, 256)]:
        assert (mask.mean(dims) - (1 - dropout)).abs().max() < 5 * deviation / count**0.5
    limit = 5 / mask.numel() ** 0.5
    assert correlation(mask[1:], mask[:-1]) < limit
    assert correlation(mask[:, 1:], mask[:, :-1]) < limit
    assert correlation(mask, masks(dropout)) < limit


def test_each_term_has_its_own_mask():
    torch.manual_seed(0)
    assert masks(0.5, terms=2).eq(1).float().mean() == pytest.approx(0.5, abs=0.01)


def test_the_seed_decides_the_mask():
    results = []
    for _ in range(2):
        torch.manual_seed(7)
        results.append(masks(0.5))
    assert torch.equal(*results)
