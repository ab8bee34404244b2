"""From tables to a run folder: what `m2a train` does."""

import logging
import math
import os
import sys
import time
from collections import deque
from collections.abc import Callable
from dataclasses import asdict, fields
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from transformers import PrinterCallback, ProgressCallback, TrainingArguments, set_seed

from m2a import get_m2a_model, speed_up
from m2a.data.labels import Labels, is_labelled
from m2a.data.tables import cells, column_key
from m2a.data.texts import special_token
from m2a.data.writing import writing_to
from m2a.runs import resuming
from m2a.runs.backbone import (
    check_backend,
    choose_attention,
    choose_precision,
    load_tokenizer,
    locate,
    longest_input,
    refusing_another_backbone,
    switch_off_dropout,
)
from m2a.runs.folder import CHECKPOINTS, claimed, is_writer
from m2a.runs.ids import distinct, names_in, warn_of_strangers
from m2a.runs.metrics import ALL_SCORES, VIEW_NAMES
from m2a.runs.preparing import check_ids, check_texts, model_config, split_rows, targets_of
from m2a.runs.report import VIEW_PREFIXES, Encoded, dev_results, history_of
from m2a.runs.run import DIVERGED, Run, load_backbone, run_class
from m2a.runs.settings import LM_TABLE_LR, Columns, Machine, Settings, check_lists
from m2a.training.lm_head import load_lm_head
from m2a.training.text_losses import TextLossTrainer
from m2a.training.trainer import M2ATrainer
from m2a.wrapper.rates import TABLE_LR, default_table_lr
from m2a_kernels.dispatch import record_backends

logger = logging.getLogger(__name__)


class _Progress(ProgressCallback):
    """The stock bar, with the loss beside it and a short line for each evaluation."""

    def on_prediction_step(self, *args: Any, **kwargs: Any) -> None:
        pass

    def on_log(self, args: Any, state: Any, control: Any, logs: Any = None, **kwargs: Any) -> None:
        bar: Any = self.training_bar
        if bar is None or not state.is_world_process_zero:
            return
        if "loss" in logs:
            bar.set_postfix(loss=f"{logs['loss']:.3f}", refresh=False)
        for view, prefix in VIEW_PREFIXES.items():
            if shown := [f"{name} {logs[prefix + name]:.3f}" for name in ALL_SCORES if prefix + name in logs]:
                title = f"dev, {VIEW_NAMES[view]}" if kwargs["model"].m2a_config.attributes else "dev"
                bar.write(f"epoch {state.epoch:.2f}, {title}: {', '.join(shown)}", file=sys.stderr)


def make_trainer(
    run: Run, machine: Machine, folder: Path, train: list[Any], dev: list[Any] | None, **kwargs: Any
) -> M2ATrainer:
    """Return the trainer for a run's settings. With `dev` rows, it saves checkpoints and restores the best."""
    settings, on_cpu = run.settings, not torch.cuda.is_available()
    processes = int(os.environ.get("WORLD_SIZE", "1"))
    options: dict[str, Any] = {"save_strategy": "no"}
    if dev is not None:
        steps = math.ceil(len(train) / (settings.batch_size * settings.accumulate * processes))
        interval = math.ceil(steps / settings.evals_per_epoch)
        options = {
            "eval_strategy": "steps",
            "eval_steps": interval,
            "save_steps": interval,
            "save_total_limit": 2,
            "load_best_model_at_end": True,
            "metric_for_best_model": "log_loss" if settings.task == "lm" else settings.best_by,
        }
    if machine.gradient_checkpointing:
        names = {field.name for field in fields(TrainingArguments)}  # The argument was renamed after 5.17.
        options["activation_checkpointing" if "activation_checkpointing" in names else "gradient_checkpointing"] = True
    args = TrainingArguments(
        output_dir=str(folder),
        num_train_epochs=settings.epochs,
        per_device_train_batch_size=settings.batch_size,
        per_device_eval_batch_size=2 * settings.batch_size,
        gradient_accumulation_steps=settings.accumulate,
        learning_rate=settings.lr,
        lr_scheduler_type="constant_with_warmup" if settings.schedule == "constant" else "linear",
        warmup_steps=settings.warmup,
        weight_decay=settings.weight_decay,
        max_grad_norm=settings.clip,
        seed=settings.seed,
        train_sampling_strategy="group_by_length" if settings.group_by_length else "random",
        bf16=run.precision == "bf16",
        fp16=run.precision == "fp16",
        use_cpu=on_cpu,
        ddp_backend="gloo" if on_cpu and processes > 1 else None,
        dataloader_pin_memory=not on_cpu,
        logging_steps=20,
        logging_nan_inf_filter=False,
        disable_tqdm=True,
        remove_unused_columns=False,
        report_to="none",
        **options,
    )
    choose_attention(run.model.backbone, run.precision, run.settings.max_length)
    if not settings.backbone_dropout:
        switch_off_dropout(run.model.backbone)
    if machine.speed_up:
        report = speed_up(run.model)
        if machine.progress and is_writer():
            print(report, file=sys.stderr)
    trainer = (TextLossTrainer if settings.task == "lm" else M2ATrainer)(
        run.model,
        args,
        recipe=settings.recipe,
        train_dataset=train,
        eval_dataset=dev,
        processing_class=run.tokenizer,
        **kwargs,
    )
    trainer.remove_callback(PrinterCallback)
    if machine.progress:
        trainer.add_callback(_Progress)
    return trainer


