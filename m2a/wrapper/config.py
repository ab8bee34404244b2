"""The settings that decide which modules a wrapped model has."""

import functools
import math
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from numbers import Integral, Real
from typing import Any

STORAGES = ("table", "projected")
FINE_KINDS = ("kron", "lora")
UNKNOWN = ("general", "mean", "random")


@dataclass
class M2AConfig:
    """Settings for `get_m2a_model`. The modules and scales default to the M2A paper's.

        ΔW(sample) = coarse_scale·w_c + fine_scale·Σ_known C_a ⊗ D_a[id_a] + general_scale·(unknown ids)·w_g

    The coarse module w_c is shared, each id has a fine module, and the general module w_g stands in for unknown ids.

    Args:
        attributes: for each attribute, in the order of the id columns, how many ids it has or a list of their names.
            With none, the model is plain LoRA.
        rank: of the coarse and the general LoRA
        fine_kind: what each id gets: a Kronecker term, "kron", or a whole LoRA of `fine_rank`, "lora". As in PEFT,
            a LoRA adapts a fused query, key and value whole.
        storage: "table" keeps each id's D for every projection. "projected" keeps `id_dim` numbers for an id, and
            each projection maps them to its D.
        coarse_targets, fine_targets: module names, their last dotted parts, "query-value", "all-linear" (with which
            both kinds adapt fused layers whole) or "task-head". None means the paper's: query, value and the first
            feed-forward layer for coarse; query and value for fine. An empty list means none. In `fine_targets`, a name
            that matches both a vision or audio tower and the text part means the text part.
        kron_side: the most that q = m may be, where C is [p, m] and D is [q, n]. One id's term has rank q². None means
            the paper's shapes, which are nearly square.
        factor_shapes: (p, q, m, n) by target name, in place of what `kron_side` gives
        fine_scale: 1/(2K) for K attributes, unless given
        general_scale: `fine_scale`, unless given
        dropout: on the input of each LoRA, in training mode
        hide_rate: the chance that each id is treated as unknown in training mode. The general module learns only
            from unknown ids.
        unknown: what serves an unknown id in evaluation mode: the "general" module, the "mean" of the attribute's
            fine modules, which reads the whole table in each call, or a "random" one
        logit_bias: also learn a bias on a classifier's logits for each id
        logit_factors: widen that bias by this many factors for each class. Each pair of a sample's ids adds the dot
            product of their factors to the class's logit, as in a recommender's matrix factorisation. They start
            as noise, so the new model is not quite its backbone.
        id_token: the number of a token that each id embeds in its own way, and that you put into every text. With
            `fine_targets=[]`, such a learned token is all that an id has.
        train_backbone: train and save the backbone too (the paper's M2A‡)
        head_modules: modules that train in full and are saved. None means a classifier's head and pooler.
        coarse: "lora", or "kron" for the ablation with KronA as the coarse module
        general: False leaves the general module out, so that an unknown id adds nothing
        without_attributes: attributes that keep their id column and count in K, but get no modules
        multi_valued: attributes of which a sample may have a list of ids, whose modules are averaged
    """

    attributes: Mapping[str, Any] = field(default_factory=dict)
    _: KW_ONLY
    rank: int = 16
    fine_kind: str = "kron"
    fine_rank: int = 8
    storage: str = "table"
    id_dim: int = 16
    coarse_targets: Sequence[str] | None = None
    fine_targets: Sequence[str] | None = None
    kron_side: int | None = None
    factor_shapes: Mapping[str, Sequence[int]] = field(default_factory=dict)
    coarse_scale: float = 0.5
    fine_scale: float | None = None
    general_scale: float | None = None
    dropout: float = 0.0
    hide_rate: float = 0.0
    unknown: str = "general"
    logit_bias: bool = False
    logit_factors: int = 0
    id_token: int | None = None
    train_backbone: bool = False
    head_modules: Sequence[str] | None = None
    coarse: str = "lora"
    general: bool = True
    without_attributes: Sequence[str] = ()
    multi_valued: Sequence[str] = ()

    def __post_init__(self) -> None:
        attributes = {} if self.attributes is None else self.attributes
        if not isinstance(attributes, Mapping) or not all(isinstance(name, str) and name for name in attributes):
            raise TypeError(f"attributes is {attributes!r:.200}; expected a dict such as {{'user': 1000}}")
        for name in ("coarse_targets", "fine_targets", "head_modules"):
            if (names := getattr(self, name)) is not None:
                setattr(self, name, [names] if isinstance(names, str) else list(names))
        for name in ("without_attributes", "multi_valued"):
            names = getattr(self, name)
            setattr(self, name, [] if names is None else as_list(names))
            for entry in getattr(self, name):
                check_choice(f"an entry of {name}", entry, tuple(attributes))
        self.attributes = {
            name: _count_or_names(name, ids, name in self.multi_valued) for name, ids in attributes.items()
        }

        self.rank = _whole("rank", self.rank)
        self.fine_rank = _whole("fine_rank", self.fine_rank)
        self.id_dim = _whole("id_dim", self.id_dim)
        self.kron_side = None if self.kron_side is None else _whole("kron_side", self.kron_side)
        check_choice("storage", self.storage, STORAGES)
        check_choice("fine_kind", self.fine_kind, FINE_KINDS)
        check_unknown(self.unknown, self.fine_kind)
        check_choice("coarse", self.coarse, ("lora", "kron"))
        check_chance("hide_rate", self.hide_rate)
        check_chance("dropout", self.dropout)
        if self.dropout == 1:
            raise ValueError("dropout is 1, which drops everything; expected less than 1")
        for name in ("coarse_scale", "fine_scale", "general_scale"):
            scale = getattr(self, name)
            if (scale is not None or name == "coarse_scale") and not (isinstance(scale, Real) and math.isfinite(scale)):
                raise ValueError(f"{name} is {scale!r}; expected a finite number")
        if self.logit_factors != 0 or type(self.logit_factors) is not int:
            self.logit_factors = _whole("logit_factors", self.logit_factors)
            if not self.logit_bias or len(active_attributes(self)) < 2:
                raise ValueError(
                    "logit_factors joins the logit biases of two ids, such as a user's and an item's, so it needs "
                    "logit_bias and at least two attributes"
                )
        if self.id_token is not None:
            self.id_token = _whole("id_token", self.id_token, least=0)
            if self.fine_kind != "kron" or not active_attributes(self):
                raise ValueError("id_token needs an attribute with adapters, and does not go with fine_kind='lora'")
        if self.fine_kind == "lora":
            _check_linear("storage='projected'", self.storage == "projected")
            _check_linear("multi_valued", bool(self.multi_valued))

        for name, shape in self.factor_shapes.items():
            if not isinstance(shape, Sequence) or len(shape) != 4:
                raise ValueError(f"factor_shapes[{name!r}] is {shape!r}; expected (p, q, m, n)")
        self.factor_shapes = {
            name: [_whole(f"a size in factor_shapes[{name!r}]", size) for size in shape]
            for name, shape in self.factor_shapes.items()
        }

    @classmethod
    def recommended(cls, attributes: Mapping[str, Any], **changes: Any) -> "M2AConfig":
        """Return the settings of `m2a train`, with `changes`. Unlike the defaults, they train the general module.

        Only a classifier or a regressor takes their `logit_bias`: for another model, pass `logit_bias=False`.
        """
        storage = "table" if changes.get("fine_kind") == "lora" else "projected"
        preset: dict[str, Any] = {"storage": storage, "hide_rate": 0.2, "logit_bias": bool(attributes)}
        return cls(attributes, **preset | changes)

    @classmethod
    def independent(cls, attributes: Mapping[str, Any], **changes: Any) -> "M2AConfig":
        """Return settings in which each id of one attribute has a LoRA, and nothing else trains, with `changes`.

        No id then learns from another's samples. `fine_scale` is PEFT's lora_alpha / r, and is 1 unless changed.
        """
        preset: dict[str, Any] = {"fine_kind": "lora", "fine_scale": 1.0, "general": False}
        preset |= {"coarse_targets": [], "head_modules": []}
        config = cls(attributes, **preset | changes)
        if len(config.attributes) != 1:
            raise ValueError(
                f"the attributes are {list(config.attributes)}; expected one, as ids that share a sample learn together"
            )
        return config

    @property
    def counts(self) -> dict[str, int]:
        """How many ids each attribute has, removed ones included."""
        return {name: ids if isinstance(ids, int) else len(ids) for name, ids in self.attributes.items()}


