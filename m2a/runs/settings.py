"""The settings of `m2a train`, and its presets. The command line reads them, so PyTorch is not imported here."""

import math
from collections.abc import Collection
from dataclasses import asdict, dataclass, fields, replace
from typing import Any

from m2a.data.headers import column_key
from m2a.training.declaring import check_choices, setting
from m2a.training.recipe import M2ARecipe
from m2a.wrapper.config import FINE_KINDS, STORAGES, M2AConfig
from m2a.wrapper.rates import QUICK_TABLE_LR
from m2a_kernels.backends import CHOICES

DEFAULT_MODEL = "sentence-transformers/all-MiniLM-L6-v2"
LABEL_TASKS = ("classification", "regression")
_CONFIG = M2AConfig.recommended({"user": 1})
_MODEL, _TRAINING, _ABLATIONS = "model", "training", "the paper's ablations"
_TARGETS = "May be repeated: a layer's name, all-linear, query-value or task-head"


@dataclass(frozen=True)
class Columns:
    """The names of the columns that a run reads.

    Args:
        text: What a classifier reads, or what a language model writes.
        label: Empty for a language model, which has none.
        prompt: What a language model reads before it writes.
        chat: Whether the cells of `text` are lists of messages, of which a language model writes the answers.
        multi_valued: Those of `attributes` whose cells are lists of ids.
        list_separator: What parts the ids in such a cell, unless it is written as a list.
    """

    text: str = "text"
    label: str = "label"
    attributes: tuple[str, ...] = ()
    text_pair: str | None = None
    multi_valued: tuple[str, ...] = ()
    list_separator: str | None = None
    prompt: str | None = None
    chat: bool = False

    def __post_init__(self) -> None:
        for name in self.multi_valued:
            if name not in self.attributes:
                raise ValueError(f"the multi-valued column {name!r} is none of the attributes {list(self.attributes)}")
        if self.list_separator is not None:
            if not self.multi_valued:
                raise ValueError(
                    "--list-separator splits the columns that m2a train got as --multi-valued; there is none"
                )
            if not (isinstance(self.list_separator, str) and self.list_separator):
                raise ValueError(f"--list-separator is {self.list_separator!r}; expected some text, such as '|'")

    @property
    def texts(self) -> tuple[str, ...]:
        return tuple(name for name in (self.prompt, self.text, self.text_pair) if name is not None)

    @property
    def all(self) -> tuple[str, ...]:
        return (*self.texts, *([self.label] if self.label else []), *self.attributes)


@dataclass(frozen=True, kw_only=True)
class Machine:
    """How a run is computed. A run folder does not depend on these."""

    backend: str = setting("auto", "machine", "the kernels", choices=CHOICES)
    precision: str = setting(
        "auto", "machine", "auto is bf16 where the hardware has it, else fp32", choices=("auto", "fp32", "bf16", "fp16")
    )
    speed_up: bool | None = setting(
        None,
        "machine",
        "quicker steps, after some compiling; unset is yes for --preset fast or votes, and --task lm",
    )
    gradient_checkpointing: bool = setting(False, "machine", "recompute activations to save memory")
    host_tables: bool = setting(False, "machine", "keep the ids' rows out of GPU memory")
    progress: bool = setting(True, "machine", "show a progress bar")

    def __post_init__(self) -> None:
        check_choices(self)


@dataclass(frozen=True, kw_only=True)
class Decoding:
    """How `m2a generate` chooses tokens."""

    max_new_tokens: int = setting(128, "decoding", "most tokens to write for a row")
    temperature: float = setting(0.0, "decoding", "0 takes the likeliest token; 1 samples as the model predicts")
    top_p: float = setting(1.0, "decoding", "sample only among the likeliest tokens that have this probability in all")
    seed: int = setting(0, "decoding", "seed of the sampling")
    batch_size: int = setting(16, "decoding", "rows that are written together")

    def __post_init__(self) -> None:
        for name, holds, expected in (
            ("max_new_tokens", self.max_new_tokens > 0, "more than 0"),
            ("batch_size", self.batch_size > 0, "more than 0"),
            ("temperature", 0 <= self.temperature < math.inf, "0 or more"),
            ("top_p", 0 < self.top_p <= 1, "more than 0, and at most 1"),
            ("seed", 0 <= self.seed < 2**32, f"0 to below {2**32}"),
        ):
            if not holds:
                raise ValueError(f"--{name.replace('_', '-')} is {getattr(self, name)}; expected {expected}")
        if self.top_p < 1 and not self.temperature:
            raise ValueError("--top-p narrows the sampling, so it needs a --temperature above 0")


