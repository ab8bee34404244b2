"""The entry point, and the pass over the tiles."""

import math
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from m2a_kernels.compat import assert_on_device
from m2a_kernels.functional import m2a_linear
from m2a_kernels.loss.fold import Running, fold_for
from m2a_kernels.loss.head import Head, wide


class Tile(NamedTuple):
    """The most tokens and words in a tile. A head that trains keeps a whole row of tiles, of `kept_tokens`."""

    tokens: int
    words: int
    kept_tokens: int


# With AMX, at width 576, halving either side cost a quarter or more. Doubling one gained little, there or at 4,096.
CPU_TILE = Tile(1024, 1024, 512)
# Not tuned: 64 MB in bf16, and a row that fits a program's registers.
GPU_TILE = Tile(4096, 8192, 2048)
# Lifts probabilities clear of fp16's subnormal numbers, as a loss scale would.
_LIFT = 1024.0


def head_loss(states: Tensor, head: Head, targets: Tensor) -> Tensor:
    """Return `head.loss(states, targets)`. Each logit is computed once, and only a tile's are held.

    Args:
        states: [tokens, width]
        targets: int64 [tokens]. None is ignored.
    """
    if (targets.dtype, targets.shape) != (torch.int64, states.shape[:1]):
        raise ValueError(f"the labels are {targets.dtype} {list(targets.shape)}; expected int64 [{len(states)}]")
    words, with_grad = len(head.weight), torch.is_grad_enabled()
    wanted = [with_grad and each is not None and each.requires_grad for each in (states, head.weight, head.bias)]
    outside = (targets < 0) | (targets >= words)
    if not targets.is_cpu:
        assert_on_device(~outside.any(), "a label is outside the vocabulary")
    elif outside.any():
        raise IndexError(f"label {int(targets[outside][0])} is out of bounds: the vocabulary has {words:,} tokens")
    with torch.autocast(states.device.type, enabled=False):
        return _Loss.apply(states, *head, targets, wanted)


class _Loss(torch.autograd.Function):
    """For a token x with target y, in the terms of `Running`, let u be y's logit and odds = log(total) + top − u. Then

        loss = log(1 + exp(odds))           1 − p[y] = sigmoid(odds)           p[word] = e · sigmoid(odds) / total
        dx = steepest · (1 − p[y]) · (pull / total − slope[y] · W[y])

    So dx is a weighted mean of W's rows, as attention's output is of its values, and it too can be summed a tile at a
    time before the softmax's denominator is known. Keeping y apart leaves 1 − p[y] accurate when it is tiny.
    """

    @staticmethod
    def forward(ctx: Any, states: Tensor, *rest: Any) -> Tensor:
        head, (targets, wanted) = Head(*rest[:4]), rest[4:]
        grads = [
            torch.zeros(each.shape, dtype=wide(states.dtype), device=each.device) if is_wanted else None
            for each, is_wanted in zip((states, *rest[:2]), wanted, strict=True)
        ]
        tile = CPU_TILE if states.is_cpu else GPU_TILE
        losses = states.new_empty(len(states), dtype=wide(states.dtype))
        if len(states):
            chunks = math.ceil(len(states) / (tile.kept_tokens if any(wanted[1:]) else tile.tokens))
            size = math.ceil(len(states) / chunks)
            for rows in (slice(start, start + size) for start in range(0, len(states), size)):
                dx = None if grads[0] is None else grads[0][rows]
                losses[rows] = _chunk(states[rows], head, targets[rows], tile.words, dx, *grads[1:])
        ctx.save_for_backward(targets, states, head.weight, head.bias, *grads)
        ctx.scalars = head[2:]
        return losses.sum()

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        targets, *saved = ctx.saved_tensors
        inputs, grads = saved[:3], saved[3:]
        if torch.is_grad_enabled():  # A second derivative may follow, and the saved gradients have no graph.
            # Views, or a weight that is tied to the embeddings would get its gradient through the states here too.
            states, weight, bias = inputs = [each if each is None else each.view_as(each) for each in inputs]
            loss = Head(weight, bias, *ctx.scalars).loss(states, targets)
            wanted = [each for each, grad in zip(inputs, grads, strict=True) if grad is not None]
            found = iter(torch.autograd.grad(loss, wanted, upstream, create_graph=True))
            grads = [None if grad is None else next(found) for grad in grads]
        else:
            grads = [g if g is None else (g * upstream).to(each.dtype) for each, g in zip(inputs, grads, strict=True)]
        return *grads, None, None, None, None


def _chunk(
    x: Tensor, head: Head, targets: Tensor, words: int, dx: Tensor | None, dw: Tensor | None, db: Tensor | None
) -> Tensor:
    """Return these tokens' losses. Fill dx, which holds zeros, and add to dw and db."""
    trains, fold = dw is not None or db is not None, fold_for(x.device, x.dtype)
    running = Running.start(targets, dx, x.dtype)
    linear: Any = m2a_linear if x.is_cpu and x.dtype != torch.float64 else F.linear
    kept = []
    for first in range(0, len(head.weight), words):
        span = slice(first, first + words)
        w = head.weight[span].to(x.dtype)
        tile = linear(x, w, None if head.bias is None else head.bias[span].to(x.dtype))
        fold(tile, first, head, running)
        if dx is not None:
            running = running._replace(last=linear(tile, w.T))
        if trains:
            kept.append((span, tile, running.top.clone()))
        del tile

    logit, slope = head.logits_and_slope(running.own)
    odds = running.total.log() + (running.top - logit)
    missed = head.steepest * odds.sigmoid()
    of_others = missed / running.total.clamp(min=1e-30)  # It is 0 if all others are masked.
    of_target = -missed if slope is None else -missed * slope
    if dx is not None:
        dx.add_(running.last).mul_(of_others[:, None])
        dx.addcmul_(head.weight.index_select(0, targets).to(x.dtype), of_target[:, None])
    lift = _LIFT / head.steepest
    for span, tile, top in kept:
        tile.mul_((lift * of_others * (top - running.top).exp_())[:, None])
        if dw is not None:
            _add_product(dw[span], tile.T, x, 1 / lift)
        if db is not None:
            db[span].add_(tile.sum(0, dtype=db.dtype), alpha=1 / lift)
    # Unlike index_add_, this sums in the same order every time on a GPU.
    if dw is not None:
        dw.index_put_((targets,), x * of_target[:, None], accumulate=True)
    if db is not None:
        db.index_put_((targets,), of_target, accumulate=True)
    return -F.logsigmoid(-odds)


def _add_product(total: Tensor, a: Tensor, b: Tensor, factor: float) -> None:
    """`total` is wide. A product that was rounded to fp16 could overflow, and no smaller loss scale would mend that."""
    if a.is_cuda and a.dtype != total.dtype:
        total.add_(torch.mm(a, b, out_dtype=total.dtype), alpha=factor)
    elif a.dtype == torch.bfloat16:
        total.add_(a @ b, alpha=factor)
    else:
        total.addmm_(a.to(total.dtype), b.to(total.dtype), alpha=factor)
