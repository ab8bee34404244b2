"""One trial of `kron_sides`: a plain loop with the settings of `m2a train`, but no checkpoint and no log.

Many processes share one GPU, so a step's cost is its Python. Batches are slices of tensors on the device, and their
sizes and ids stay on the host.
"""

import copy
import functools
import math
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
import transformers
from torch import Tensor

from m2a import create_optimizer, get_m2a_model, speed_up
from m2a.data.labels import Labels
from m2a.data.tables import cells, read_table
from m2a.data.tokens import tokenize
from m2a.runs.backbone import DTYPES, choose_precision, load_classifier, load_tokenizer, switch_off_dropout
from m2a.runs.preparing import model_config
from m2a.runs.settings import Settings
from m2a.training.collator import SimilarLengths
from m2a.training.objective import IGNORE
from m2a_kernels.dispatch import record_backends

ATTRIBUTES = {"commits": ("author",), "critics": ("critic", "movie")}
SETTINGS = {
    "commits": Settings(storage="table", logit_bias=False, lr=2e-3, batch_size=64, max_length=64).changed(hide_rate=0),
    "critics": Settings(),
}
_DEV_ROWS_A_BATCH = 64  # Their logits fit in the memory that a training step has cached, of which workers have little.


@dataclass
class Part:
    """Training or dev rows. `targets` has a row's class, or each token's successor."""

    tokens: Tensor
    mask: Tensor
    targets: Tensor
    lengths: np.ndarray
    ids: Tensor

    def batches(self, order: np.ndarray, size: int) -> Iterator[tuple[Tensor, Tensor, Tensor, Tensor]]:
        there, lengths = torch.from_numpy(order).to(self.tokens.device), self.lengths[order]
        tokens, mask, targets, ids = self.tokens[there], self.mask[there], self.targets[there], self.ids[order]
        for start in range(0, len(order), size):
            rows = slice(start, start + size)
            cut = (rows, slice(int(lengths[rows].max())))
            yield tokens[cut].contiguous(), mask[cut], targets[cut if targets.ndim == 2 else rows], ids[rows]


