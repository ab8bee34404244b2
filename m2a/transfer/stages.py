"""Meta-DTL's three stages and its baselines, from tasks to run folders."""

import os
import sys
import tempfile
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from m2a.data.writing import locked, mark_deleted, replacing_files, writing_to
from m2a.runs.backbone import check_backend, choose_precision, load_tokenizer, locate
from m2a.runs.embedding import FrozenEncoder
from m2a.runs.fit import dev_scorer, make_trainer
from m2a.runs.folder import claimed, write_json
from m2a.runs.metrics import confusion_matrix, score
from m2a.runs.report import history_of
from m2a.runs.run import Run, retire_run
from m2a.runs.settings import Machine, Settings
from m2a.training.objective import Objective
from m2a.transfer import models
from m2a.transfer.loss import MetaObjective, WeightCollator
from m2a.transfer.picture import draw_knowledge
from m2a.transfer.prototypes import Knowledge, encode_with_labels, meta_knowledge
from m2a.transfer.settings import PICTURE_FILE, REPORT_FILE, SHARED, Method, split_options
from m2a.transfer.tasks import Task, TransferTask, prepare

FORMAT_VERSION = 1


def _announce(machine: Machine, text: str) -> None:
    if machine.progress:
        print(text, file=sys.stderr)


def _fit(
    run: Run, machine: Machine, train: list[Any], dev: list[Any], meta: dict[str, Any] | None = None
) -> tuple[np.ndarray, list[dict[str, Any]]]:
    """Train in place, keeping the best state on `dev`. Return that state's dev logits, and the history."""
    order = np.argsort([len(row["input_ids"]) for row in dev], kind="stable")
    logits: dict[int, np.ndarray] = {}
    # The task is always known, so there is nothing to evaluate with ids hidden.
    plain: dict[str, Any] = {
        "recipe": run.settings.recipe,
        "task": "classification",
        "config": run.model.config,
        "has_ids": False,
    }
    objective = (MetaObjective if meta else Objective)(tokenizer=None, lm_head=None, **plain, **meta or {})
    with tempfile.TemporaryDirectory() as scratch:
        trainer: Any = make_trainer(
            run,
            machine,
            Path(scratch),
            train,
            [dev[index] for index in order],
            objective=objective,
            data_collator=WeightCollator(run.tokenizer, run.model) if meta else None,
            compute_metrics=dev_scorer(run, lambda outputs: logits.update({trainer.state.global_step: outputs})),
        )
        trainer.train()
    best = logits[trainer.state.best_global_step or trainer.state.global_step]
    return best[np.argsort(order)], history_of(trainer.state.log_history)


def _train_shared(
    run: Run, tasks: list[Task], weights: list[np.ndarray], entropy_weight: float, epochs: float, machine: Machine
) -> list[np.ndarray]:
    """Train one model on all tasks' rows, and return each task's dev logits."""
    train, dev = [], []
    for index, task in enumerate(tasks):
        rows = partial(models.task_rows, run, task, index=index, start=task.span.start)
        train += [row | {"weight": m} for row, m in zip(rows("train"), weights[index].tolist(), strict=True)]
        dev += [row | {"weight": 1.0} for row in rows("dev")]
    owners = torch.tensor([index for index, task in enumerate(tasks) for _ in task.labels.names])
    run = replace(run, settings=run.settings.changed(epochs=epochs))
    logits, _ = _fit(run, machine, train, dev, {"owners": owners, "entropy_weight": entropy_weight})
    parts = np.split(logits, np.cumsum([len(task.dev) for task in tasks])[:-1])
    return [part[:, task.span] for part, task in zip(parts, tasks, strict=True)]


def _meta_learner(
    new_run: Callable[[], Run], tasks: list[Task], knowledge: Knowledge | None, method: Method, machine: Machine
) -> tuple[Run, list[np.ndarray], dict[str, Any]]:
    """Train with each entropy weight, or plainly without `knowledge`. Return the best run, its logits and a report."""
    weights = knowledge.weights if knowledge else [np.ones(len(task.train)) for task in tasks]
    trials: list[dict[str, float]] = []
    for value in method.entropy_weight if knowledge else (0.0,):
        _announce(machine, f"All tasks together, entropy weight {value:g}")
        run = new_run()
        parts = _train_shared(run, tasks, weights, value, method.shared_epochs, machine)
        # By accuracy, since the entropy term changes the model's confidence, and so its log-loss, by design.
        hits = [part.argmax(1) == task.targets(task.dev) for part, task in zip(parts, tasks, strict=True)]
        accuracy = float(np.mean([own.mean() for own in hits]))
        if all(accuracy > trial["dev_accuracy"] for trial in trials):
            best = (run, parts, {"entropy_weight": value, "trials": trials})
        trials.append({"entropy_weight": value, "dev_accuracy": accuracy})
    return best


def _knowledge(tasks: list[Task], encoder: FrozenEncoder, method: Method) -> Knowledge:
    vectors = [encode_with_labels(encoder, task, method) for task in tasks]
    targets, classes = [task.targets(task.train) for task in tasks], [len(task.labels.names) for task in tasks]
    knowledge = meta_knowledge(vectors, targets, classes, method.weighting)
    for task, weights in zip(tasks, knowledge.weights, strict=True):
        if not weights.any():
            raise ValueError(f"task {task.name!r} resembles no other: all its weights are 0; try --weighting none")
    return knowledge


