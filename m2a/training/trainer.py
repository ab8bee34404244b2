"""`transformers.Trainer` with the M2A recipe."""

import copy
import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from transformers import Trainer, TrainerCallback, TrainerState, TrainingArguments, set_seed
from transformers.trainer import TRAINER_STATE_NAME
from transformers.trainer_utils import TrainOutput, has_length

from m2a import M2AModel, create_optimizer
from m2a.training.collator import M2ACollator, SimilarLengths
from m2a.training.lm_head import load_lm_head, own_head
from m2a.training.objective import Batch, Objective, task_of
from m2a.training.recipe import M2ARecipe
from m2a.training.trainer_state import last_whole_checkpoint, load_progress, save_progress
from m2a.wrapper.compat import use_one_gpu
from m2a.wrapper.shortcuts import shortcuts_of

logger = logging.getLogger(__name__)

_SEPARATION_FOLDER = "separation"
_MODEL_COLUMNS = ("input_ids", "attention_mask", "token_type_ids", "position_ids", "attribute_ids", "labels", "label")


def _metric_name(args: Any) -> str:
    return f"eval_{(args.metric_for_best_model or 'loss').removeprefix('eval_')}"


def _costs(args: Any, state: TrainerState, name: str) -> list[float]:
    """Return a metric at each evaluation so far, signed so that less is better."""
    return [-entry[name] if args.greater_is_better else entry[name] for entry in state.log_history if name in entry]


class _Stopping(TrainerCallback):
    """Early stopping that reads the log, and so has no state of its own to lose in a kill."""

    def __init__(self, patience: int | None) -> None:
        self.patience = patience

    def exhausted(self, args: Any, state: TrainerState) -> bool:
        costs = _costs(args, state, _metric_name(args))
        return bool(self.patience and costs and len(costs) - 1 - int(np.argmin(costs)) >= self.patience)

    def on_step_end(self, args: Any, state: TrainerState, control: Any, **kwargs: Any) -> None:
        if state.global_step >= state.max_steps and args.eval_strategy == "steps":
            control.should_evaluate = True

    def on_evaluate(self, args: Any, state: TrainerState, control: Any, **kwargs: Any) -> None:
        if self.exhausted(args, state):
            control.should_training_stop = True


class _KeepPadding(TrainerCallback):
    """`Trainer` copies the tokenizer's padding id to the config, and a decoder then misses each row's last token."""

    def __init__(self, config: Any) -> None:
        self.config, self.padding = config, config.pad_token_id

    def on_train_begin(self, *args: Any, **kwargs: Any) -> None:
        self.config.pad_token_id = self.padding


