"""What a wrapped model is made of, and the methods that change its ids or what trains in it."""

import copy
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from m2a.rows.tables import check_fits
from m2a.wrapper import weights, wrapping
from m2a.wrapper.binding import Binder
from m2a.wrapper.compat import execution_device, plain_name, uncompiled
from m2a.wrapper.config import M2AConfig, check_choice, check_unknown
from m2a.wrapper.id_names import IdNames
from m2a.wrapper.ids import check_ids
from m2a.wrapper.row_layout import lora_row
from m2a.wrapper.scope import Owner
from m2a.wrapper.stand_in import StandIn
from m2a.wrapper.targets import Target, released_targets
from m2a.wrapper.views import View, view_of
from m2a_kernels.backends import CHOICES


class Parts(StandIn):
    def __init__(
        self,
        model: nn.Module,
        config: M2AConfig,
        *,
        backend: str = "auto",
        host_tables: bool = False,
        format_1_targets: bool = False,
        _empty_tables: bool = False,
        _targets: list[Target] | None = None,
        _head: list[str] | None = None,
    ) -> None:
        """`format_1_targets` adapts the layers that release 0.1.0 chose, so that its checkpoints can be resumed."""
        super().__init__()
        if not isinstance(config, M2AConfig):
            raise TypeError(f"config is a {type(config).__name__}; expected an M2AConfig")
        check_choice("backend", backend, CHOICES)
        self.m2a_config = config = copy.deepcopy(config)
        self._owner, plain = Owner(backend), uncompiled(model)
        self._plan = wrapping.make_plan(
            plain, config, released_targets(plain, config) if format_1_targets else _targets
        )
        self._plan.head = self._plan.head if _head is None else _head
        tables = wrapping.build_tables(plain, config, self._plan, on_host=host_tables, empty=_empty_tables)
        self._adapted = wrapping.adapt(plain, config, self._plan, self._owner)
        if config.fine_kind == "lora" and tables.of() and not self._adapted.trained:
            tables.satisfy_ddp(execution_device(plain))
        self.backbone = model
        self.add_module("tables", tables)
        self.training = model.training
        self._trained = self._names_of([*self._adapted.trained, *tables.parameters()])
        self._adapted.trained = []  # Sharding and loading replace parameters, so they are known by name.
        self._set_names(IdNames(config, {}))
        self.train_all()

    @property
    def backend(self) -> str:
        """The kernels' backend. It can be set, and is not saved."""
        return self._owner.backend

    @backend.setter
    def backend(self, backend: str) -> None:
        check_choice("backend", backend, CHOICES)
        self._owner.backend = backend

    @property
    def unknown(self) -> str:
        """What serves an unknown id in evaluation mode: "general", "mean" or "random". It can be set."""
        return self.m2a_config.unknown

    @unknown.setter
    def unknown(self, unknown: str) -> None:
        check_unknown(unknown, self.m2a_config.fine_kind)
        self.m2a_config.unknown = unknown

    def encode_ids(self, /, **names: Any) -> Tensor:
        """Return `attribute_ids` for a list of names from each attribute.

        A name that the model does not have, None, and an attribute that is left out all give −1. With `multi_valued`
        attributes, a sample may have a list of names, and the result is [samples, attributes, slots], padded with −1.
        """
        return self._names.encode(names)

    def add_ids(self, /, **new: Any) -> dict[str, list[int]]:
        """Add rows for a list of names (or a count, if the attribute has no names), and return their numbers.

        They start with no adapter and no bias, and change no output. Create the optimiser afterwards.
        """
        counts = {attribute: self._names.count_new(attribute, names) for attribute, names in new.items()}
        growing = [table for attribute, count in counts.items() if count for table in self.tables.of(attribute)]
        if growing:
            size = sum((len(t.weight) + counts[t.attribute]) * t.weight[0].nbytes for t in growing)
            check_fits("The longer tables", size, growing[0].weight.device)
        for table in growing:
            table.grow(counts[table.attribute])
        numbers = {attribute: self._names.add(attribute, names) for attribute, names in new.items()}
        self._set_names(self._names)
        return numbers

    @torch.no_grad()
    def remove_ids(self, /, **names: Any) -> None:
        """Erase these ids' names and rows. They become unknown, and other ids keep their numbers.

        This is not unlearning: the shared modules keep what they learned from these ids' samples.
        """
        for attribute, numbers in {key: self._names.existing(key, value) for key, value in names.items()}.items():
            self._names.remove(attribute, numbers)
            for table in self.tables.of(attribute):
                table.weight[numbers] = 0
        self._set_names(self._names)

    def train_all(self) -> None:
        """Make everything trainable that the settings ask for, and nothing else."""
        self._train_only(self._trained)

    def train_only_general(self) -> None:
        """Freeze all but the general module, so that samples whose ids are all known keep their outputs."""
        general = self._names_of(self.general_parameters())
        if not general:
            raise ValueError("the model has no general module: it needs attributes, fine targets and general=True")
        self._train_only(general)

    def train_only_ids(self, /, **names: Any) -> None:
        """Freeze all but these ids' rows. Train with `create_optimizer`, which leaves other rows bit-identical."""
        numbers = {attribute: self._names.existing(attribute, ids) for attribute, ids in names.items()}
        tables = [table for table in self.tables.of() if numbers.get(table.attribute)]
        if not tables:
            raise ValueError(f"there are no rows to train for {list(names)}; expected ids of an attribute with a table")
        self._train_only(self._names_of([table.weight for table in tables]))
        for table in tables:
            table.trainable_ids = torch.tensor(numbers[table.attribute], device="cpu")

    def print_trainable_parameters(self) -> None:
        """Print how many numbers train, in all and for each id."""
        trained = sum(parameter.numel() for parameter in self.parameters() if parameter.requires_grad)
        packed = [getattr(getattr(p, "quant_state", None), "shape", p.shape) for p in self.parameters()]
        total = sum(torch.Size(shape).numel() for shape in packed)
        line = f"trainable params: {trained:,} || all params: {total:,} || trainable%: {100 * trained / total:.4f}"
        width = self._plan.width + self._plan.bias_width
        print(f"{line} || for each id: {width:,}" if self.tables.of() else line)

    def general_parameters(self) -> list[nn.Parameter]:
        """Return those of the general module, which serves unknown ids."""
        return [parameter for adapter in self._adapted.fine for parameter in adapter.general_parameters()]

    def _checked(self, ids: Any, samples: int, device: torch.device) -> Tensor:
        if ids is None:
            return torch.full((samples, len(self.m2a_config.attributes)), -1, device="cpu")
        ids = self._names.encode(ids) if isinstance(ids, Mapping) else ids
        return check_ids(ids, self._binder.counts, self.m2a_config.multi_valued, device)

    @torch.no_grad()
    def _view(self, given: Any) -> View:
        """Return what one combination of ids adds, or with None the general view. Under FSDP2 every rank calls it."""
        config = self.m2a_config
        self._reshard()
        if not config.attributes:
            return view_of(self.backbone, None, None)
        if isinstance(given, Tensor):  # `ids[0]` is [attributes], or [attributes, slots].
            is_row = given.ndim == 1 or (given.ndim == 2 and config.multi_valued and len(given) == len(config.counts))
            given = given[None] if is_row else given
        device = execution_device(self.backbone)
        ids = self._checked(given, 1, device)
        if len(ids) != 1:
            advice = '. One sample\'s several ids are a list in a list: [["a", "b"]]' if config.multi_valued else ""
            raise ValueError(f"attribute_ids has {len(ids)} rows; expected one combination of ids{advice}")
        tables = weights.plain_copy(self.tables) if weights.has_shards(self.tables) else self.tables
        served = self._binder.resolve(ids, self.unknown)
        return view_of(self.backbone, *self._binder.bind(tables, served, device, self.unknown))

    def _set_lora(self, attribute: str, name: Any, factors: Mapping[str, tuple[Tensor, Tensor]]) -> None:
        """Make an id change each named layer's weight by its b @ a, and no other. Lower ranks are padded with zeros."""
        number = torch.tensor(self._names.existing(attribute, [name]), device="cpu")
        tables = [table for table in self.tables.fine if table.attribute == attribute]
        if not tables:
            raise ValueError(f"attribute {attribute!r} has no fine modules, so its ids cannot be given a LoRA")
        row = lora_row(factors, self._plan.targets, self.m2a_config, self._adapted.fine[0].fine_scale)
        if weights.has_shards(self.tables):
            self._reshard()
        weights.Slot(tables[0], "weight").write(row[None], number)

    def _reshard(self) -> None:
        """FSDP2 may have left gathered copies in its shards' places. It puts the shards back for a `state_dict`."""
        nn.Module.state_dict(self)

    def _set_names(self, names: IdNames) -> None:
        self._names = names
        self._binder = Binder(self.m2a_config, self._adapted.fine, names.removed)

    def _names_of(self, parameters: list[Any]) -> set[str]:
        chosen = set(map(id, parameters))
        return {plain_name(name) for name, parameter in self.named_parameters() if id(parameter) in chosen}

    def _ignored_by_ddp(self) -> list[str]:
        return [f"tables.{name}" for name, _ in self.tables.named_parameters() if name != "for_ddp"]

    def _train_only(self, names: set[str]) -> None:
        for table in self.tables.of():
            table.trainable_ids = None
        for name, parameter in self.named_parameters():
            parameter.requires_grad_(plain_name(name) in names or name == "tables.for_ddp")
            parameter.grad = None
