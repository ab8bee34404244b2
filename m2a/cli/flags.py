"""Make flags from declared settings, and a short help that leaves most of them out."""

import argparse
from collections.abc import Collection, Mapping
from dataclasses import Field, fields, is_dataclass
from types import NoneType
from typing import Any, get_args, get_origin


def _declared(settings: Any) -> dict[str, tuple[Field[Any], Any]]:
    """Return each field that has a flag, with its value. Those of a dataclass inside count too."""
    found: dict[str, tuple[Field[Any], Any]] = {}
    for field in fields(settings):
        if is_dataclass(value := getattr(settings, field.name)):
            found |= _declared(value)
        elif field.metadata["group"] is not None:
            found[field.name] = (field, value)
    return found


def _form(field: Field[Any], default: Any) -> dict[str, Any]:
    kind = next(each for each in (*get_args(field.type), field.type) if each is not NoneType)
    if kind is bool:
        return {"action": argparse.BooleanOptionalAction}
    if choices := field.metadata["choices"]:
        return {"choices": choices}
    form = {"type": kind, "metavar": field.metadata["metavar"] or "N"}
    if get_origin(field.type) is tuple:  # Values replace a default's; with none to replace, each flag adds one.
        form |= {"nargs": "+"} if default else {"action": "append"}
    return form


def _shown(value: Any) -> str:
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, tuple):
        return " ".join(map(str, value)) or "unset"
    return "unset" if value is None else str(value)


def add_settings(
    parser: argparse.ArgumentParser,
    defaults: Any,
    names: Collection[str] | None = None,
    *,
    presets: Mapping[str, Any] | None = None,
    reworded: Mapping[str, str] | None = None,
    narrowed: Mapping[str, tuple[str, ...]] | None = None,
    show_defaults: bool = True,
) -> None:
    """Add a flag for each field of the dataclass `defaults`, or for `names`. A flag that is not given is None.

    Args:
        presets: Other values, by name, for the help to show where they differ.
        reworded: Help in place of a field's own.
        narrowed: Choices in place of a field's own.
    """
    groups: dict[str, Any] = {}
    others = {title: _declared(preset) for title, preset in (presets or {}).items()}
    for name, (field, default) in _declared(defaults).items():
        if names is not None and name not in names:
            continue
        values = [] if default in (None, ()) or not show_defaults else [f"default: {_shown(default)}"]
        values += [f"{title}: {_shown(other[name][1])}" for title, other in others.items() if other[name][1] != default]
        text = (reworded or {}).get(name, field.metadata["help"]) + (f" ({'; '.join(values)})" if values else "")
        if (title := field.metadata["group"]) not in groups:
            groups[title] = parser.add_argument_group(title)
        form = _form(field, default) | ({"choices": narrowed[name]} if narrowed and name in narrowed else {})
        groups[title].add_argument(f"--{name.replace('_', '-')}", help=text.replace("%", "%%"), **form)


def add_with_defaults(parser: argparse.ArgumentParser, defaults: Any, names: Collection[str], **options: Any) -> None:
    """Add the flags `names`, as `add_settings` does. One that is not given has its value in `defaults`."""
    add_settings(parser, defaults, names, **options)
    parser.set_defaults(**{name: getattr(defaults, name) for name in names})


def given(args: argparse.Namespace, defaults: Any) -> dict[str, Any]:
    """Return the values of those flags of `defaults` that were given."""
    values = {name: getattr(args, name, None) for name in _declared(defaults)}
    return {name: tuple(v) if isinstance(v, list) else v for name, v in values.items() if v is not None}


def shorten_help(parser: argparse.ArgumentParser, usage: str, essentials: Collection[str]) -> None:
    """Have `--help` show only the positional arguments and `essentials`, by their `dest`, and `--help-all` all."""
    shown = {*essentials, "help_all"}

    class Short(argparse.HelpFormatter):
        def add_argument(self, action: argparse.Action) -> None:
            if action.dest in shown or not action.option_strings:
                super().add_argument(action)

    class HelpAll(argparse.Action):
        def __call__(self, *_: Any) -> None:  # type: ignore[override]
            parser.formatter_class = argparse.HelpFormatter
            parser.print_help()
            parser.exit()

    parser.usage, parser.formatter_class = f"%(prog)s {usage} [options]", Short
    parser.add_argument("--help-all", action=HelpAll, nargs=0, default=argparse.SUPPRESS, help="show every flag")
