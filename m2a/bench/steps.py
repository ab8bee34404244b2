"""Whole training steps on a randomly initialised BERT: forward, backward and the optimiser."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
import transformers as hf
from torch import Tensor, nn

import m2a
from m2a.bench.timing import Step

MINILM = {"hidden_size": 384, "num_hidden_layers": 6, "num_attention_heads": 12, "intermediate_size": 1536}
BERT_BASE = {"hidden_size": 768, "num_hidden_layers": 12, "num_attention_heads": 12, "intermediate_size": 3072}
YELP = {"user": 4818, "item": 4194}
Batch = dict[str, Any]


class WholeStep(NamedTuple):
    """What `m2a bench` times beside PEFT."""

    model: str
    sizes: Mapping[str, int]
    batch: int
    seq: int
    dtype: torch.dtype
    rank: int = 16

    def __str__(self) -> str:
        precision = ", bf16" if self.dtype == torch.bfloat16 else ""
        return f"{self.model}, {self.batch}×{self.seq}, rank {self.rank}{precision}"

    def ours(self, device: torch.device) -> Step:
        batch = reviews(device, self.batch, self.seq)
        return m2a_step(bert(self.sizes, device, self.dtype), batch, YELP, rank=self.rank, sped_up=True)

    def peft(self, device: torch.device) -> Step:
        return peft_bert_step(bert(self.sizes, device, self.dtype), reviews(device, self.batch, self.seq), self.rank)


ON_CPU = WholeStep("MiniLM", MINILM, 16, 64, torch.float32)
ON_GPU = WholeStep("BERT-base", BERT_BASE, 32, 512, torch.bfloat16)


def bert(sizes: Mapping[str, Any], device: torch.device, dtype: torch.dtype = torch.float32) -> nn.Module:
    torch.manual_seed(0)
    with device:
        model: nn.Module = hf.BertForSequenceClassification(hf.BertConfig(**{"num_labels": 5, **sizes}))
    return model.to(dtype)


def reviews(device: torch.device, samples: int = 16, length: int = 64) -> Batch:
    tokens = torch.randint(1000, 30000, (samples, length), device=device)
    return {"input_ids": tokens, "attention_mask": torch.ones_like(tokens), "labels": tokens[:, 0] % 5}


def draw_ids(attributes: Mapping[str, int], rows: int) -> Tensor:
    return torch.stack([torch.randint(count, (rows,)) for count in attributes.values()], dim=1)


def stepper(model: nn.Module, optimizer: torch.optim.Optimizer, passes: Callable[[Any], Iterable[Tensor]]) -> Step:
    model.train()

    def step() -> None:
        for loss in passes(model):
            loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def m2a_step(
    backbone: nn.Module,
    batch: Batch,
    attributes: Mapping[str, int],
    ids: Tensor | None = None,
    sped_up: bool = False,
    **options: Any,
) -> Step:
    """Without `ids`, each step draws new ones, so that a large table's rows are not in the cache."""
    model = m2a.get_m2a_model(backbone, m2a.M2AConfig(attributes=attributes, **options))
    if sped_up:
        m2a.speed_up(model, without="blocks")  # PEFT's step is not compiled either.

    def passes(model: nn.Module) -> Iterable[Tensor]:
        yield model(**batch, attribute_ids=draw_ids(attributes, len(batch["labels"])) if ids is None else ids).loss

    return stepper(model, m2a.create_optimizer(model, lr=1e-4), passes)


def peft_step(backbone: Any, batch: Batch, rank: int, targets: Sequence[str], **options: Any) -> Step:
    """PEFT at its fastest: adapters in the backbone's dtype, where its default is fp32, and fused AdamW."""
    import peft

    config = peft.LoraConfig(r=rank, target_modules=list(targets), **options)
    model = peft.get_peft_model(backbone, config, autocast_adapter_dtype=False)
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=1e-4, fused=True)
    return stepper(model, optimizer, lambda model: [model(**batch).loss])


def peft_bert_step(backbone: nn.Module, batch: Batch, rank: int) -> Step:
    """Adapt and train the modules that M2A does by default."""
    targets, head = ["query", "value", "intermediate.dense"], ["classifier", "pooler"]
    return peft_step(backbone, batch, rank, targets, modules_to_save=head)
