"""Builds a command's settings from a preset or TOML file, with flags on top."""

import argparse
import dataclasses
from typing import Any, NoReturn

from ..errors import InputError
from .fields import choices, convert, fields_of, flag, suggest, value_type
from .presets import overlay, preset_names, read_config, with_recipe
from .schema import Settings


class Parser(argparse.ArgumentParser):
    """Raises where argparse would print, so that one rank reports for all."""

    def __init__(self, command: str, description: str | None) -> None:
        super().__init__(f"rn50 {command}", description=description, allow_abbrev=False)
        self.add_argument(
            "--json", action="store_true", help="print one JSON object, and the rest on stderr"
        )

    def error(self, message: str) -> NoReturn:
        raise InputError(message)

    def parse(self, argv: list[str]) -> argparse.Namespace:
        arguments, unknown = self.parse_known_args(argv)
        if unknown:
            word = unknown[0].partition("=")[0]
            raise InputError(f"unknown setting {word}{suggest(word, self._option_string_actions)}")
        return arguments

    def add_settings(self, kind: type[Settings], presets: bool = False) -> None:
        if presets:
            names = ", ".join(preset_names())
            self.add_argument("--config", metavar="NAME_OR_FILE", help=f"a TOML file, or: {names}")

        # Each class that declares fields is a group in --help.
        unplaced = fields_of(kind)
        for base in reversed(kind.__mro__):
            declared = [unplaced.pop(name) for name in list(unplaced) if name in vars(base)]
            if declared:
                group = self.add_argument_group(base.__doc__)
                for field in declared:
                    group.add_argument(flag(field.name), **_argument_options(field))


def resolve[S: Settings](kind: type[S], arguments: argparse.Namespace, **defaults: Any) -> S:
    """Layers the fields' defaults, `defaults`, the config file, a recipe and the flags."""
    fields = fields_of(kind)
    typed = vars(arguments)

    below = defaults
    if typed.get("config") is not None:
        # A config file describes a training run; other commands take the part that they know.
        config = read_config(typed["config"])
        below = overlay(below, {name: value for name, value in config.items() if name in fields})

    flags = {
        name: convert(fields[name], typed[name], flag(name)) for name in fields if name in typed
    }
    values = overlay(with_recipe(below, flags.get("recipe")), flags)
    return kind(**{name: value for name, value in values.items() if name in fields})


def _argument_options(field: dataclasses.Field[Any]) -> dict[str, Any]:
    default = "" if field.default is None else f" (default: {field.default})"
    options = {
        "default": argparse.SUPPRESS,
        "metavar": "|".join(choices(field)) or value_type(field).__name__.upper(),
        "help": (field.metadata["help"] + default).replace("%", "%%"),
    }
    if value_type(field) is bool:  # the flag alone means true
        options |= {"nargs": "?", "const": "true"}
    return options
