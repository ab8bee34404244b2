"""The fast backends as a pair of `torch.library` operators, and the gradient that joins them.

An operator's schema has no room for nested terms, so a call crosses it flattened into *slots*: x, cu_seqlens and
seeds, then for each projection (weight, bias, base), (a, b, gate) for each LoRA term and (c, d, ids) for each
Kronecker term. `present` tells which slots hold a tensor, and `counts` has each projection's numbers of terms.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from m2a_kernels import dispatch
from m2a_kernels.call import Call, ProjectionGrads
from m2a_kernels.ranges import check_call
from m2a_kernels.terms import Kron, LoRA, Projection, output_width

_HEAD = 3  # slots before the first projection's


def project(call: Call, backend: str) -> list[Tensor]:
    """Return each projection's output, [tokens, d_out], from the backend that `dispatch.choose` named."""
    arguments = flatten(call, backend)
    tensors, training = arguments[0], arguments[-1]
    if _is_traced(tensors):
        return forward_op(*arguments)[:-1]
    if training:
        return list(_Eager.apply(call, arguments[1:-1], *tensors)[:-1])
    return _forward(call, backend, False)[:-1]


def _is_traced(tensors: list[Tensor]) -> bool:
    """Tell whether anything needs to see the operator. If not, a small call is much quicker without the dispatcher."""
    if torch.compiler.is_compiling() or torch.jit.is_tracing():
        return True
    if torch._C._len_torch_dispatch_stack() or torch._C._are_functorch_transforms_active():
        return True
    return not {Tensor, torch.nn.Parameter}.issuperset(map(type, tensors))


def flatten(call: Call, backend: str) -> tuple[list[Tensor], list[bool], list[int], list[float], int, str, str, bool]:
    """Return the arguments of `forward_op`."""
    slots: list[Tensor | None] = [call.x, call.cu_seqlens, call.seeds]
    counts: list[int] = []
    scalars: list[float] = []
    for projection in call.projections:
        slots += [projection.weight, projection.bias, projection.base]
        counts += [len(projection.lora), len(projection.kron)]
        for lora in projection.lora:
            slots += [lora.a, lora.b, lora.gate]
            scalars += [lora.scale, lora.dropout]
        for kron in projection.kron:
            slots += [kron.c, kron.d, kron.ids]
            scalars.append(kron.scale)
    tensors = [slot for slot in slots if slot is not None]
    training = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)
    present = [slot is not None for slot in slots]
    return tensors, present, counts, scalars, call.seq_len, backend, call.schedule, training


def _spread(values: Sequence[Any], present: Sequence[bool]) -> list[Any]:
    remaining = iter(values)
    return [next(remaining) if here else None for here in present]


def _triples(slots: Sequence[Any]) -> Iterator[tuple[Any, Any, Any]]:
    return zip(slots[_HEAD::3], slots[_HEAD + 1 :: 3], slots[_HEAD + 2 :: 3], strict=True)


def _unflatten(slots: Sequence[Any], counts: list[int], scalars: list[float], seq_len: int, schedule: str) -> Call:
    triples, numbers = _triples(slots), iter(scalars)
    projections = []
    for loras, krons in zip(counts[::2], counts[1::2], strict=True):
        weight, bias, base = next(triples)
        lora = [LoRA(a, b, next(numbers), next(numbers), gate) for a, b, gate in [next(triples) for _ in range(loras)]]
        kron = [Kron(*next(triples), next(numbers)) for _ in range(krons)]
        projections.append(Projection(weight, bias, lora, kron, base))
    return Call(slots[0], projections, seq_len, slots[1], slots[2], schedule)


def _outputs(call: Call, training: bool) -> list[Tensor]:
    tokens = call.x.shape[0]
    ys = [call.x.new_empty(tokens, output_width(projection)) for projection in call.projections]
    return [*ys, call.x.new_empty(tokens, sum(term.a.shape[0] for term in call.loras) if training else 0)]