class Task:
    """A data set on the device, with its pretrained backbone. `commits` is for a language model."""

    def __init__(self, name: str, data: Path, model: str, precision: str, limit: int | None, every: int) -> None:
        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        torch.backends.cuda.enable_cudnn_sdp(False)  # It builds a plan for each new length.
        self.device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
        self.settings, self.is_lm, self.dtype = SETTINGS[name], name == "commits", DTYPES[choose_precision(precision)]
        tables = [read_table(data / name / f"{part}.csv", ATTRIBUTES[name])[:limit] for part in ("train", "dev")]
        if self.is_lm:
            kept = sorted(set(tables[0]["author"]))[::every]
            tables = [table[table["author"].isin(kept)] for table in tables]
        self.names = {attribute: sorted(set(cells(tables[0], attribute))) for attribute in ATTRIBUTES[name]}
        self.tokenizer, self.dev_texts = load_tokenizer(model), cells(tables[1], "text")
        if self.is_lm:
            config = transformers.AutoConfig.from_pretrained(model)
            config.use_cache = False
            config.activation_function = "gelu_pytorch_tanh"  # GPT-2's own function, as one kernel.
            self.backbone = transformers.AutoModelForCausalLM.from_pretrained(model, config=config, dtype=self.dtype)
        else:
            self.labels = Labels.fit(tables[0], "stars", "classification")
            self.backbone = load_classifier(model, len(self.labels.names), self.dtype)
        switch_off_dropout(self.backbone.to(self.device))
        self.train, self.dev = map(self._part, tables)

    def _part(self, table: Any) -> Part:
        rows = tokenize(self.tokenizer, cells(table, "text"), max_length=self.settings.max_length)
        start = [self.tokenizer.eos_token_id] if self.is_lm else []
        lengths = np.array([len(start) + len(row["input_ids"]) for row in rows])
        tokens = np.zeros((len(rows), lengths.max()), dtype=np.int64)
        targets = np.full_like(tokens, IGNORE) if self.is_lm else self.labels.encode(table, "stars")
        for index, (row, length) in enumerate(zip(rows, lengths, strict=True)):
            tokens[index, :length] = start + row["input_ids"]
            if self.is_lm:
                targets[index, :length] = row["input_ids"] + start
        numbers = {attribute: {name: n for n, name in enumerate(names)} for attribute, names in self.names.items()}
        ids = [[own.get(name, -1) for name in cells(table, attribute)] for attribute, own in numbers.items()]
        arrays = (tokens, np.arange(tokens.shape[1]) < lengths[:, None], targets)
        return Part(*(torch.from_numpy(array).to(self.device) for array in arrays), lengths, torch.tensor(ids).T)

    def call(self, model: Any, tokens: Tensor, mask: Tensor, ids: Tensor, targets: Tensor | None = None) -> Any:
        given = {"attribute_ids": ids} if model.m2a_config.attributes else {}
        if targets is not None:
            given |= {"labels": targets} | ({"shift_labels": targets.contiguous()} if self.is_lm else {})
        with torch.autocast(self.device.type, self.dtype, enabled=self.dtype != torch.float32):
            return model(tokens, mask, **given)

    @torch.no_grad()
    def score(self, model: Any) -> dict[str, Any]:
        """Return each dev row's hit and loss. A language model's losses are scaled so that their mean is a token's."""
        order, losses, hits = np.argsort(self.dev.lengths, kind="stable"), [], []
        for tokens, mask, targets, ids in self.dev.batches(order, _DEV_ROWS_A_BATCH):
            logits = self.call(model.eval(), tokens, mask, ids).logits.flatten(0, -2).float()
            losses.append(F.cross_entropy(logits, targets.flatten(), reduction="none").view(len(ids), -1).sum(1))
            if not self.is_lm:
                hits.append(logits.argmax(1) == targets)
        back, size = np.argsort(order), self.dev.lengths.mean() if self.is_lm else 1
        result = {"losses": (torch.cat(losses).double().numpy(force=True)[back] / size).round(5).tolist()}
        return result | ({"hits": torch.cat(hits).int().numpy(force=True)[back].tolist()} if hits else {})

    def trial(self, side: int | str, rate: float | None, seed: int, backend: str) -> dict[str, Any]:
        """Train, and return the dev scores of the epoch with the least loss. `side` may be "paper" or "no ids"."""
        settings = self.settings.changed(kron_side=side if isinstance(side, int) else None)
        backbone, start = copy.deepcopy(self.backbone), time.monotonic()
        torch.manual_seed(seed)
        if not self.is_lm:
            torch.nn.init.normal_(backbone.classifier.weight, std=backbone.config.initializer_range)
        config = model_config({} if side == "no ids" else self.names, settings)
        model = get_m2a_model(backbone, config, backend=backend)
        speed_up(model, without="blocks")  # Each trial would compile for longer than it gains.
        optimizer = create_optimizer(model, settings.lr, table_lr=rate, max_grad_norm=settings.clip)
        steps = settings.epochs * math.ceil(len(self.train.lengths) / settings.batch_size)
        schedule = transformers.get_linear_schedule_with_warmup(optimizer, math.ceil(settings.warmup * steps), steps)
        scores: list[dict[str, Any]] = []
        sampler = SimilarLengths(self.train.lengths, settings.batch_size, seed, lambda: len(scores))
        torch.manual_seed(seed)  # Every side hides the same ids.
        with record_backends() as backends:
            while len(scores) < settings.epochs:
                model.train()
                for tokens, mask, targets, ids in self.train.batches(np.array(list(sampler)), settings.batch_size):
                    self.call(model, tokens, mask, ids, targets).loss.backward()
                    optimizer.step()
                    optimizer.zero_grad()
                    schedule.step()
                scores.append(self.score(model))
        by_epoch = [float(np.mean(each["losses"])) for each in scores]
        return scores[int(np.argmin(by_epoch))] | {
            "loss_by_epoch": by_epoch,
            "groups": np.unique(self.dev_texts, return_inverse=True)[1].tolist(),
            "seconds": round(time.monotonic() - start, 1),
            "backend": ", ".join(sorted(set(backends))),
            "dtype": str(self.dtype),
            "device": torch.cuda.get_device_name() if self.device.type == "cuda" else "cpu",
        }


loaded = functools.cache(Task)