def _spread(values: np.ndarray) -> dict[str, float]:
    return {"min": float(values.min()), "mean": float(values.mean()), "max": float(values.max())}


def _write_shared(run: Run | None, tasks: list[Task], draft: Path, folder: Path) -> None:
    """Write the one model for all tasks or, without one, only clear an earlier call's away."""
    if run and len({len(task.columns.texts) for task in tasks}) == 1:
        return run.write(draft, folder, {})
    with writing_to(folder):
        if run:  # A run reads single texts or pairs, never both, so this model is for `m2a.load` alone.
            run.model.save_pretrained(draft)
        retire_run(draft, folder)


def train_transfer(
    tasks: Sequence[TransferTask],
    out: str | os.PathLike[str],
    *,
    overwrite: bool = False,
    pictures: bool = True,
    **settings: Any,
) -> dict[str, Any]:
    """Train the tasks together, write a run folder for each under `out`, and return the report in `transfer.json`.

    Args:
        overwrite: Write into a folder that is not empty.
        pictures: Draw `transfer.png`, and each task's `metrics.png`.
        settings: The flags of `m2a transfer`, such as `model`, `method="multi-task"` or `entropy_weight=0`.
    """
    method, training, machine = split_options(settings)
    least = 1 if method.method == "single" else 2
    if len(tasks) < least:
        raise ValueError(f"the method {method.method!r} needs {least} or more tasks, got {len(tasks)}")
    if int(os.environ.get("WORLD_SIZE", "1")) > 1:
        raise ValueError("m2a transfer runs in one process; start it without torchrun")
    out = Path(out)
    with claimed(out, overwrite=overwrite), ExitStack() as stack:
        prepared = prepare(tasks, training.seed)
        for folder in (out / name for name in (SHARED, *(task.name for task in prepared))):
            if folder.exists():  # Better refused now than after training.
                stack.enter_context(locked(folder))
        report = _train(prepared, method, training, machine, out, pictures, stack)
        # The drafts replace their folders as the stack closes, the report's last. So a folder that has one is whole.
        (out / REPORT_FILE).unlink(missing_ok=True)
    with suppress(OSError):
        (out / SHARED).rmdir()
    return report


def _train(
    prepared: list[Task],
    method: Method,
    training: Settings,
    machine: Machine,
    out: Path,
    pictures: bool,
    drafts: ExitStack,
) -> dict[str, Any]:
    """Run the stages, leave every result in a draft that `drafts` holds, and return the report."""
    precision = choose_precision(machine.precision)
    check_backend(machine.backend, precision)
    training = training.changed(model=locate(training.model))
    tokenizer = load_tokenizer(training.model)
    new_run = partial(
        models.new_run,
        attribute=method.task_attribute,
        tokenizer=tokenizer,
        settings=training,
        machine=machine,
        precision=precision,
    )
    report: dict[str, Any] = {"format_version": FORMAT_VERSION, "settings": asdict(method), "tasks": {}}

    knowledge = None
    if method.method == "meta-dtl":
        _announce(machine, "Prototypes")
        knowledge = _knowledge(prepared, FrozenEncoder(training.model, training.max_length, machine), method)
        report["cosines"] = knowledge.cosines.tolist()

    shared = None
    if method.method != "single":
        shared, shared_logits, choice = _meta_learner(partial(new_run, prepared), prepared, knowledge, method, machine)
        report |= choice | {"shared_lr": training.lr}

    top = drafts.enter_context(replacing_files(out))
    for index, task in enumerate(prepared):
        own = new_run([task], settings=method.fine_tuning(training))
        if shared:
            models.start_from(shared, own, task, index)
        history: list[dict[str, Any]] = []
        if method.method == "multi-task":
            logits = shared_logits[index]
        else:
            _announce(machine, f"Task {task.name}")
            logits, history = _fit(
                own, machine, models.task_rows(own, task, "train"), models.task_rows(own, task, "dev")
            )
        if shared and method.task_attribute:
            models.write_back(shared, own, task, index)
        targets = task.targets(task.dev)
        summary = {"rows": {"train": len(task.train), "dev": len(task.dev)}, "classes": list(task.labels.names)}
        scores = score(logits, targets, task.labels)
        details = {"dev": {"personal": scores}, "confusion": confusion_matrix(logits, targets).tolist()}
        curves = {"history": history, "by_times_seen": {}} if history and pictures else {}
        folder = out / task.name
        own.write(
            drafts.enter_context(replacing_files(folder)), folder, {"precision": precision} | summary | details | curves
        )
        report["tasks"][task.name] = summary | {"label_names": list(task.descriptions), "dev": scores}
        if knowledge:
            parts_of_m = {name: _spread(getattr(knowledge, name)[index]) for name in ("alpha", "beta", "weights")}
            report["tasks"][task.name] |= parts_of_m
    if method.task_attribute or ((out / REPORT_FILE).exists() and (out / SHARED).is_dir()):
        draft = drafts.enter_context(replacing_files(out / SHARED))
        _write_shared(shared if method.task_attribute else None, prepared, draft, out / SHARED)
    with writing_to(out):
        if knowledge and pictures:
            draw_knowledge(prepared, knowledge, top / PICTURE_FILE)
        mark_deleted(top, PICTURE_FILE)
        write_json(top / REPORT_FILE, report)
    return report