class M2ATrainer(Trainer):
    """Trains an `M2AModel` that wraps a sequence classifier, a regressor, or a masked or causal language model.

    It takes `Trainer`'s arguments, by keyword, and a `recipe`. With a tokenizer as `processing_class`, the default
    collator is `M2ACollator`. Evaluation reports the personal view as `eval_*` and the general view as
    `eval_general_*`. Checkpoints hold no frozen weight and no pickle, and `train(resume_from_checkpoint=True)`
    ends with the parameters of an unbroken run, unless your own collator or data set draws random numbers.

    The optimiser is `create_optimizer`'s whatever `optim` says, unless you pass `optimizers`. With `eval_strategy` and
    `load_best_model_at_end`, the best state is restored before and after the separation phase.

    `objective` is for this package's other methods: it replaces the loss that the recipe would give.
    """

    args: Any
    model: Any
    optimizer: Any
    train_dataset: Any

    def __init__(
        self,
        model: M2AModel,
        args: TrainingArguments | None = None,
        *,
        recipe: M2ARecipe | None = None,
        objective: Objective | None = None,
        **kwargs: Any,
    ) -> None:
        if not isinstance(model, M2AModel):
            raise TypeError(f"model is a {type(model).__name__}; wrap it with m2a.get_m2a_model first")
        if kwargs.get("compute_loss_func") is not None or (args is not None and args.label_smoothing_factor):
            raise ValueError("M2ATrainer's loss comes from its recipe: leave out compute_loss_func and label smoothing")
        args = args or TrainingArguments("tmp_trainer")
        if args.n_gpu > 1:
            if not getattr(model, "hf_device_map", None):
                logger.warning("%d GPUs are visible, and only one is used; start with torchrun to use all", args.n_gpu)
            use_one_gpu(args)
        self.recipe = recipe or M2ARecipe()
        tokenizer = kwargs.get("processing_class") or getattr(kwargs.get("data_collator"), "tokenizer", None)
        if kwargs.get("data_collator") is None and tokenizer is not None:
            kwargs["data_collator"] = M2ACollator(tokenizer, model)
        super().__init__(model, args, **kwargs)
        self._m2a = model
        self._attributes = list(model.m2a_config.attributes)
        self._separating = False
        self._view = "personal"
        self._stopping = _Stopping(self.recipe.patience)
        self.add_callback(self._stopping)
        task = task_of(model.backbone)
        if task != "lm" and isinstance(self.data_collator, M2ACollator):
            self.add_callback(_KeepPadding(model.config))
        self.objective: Objective = objective or Objective(
            self.recipe, task, model.config, tokenizer, self._find_lm_head(task), bool(self._attributes)
        )
        self.objective.labels_defer_logits = "loss" in shortcuts_of(model.backbone)
        # The loss is already divided by the whole step's counts, so Trainer must not divide it again.
        self.model_accepts_loss_kwargs = True
        self.label_names = ["labels"]
        extra = [*self._attributes, "text", "text_pair"] if isinstance(self.data_collator, M2ACollator) else []
        self._signature_columns = [*_MODEL_COLUMNS, *extra]  # type: ignore[assignment]
        if self.args.ddp_find_unused_parameters is None:
            self.args.ddp_find_unused_parameters = False
        if self.is_fsdp_enabled:
            self.accelerator.state.fsdp_plugin.ignored_modules = [model.tables]

    def _find_lm_head(self, task: str) -> nn.Module | None:
        backbone: Any = self._m2a.backbone
        if task == "lm":
            # FSDP2 gathers a head's weights only inside the model's own forward pass.
            return nn.Identity() if self.is_fsdp_enabled else own_head(backbone)
        if not self.recipe.lm_weight:
            return None
        if self.is_fsdp_enabled and self._m2a.m2a_config.train_backbone:
            raise ValueError("the LM loss cannot follow embeddings that train under FSDP; set lm_weight=0, or use DDP")
        spread = self.is_fsdp_enabled or getattr(backbone, "hf_device_map", None)
        head = load_lm_head(backbone, self.args.device if spread else None)
        if head is not None and self.is_fsdp_enabled:
            # With cpu_ram_efficient_loading, only rank 0 has read the weights.
            for parameter in head.parameters():
                torch.distributed.broadcast(parameter.data, 0)
        if head is None:
            logger.warning("%r has no pretrained LM head, so the LM loss is skipped", backbone.name_or_path)
        return head

    # The two phases

    def train(self, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> TrainOutput:
        """Train, then run the separation phase if the recipe has one. Its log entries have `"separation": True`."""
        folder = Path(self.args.output_dir)
        first = second = None
        if resume_from_checkpoint is True:
            first, second = last_whole_checkpoint(folder), last_whole_checkpoint(folder / _SEPARATION_FOLDER)
            if first is None:
                raise ValueError(f"{folder} has no whole checkpoint to resume from")
        elif resume_from_checkpoint:
            first = Path(resume_from_checkpoint)
            if first.parent.name == _SEPARATION_FOLDER:
                first, second = last_whole_checkpoint(first.parent.parent), first
        output = self._run_phase(first, second is not None, *args, **kwargs)
        if self.recipe.separation_epochs:
            self._separate(second, *args, **kwargs)
        return output

    def _run_phase(self, checkpoint: Path | None, finished: bool, *args: Any, **kwargs: Any) -> TrainOutput:
        set_seed(self.args.seed)  # The stock sampler takes its seed from the global generator.
        if checkpoint is not None:
            self.state = TrainerState.load_from_json(str(checkpoint / TRAINER_STATE_NAME))
            steps = self.set_initial_training_values(self.args, self.get_train_dataloader())[-1]
            finished |= self.state.global_step >= steps or self._stopping.exhausted(self.args, self.state)
        if checkpoint is None or not finished:
            self._reshard()
            output = super().train(str(checkpoint) if checkpoint else None, *args, **kwargs)
            self._reshard()
            return output
        self._load_from_checkpoint(str(checkpoint))
        if self.args.load_best_model_at_end and self.state.best_global_step:
            self._load_from_checkpoint(str(checkpoint.with_name(f"checkpoint-{self.state.best_global_step}")))
        return TrainOutput(self.state.global_step, float("nan"), {})

    def _separate(self, checkpoint: Path | None, *args: Any, **kwargs: Any) -> None:
        if not self._m2a.general_parameters():
            logger.warning("the model has no general module, so the separation phase is skipped")
            return
        joint_args, joint_state = self.args, self.state
        trained = {parameter: parameter.requires_grad for parameter in self._m2a.parameters()}
        self.args = copy.copy(joint_args)
        self.args.output_dir = str(Path(joint_args.output_dir) / _SEPARATION_FOLDER)
        if has_length(self.train_dataset):
            self.args.num_train_epochs, self.args.max_steps = self.recipe.separation_epochs, -1
        metric = "eval_general_" + _metric_name(joint_args).removeprefix("eval_").removeprefix("general_")
        if joint_args.metric_for_best_model:
            self.args.metric_for_best_model = metric
        self._start_afresh()
        self._m2a.train_only_general()
        self._separating = True
        try:
            self._run_phase(checkpoint, False, *args, **kwargs)
            best = joint_state.best_global_step
            before = [entry[metric] for entry in joint_state.log_history if entry["step"] == best and metric in entry]
            after = _costs(self.args, self.state, metric)
            sign = -1 if self.args.greater_is_better else 1
            if self.args.load_best_model_at_end and before and after and sign * before[0] <= min(after):
                self._load_from_checkpoint(str(Path(joint_args.output_dir) / f"checkpoint-{best}"))
            joint_state.log_history += [entry | {"separation": True} for entry in self.state.log_history]
        finally:
            self.args, self.state, self._separating = joint_args, joint_state, False
            self._start_afresh()
            self._m2a.train_all()
            for parameter, flag in trained.items():
                parameter.requires_grad_(flag)

    def _reshard(self) -> None:
        """An evaluation leaves some of FSDP2's modules with whole copies in place of the parameters that train."""
        for module in self._m2a.modules():
            if isinstance(module, FSDPModule):
                module.reshard()

    def _start_afresh(self) -> None:
        """Drop the optimiser and the DDP wrapper, which fix the set of trained parameters when they are made."""
        self.accelerator.unwrap_model(self.model_wrapped, keep_fp32_wrapper=False)
        self.model_wrapped = self.model
        vars(self.model).pop("_is_accelerate_prepared", None)
        self.optimizer = self.lr_scheduler = None
        self.accelerator.free_memory()

    # A step

    def create_optimizer(self, *args: Any, **kwargs: Any) -> torch.optim.Optimizer:
        if self.optimizer is None:
            recipe, lr = self.recipe, self.args.learning_rate
            plain_lr = None if recipe.row_wise else lr
            self.optimizer = create_optimizer(
                self._m2a,
                lr=lr,
                table_lr=plain_lr if recipe.table_lr is None else recipe.table_lr,
                bias_lr=plain_lr if recipe.bias_lr is None else recipe.bias_lr,
                weight_decay=self.args.weight_decay,
                shrinkage=recipe.shrinkage,
                id_counts=self._id_counts() if recipe.shrinkage and not self._separating else None,
                betas=(self.args.adam_beta1, self.args.adam_beta2),
                eps=self.args.adam_epsilon,
                row_wise=recipe.row_wise,
                **self._row_settings(),
            )
        return self.optimizer

    def _row_settings(self) -> dict[str, Any]:
        """Return a subclass's further arguments for `create_optimizer`."""
        return {}

    def _id_counts(self) -> dict[str, Tensor] | None:
        if not (self._attributes and isinstance(self.data_collator, M2ACollator) and has_length(self.train_dataset)):
            return None
        rows: Any = self.train_dataset
        size = len(rows)
        parts = ([rows[i] for i in range(start, min(start + 4096, size))] for start in range(0, size, 4096))
        counts = {name: torch.zeros(count, dtype=torch.int64) for name, count in self._m2a.m2a_config.counts.items()}
        for ids in map(self.data_collator._ids, parts):  # With lists, parts differ in their number of slots.
            for total, column in zip(counts.values(), ids.unbind(1), strict=True):
                total += column[column >= 0].bincount(minlength=len(total))
        return {name: total.clamp(min=1) for name, total in counts.items()}

    def _get_train_sampler(self, train_dataset: Any = None) -> Any:
        rows = self.train_dataset if train_dataset is None else train_dataset
        if self.args.train_sampling_strategy != "group_by_length" or not has_length(rows):
            return super()._get_train_sampler(train_dataset)
        lengths = [len(row["input_ids"] if "input_ids" in row else row["text"] or "") for row in cast(Any, rows)]
        seed = self.args.seed if self.args.data_seed is None else self.args.data_seed
        rows_a_step = self.get_total_train_batch_size(self.args)
        return SimilarLengths(lengths, rows_a_step, seed, lambda: int(self.state.epoch or 0))

    def get_batch_samples(self, epoch_iterator: Iterator, num_batches: int, device: torch.device) -> Any:
        batches = [batch for _, batch in zip(range(num_batches), epoch_iterator, strict=False)]
        # Masks, hidden ids and dropout depend on the step alone, so a checkpoint needs no generator state.
        key = (self.args.seed, self._separating, self.state.global_step, self.args.process_index)
        set_seed(int(np.random.SeedSequence(key).generate_state(1)[0]))
        batches = [self.objective.prepare(batch) for batch in batches]
        counts = torch.zeros(2, dtype=torch.int64, device=device)
        for batch in batches:
            counts += self.objective.count(batch).to(device)
        if self.args.world_size > 1:
            counts = self.accelerator.reduce(counts, "sum")
        return batches, counts.clamp(min=1) / self.args.world_size  # Ranks' gradients are averaged.

    def compute_loss(  # type: ignore[override]
        self, model: nn.Module, inputs: Batch, return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Any:
        if num_items_in_batch is None:
            inputs = self.objective.prepare(inputs)
            num_items_in_batch = self.objective.count(inputs).clamp(min=1)
        with self.accelerator.autocast():
            loss = self.objective.loss(model, inputs, num_items_in_batch, separation=self._separating)
        return (loss, {"loss": loss}) if return_outputs else loss

    def floating_point_ops(self, inputs: Any) -> int:
        """Return 0: the stock estimate walks every parameter at every step, and assumes that all of them train."""
        return 0

    # Evaluation

    def _get_eval_sampler(self, eval_dataset: Any) -> None:
        """Keep the rows' order, so that predictions line up with them."""
        return None

    def prediction_step(  # type: ignore[override]
        self, model: nn.Module, inputs: Batch, prediction_loss_only: bool, ignore_keys: Any = None
    ) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
        with torch.no_grad(), self.accelerator.autocast():
            loss, logits, labels = self.objective.evaluate(model, self._prepare_inputs(inputs), self._view)
        return (loss, None, None) if prediction_loss_only else (loss, logits, labels)

    def evaluation_loop(self, dataloader: Any, description: str, **kwargs: Any) -> Any:  # type: ignore[override]
        prefix = kwargs.pop("metric_key_prefix", "eval")
        views = {} if self._separating else {"personal": prefix}
        if self.objective.has_ids and description == "Evaluation":
            views["general"] = f"{prefix}_general"
        outputs = []
        for self._view, name in views.items():
            outputs.append(super().evaluation_loop(dataloader, description, metric_key_prefix=name, **kwargs))
        return outputs[0]._replace(metrics={k: v for output in outputs for k, v in (output.metrics or {}).items()})

    # Checkpoints

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        folder = output_dir or self.args.output_dir
        self._m2a.save_pretrained(folder, is_main_process=self.args.should_save)
        if not _internal_call and self.args.should_save:
            if self.objective.tokenizer is not None:
                self.objective.tokenizer.save_pretrained(folder)
            if self.args.push_to_hub:
                self.push_to_hub(commit_message="Model save", revision=self.args.hub_revision)

    def _progress(self) -> dict[str, Any]:
        parts = {"scheduler": self.lr_scheduler, "scaler": self.accelerator.scaler}
        return {name: part for name, part in parts.items() if part is not None}

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        save_progress(Path(output_dir), self.optimizer, self._progress(), write=self.args.should_save)

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        if checkpoint is not None:
            load_progress(Path(checkpoint), self.optimizer, self._progress())

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: nn.Module | None = None) -> None:
        self.accelerator.wait_for_everyone()
        self._m2a.load_weights(resume_from_checkpoint)

    def _load_best_model(self) -> None:
        self._load_from_checkpoint(str(self.state.best_model_checkpoint))

    def _no_pickle(self, *args: Any) -> None:
        """The loss scale is saved with the optimiser, and the generators are seeded at every step."""

    _save_scaler = _load_scaler = _save_rng_state = _load_rng_state = _no_pickle  # type: ignore[assignment]
