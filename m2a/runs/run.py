"""A run: a trained model with all that is needed to apply it to a table, and the folder that holds it."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch

from m2a import M2AModel
from m2a.data.labels import Labels
from m2a.data.lists import Names
from m2a.data.tables import cells, column_key
from m2a.data.tokens import tokenize
from m2a.data.writing import mark_deleted, read_whole, replacing_files, writing_to
from m2a.runs.backbone import (
    DTYPES,
    check_backend,
    choose_precision,
    load_classifier,
    load_language_model,
    load_tokenizer,
    locate,
    refusing_another_backbone,
)
from m2a.runs.batches import by_length
from m2a.runs.description import RunDescription, tokenizer_checksums
from m2a.runs.folder import METRICS_FILE, PICTURE_FILE, RUN_FILE, TOKENIZER, is_writer, write_json
from m2a.runs.ids import encode, members, names_in, warn_of_strangers, warn_of_undeclared_lists
from m2a.runs.metrics import log_probabilities, score
from m2a.runs.picture import draw_run
from m2a.runs.preparing import targets_of
from m2a.runs.settings import Columns, Machine, Settings
from m2a.training.collator import M2ACollator
from m2a.wrapper import checkpoint
from m2a.wrapper.saving import set_labels

logger = logging.getLogger(__name__)

DIVERGED = (
    "training diverged: the model's outputs are not finite; lower the learning rates, such as --lr and --table-lr"
)
_REPORT_VERSION = 1
_TOKENS_A_BATCH = 4096
# transformers reads these wherever it finds them, so none of an earlier tokenizer may stay.
_TOKENIZER_FILES = (
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json", "chat_template.jinja"),
)


def retire_run(draft: Path, folder: Path) -> None:
    """Have every file of the run in `folder` deleted that its `draft` does not replace."""
    weights = [path.name for path in folder.iterdir() if checkpoint.WEIGHTS_NAME.fullmatch(path.name)]
    tokenizer = [f"{TOKENIZER}/{name}" for name in _TOKENIZER_FILES]
    for name in (RUN_FILE, METRICS_FILE, PICTURE_FILE, checkpoint.CONFIG_NAME, *weights, *tokenizer):
        mark_deleted(draft, name)


def _check_agreement(folder: Path, saved: RunDescription, stored: checkpoint.Description) -> None:
    """Refuse a `run.json` that would give the model's ids to other columns, or has another number of classes."""
    columns, classes = list(saved.columns.attributes), len(saved.labels.names) or 1
    if (
        (columns and columns != list(stored.config.attributes))
        or set(saved.columns.multi_valued) != set(stored.config.multi_valued)
        or (saved.columns.label and stored.labels and len(stored.labels) != classes)
    ):
        raise ValueError(
            f"{folder / RUN_FILE} has other attributes or classes than {checkpoint.CONFIG_NAME}, "
            "so one of them is damaged or from another run"
        )


def _load_model(folder: Path, backbone: Any, machine: Machine, mmap: bool) -> M2AModel:
    if mmap:
        checkpoint.read(folder)  # It compares the tables with their checksum, which mapping them does not.
    try:
        return M2AModel.from_pretrained(
            backbone, folder, backend=machine.backend, host_tables=machine.host_tables or mmap, mmap=mmap
        )
    except (ValueError, TypeError, LookupError, RuntimeError) as error:
        if str(folder) in str(error):
            raise
        raise ValueError(f"cannot load {folder / checkpoint.CONFIG_NAME}: {error}") from error


def weight_dtype(settings: Settings, precision: str) -> torch.dtype:
    """Frozen weights are cast once, as they load. Trained ones stay in fp32, and autocast casts them."""
    return torch.float32 if settings.train_backbone else DTYPES[precision]


def load_backbone(settings: Settings, labels: Labels, precision: str) -> Any:
    dtype = weight_dtype(settings, precision)
    if settings.task == "lm":
        return load_language_model(settings.model, dtype, in_4bit=settings.load_in_4bit)
    return load_classifier(settings.model, len(labels.names) or 1, dtype)


def run_class(settings: Settings) -> type["Run"]:
    from m2a.runs.language import LanguageRun  # It derives from Run.

    return LanguageRun if settings.task == "lm" else Run


