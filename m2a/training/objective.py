"""The training loss: the task and LM losses of both views, and the KL term between them."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from m2a.training.lm_head import has_auxiliary_loss, is_causal
from m2a.training.recipe import M2ARecipe
from m2a.training.token_loss import each_token_loss, token_loss

IGNORE = -100
Batch = dict[str, Any]


def task_of(backbone: Any) -> str:
    """Return "classification", "regression" or "lm"."""
    if any(kind.__name__.endswith("ForSequenceClassification") for kind in type(backbone).__mro__):
        if backbone.config.problem_type == "multi_label_classification":
            raise ValueError("M2ATrainer takes one label a row; train a multi-label model with the stock Trainer")
        return "regression" if backbone.config.num_labels == 1 else "classification"
    if backbone.get_output_embeddings() is None or backbone.config.is_encoder_decoder:
        raise TypeError(
            f"M2ATrainer trains sequence classifiers and masked or causal language models, got "
            f"{type(backbone).__name__}; the stock Trainer takes any model"
        )
    return "lm"


def mask_tokens(input_ids: Tensor, allowed: Tensor, rate: float, tokenizer: Any) -> tuple[Tensor, Tensor]:
    """Return the corrupted input and its targets. As in BERT, a chosen token is masked 80%, random 10%, kept 10%."""
    draw = torch.rand(input_ids.shape, device=input_ids.device)
    special = torch.isin(input_ids, input_ids.new_tensor(tokenizer.all_special_ids))
    chosen = allowed & ~special & (draw < rate)
    replacement = torch.where(draw < 0.8 * rate, tokenizer.mask_token_id, torch.randint_like(input_ids, len(tokenizer)))
    return torch.where(chosen & (draw < 0.9 * rate), replacement, input_ids), input_ids.masked_fill(~chosen, IGNORE)


def _labelled(labels: Tensor) -> Tensor:
    return ~labels.isnan() if labels.is_floating_point() else labels != IGNORE


@dataclass
class Objective:
    """Computes a recipe's loss. Every term is a sum divided by a count over the whole optimiser step.

    A language model whose `lm_head` is `nn.Identity` is run whole, and its logits take the place of its states.
    """

    recipe: M2ARecipe
    task: str
    config: Any
    tokenizer: Any
    lm_head: nn.Module | None
    has_ids: bool

    def __post_init__(self) -> None:
        self.causal = is_causal(self.config)
        self.labels_defer_logits = False  # The trainer sets this, if `speed_up` has made it so.
        self.auxiliary = self.task == "lm" and has_auxiliary_loss(self.config)
        self.lm_weight = 0.0 if self.lm_head is None else 1.0 if self.task == "lm" else self.recipe.lm_weight
        self.kl_weight = self.recipe.token_kl_weight if self.task == "lm" else self.recipe.kl_weight
        default_rate = 0.15 if self.lm_weight else 0.0
        self.mask_rate = default_rate if self.recipe.mask_rate is None else self.recipe.mask_rate

    def prepare(self, batch: Batch, *, training: bool = True) -> Batch:
        """Return the batch with its input masked, `labels` for rows only, and `targets` aligned with hidden states."""
        batch = dict(batch)
        input_ids, labels = batch["input_ids"], batch.pop("labels", None)
        allowed = batch.get("attention_mask", torch.ones_like(input_ids)).bool()
        if self.task != "lm":
            if labels is None and training:
                raise ValueError("the batch has no labels; give the data set a `labels` or `label` column")
            if labels is not None:
                batch["labels"] = labels.reshape(-1).float() if self.task == "regression" else labels
            if not training:
                return batch
            if self.recipe.lm_rows != "all":
                allowed = allowed & (_labelled(batch["labels"]) == (self.recipe.lm_rows == "labelled"))[:, None]
            labels = None
        if self.causal and self.lm_weight:
            if labels is None:
                starts = batch["position_ids"] == 0 if "position_ids" in batch else torch.zeros_like(allowed)
                labels = input_ids.masked_fill(~allowed | starts, IGNORE)
            labels = F.pad(labels[:, 1:], (0, 1), value=IGNORE).masked_fill(~allowed, IGNORE)
        elif not self.causal and labels is None and self.mask_rate:
            if getattr(self.tokenizer, "mask_token_id", None) is None:
                raise ValueError("masking needs a tokenizer with a mask token: pass it as processing_class")
            batch["input_ids"], labels = mask_tokens(input_ids, allowed, self.mask_rate, self.tokenizer)
        if self.lm_weight:
            if labels is None:
                raise ValueError("mask_rate is 0, so the masked LM loss has nothing to predict")
            # Finding them waits for the device, which has least to finish now.
            batch["targets"], batch["predicted"] = labels, (labels != IGNORE).flatten().nonzero()[:, 0]
        return batch

    def count(self, batch: Batch) -> Tensor:
        """Return a prepared batch's numbers of labelled rows and of predicted tokens."""
        zero = batch["input_ids"].new_zeros(())
        rows = _labelled(batch["labels"]).sum() if "labels" in batch else zero
        return torch.stack([rows, (batch["targets"] != IGNORE).sum() if "targets" in batch else zero])

    def _forward(self, model: nn.Module, batch: Batch, views: tuple[str, ...], hide_rate: float | None) -> Any:
        """Run the views as one batch.

        Return logits [views, rows, classes], states [views, predicted, width], and the model's auxiliary loss.
        """
        inputs = {name: value for name, value in batch.items() if name not in ("labels", "targets", "predicted")}
        ids, device = inputs.pop("attribute_ids", None), batch["input_ids"].device  # A model may end on another.
        if len(views) > 1:
            if "cu_seq_lens_q" in inputs:
                raise ValueError("two views of a packed batch need its boundaries as position_ids, not cu_seq_lens_q")
            inputs = {k: torch.cat([v] * len(views)) if isinstance(v, Tensor) else v for k, v in inputs.items()}
        if ids is not None:  # Without them the model itself raises in training.
            inputs["attribute_ids"] = torch.cat([ids if v == "personal" else torch.full_like(ids, -1) for v in views])
        if self.causal:
            inputs["use_cache"] = False
        logits = states = auxiliary = None
        if self.task == "lm" and isinstance(self.lm_head, nn.Identity):
            if self.auxiliary or self.labels_defer_logits:
                inputs["labels"] = torch.full_like(inputs["input_ids"], IGNORE)
            if self.auxiliary:  # With no token to predict, the model's loss is just what it adds.
                inputs["num_items_in_batch"] = 1
            outputs = model(**inputs, hide_rate=hide_rate)
            states, auxiliary = outputs.logits, outputs.loss if self.auxiliary else None
        elif self.task == "lm":
            states = model(**inputs, hide_rate=hide_rate, skip_head=True).last_hidden_state
        else:
            outputs = model(**inputs, hide_rate=hide_rate, output_hidden_states="targets" in batch)
            logits = outputs.logits.to(device, torch.float32).unflatten(0, (len(views), -1))
            states = outputs.hidden_states[-1] if "targets" in batch else None
        if states is not None:
            states = states.to(device).unflatten(0, (len(views), -1)).flatten(1, 2).index_select(1, batch["predicted"])
        return logits, states, auxiliary

    def _task_loss(self, logits: Tensor, labels: Tensor) -> Tensor:
        if self.task == "classification":
            return F.cross_entropy(logits, labels, reduction="sum")
        return ((logits[:, 0] - labels.nan_to_num()).square() * _labelled(labels)).sum()

    def _distance(self, personal: Tensor, general: Tensor, labels: Tensor) -> Tensor:
        personal = personal.detach() if self.recipe.detach_personal else personal
        if self.task == "regression":
            terms = (personal - general).square()
        else:
            heat = self.recipe.temperature
            log_p, log_q = (personal / heat).log_softmax(-1), (general / heat).log_softmax(-1)
            terms = heat**2 * log_p.exp() * (log_p - log_q)
        return (terms.sum(-1) * _labelled(labels)).sum()

    def _token_loss(self, states: Tensor, batch: Batch, weights: list[float], kl_weight: float = 0.0) -> Tensor:
        assert self.lm_head is not None
        targets = batch["targets"].flatten()[batch["predicted"]]
        return token_loss(self.lm_head, states, targets, weights, kl_weight, detach=self.recipe.detach_personal)

    def loss(self, model: nn.Module, batch: Batch, counts: Tensor, *, separation: bool = False) -> Tensor:
        """Return a prepared batch's share of the step's loss, given the step's `counts`."""
        kl_weight = self.kl_weight if self.has_ids else 0.0
        weights = {"general": 1.0} if separation else {"personal": 1.0}
        if not separation and self.has_ids and (kl_weight or self.recipe.general_weight):
            weights["general"] = self.recipe.general_weight
        logits, states, auxiliary = self._forward(model, batch, tuple(weights), self.recipe.hide_rate)
        if separation and kl_weight:
            # The personal view is now only a teacher, and needs no backward pass.
            with torch.no_grad():
                teacher_logits, teacher_states, _ = self._forward(model, batch, ("personal",), 0.0)
            if self.task == "lm":
                states, weights = torch.cat([teacher_states, states]), {"personal": 0.0, "general": 1.0}
        terms = []
        if logits is not None:
            labels = batch["labels"]
            total = sum(w * self._task_loss(view, labels) for w, view in zip(weights.values(), logits, strict=True))
            if kl_weight:
                total += kl_weight * self._distance((teacher_logits if separation else logits)[0], logits[-1], labels)
            terms.append(total / counts[0])
        if states is not None:
            total = self._token_loss(states, batch, [*weights.values()], kl_weight if self.task == "lm" else 0.0)
            terms.append(self.lm_weight * total / counts[1])
        if auxiliary is not None:  # It is a mean over this batch.
            terms.append(auxiliary.to(counts.device) * self.count(batch)[1] / counts[1])
        return torch.stack(terms).sum()

    def text_losses(self, model: nn.Module, batch: Batch, view: str) -> Tensor:
        """Return [rows, 2] for a causal language model: a row's summed loss, and its number of predicted tokens."""
        assert self.lm_head is not None
        batch = self.prepare(batch, training=False)
        targets, predicted = batch["targets"], batch["predicted"]
        _, states, _ = self._forward(model, batch, (view,), 0.0)
        losses = torch.zeros(targets.shape, dtype=torch.float32, device=targets.device)
        losses.view(-1)[predicted] = each_token_loss(self.lm_head, states[0], targets.flatten()[predicted])
        return torch.stack([losses.sum(1), (targets != IGNORE).sum(1).float()], dim=1)

    def evaluate(self, model: nn.Module, batch: Batch, view: str) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
        """Return one view's mean task loss, with the logits and labels of a classifier."""
        device = batch["input_ids"].device
        # Every evaluation of a masked LM masks the same tokens, so that its losses can be compared.
        with torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type):
            torch.manual_seed(int(batch["input_ids"].sum()))
            batch = self.prepare(batch, training=False)
        logits, states, _ = self._forward(model, batch, (view,), 0.0)
        rows, tokens = self.count(batch).clamp(min=1)
        if self.task == "lm":
            return self._token_loss(states, batch, [1.0]) / tokens, None, None
        labels = batch.get("labels")
        return None if labels is None else self._task_loss(logits[0], labels) / rows, logits[0], labels