@dataclass(frozen=True, kw_only=True)
class Settings:
    """What is trained. docs/accuracy.md has the trials behind the values."""

    model: str = setting(DEFAULT_MODEL, _MODEL, "the backbone: a Hugging Face name or a folder", metavar="NAME")
    task: str = setting(
        "classification", _MODEL, "predict a class, predict a number, or write text", choices=(*LABEL_TASKS, "lm")
    )
    seed: int = setting(0, _TRAINING, "seed of the split, the first weights and the order")
    split_by: str | None = setting(
        None,
        _TRAINING,
        "what the dev set holds out whole: single rows, or a column's values; unset is texts",
        metavar="row|COLUMN",
    )
    epochs: float = setting(2, _TRAINING, "most passes over the data")
    batch_size: int = setting(32, _TRAINING, "rows in a batch, for each process")
    group_by_length: bool = setting(
        True, _TRAINING, "batch rows of similar lengths, which saves padding but puts a text's rows into one batch"
    )
    accumulate: int = setting(1, _TRAINING, "batches in an optimiser step")
    max_length: int = setting(256, _MODEL, "most tokens of a row; a classifier keeps a text's head and tail")
    lr: float = setting(1e-3, _TRAINING, "learning rate")
    schedule: str = setting("linear", _TRAINING, "the learning rates after the warm-up", choices=("linear", "constant"))
    warmup: float = setting(0.06, _TRAINING, "share of the steps that warm up")
    weight_decay: float = setting(0.0, _TRAINING, "weight decay of the shared matrices")
    clip: float = setting(2.0, _TRAINING, "largest gradient norm; 0 is no clipping")
    evals_per_epoch: int = setting(2, _TRAINING, "dev evaluations, each with a checkpoint")
    best_by: str = setting("loss", _TRAINING, "the dev figure that picks the best state", choices=("loss", "accuracy"))
    rank: int = setting(_CONFIG.rank, _MODEL, "rank of the shared adapter, and of the fallback for unknown ids")
    storage: str = setting(
        _CONFIG.storage, _MODEL, "an id has a row in each layer, or one small embedding", choices=STORAGES
    )
    id_dim: int = setting(_CONFIG.id_dim, _MODEL, "size of that embedding")
    kron_side: int | None = setting(
        None, _MODEL, "an id's adapter has at most the square of this as its rank; unset is the paper's shapes"
    )
    fine_kind: str = setting(
        _CONFIG.fine_kind,
        _MODEL,
        "an id's adapter: a Kronecker product, or a whole LoRA, which implies --storage table",
        choices=FINE_KINDS,
    )
    fine_rank: int = setting(_CONFIG.fine_rank, _MODEL, "rank of that LoRA")
    coarse_targets: tuple[str, ...] = setting(
        (), _MODEL, f"layers with the shared adapter; unset is the paper's. {_TARGETS}", metavar="LAYER"
    )
    fine_targets: tuple[str, ...] = setting(
        (), _MODEL, f"layers with an adapter for each id; unset is query-value. {_TARGETS}", metavar="LAYER"
    )
    coarse: str = setting("lora", _ABLATIONS, "the adapter that all ids share", choices=("lora", "kron", "none"))
    fine: bool = setting(True, _ABLATIONS, "the per-id adapters")
    without_attribute: tuple[str, ...] = setting(
        (), _ABLATIONS, "give this attribute no adapters, and keep the full model's scales", metavar="COLUMN"
    )
    logit_bias: bool = setting(_CONFIG.logit_bias, _MODEL, "a per-id bias on the outputs")
    logit_factors: int = setting(
        0, _MODEL, "numbers beside that bias, whose dot product for each two of a row's ids is added too"
    )
    id_token: str | None = setting(
        None, _MODEL, "a special token before each text, which each id embeds in its own way", metavar="TOKEN"
    )
    coarse_scale: float = setting(_CONFIG.coarse_scale, _MODEL, "scale of the shared adapter")
    fine_scale: float | None = setting(
        None, _MODEL, "scale of the per-id adapters and their fallback; unset is 1 / (2 × attributes)"
    )
    dropout: float = setting(0.0, _MODEL, "dropout on the input of the shared adapter and the fallback")
    backbone_dropout: bool = setting(False, _MODEL, "the backbone's own dropout")
    train_backbone: bool = setting(False, _MODEL, "train the backbone's weights too")
    load_in_4bit: bool = setting(False, _MODEL, "hold a language model's frozen layers in 4 bits; needs bitsandbytes")
    recipe: M2ARecipe = M2ARecipe(hide_rate=_CONFIG.hide_rate, patience=3)  # noqa: RUF009 (frozen)

    def __post_init__(self) -> None:
        check_choices(self)
        sizes = ("rank", "id_dim", "fine_rank", *(["kron_side"] if self.kron_side is not None else []))
        for name in ("epochs", "batch_size", "accumulate", "max_length", "lr", "evals_per_epoch", *sizes):
            if not 0 < getattr(self, name) < math.inf:
                raise ValueError(f"--{name.replace('_', '-')} is {getattr(self, name)}; expected more than 0")
        for name, limit in (("seed", 2**32), ("warmup", 1), ("weight_decay", math.inf), ("clip", math.inf)):
            if not 0 <= getattr(self, name) < limit:
                raise ValueError(f"--{name.replace('_', '-')} is {getattr(self, name)}; expected 0 to below {limit}")
        if self.logit_factors < 0:
            raise ValueError(f"--logit-factors is {self.logit_factors}; expected 0 or more")
        if self.task != "classification" and self.best_by == "accuracy":
            raise ValueError(f"--task {self.task} has no accuracy: use --best-by loss")
        if self.task == "lm" and self.logit_bias:
            raise ValueError("--logit-bias is a bias for each class, and --task lm has no classes")
        if self.id_token is not None and (self.task != "lm" or self.fine_kind == "lora"):
            raise ValueError("--id-token is for --task lm, and does not go with --fine-kind lora")
        if self.load_in_4bit and self.task != "lm":
            raise ValueError("--load-in-4bit is for --task lm; for a classifier, wrap a quantised backbone in Python")
        if self.load_in_4bit and self.train_backbone:
            raise ValueError("weights in 4 bits cannot train: leave out --load-in-4bit or --train-backbone")
        if self.fine_kind == "lora" and self.storage != "table":
            raise ValueError("--fine-kind lora needs --storage table: a small embedding cannot hold a whole LoRA")

    def changed(self, **changes: Any) -> "Settings":
        """Return these settings with `changes`, which may name fields of the recipe too."""
        in_recipe = {field.name: changes.pop(field.name) for field in fields(M2ARecipe) if field.name in changes}
        for name in changes.keys() & {"without_attribute", "coarse_targets", "fine_targets"}:
            changes[name] = tuple(changes[name])
        if self.fine_kind == "kron" and changes.get("fine_kind") == "lora":  # A preset's values do not suit it.
            changes.setdefault("storage", "table")
            changes.setdefault("kron_side", None)
            in_recipe.setdefault("table_lr", None)
        return replace(self, recipe=replace(self.recipe, **in_recipe), **changes)

    def joins(self, attributes: Collection[str]) -> bool:
        """Return whether two of the attributes have biases, which `logit_factors` needs."""
        active = set(map(column_key, attributes)) - set(map(column_key, self.without_attribute))
        return self.logit_bias and len(active) > 1

    def flat(self) -> dict[str, Any]:
        """Return every field, the recipe's included, as `changed` takes them."""
        values = asdict(self)
        recipe = values.pop("recipe")
        return values | recipe