@dataclass
class Run:
    model: M2AModel
    tokenizer: Any
    columns: Columns
    labels: Labels
    settings: Settings
    precision: str
    weights_file: Path | None = None

    def __post_init__(self) -> None:
        if self.labels.names:
            set_labels(self.model.config, list(self.labels.names))

    @classmethod
    def load(
        cls,
        folder: Path,
        machine: Machine,
        *,
        backbone: str | None = None,
        mmap: bool = False,
        allow_other_backbone: bool = False,
    ) -> "Run":
        """Load a run folder. `backbone` says where the pretrained model is now, if it has moved."""

        def read() -> "Run":
            saved = RunDescription.read(folder)
            settings = saved.settings.changed(model=locate(backbone)) if backbone else saved.settings
            precision = choose_precision(machine.precision)
            check_backend(machine.backend, precision)
            saved.check_tokenizer(folder)
            tokenizer = load_tokenizer(str(folder / TOKENIZER), of_run=True)
            stored = checkpoint.describe(folder)
            _check_agreement(folder, saved, stored)
            pretrained = load_backbone(settings, saved.labels, precision)
            advice = "Give --model the run's own backbone, or add --allow-other-backbone"
            with nullcontext() if allow_other_backbone else refusing_another_backbone(advice):
                model = _load_model(folder, pretrained, machine, mmap)
            if settings.model != saved.settings.model and not (stored.base.fingerprint or settings.train_backbone):
                logger.warning("%s is too old a run to tell whether %s is its own backbone", folder, settings.model)
            if torch.cuda.is_available():
                model.to("cuda")
            weights = folder / checkpoint.weights_name(folder)
            return run_class(settings)(model, tokenizer, saved.columns, saved.labels, settings, precision, weights)

        return read_whole(folder, RUN_FILE, read)

    def save(self, folder: Path, report: dict[str, Any], *, delete: tuple[str, ...] = ()) -> None:
        """Replace the run in `folder`, and `delete` other entries of it, in one step. Other files stay."""
        if is_writer():
            with replacing_files(folder) as draft:
                self.write(draft, folder, report, delete=delete)

    def write(self, draft: Path, folder: Path, report: dict[str, Any], *, delete: tuple[str, ...] = ()) -> None:
        """Fill the `draft` that `replacing_files` gave for `folder`."""
        with writing_to(folder):
            self.tokenizer.save_pretrained(draft / TOKENIZER)
            self.model.save_pretrained(draft, is_main_process=True)
            RunDescription(self.columns, self.labels, self.settings, tokenizer_checksums(draft)).write(draft)
            write_json(draft / METRICS_FILE, {"format_version": _REPORT_VERSION} | report)
            if "history" in report:
                draw_run(report, draft / PICTURE_FILE)
            retire_run(draft, folder)
            for name in delete:
                mark_deleted(draft, name)

    def check_finite(self) -> None:
        """Raise if any weight is NaN or infinite, and name the file that it came from."""
        saved = self.model.state_dict()
        for name, tensor in self.model.named_parameters():
            if not tensor.isfinite().all():
                source = self.weights_file if name in saved else f"the backbone {self.settings.model}"
                if source is None:
                    raise ValueError(DIVERGED)
                raise ValueError(f"{source} is damaged: {name} is not finite")

    def names(self, table: pd.DataFrame, hide: tuple[str, ...] = ()) -> dict[str, list[Names]]:
        """Return each row's ids by attribute. The columns of attributes in `hide` are not read."""
        return {
            name: [()] * len(table) if name in hide else names_in(table, self.columns, name)
            for name in self.columns.attributes
        }

    def ids(self, table: pd.DataFrame, names: dict[str, list[Names]] | None = None) -> np.ndarray:
        """Return the numbers of a table's ids, as `encode` does. `names` saves reading them again."""
        if not self.columns.attributes:
            # A run of `m2a transfer` may have its one task as a fixed id.
            return np.zeros((len(table), len(self.model.m2a_config.attributes)), dtype=np.int64)
        return encode(self.model, names or self.names(table))

    def unknown_ids(self, ids: np.ndarray) -> dict[str, int]:
        """Return for each attribute how many rows have no known id."""
        counts = (int((own.numbers < 0).sum()) for own in members(ids))
        return dict(zip(self.columns.attributes, counts, strict=False))

    def targets(self, table: pd.DataFrame) -> np.ndarray:
        return targets_of(table, self.columns, self.labels)

    def rows(self, table: pd.DataFrame, ids: np.ndarray, targets: np.ndarray | None = None) -> list[dict[str, Any]]:
        """Return a table's rows as `M2ACollator` takes them."""
        texts = [cells(table, name) for name in self.columns.texts]
        if empty := texts[0].count(""):
            logger.warning("%s: %d rows have an empty text, and are kept", table.attrs.get("source", "table"), empty)
        rows = tokenize(self.tokenizer, *texts, max_length=self.settings.max_length)
        for index, row in enumerate(rows):
            row["attribute_ids"] = ids[index]
            if targets is not None:
                row["labels"] = targets[index].item()
        return rows

    def with_ids_hidden(self, rows: list[dict[str, Any]]) -> list[dict[str, Any]]:
        return [row | {"attribute_ids": np.full(len(self.model.m2a_config.attributes), -1)} for row in rows]

    @contextmanager
    def inferring(self) -> Iterator[None]:
        self.model.eval()
        kind = self.model.backbone.device.type
        with torch.no_grad(), torch.autocast(kind, DTYPES[self.precision], enabled=self.precision != "fp32"):
            yield

    def _output_function(self) -> Any:
        """Return what gives a batch's `outputs`, and their width."""

        def logits(batch: dict[str, Any]) -> Any:
            return self.model(**{name: value for name, value in batch.items() if name != "labels"}).logits

        return logits, len(self.labels.names) or 1

    def outputs(self, rows: list[dict[str, Any]], *, progress: bool = False) -> np.ndarray:
        """Return [rows, classes] logits, or [rows, 1] standardised values, in the rows' order."""
        collate = M2ACollator(self.tokenizer, self.model)
        device = self.model.backbone.device
        compute, width = self._output_function()
        result = np.empty((len(rows), width), dtype=np.float32)
        with self.inferring():
            for chosen in by_length(rows, _TOKENS_A_BATCH, progress=progress):
                batch = collate([rows[index] for index in chosen])
                inputs = {name: value.to(device) for name, value in batch.items()}
                result[chosen] = compute(inputs).float().numpy(force=True)
                if not np.isfinite(result[chosen]).all():
                    self.check_finite()
                    remedy = "so it may be damaged" if self.precision == "fp32" else "so try --precision fp32"
                    raise ValueError(f"the outputs of {self.weights_file or 'the model'} are not finite, {remedy}")
        return result

    def by_row(self, outputs: np.ndarray, rows: list[dict[str, Any]]) -> np.ndarray:
        """Return the `outputs` of all that `rows` made of a table, with one for each row of the table."""
        return outputs

    def score(self, outputs: np.ndarray, targets: np.ndarray) -> dict[str, Any]:
        return score(outputs, targets, self.labels)

    def read_ids(self, table: pd.DataFrame, hide: tuple[str, ...]) -> tuple[np.ndarray, dict[str, int]]:
        """Return a new table's `ids` and its `unknown_ids`, and warn of near misses."""
        names = self.names(table, hide)
        warn_of_undeclared_lists(table, self.columns, hide)
        for attribute, own in names.items():
            warn_of_strangers(self.model, attribute, own)
        ids = self.ids(table, names)
        return ids, {name: count for name, count in self.unknown_ids(ids).items() if name not in hide}

    def apply(
        self, table: pd.DataFrame, *, hide: tuple[str, ...] = (), progress: bool = False
    ) -> tuple[np.ndarray, dict[str, int]]:
        """Return a table's `outputs` and its `unknown_ids`. The columns of attributes in `hide` are not read."""
        ids, unknown = self.read_ids(table, hide)
        return self.outputs(self.rows(table, ids), progress=progress), unknown

    def evaluate(
        self, table: pd.DataFrame, *, hide: tuple[str, ...] = (), by: str | None = None, progress: bool = False
    ) -> dict[str, Any]:
        """Score a labelled table, and each group of its column `by`."""
        targets = self.targets(table)
        outputs, unknown = self.apply(table, hide=hide, progress=progress)
        result = score(outputs, targets, self.labels)
        if not result["rows"]:
            raise ValueError(f"column {self.columns.label!r} is empty, so there is nothing to score")
        result |= {"unlabelled_rows": len(table) - result["rows"], "unknown_ids": unknown}
        if by is not None:
            groups = self._groups(table, by)
            result["by"] = {name: score(outputs[rows], targets[rows], self.labels) for name, rows in groups}
        return result

    def _groups(self, table: pd.DataFrame, by: str) -> list[tuple[str, list[int]]]:
        """Return each value of a column with its rows. A row with several ids is in the group of each."""
        by = next((name for name in self.columns.multi_valued if column_key(name) == column_key(by)), by)
        groups: dict[str, list[int]] = {}
        for row, names in enumerate(names_in(table, self.columns, by)):
            for name in names or ("",):
                groups.setdefault(name, []).append(row)
        return sorted(groups.items())

    def prediction_columns(self, outputs: np.ndarray) -> dict[str, Any]:
        """Return `prediction` and, for a classifier, `p_<label>` for each class."""
        if not self.labels.names:
            return {"prediction": outputs[:, 0].astype(np.float64) * self.labels.spread + self.labels.mean}
        probabilities = np.exp(log_probabilities(outputs))
        columns = {f"p_{name}": column for name, column in zip(self.labels.names, probabilities.T, strict=True)}
        return {"prediction": [self.labels.names[index] for index in outputs.argmax(1)], **columns}