def _forward(call: Call, backend: str, training: bool) -> list[Tensor]:
    check_call(call)
    outputs = _outputs(call, training)
    if call.x.shape[0]:
        dispatch.kernels_for(call, backend).forward(call, outputs[:-1], outputs[-1] if training else None)
    return outputs


@torch.library.custom_op("m2a::forward", mutates_args=(), tags=[torch.Tag.needs_exact_strides])
def forward_op(
    tensors: list[Tensor],
    present: list[bool],
    counts: list[int],
    scalars: list[float],
    seq_len: int,
    backend: str,
    schedule: str,
    training: bool,
) -> list[Tensor]:
    """Return each projection's output, and last LoRA's rank-sized products, which only `training` keeps."""
    return _forward(_unflatten(_spread(tensors, present), counts, scalars, seq_len, schedule), backend, training)


@forward_op.register_fake
def _(
    tensors: list[Tensor],
    present: list[bool],
    counts: list[int],
    scalars: list[float],
    seq_len: int,
    backend: str,
    schedule: str,
    training: bool,
) -> list[Tensor]:
    return _outputs(_unflatten(_spread(tensors, present), counts, scalars, seq_len, schedule), training)


def _grad_buffers(slots: Sequence[Any], wanted: Sequence[bool]) -> list[Tensor]:
    return [slot.new_empty(slot.shape) for slot, want in zip(slots, wanted, strict=True) if want]


def _backward(
    dys: list[Tensor],
    hidden: Tensor,
    tensors: list[Tensor],
    present: list[bool],
    wanted: list[bool],
    counts: list[int],
    scalars: list[float],
    seq_len: int,
    backend: str,
    schedule: str,
) -> list[Tensor]:
    """Return the gradient of each `wanted` slot, which may be x or a factor."""
    slots = _spread(tensors, present)
    buffers = _grad_buffers(slots, wanted)
    if not slots[0].shape[0]:
        return [buffer.zero_() for buffer in buffers]

    spread = _spread(buffers, wanted)
    triples = _triples(spread)
    grads = []
    for loras, krons in zip(counts[::2], counts[1::2], strict=True):
        pairs = [next(triples)[:2] for _ in range(1 + loras + krons)]
        grads.append(ProjectionGrads(pairs[1 : 1 + loras], pairs[1 + loras :]))
    call = _unflatten(slots, counts, scalars, seq_len, schedule)
    dispatch.kernels_for(call, backend).backward(call, hidden, [dy.contiguous() for dy in dys], spread[0], grads)
    return buffers


backward_op = torch.library.custom_op("m2a::backward", _backward, mutates_args=(), tags=[torch.Tag.needs_exact_strides])


@backward_op.register_fake
def _(
    dys: list[Tensor], hidden: Tensor, tensors: list[Tensor], present: list[bool], wanted: list[bool], *settings: Any
) -> list[Tensor]:
    return _grad_buffers(_spread(tensors, present), wanted)


def _weight_slots(counts: list[int]) -> list[int]:
    """Return the slot of each projection's weight. Its bias and its base follow."""
    starts = [_HEAD]
    for loras, krons in zip(counts[::2], counts[1::2], strict=True):
        starts.append(starts[-1] + 3 * (1 + loras + krons))
    return starts[:-1]


def _save(ctx: Any, tensors: Sequence[Tensor], settings: Sequence[Any], output: list[Tensor]) -> None:
    ctx.present, ctx.counts, *ctx.settings = settings
    slots, weights = _spread(tensors, ctx.present), _weight_slots(ctx.counts)
    # A frozen key in a model's first layer needs no gradient, and attention then saves less.
    constant = [
        y
        for y, start, end in zip(output[:-1], weights, [*weights[1:], len(slots)], strict=True)
        if not any(slot is not None and slot.requires_grad for slot in (slots[0], *slots[start:end]))
    ]
    ctx.mark_non_differentiable(*constant, output[-1])
    for weight in weights:
        slots[weight + 1] = slots[weight + 2] = None  # A base is as large as y, and the gradient needs neither.
    ctx.widths = [y.shape[1] for y in output[:-1]]
    ctx.save_for_backward(output[-1], *slots)
    ctx.set_materialize_grads(False)


