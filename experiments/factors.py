"""The rivals that read no text: a bias for each id and, beside those, a factor for each voter and each statement."""

from collections.abc import Mapping, Sequence
from typing import Any

import pandas as pd
import torch
import torch.nn.functional as F
from torch import Tensor


class Factors:
    """A logistic model of two classes, fitted to convergence with a Gaussian prior on every id's numbers.

    Args:
        ids: [rows, attributes]. With a `rank` above 0, there are two attributes.
        penalties: the weights of the biases' and the factors' squares, beside the summed log-loss
    """

    def __init__(self, ids: Tensor, targets: Tensor, rank: int, penalties: Sequence[float]) -> None:
        generator = torch.Generator().manual_seed(0)
        # The last row serves id −1. Only its penalty moves it, so it ends at zero.
        self.rows = [0.1 * torch.randn(int(own.max()) + 2, 1 + rank, generator=generator) for own in ids.T]
        self.rows, self.mean = [rows.double().requires_grad_() for rows in self.rows], torch.zeros(()).double()
        weights = torch.tensor([penalties[0], *[penalties[-1]] * rank])
        optimizer = torch.optim.LBFGS(
            [*self.rows, self.mean.requires_grad_()], max_iter=300, history_size=20, line_search_fn="strong_wolfe"
        )

        def objective() -> Tensor:
            optimizer.zero_grad()
            loss = F.binary_cross_entropy_with_logits(self.logits(ids), targets.double(), reduction="sum")
            loss = loss + sum((weights * rows**2).sum() for rows in self.rows) / 2
            loss.backward()
            return loss

        optimizer.step(objective)

    def logits(self, ids: Tensor) -> Tensor:
        rows = torch.stack([table[own] for table, own in zip(self.rows, ids.T, strict=True)])
        return self.mean + rows[..., 0].sum(0) + rows[..., 1:].prod(0).sum(1)

    @torch.no_grad()
    def score(self, ids: Tensor, targets: Tensor) -> dict[str, list[float]]:
        logits = self.logits(ids)
        losses = F.binary_cross_entropy_with_logits(logits, targets.double(), reduction="none")
        return {"losses": losses.round(decimals=4).tolist(), "hits": ((logits > 0) == targets).int().tolist()}


def trial(
    tables: Mapping[str, pd.DataFrame],
    attributes: Sequence[str],
    label: str,
    *,
    factors: int,
    bias_penalty: float = 1.0,
    factor_penalty: float = 1.0,
    without_attribute: str | None = None,
) -> dict[str, Any]:
    """Fit the training rows with `factors` numbers beside each bias, and return the other parts' scores."""
    train = tables["train"]
    if train[label].nunique() != 2:
        raise ValueError(f"the factors predict two classes, and {label!r} has {train[label].nunique()}")
    known = {name: pd.Index(sorted(set(train[name]))) for name in attributes if name != without_attribute}
    parts = {
        part: (
            torch.stack([torch.from_numpy(ids.get_indexer(table[name])) for name, ids in known.items()], 1),
            torch.tensor((table[label] == train[label].max()).tolist()),
        )
        for part, table in tables.items()
    }
    model = Factors(*parts.pop("train"), factors, (bias_penalty, factor_penalty))
    return {part: model.score(*own) for part, own in parts.items()} | {"numbers": 1 + factors}
