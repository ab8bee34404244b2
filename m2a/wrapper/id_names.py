"""Names of ids, and their numbers. A number, once given, never changes."""

import math
from collections.abc import Mapping
from itertools import islice
from numbers import Integral
from typing import Any

import torch
from torch import Tensor

from m2a.wrapper.config import M2AConfig, as_list, check_choice, check_single_names, is_list

MOST_IDS = 1024  # in one sample's list. Every other sample of its batch is padded to as many.
_LISTS = "For lists of ids, name the attribute in M2AConfig(multi_valued=...)"


class IdNames:
    """Looks up and edits `config.attributes`. An attribute given as a count has its numbers for names."""

    def __init__(self, config: M2AConfig, removed: Mapping[str, list[int]]) -> None:
        self.config = config
        self.numbers: dict[str, dict[str, int]] = {}
        self.removed = {attribute: set(removed.get(attribute, ())) for attribute in config.attributes}
        for attribute, names in config.attributes.items():
            if not isinstance(names, int):
                self.numbers[attribute] = {name: number for number, name in enumerate(names) if name is not None}
                self.removed[attribute] |= {number for number, name in enumerate(names) if name is None}

    def encode(self, columns: Mapping[str, Any]) -> Tensor:
        """Return [samples, attributes], or with any multi-valued attribute, [samples, attributes, slots]."""
        numbers = {attribute: self._slots(attribute, names) for attribute, names in columns.items()}
        lengths = {attribute: len(column) for attribute, column in numbers.items()}
        if len(set(lengths.values())) != 1:
            raise ValueError(f"encode_ids got lists of lengths {lengths}; expected one or more, all of one length")
        slots = max(column.shape[1] for column in numbers.values())
        ids = torch.full((max(lengths.values()), len(self.config.attributes), slots), -1)
        for column, attribute in enumerate(self.config.attributes):
            if attribute in numbers:
                ids[:, column, : numbers[attribute].shape[1]] = numbers[attribute]
        return ids if self.config.multi_valued else ids.squeeze(2)

    def _slots(self, attribute: str, values: Any) -> Tensor:
        """Return [samples, slots]: each sample's known ids, and then −1."""
        if attribute not in self.config.multi_valued:
            return torch.tensor(self.look_up(attribute, values), dtype=torch.int64).unsqueeze(1)
        given = [value if is_list(value) else [value] for value in as_list(values)]
        numbers = iter(self.look_up(attribute, [name for names in given for name in names]))
        lists = [sorted(set(islice(numbers, len(names))) - {-1}) for names in given]
        slots = max([1, *map(len, lists)])
        if slots > MOST_IDS:
            raise ValueError(f"a sample has {slots:,} ids of attribute {attribute!r}; expected at most {MOST_IDS:,}")
        return torch.tensor([own + [-1] * (slots - len(own)) for own in lists], dtype=torch.int64).view(-1, slots)

    def look_up(self, attribute: str, names: Any) -> list[int]:
        """Return each name's number, or −1."""
        check_choice("the attribute", attribute, tuple(self.config.attributes))
        names = as_list(names)
        if attribute in self.config.multi_valued:
            check_single_names(attribute, names)
        if attribute in self.numbers:
            return [_number_of(attribute, name, self.numbers[attribute]) for name in names]
        count, numbers = self.config.counts[attribute], []
        for given in names:
            name = _whole(attribute, given)
            if name is not None and not (isinstance(name, Integral) and -1 <= int(name) < count):
                raise ValueError(
                    f"attribute {attribute!r} was given as a count, so its ids are -1 and 0 to {count - 1}; "
                    f"got {given!r}. {_LISTS if is_list(given) else 'To use names, list them in M2AConfig'}"
                )
            numbers.append(-1 if name is None or name in self.removed[attribute] else int(name))
        return numbers

    def existing(self, attribute: str, names: Any) -> list[int]:
        """Return each name's number, and refuse a name that has none."""
        names = as_list(names)
        numbers = self.look_up(attribute, names)
        if -1 in numbers:
            raise ValueError(f"attribute {attribute!r} has no id {names[numbers.index(-1)]!r}")
        return numbers

    def count_new(self, attribute: str, new: Any) -> int:
        """Check what `add` would be given, and return how many ids that is."""
        check_choice("the attribute", attribute, tuple(self.config.attributes))
        if attribute not in self.numbers:
            if not isinstance(new, int) or new < 0:
                raise ValueError(f"attribute {attribute!r} has no names; expected how many ids to add, got {new!r}")
            return new
        if isinstance(new, int):
            raise ValueError(f"attribute {attribute!r} has named ids; expected a list of new names, got {new!r}")
        seen = set()
        if attribute in self.config.multi_valued:
            check_single_names(attribute, as_list(new))
        for name in as_list(new):
            if name is None or str(name) in self.numbers[attribute] or str(name) in seen:
                raise ValueError(f"cannot add {name!r} to attribute {attribute!r}; expected names that are all new")
            seen.add(str(name))
        return len(seen)

    def add(self, attribute: str, new: Any) -> list[int]:
        first, old = self.config.counts[attribute], self.config.attributes[attribute]
        if attribute in self.numbers:
            new = [str(name) for name in as_list(new)]
            self.numbers[attribute].update({name: number for number, name in enumerate(new, first)})
        self.config.attributes = {**self.config.attributes, attribute: old + new}
        return list(range(first, self.config.counts[attribute]))

    def remove(self, attribute: str, numbers: list[int]) -> None:
        self.removed[attribute].update(numbers)
        if attribute in self.numbers:
            names = self.config.attributes[attribute]
            for number in set(numbers):
                del self.numbers[attribute][names[number]]
                names[number] = None


def _number_of(attribute: str, name: Any, numbers: Mapping[str, int]) -> int:
    """A name that is stored exactly so wins. Otherwise 7.0 is 7, as one missing value makes a pandas column float."""
    if name is None:
        return -1
    if str(name) in numbers:
        return numbers[str(name)]
    if isinstance(name, (bytes, list, set, dict)):
        raise TypeError(
            f"attribute {attribute!r} has the id {name!r:.80}; expected one name or number for a sample. {_LISTS}"
        )
    whole = _whole(attribute, name)
    return numbers.get(str(whole), numbers.get(f"{whole}.0", -1)) if type(whole) is int else -1


def _whole(attribute: str, name: Any) -> Any:
    """Return a whole float as an int, a missing value as None, and anything else as it is."""
    if type(name).__name__ in ("NAType", "NaTType") or (isinstance(name, float) and math.isnan(name)):
        return None
    if not isinstance(name, float) or not name.is_integer():
        return name
    if abs(name) >= 2**53:
        raise ValueError(
            f"attribute {attribute!r} has the id {name!r}, whose last digits a float has lost; read it as text"
        )
    return int(name)
