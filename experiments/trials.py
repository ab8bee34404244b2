"""One trial: a plain loop with the settings of `m2a train`, but no checkpoint and no log.

Many processes may share one GPU, so a step's cost is its Python. Batches are slices of tensors on the device, and their
sizes and ids stay on the host.
"""

import copy
import dataclasses
import functools
import math
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import torch
import torch.nn.functional as F
import transformers
from torch import Tensor

from experiments.vectors import Vectors
from m2a import create_optimizer, get_m2a_model, speed_up
from m2a.data.labels import Labels
from m2a.data.tables import cells
from m2a.data.tokens import tokenize
from m2a.runs.backbone import DTYPES, choose_precision, load_classifier, load_tokenizer, switch_off_dropout
from m2a.runs.preparing import model_config
from m2a.runs.settings import Settings
from m2a.training.collator import SimilarLengths
from m2a.training.lm_head import LMHead
from m2a.training.objective import IGNORE
from m2a.training.token_loss import each_token_loss, token_loss
from m2a_kernels.dispatch import record_backends

_ROWS_A_BATCH = 64  # Of scored rows.
_SAMPLED_TOKENS = 1024


@dataclass
class Part:
    """Training, dev or test rows. `targets` has a row's class, or each token's successor."""

    tokens: Tensor
    mask: Tensor
    targets: Tensor
    lengths: np.ndarray
    ids: Tensor

    def batches(self, order: np.ndarray, size: int) -> Iterator["Part"]:
        there, lengths = torch.from_numpy(order).to(self.tokens.device), self.lengths[order]
        tokens, mask, targets, ids = self.tokens[there], self.mask[there], self.targets[there], self.ids[order]
        for start in range(0, len(order), size):
            rows = slice(start, start + size)
            cut = (rows, slice(int(lengths[rows].max())))
            own = targets[cut if targets.ndim == 2 else rows]
            yield Part(tokens[cut].contiguous(), mask[cut], own, lengths[rows], ids[rows])

    def with_ids_hidden(self) -> "Part":
        return dataclasses.replace(self, ids=torch.full_like(self.ids, -1))


@dataclass(frozen=True)
class Design:
    """What a trial has beside the settings of `m2a train`.

    Args:
        ids: whether the ids get M2A's modules
        token_lr: with a rate, each id has a learned first token, which starts out as the start token
        second_token: that token follows the start token, and does not replace it
        head_lr: with a rate, each id has a vector that is added to the input of the language model's head
        quick: train with a sampled softmax, over the tokens of the training rows and 1,024 others in each step.
            Scores always have the whole vocabulary.
    """

    ids: bool = True
    token_lr: float | None = None
    second_token: bool = False
    head_lr: float | None = None
    quick: bool = False


