"""What an id's rows hold.

A fine table's has each fine adapter's factors, one after another, each row-major. A bias table's has a bias for each
class, and then each class's `logit_factors`.
"""

import itertools
import math
import zlib
from collections.abc import Mapping, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from m2a.wrapper.config import M2AConfig
from m2a.wrapper.targets import Target

# Ids whose logit factors all started equal would keep them in one plane, and at zero none would get a gradient.
_FACTORS_SPREAD = 0.1


def shapes_in_row(target: Target, config: M2AConfig) -> list[tuple[int, int]]:
    """Return the shapes of what one id has in one of the target's adapters: D, or A and B."""
    if config.fine_kind == "lora":
        return [(config.fine_rank, target.d_in), (target.d_out, config.fine_rank)]
    return [(target.shape[1], target.shape[3])]


def row_width(targets: Sequence[Target], config: M2AConfig) -> int:
    width = sum(math.prod(shape) * (1 + t.fused) for t in targets if t.fine for shape in shapes_in_row(t, config))
    return config.id_dim if width and config.storage == "projected" else width


def initial_row(attribute: str, targets: Sequence[Target], config: M2AConfig) -> Tensor | None:
    """Return the row with which each of an attribute's ids starts, or None if that is zeros.

    A LoRA's B is zero, and its A is drawn as PEFT draws it, but from a seed that the two names give. Ranks never
    exchange whole tables, and ids are added at any time, so the global generator would give each a different one.
    """
    if config.fine_kind != "lora":
        return None
    parts = []
    for target in (each for each in targets if each.fine):
        a, b = (torch.zeros(shape, dtype=torch.float32, device="cpu") for shape in shapes_in_row(target, config))
        generator = torch.Generator("cpu").manual_seed(zlib.crc32(f"{attribute}\n{target.name}".encode()))
        parts += [a.uniform_(-(target.d_in**-0.5), target.d_in**-0.5, generator=generator).flatten(), b.flatten()]
    return torch.cat(parts)


def draw_logit_factors(table: Tensor, attribute: str, labels: int) -> None:
    """Start a bias table's factors as noise, from a seed that every rank shares. Ids added later start at zero."""
    if table.is_meta:
        return
    factors, generator = table[:, labels:], torch.Generator("cpu").manual_seed(zlib.crc32(attribute.encode()))
    factors += _FACTORS_SPREAD * torch.randn(factors.shape, generator=generator, device="cpu").to(table)


def logit_terms(rows: Sequence[Tensor], factors: int) -> Tensor:
    """Return [samples, labels], from each attribute's rows of its bias table."""
    if not factors:
        return sum(rows[1:], rows[0])
    labels = rows[0].shape[1] // (1 + factors)
    terms = [own[:, :labels] for own in rows]
    for a, b in itertools.combinations(rows, 2):
        terms.append((a[:, labels:] * b[:, labels:]).unflatten(1, (labels, factors)).sum(2))
    return sum(terms[1:], terms[0])


def lora_row(
    factors: Mapping[str, tuple[Tensor, Tensor]], targets: Sequence[Target], config: M2AConfig, scale: float
) -> Tensor:
    """Return the float64 row that changes each layer's weight by its b @ a, when it is applied with `scale`."""
    fine, most = {target.name: target for target in targets if target.fine}, config.fine_rank
    if config.fine_kind != "lora" or not scale:
        raise ValueError("an id can be given a LoRA only with fine_kind='lora' and a fine_scale other than 0")
    if strangers := factors.keys() - fine.keys():
        raise ValueError(f"the LoRA adapts {min(strangers)}, which is not one of fine_targets")
    parts = []
    for name, target in fine.items():
        given = factors.get(name) or (torch.zeros(0, target.d_in), torch.zeros(target.d_out, 0))
        a, b = (factor.detach().to("cpu", torch.float64) for factor in given)
        if a.shape[1:] != (target.d_in,) or b.shape != (target.d_out, len(a)) or len(a) > most:
            raise ValueError(
                f"the LoRA's factors for {name} are {list(a.shape)} and {list(b.shape)}; expected "
                f"[r, {target.d_in}] and [{target.d_out}, r], with r at most fine_rank, which is {most}"
            )
        if not (a.isfinite().all() and b.isfinite().all()):
            raise ValueError(f"the LoRA's factors for {name} have values that are not finite")
        parts += [F.pad(a, (0, 0, 0, most - len(a))).flatten(), F.pad(b / scale, (0, most - len(a))).flatten()]
    return torch.cat(parts)
