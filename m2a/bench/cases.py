"""The shapes that are timed."""

from dataclasses import dataclass, replace
from typing import Literal

import torch


@dataclass(frozen=True)
class Case:
    """One square projection with a frozen base.

    Args:
        part: the whole layer, its adapter terms alone, or its Kronecker terms alone
        training: forward and backward, or else a forward pass without gradients
        side: of the Kronecker factors, if not the paper's
        lora_each: each id has a whole LoRA, and there is no other term
    """

    width: int = 768
    batch: int = 32
    seq: int = 64
    rank: int = 16
    attributes: int = 2
    dropout: float = 0.0
    ids: Literal["alike", "different", "zipf"] = "different"
    dtype: torch.dtype = torch.float32
    part: Literal["layer", "adapters", "kron"] = "layer"
    training: bool = True
    side: int | None = None
    lora_each: bool = False

    def __str__(self) -> str:
        words = [f"{self.batch}×{self.seq}", f"width {self.width}"]
        words += ["Kronecker terms alone"] if self.part == "kron" else [f"rank {self.rank}"]
        words += ["a LoRA for each id"] * self.lora_each + [f"side {self.side}"] * (self.side is not None)
        words += ["adapters alone"] * (self.part == "adapters")
        words += [f"{self.attributes} attribute{'s' * (self.attributes > 1)}"] * (self.attributes != 2)
        words += [f"dropout {self.dropout}"] * (self.dropout > 0)
        words += [{"alike": "ids all alike", "zipf": "Zipf ids"}[self.ids]] if self.ids != "different" else []
        words += [{torch.bfloat16: "bf16", torch.float16: "fp16"}[self.dtype]] if self.dtype != torch.float32 else []
        return ", ".join(words + ["decoding"] * (not self.training))


_DECODING = Case(batch=64, seq=1, training=False)

HEADLINE = [Case(rank=128), Case(batch=8, seq=512, rank=128), Case()]
THIN = [Case(side=4), Case(lora_each=True)]
ON_CPU = [*HEADLINE, *THIN, Case(rank=128, dropout=0.1), Case(part="kron"), _DECODING]
# The targets come first. The short samples are for setting `auto`'s rules.
ON_GPU = [
    replace(case, dtype=torch.bfloat16)
    for case in (
        Case(4096, 8, 1024),
        Case(768, 32, 512),
        Case(768, 32, 512, 128),
        Case(4096, 8, 1024, side=4),
        Case(768, 32, 512, side=4),
        Case(4096, 8, 1024, lora_each=True),
        Case(768, 32, 512, lora_each=True),
        *THIN,
        Case(768, 32, 512, 128, dropout=0.1),
        Case(4096, 64, 4),
        _DECODING,
        replace(_DECODING, width=4096),
        replace(_DECODING, width=4096, side=4),
        replace(_DECODING, width=4096, lora_each=True),
    )
]

# One thing at a time is varied, in bf16, and then the corners are visited. A CPU without bf16 has the fp32 cases alone.
GRID = [
    *(
        replace(case, dtype=torch.bfloat16)
        for case in (
            *THIN,
            Case(),
            Case(side=4, rank=128),
            Case(side=4, dropout=0.1),
            Case(lora_each=True, ids="zipf"),
            Case(4096, 4, 128, side=4),
            Case(384, 4, 8, side=4),
            replace(_DECODING, side=4),
            replace(_DECODING, batch=1, side=4),
        )
    ),
    *THIN,
    Case(),
]