class Task:
    """A data set on the device, with its pretrained backbone. Without a label, it is for a language model."""

    def __init__(
        self,
        tables: Mapping[str, pd.DataFrame],
        attributes: Sequence[str],
        label: str | None,
        model: str,
        precision: str,
        max_length: int,
    ) -> None:
        """`tables` has "train", "dev" and perhaps "test"."""
        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        torch.backends.cuda.enable_cudnn_sdp(False)  # It builds a plan for each new length.
        self.device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
        self.label, self.dtype = label, DTYPES[choose_precision(precision)]
        self.names = {attribute: sorted(set(cells(tables["train"], attribute))) for attribute in attributes}
        self.tokenizer = load_tokenizer(model)
        if label is None:
            config = transformers.AutoConfig.from_pretrained(model)
            config.use_cache = False
            config.activation_function = "gelu_pytorch_tanh"  # GPT-2's own function, as one kernel.
            self.backbone = transformers.AutoModelForCausalLM.from_pretrained(model, config=config, dtype=self.dtype)
        else:
            self.labels = Labels.fit(tables["train"], label, "classification")
            self.backbone = load_classifier(model, len(self.labels.names), self.dtype)
        switch_off_dropout(self.backbone.to(self.device))
        self.tables, self.parts = tables, {name: self._part(table, max_length) for name, table in tables.items()}

    def _part(self, table: pd.DataFrame, max_length: int) -> Part:
        rows = tokenize(self.tokenizer, cells(table, "text"), max_length=max_length)
        start = [] if self.label else [self.tokenizer.eos_token_id]
        lengths = np.array([len(start) + len(row["input_ids"]) for row in rows])
        tokens = np.zeros((len(rows), lengths.max()), dtype=np.int64)
        targets = self.labels.encode(table, self.label) if self.label else np.full_like(tokens, IGNORE)
        for index, (row, length) in enumerate(zip(rows, lengths, strict=True)):
            tokens[index, :length] = start + row["input_ids"]
            if not self.label:
                targets[index, :length] = row["input_ids"] + start
        numbers = {attribute: {name: n for n, name in enumerate(names)} for attribute, names in self.names.items()}
        ids = [[own.get(name, -1) for name in cells(table, attribute)] for attribute, own in numbers.items()]
        arrays = (tokens, np.arange(tokens.shape[1]) < lengths[:, None], targets)
        return Part(*(torch.from_numpy(array).to(self.device) for array in arrays), lengths, torch.tensor(ids).T)

    def _batches(self, settings: Settings) -> Iterator[Part]:
        train, epoch = self.parts["train"], 0
        lengths = train.lengths if settings.group_by_length else np.zeros_like(train.lengths)
        sampler = SimilarLengths(lengths, settings.batch_size, settings.seed, lambda: epoch)
        while True:
            yield from train.batches(np.array(list(sampler)), settings.batch_size)
            epoch += 1

    def trial(self, settings: Settings, design: Design, backend: str = "auto") -> dict[str, Any]:
        """Train, and return the scores of the state with the least dev loss, by part."""
        start, learner = time.monotonic(), _Learner(self, settings, design, backend)
        an_epoch = math.ceil(len(self.parts["train"].lengths) / settings.batch_size)
        steps, between = math.ceil(settings.epochs * an_epoch), math.ceil(an_epoch / settings.evals_per_epoch)
        schedules = [
            transformers.get_linear_schedule_with_warmup(optimizer, math.ceil(settings.warmup * steps), steps)
            for optimizer in learner.optimizers
        ]
        torch.manual_seed(settings.seed)  # Every design hides the same ids.
        autocast = functools.partial(torch.autocast, self.device.type, self.dtype, self.dtype != torch.float32)
        history: list[float] = []
        with record_backends() as backends:
            for step, batch in zip(range(1, steps + 1), self._batches(settings), strict=False):
                with autocast():
                    loss = learner.loss(batch)
                loss.backward()
                for optimizer, schedule in zip(learner.optimizers, schedules, strict=True):
                    optimizer.step()
                    optimizer.zero_grad()
                    schedule.step()
                if step % between == 0 or step == steps:
                    with autocast():
                        dev = learner.score(self.parts["dev"])
                    history.append(round(float(np.mean(dev["losses"])), 5))
                    if history[-1] <= min(history):
                        best, state = {"dev": dev}, [p.detach().clone() for p in learner.trained]
        with torch.no_grad(), autocast():
            for parameter, value in zip(learner.trained, state, strict=True):
                parameter.copy_(value)
            if "test" in self.parts:
                best["test"] = learner.score(self.parts["test"])
            if design.ids and settings.recipe.hide_rate:
                best["dev_ids_hidden"] = learner.score(self.parts["dev"].with_ids_hidden())
        return best | {
            "history": history,
            "numbers": learner.numbers,
            "seconds": round(time.monotonic() - start, 1),
            "backend": ", ".join(sorted(set(backends))),
            "dtype": str(self.dtype),
            "device": torch.cuda.get_device_name() if self.device.type == "cuda" else "cpu",
        }