def dev_scorer(run: Run, keep: Callable[[np.ndarray], Any]) -> Callable[[Any], dict[str, float]]:
    """Return a `compute_metrics` for the trainer, which also gives each evaluation's outputs to `keep`."""

    def measure(prediction: Any) -> dict[str, float]:
        if not np.isfinite(prediction.predictions).all():
            raise ValueError(DIVERGED)
        keep(prediction.predictions)
        scores = run.score(prediction.predictions, prediction.label_ids)
        return {name: scores[name] for name in ALL_SCORES if scores.get(name) is not None}

    return measure


def train_run(
    train: pd.DataFrame,
    dev: pd.DataFrame | None,
    columns: Columns,
    settings: Settings,
    machine: Machine,
    folder: Path,
    *,
    unlabelled: pd.DataFrame | None = None,
    resume: bool = False,
) -> tuple[Run, dict[str, Any] | None]:
    """Train, write the run to `folder`, and return it with its report. Only the first process gets the report."""
    with claimed(folder, overwrite=True):
        run, train, dev, unused = _prepare(train, dev, unlabelled, columns, settings, machine)
        report = _fit(run, train, dev, unused, machine, folder / CHECKPOINTS, resume)
        if report is not None:
            run.save(folder, report, delete=(CHECKPOINTS,))
    return run, report


def _prepare(
    train: pd.DataFrame,
    dev: pd.DataFrame | None,
    unlabelled: pd.DataFrame | None,
    columns: Columns,
    settings: Settings,
    machine: Machine,
) -> tuple[Run, pd.DataFrame, pd.DataFrame, int]:
    """Return an untrained run, its training and dev rows, and the number of rows that it cannot use."""
    if len({column_key(name) for name in columns.all}) < len(columns.all):
        raise ValueError(f"the text, the label and each attribute need a column of their own, got {list(columns.all)}")
    check_lists(columns, settings)
    writes = settings.task == "lm"
    if writes == bool(columns.label):
        raise ValueError(f"--task {settings.task} takes {'no' if writes else 'a'} --label, got {columns.label!r}")
    labels = Labels() if writes else Labels.fit(train, columns.label, settings.task)
    check_texts(train, columns, labels)
    check_ids(train, [table for table in (dev, unlabelled) if table is not None], columns)
    train, dev = split_rows(train, dev, columns, labels, settings.seed, settings.split_by)
    if unlabelled is not None:
        extra = {name: "" if name == columns.label else cells(unlabelled, name) for name in columns.all}
        train = pd.concat([train, pd.DataFrame(extra, dtype=object)])

    precision = choose_precision(machine.precision)
    check_backend(machine.backend, precision)
    set_seed(settings.seed)
    tokenizer = load_tokenizer(settings.model)
    backbone = load_backbone(settings, labels, precision)
    max_length = min(settings.max_length, longest_input(backbone, tokenizer))
    settings = settings.changed(model=locate(settings.model), max_length=max_length)
    if settings.recipe.table_lr is None and settings.recipe.row_wise:
        rates = LM_TABLE_LR if writes else TABLE_LR
        settings = settings.changed(table_lr=default_table_lr(settings.lr, settings.fine_kind, settings.storage, rates))

    labelled = is_labelled(targets_of(train, columns, labels))
    unused, recipe = 0, settings.recipe
    if not labelled.all() and not (recipe.lm_weight and recipe.lm_rows != "labelled" and load_lm_head(backbone)):
        train, unused = train[labelled], int((~labelled).sum())
        if writes:
            logger.warning(
                "%d training rows have no %s, and are not used", unused, "answer" if columns.chat else "text"
            )
        else:
            logger.warning("%d training rows have no label and are not used: only an LM loss learns from them", unused)
    names = {attribute: distinct(names_in(train, columns, attribute)) for attribute in columns.attributes}
    set_seed(settings.seed)
    config = model_config(names, settings, columns.multi_valued, special_token(tokenizer, settings.id_token))
    model = get_m2a_model(backbone, config, backend=machine.backend, host_tables=machine.host_tables)
    run = run_class(settings)(model, tokenizer, columns, labels, settings, precision)
    run.check_finite()
    for attribute in columns.multi_valued:
        warn_of_strangers(model, attribute, names_in(dev, columns, attribute))
    return run, train, dev, unused