_PEFT_NAMES = {
    "r": "rank",
    "target_modules": "coarse_targets for the shared LoRA, and fine_targets for each id's adapter",
    "lora_alpha": "coarse_scale, which is lora_alpha / r",
    "lora_dropout": "dropout",
    "modules_to_save": "head_modules",
    "task_type": "nothing: the task is the backbone's",
}


def _translating(init: Any) -> Any:
    @functools.wraps(init)
    def translating(self: M2AConfig, *args: Any, **settings: Any) -> None:
        if advice := [f"for {name}, use {_PEFT_NAMES[name]}" for name in settings if name in _PEFT_NAMES]:
            raise TypeError(f"M2AConfig does not take PEFT's names: {'; '.join(advice)}")
        init(self, *args, **settings)

    return translating


M2AConfig.__init__ = _translating(M2AConfig.__init__)  # type: ignore[method-assign]


def active_attributes(config: M2AConfig) -> list[str]:
    """Return the attributes that get modules."""
    return [name for name in config.attributes if name not in config.without_attributes]


def check_choice(name: str, value: object, choices: tuple[str, ...]) -> None:
    if value not in choices:
        raise ValueError(f"{name} is {value!r}; expected one of {choices}")


def check_unknown(unknown: str, fine_kind: str) -> None:
    check_choice("unknown", unknown, UNKNOWN)
    _check_linear("unknown='mean'", unknown == "mean" and fine_kind == "lora")