class _Learner:
    def __init__(self, task: Task, settings: Settings, design: Design, backend: str) -> None:
        self.task, self.design, backbone, recipe = task, design, copy.deepcopy(task.backbone), settings.recipe
        torch.manual_seed(settings.seed)
        if task.label:
            torch.nn.init.normal_(backbone.classifier.weight, std=backbone.config.initializer_range)
        config = model_config(task.names if design.ids else {}, settings)
        self.model = model = get_m2a_model(backbone, config, backend=backend)
        speed_up(model.train(), without="blocks")  # Each trial would compile for longer than it gains.
        train = task.parts["train"]
        counts = {name: train.ids[:, list(task.names).index(name)].bincount() for name in config.attributes}
        rates = {"table_lr": recipe.table_lr, "bias_lr": recipe.bias_lr, "shrinkage": recipe.shrinkage}
        rates |= {"weight_decay": settings.weight_decay, "max_grad_norm": settings.clip}
        own = create_optimizer(model, settings.lr, id_counts=counts, **rates)  # type: ignore[arg-type]
        ids = len(next(iter(task.names.values())))
        self.first, self.last = (Vectors(model, ids, lr) if lr else None for lr in (design.token_lr, design.head_lr))
        vectors = [each for each in (self.first, self.last) if each]
        self.optimizers = [own, *(each.optimizer for each in vectors)]
        self.trained = [p for each in self.optimizers for group in each.param_groups for p in group["params"]]
        tables = [*model.tables.of(next(iter(task.names))), *(each.table for each in vectors)]
        self.numbers = sum(table.weight.shape[1] for table in tables)
        if not task.label:
            self.head, self.seen = LMHead(backbone), train.targets[train.mask].unique()
            self.unseen = torch.ones(backbone.config.vocab_size).index_fill(0, self.seen.cpu(), 0).nonzero()[:, 0]
            self.sampling = torch.Generator().manual_seed(settings.seed)

    def _call(self, ids: Tensor, **inputs: Any) -> Any:
        return self.model(**inputs, **({"attribute_ids": ids} if self.design.ids else {}))

    def _logits(self, batch: Part) -> Tensor:
        return self._call(batch.ids, input_ids=batch.tokens, attention_mask=batch.mask).logits.float()

    def _states(self, batch: Part) -> Tensor:
        """Return the head's input for each predicted token."""
        tokens, mask, skip = batch.tokens, batch.mask, int(self.design.second_token)
        tokens, mask = (torch.cat([each[:, :skip], each], 1) for each in (tokens, mask))
        embedded = self.model.get_input_embeddings()(tokens)
        if self.first:
            embedded = self.first.added_to(embedded, batch.ids, slice(skip, skip + 1))
        states = self._call(batch.ids, inputs_embeds=embedded, attention_mask=mask, skip_head=True).last_hidden_state
        if self.last:
            states = self.last.added_to(states, batch.ids, slice(None))
        return states[:, skip:][batch.mask]

    def loss(self, batch: Part) -> Tensor:
        if self.task.label:
            return F.cross_entropy(self._logits(batch), batch.targets)
        states, targets = self._states(batch), batch.targets[batch.mask]
        if not self.design.quick:
            return token_loss(self.head, states[None], targets, [1 / len(targets)], 0.0)
        drawn = self.unseen[torch.randint(len(self.unseen), [_SAMPLED_TOKENS], generator=self.sampling)]
        weight = self.model.get_output_embeddings().weight[torch.cat([self.seen, drawn.to(self.seen.device)])]
        stands_for = F.pad(weight.new_full(drawn.shape, math.log(len(self.unseen) / len(drawn))), (len(self.seen), 0))
        return F.cross_entropy(F.linear(states, weight, stands_for).float(), torch.searchsorted(self.seen, targets))

    @torch.no_grad()
    def score(self, part: Part) -> dict[str, Any]:
        """Return each row's loss and hit. A language model's losses are scaled so that their mean is a token's."""
        self.model.eval()
        order, losses, hits = np.argsort(part.lengths, kind="stable"), [], []
        for batch in part.batches(order, _ROWS_A_BATCH):
            if self.task.label:
                logits = self._logits(batch)
                losses.append(F.cross_entropy(logits, batch.targets, reduction="none"))
                hits.append(logits.argmax(1) == batch.targets)
            else:
                each = each_token_loss(self.head, self._states(batch), batch.targets[batch.mask])
                losses.append(each.new_zeros(batch.mask.shape).masked_scatter(batch.mask, each).sum(1))
        self.model.train()
        back, size = np.argsort(order), 1 if self.task.label else part.lengths.mean()
        result = {"losses": (torch.cat(losses).double().numpy(force=True)[back] / size).round(4).tolist()}
        return result | ({"hits": torch.cat(hits).int().numpy(force=True)[back].tolist()} if hits else {})