def _gradient(ctx: Any, output_grads: Sequence[Tensor | None], needs: Sequence[bool]) -> list[Tensor | None]:
    """Differentiate y = x Wᵀ + bias + base + Σ s·dropout(x) Aᵀ Bᵀ + Σ s·x kron(C, D).

    LoRA, with s = scale·gate, x̃ = dropout(x), h = s·x̃ Aᵀ (saved) and g = s·dy B:

        dB = dyᵀ h        dA = gᵀ x̃        dx += dropout(g A)

    Kronecker, with a token read as a p×q matrix X, Y = s·Cᵀ X D, T = Cᵀ X (recomputed) and U = s·dY Dᵀ:

        dX += C U        dC = Σ X Uᵀ        dD[id] = s·Σ Tᵀ dY over the tokens of that id

    The kernels compute those and dx += dy W. The rest is a plain linear layer's.
    """
    hidden, *slots = ctx.saved_tensors
    x = slots[0]
    # Some derivatives, such as sgn's, are zeros with no memory behind them.
    dys = [
        x.new_zeros(x.shape[0], width) if dy is None or dy._is_zerotensor() else dy
        for dy, width in zip(output_grads, ctx.widths, strict=False)
    ]
    needed = [bool(need) for need in _spread(needs, ctx.present)]
    weights = _weight_slots(ctx.counts)
    wanted = list(needed)
    for weight in weights:
        wanted[weight : weight + 3] = [False] * 3

    grads: list[Any] = [None] * len(slots)
    if any(wanted):
        tensors, present = [slot for slot in slots if slot is not None], [slot is not None for slot in slots]
        run = backward_op if torch.is_grad_enabled() or _is_traced(dys) else _backward
        grads = _spread(run(dys, hidden, tensors, present, wanted, ctx.counts, *ctx.settings), wanted)
    for weight, dy in zip(weights, dys, strict=True):
        if needed[weight]:
            grads[weight] = dy.T @ x
        if needed[weight + 1]:
            grads[weight + 1] = dy.sum(0)
        if needed[weight + 2]:
            grads[weight + 2] = dy
    return [grad for grad, here in zip(grads, ctx.present, strict=True) if here]


class _Eager(torch.autograd.Function):
    """The operator's gradient, without the dispatcher."""

    @staticmethod
    def forward(ctx: Any, call: Call, settings: tuple[Any, ...], *tensors: Tensor) -> tuple[Tensor, ...]:
        output = _forward(call, settings[-2], True)
        _save(ctx, tensors, settings, output)
        return tuple(output)

    @staticmethod
    def backward(ctx: Any, *dys: Tensor | None) -> tuple[Tensor | None, ...]:
        return None, None, *_gradient(ctx, dys, ctx.needs_input_grad[2:])


def _op_context(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    _save(ctx, inputs[0], inputs[1:-1], output)


def _op_gradient(ctx: Any, output_grads: list[Tensor | None]) -> tuple[Any, ...]:
    # PyTorch takes an empty list of scalars for a list of tensors, and then expects a list of gradients for it.
    scalars: list[Any] | None = None if ctx.settings[0] else []
    return _gradient(ctx, output_grads, ctx.needs_input_grad[0]), None, None, scalars, *[None] * 4


def _refuse_second_derivative(ctx: Any, *grads: Any) -> None:
    raise RuntimeError('M2A\'s kernels have no second derivatives; use backend="reference"')


forward_op.register_autograd(_op_gradient, setup_context=_op_context)
backward_op.register_autograd(_refuse_second_derivative)
