"""Checks of the values in ids and `cu_seqlens`. They run inside custom operators, so they survive compilation."""

import torch
from torch import Tensor

from m2a_kernels.call import Call


def check_call(call: Call) -> None:
    """Check a call whose tensors are on the CPU. GPU kernels assert on the device, so that the host need not wait."""
    if not call.x.is_cpu:
        return
    if call.cu_seqlens is not None:
        _check_boundaries(call.cu_seqlens, call.x.shape[0])
    for projection in call.projections:
        for index, term in enumerate(projection.kron):
            _check_ids(term.ids, term.d.shape[0], index)


@torch.library.custom_op("m2a::checked_ids", mutates_args=())
def checked_ids(ids: Tensor, rows: int, term: int) -> Tensor:
    """Return a copy of the ids of Kronecker term number `term`, having checked them against its table."""
    _check_ids(ids, rows, term)
    return ids.clone()


@checked_ids.register_fake
def _(ids: Tensor, rows: int, term: int) -> Tensor:
    return torch.empty_like(ids)


@torch.library.custom_op("m2a::sample_of_token", mutates_args=())
def sample_of_token(cu_seqlens: Tensor, tokens: int) -> Tensor:
    """Return int64 [tokens]: the segment of each token, having checked the boundaries."""
    _check_boundaries(cu_seqlens, tokens)
    token = torch.arange(tokens, device=cu_seqlens.device, dtype=cu_seqlens.dtype)
    return torch.searchsorted(cu_seqlens[1:], token, right=True)


@sample_of_token.register_fake
def _(cu_seqlens: Tensor, tokens: int) -> Tensor:
    return cu_seqlens.new_empty(tokens, dtype=torch.int64)


def _check_ids(ids: Tensor, rows: int, term: int) -> None:
    if not ids.is_cpu:
        torch._assert_async(((ids >= -1) & (ids < rows)).all(), f"kron[{term}].ids has an id outside its table")
    elif values := ids.tolist():
        for value in (min(values), max(values)):
            if not -1 <= value < rows:
                raise ValueError(
                    f"kron[{term}].ids has the id {value} at position {values.index(value)}, but its table has "
                    f"{rows} rows: expected 0 to {rows - 1}, or -1 for none"
                )


def _check_boundaries(cu_seqlens: Tensor, tokens: int) -> None:
    sound = (cu_seqlens[0] == 0) & (cu_seqlens[-1] == tokens) & (cu_seqlens.diff() >= 0).all()
    expected = f"cu_seqlens must start at 0, never fall, and end at the number of tokens, {tokens}"
    if not cu_seqlens.is_cpu:
        torch._assert_async(sound, expected)
    elif not sound:
        raise ValueError(f"{expected}; got {cu_seqlens}")