def _check_linear(setting: str, refused: bool) -> None:
    if refused:
        raise ValueError(
            f"fine_kind='lora' cannot be combined with {setting}, which mixes rows: a LoRA is the product of two "
            "factors in its row, so a mix of rows is not the mix of their LoRAs. Use fine_kind='kron'"
        )


def is_list(value: Any) -> bool:
    """Tell a sample's several ids from one name."""
    return isinstance(value, Collection) and not isinstance(value, (str, bytes, Mapping))


def check_single_names(attribute: str, names: list[Any]) -> None:
    """A multi-valued attribute's ids are declared one by one. A sample's list would become a name of its own."""
    if lists := [name for name in names if isinstance(name, Iterable) and not isinstance(name, str)]:
        raise TypeError(f"attribute {attribute!r} has the id {lists[0]!r:.80}; expected each of its ids on its own")


def check_chance(name: str, value: float) -> None:
    if not isinstance(value, (int, float)) or not 0 <= value <= 1:
        raise ValueError(f"{name} is {value!r}; expected a number from 0 to 1")


def as_list(values: Any) -> list[Any]:
    """Return plain Python values from a list, an array, a tensor, a column or a single value."""
    if hasattr(values, "tolist"):
        values = values.tolist()
    if isinstance(values, str) or not isinstance(values, Iterable):
        return [values]
    # A data set in torch format gives a tensor for each row, whose text would be "tensor(7)".
    return [value.tolist() if hasattr(value, "tolist") else value for value in values]


def _whole(name: str, value: Any, least: int = 1) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise ValueError(f"{name} is {value!r}; expected a whole number of at least {least}")
    return int(value)


def _count_or_names(attribute: str, ids: Any, multi_valued: bool) -> int | list[str | None]:
    """Names are text. None holds the place of a removed id."""
    if isinstance(ids, (str, set, frozenset)):
        raise TypeError(f"attribute {attribute!r} is a {type(ids).__name__}; expected a count or an ordered list")
    if not isinstance(ids, Iterable):
        return _whole(f"the count of attribute {attribute!r}", ids)
    given = as_list(ids)
    if multi_valued:
        check_single_names(attribute, given)
    names = [None if name is None else str(name) for name in given]
    if not names:
        raise ValueError(f"attribute {attribute!r} has no ids; expected at least one name")
    for name, times in Counter(names).items():
        if times > 1 and name is not None:
            raise ValueError(f"attribute {attribute!r} lists the id {name!r} {times} times; expected distinct names")
    return names
