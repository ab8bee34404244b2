"""The views' losses at predicted tokens. No logit is computed twice, and those of all tokens never exist at once."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from m2a.speed.loss.deferring import deferring, mark_states, refusal
from m2a.speed.loss.logits import deferred_loss, is_deferred

# With a vocabulary of 50,000, a chunk's fp32 logits take 51 MB.
TOKENS_A_CHUNK = 256
# Stands in for the loss scale, which is not known yet. In fp16, small probabilities would otherwise be lost.
_LIFT = 64.0


def token_loss(
    head: nn.Module, states: Tensor, targets: Tensor, weights: Sequence[float], kl_weight: float, *, detach: bool = True
) -> Tensor:
    """Return the weighted sum of each view's summed cross-entropy and of the summed KL(first view ‖ second view).

    Args:
        states: [views, tokens, width], only where a token is predicted.
        targets: [tokens]
        detach: Whether the KL term leaves the first view alone.
    """
    logits = None if kl_weight else _deferred(head, states)
    if logits is not None:
        return torch.stack([weight * deferred_loss(logits[view], targets) for view, weight in enumerate(weights)]).sum()

    def chunk_loss(own: Tensor, rows: slice) -> Tensor:
        log_p = head(own.flatten(0, 1)).float().log_softmax(-1).unflatten(0, own.shape[:2]).unbind()
        terms = [w * F.nll_loss(view, targets[rows], reduction="sum") for w, view in zip(weights, log_p, strict=True)]
        if kl_weight:
            teacher = log_p[0].detach() if detach else log_p[0]
            terms.append(kl_weight * F.kl_div(log_p[1], teacher, log_target=True, reduction="sum"))
        return torch.stack(terms).sum()

    return _sum_of_chunks(chunk_loss, states, [p for p in head.parameters() if p.requires_grad])


def each_token_loss(head: nn.Module, states: Tensor, targets: Tensor) -> Tensor:
    """Return [tokens] cross-entropies for evaluation, from `states` [tokens, width]."""
    chunks = zip(states.split(TOKENS_A_CHUNK), targets.split(TOKENS_A_CHUNK), strict=True)
    return torch.cat([F.cross_entropy(head(own).float(), wanted, reduction="none") for own, wanted in chunks])


def _deferred(head: nn.Module, states: Tensor) -> Tensor | None:
    """Return the logits [views, tokens, vocabulary] if they can be had without computing them."""
    if isinstance(head, nn.Identity):
        return states if is_deferred(states) else None
    layer: Any = getattr(head, "last_layer", None)
    if refusal(layer):
        return None
    with layer.register_forward_pre_hook(mark_states), deferring(layer, outlive=False):
        if not is_deferred(head(states[0, :1])):  # One token shows whether the model's code needs their values.
            return None
        logits = head(states.flatten(0, 1))
    return logits.view(*states.shape[:2], logits.shape[-1])


def _sum_of_chunks(loss_of: Callable[[Tensor, slice], Tensor], states: Tensor, trained: list[nn.Parameter]) -> Tensor:
    """Take each chunk's gradients at once, and drop its logits."""
    size, total = max(1, TOKENS_A_CHUNK // len(states)), states.new_zeros((), dtype=torch.float32)
    # With no token to predict there is one empty chunk: DDP waits for the gradient of every parameter.
    chunks = [slice(start, start + size) for start in range(0, max(1, states.shape[1]), size)]
    if len(chunks) == 1 or not (torch.is_grad_enabled() and (trained or states.requires_grad)):
        return sum((loss_of(states[:, rows], rows) for rows in chunks), total)
    lift = 1.0 if trained else _LIFT  # A weight's gradient is a sum over tokens, and could overflow.
    of_states, of_trained = torch.empty_like(states), dict[nn.Parameter, Tensor]()
    for rows in chunks:
        own = states[:, rows].detach().requires_grad_()
        loss = loss_of(own, rows)
        of_states[:, rows], *grads = torch.autograd.grad(lift * loss, [own, *trained], allow_unused=True)
        total += loss.detach()
        for parameter, grad in zip(trained, grads, strict=True):
            if grad is not None:
                of_trained[parameter] = of_trained[parameter].add_(grad) if parameter in of_trained else _wide(grad)
    return _Differentiated.apply(total, lift, [of_states, *of_trained.values()], states, *of_trained)


def _wide(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


class _Differentiated(torch.autograd.Function):
    """A loss whose gradients, times `lift`, are already known."""

    @staticmethod
    def forward(ctx: Any, loss: Tensor, lift: float, grads: list[Tensor], *inputs: Tensor) -> Tensor:
        ctx.save_for_backward(*grads)
        ctx.lift = lift
        return loss.clone()

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        if torch.is_grad_enabled():
            raise RuntimeError("this loss was differentiated a chunk at a time, and has no second derivative")
        return None, None, None, *(_wide(grad) * (upstream.to(grad.device) / ctx.lift) for grad in ctx.saved_tensors)