def refuse_idle(settings: Settings, given: Collection[str], lacking: str | None) -> None:
    """Refuse a setting that the others leave without effect. With no ids, `lacking` is the flag that gives some."""
    lora, side = settings.fine_kind == "lora", "kron_side" in given and settings.kron_side and settings.coarse != "kron"
    remedy = f"it needs {lacking}" if lacking else "leave out --no-fine"
    if (lora or side) and (lacking or not settings.fine):
        raise ValueError(f"{'--fine-kind lora' if lora else '--kron-side'} shapes an id's own adapter, so {remedy}")
    if "fine_targets" in given and (lacking or not settings.fine):
        raise ValueError(f"--fine-targets places an id's own adapter, so {remedy}")
    if "id_token" in given and lacking:
        raise ValueError(f"--id-token is an id's own token, so {remedy}")
    if "coarse_targets" in given and settings.coarse == "none":
        raise ValueError("--coarse-targets places the shared adapter, so leave out --coarse none")
    if "fine_rank" in given and not lora:
        raise ValueError("--fine-rank is the rank of an id's LoRA, so it needs --fine-kind lora; or use --kron-side")
    if "id_dim" in given and lora:
        raise ValueError("--id-dim is the size of an id's embedding, and --fine-kind lora has none; use --fine-rank")
    if settings.task == "lm":
        if "id_dim" in given and settings.storage == "table":
            raise ValueError("--id-dim is the size of an id's embedding, so it needs --storage projected")
        for name in ("lm_weight", "lm_rows", "mask_rate", "temperature", "bias_lr", "logit_factors"):
            if name in given:
                raise ValueError(f"--{name.replace('_', '-')} is for a classifier, and does nothing in --task lm")
    if side and lora:
        raise ValueError("--kron-side shapes a Kronecker product, and --fine-kind lora has none; use --fine-rank")


