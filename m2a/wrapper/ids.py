"""Check a call's ids. When it is compiled the check is an operator, and on a GPU it asserts on the device."""

from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor

from m2a_kernels.compat import assert_on_device, is_traced


def check_ids(ids: Any, counts: dict[str, int], multi_valued: Collection[str], device: torch.device) -> Tensor:
    """Return `ids` as a checked int64 [samples, attributes] tensor, on the device where it came.

    If some attributes are multi-valued, it may have slots too. Each list then comes back falling, without repeats.
    """
    if not isinstance(ids, Tensor):
        raise TypeError(f"attribute_ids is a {type(ids).__name__}; expected names by attribute, or a tensor")
    if ids.dtype not in (torch.int64, torch.int32):
        raise TypeError(f"attribute_ids has dtype {ids.dtype}; expected torch.int64")
    if not (ids.ndim == 2 or (ids.ndim == 3 and multi_valued and ids.shape[2])) or ids.shape[1] != len(counts):
        lists = f" or [batch, {len(counts)}, slots]" if multi_valued else ""
        advice = ". Lists of ids need M2AConfig(multi_valued=...)" if ids.ndim == 3 and not multi_valued else ""
        raise ValueError(
            f"attribute_ids has shape {list(ids.shape)}; expected [batch, {len(counts)}]{lists}, "
            f"a column for each of {list(counts)}{advice}"
        )
    if ids.device.type != "cpu" and ids.device != device:
        raise ValueError(f"attribute_ids is on {ids.device}; expected the CPU or the input's device, {device}")
    single = [name not in multi_valued for name in counts]
    return (_checked_op if is_traced() else _checked)(ids.long(), list(counts.values()), single, "\n".join(counts))


def as_keys(ids: Tensor) -> Tensor:
    """Return [samples, attributes], equal where checked ids are equal, however many slots they have.

    A list's key is its first id plus a 64-bit hash of each other one. That of −1 is 0.
    """
    if ids.ndim == 2:
        return ids
    mixed = ids[:, :, 1:] + 1
    for multiplier in (0x7FB5D329728EA185, 0x3C79AC492BA7B653, 0x1C69B3F74AC4AE35):
        mixed = (mixed ^ (mixed >> 31)) * multiplier
    return ids[:, :, 0] + mixed.sum(2)


def _checked(ids: Tensor, counts: list[int], single: list[bool], names: str) -> Tensor:
    columns = zip(ids.T.tolist(), counts, strict=True) if ids.is_cpu and ids.ndim == 2 else None
    if columns is not None and all(min(own) >= -1 and max(own) < n for own, n in columns if own):
        return ids.clone(memory_format=torch.contiguous_format)
    bad = torch.stack([(ids[:, column] < -1) | (ids[:, column] >= n) for column, n in enumerate(counts)], dim=1)
    if place := _first(bad, "attribute_ids holds an id below -1 or past its table"):
        name = names.split("\n")[place[1]]
        raise ValueError(
            f"attribute_ids{place} is {int(ids[tuple(place)])}, but attribute {name!r} has ids 0 to "
            f"{counts[place[1]] - 1}; use -1 for an unknown id"
        )
    ids = ids.masked_fill(bad, -1)
    if ids.ndim == 3 and ids.shape[2] > 1:
        ids = ids.sort(descending=True).values
        ids[:, :, 1:].masked_fill_(ids.diff() == 0, -1)
        ids = ids.sort(descending=True).values
        for column, name in enumerate(names.split("\n")):
            message = f"attribute_ids has several ids of {name!r} for one sample, but that is not in multi_valued"
            if single[column] and _first(ids[:, column, 1] >= 0, message):
                raise ValueError(message)
    return ids.contiguous()


def _first(bad: Tensor, message: str) -> list[int] | None:
    """Return the first place that is bad. A GPU is not asked, and asserts that there is none."""
    if not bad.is_cpu:
        assert_on_device(~bad.any(), message)
    return bad.nonzero()[0].tolist() if bad.is_cpu and bad.any() else None


_checked_op = torch.library.custom_op("m2a_model::checked_ids", _checked, mutates_args=())
_checked_op.register_fake(lambda ids, counts, single, names: ids.new_empty(ids.shape))