def _fit(
    run: Run, train: pd.DataFrame, dev: pd.DataFrame, unused: int, machine: Machine, checkpoints: Path, resume: bool
) -> dict[str, Any] | None:
    """Train `run` in place, and return the report in the first process."""
    columns, counts = run.columns, run.model.m2a_config.counts
    parts = [Encoded(table, run.ids(table), run.targets(table)) for table in (train, dev)]
    train_rows, unsorted = (run.rows(*part) for part in parts)
    order = np.argsort([len(row["input_ids"]) for row in unsorted], kind="stable")
    dev_rows = [unsorted[index] for index in order]
    views = list(VIEW_PREFIXES)[: 2 if counts else 1]
    latest: deque[np.ndarray] = deque(maxlen=len(views))
    if is_writer():
        with writing_to(checkpoints):
            checkpoints.mkdir(exist_ok=True)
    trainer = make_trainer(
        run, machine, checkpoints, train_rows, dev_rows, compute_metrics=dev_scorer(run, latest.append)
    )
    started = run.settings.flat() | asdict(columns) | resuming.digests(pd.concat([train, dev]), train_rows)
    started["processes"] = trainer.args.world_size
    resume = resume and resuming.can_resume(checkpoints, started)
    trainer.accelerator.wait_for_everyone()

    start = time.monotonic()
    with record_backends() as backends:
        with resuming.saving_to(checkpoints), refusing_another_backbone("Put it back, or start again with --overwrite"):
            if not resume and trainer.is_world_process_zero():
                resuming.start_afresh(checkpoints, started)
            trainer.train(resume_from_checkpoint=resume)
        seconds = time.monotonic() - start
        trainer.accelerator.wait_for_everyone()
        if not trainer.is_world_process_zero():
            return None
        kept_last = trainer.state.best_global_step == trainer.state.global_step
        if latest and kept_last and not run.settings.recipe.separation_epochs:
            outputs = dict(zip(views, latest, strict=True))
        else:
            hidden = run.with_ids_hidden(dev_rows)
            outputs = {view: run.outputs(rows) for view, rows in zip(views, (dev_rows, hidden), strict=False)}
    if run.settings.task == "lm" and not run.settings.train_backbone:
        with run.model.disable_adapter():
            outputs["pretrained"] = run.outputs(dev_rows)
    return {
        "backend": ", ".join(sorted(set(backends))),
        "precision": run.precision,
        "processes": trainer.args.world_size,
        "seconds": round(seconds, 1),
        "rows": {"train": len(train), "dev": len(dev), "unused": unused},
        "ids": dict(counts),
        "lm_loss": trainer.objective.lm_weight > 0,
        "best_step": trainer.state.best_global_step,
        **dev_results(
            run, {view: run.by_row(out[np.argsort(order)], unsorted) for view, out in outputs.items()}, *parts
        ),
        "history": history_of(trainer.state.log_history),
    }