def check_lists(columns: Columns, settings: Settings) -> None:
    if columns.multi_valued and settings.fine_kind == "lora":
        raise ValueError(
            "--multi-valued averages the rows of a list's ids, and the average of LoRAs' rows is not that of the "
            "LoRAs; leave out --fine-kind lora"
        )
    by = column_key(settings.split_by or "row")
    if by != "row" and by in map(column_key, columns.multi_valued):
        raise ValueError(
            f"--split-by {settings.split_by} cannot hold out whole ids, since a row has several and ties them to each "
            "other; name another column, or give --dev"
        )


# What format 1 of `run.json` and its `started.json` lack, with the values that their runs have.
LATER_COLUMNS = {"multi_valued": (), "list_separator": None, "prompt": None, "chat": False}
LATER_SETTINGS: dict[str, Any] = {"kron_side": None, "fine_kind": "kron", "fine_rank": 8, "load_in_4bit": False}
LATER_SETTINGS |= {"coarse_targets": (), "fine_targets": (), "group_by_length": True, "logit_factors": 0}
LATER_SETTINGS |= {"id_token": None}

# The values of `--preset`.
PRESETS = {
    "default": Settings(),
    "fast": Settings(kron_side=4),
    "votes": Settings(
        epochs=5,
        batch_size=128,
        group_by_length=False,
        lr=3e-4,
        kron_side=4,
        fine_targets=("query-value", "task-head"),
        logit_factors=16,
    ).changed(hide_rate=0.02, table_lr=3e-3, bias_lr=7e-2, shrinkage=25.0),
    "paper": Settings(
        epochs=20,
        max_length=500,
        lr=2e-5,
        schedule="constant",
        warmup=0.0,
        weight_decay=0.01,
        evals_per_epoch=1,
        rank=128,
        storage="table",
        logit_bias=False,
        dropout=0.1,
        backbone_dropout=True,
        recipe=M2ARecipe.paper(),
    ),
}
SPED_UP_PRESETS = ("fast", "votes")
# The defaults of `--task lm`, and its rows' learning rate by storage. docs/accuracy.md has the reason for each.
LM = Settings(
    task="lm",
    model="HuggingFaceTB/SmolLM2-135M",
    group_by_length=False,
    max_length=512,
    lr=4e-3,
    storage="table",
    id_dim=64,
    kron_side=4,
    coarse_targets=("all-linear",),
    fine_targets=("all-linear",),
    coarse_scale=2.0,
    logit_bias=False,
    recipe=M2ARecipe(hide_rate=0.1, patience=3),
)
LM_TABLE_LR = {"table": 3e-3, "projected": 2e-2}
# No per-id bias on the logits: all that the ids add in `m2a demo` comes through the adapters.
DEMO = Settings(epochs=1, batch_size=16, lr=3e-3, evals_per_epoch=1, storage="table", logit_bias=False).changed(
    table_lr=QUICK_TABLE_LR["table"], hide_rate=0.1
)
TRANSFER = Settings(
    epochs=3,
    batch_size=16,
    evals_per_epoch=1,
    storage="table",
    logit_bias=False,
    recipe=M2ARecipe(patience=3, table_lr=QUICK_TABLE_LR["table"]),
)
