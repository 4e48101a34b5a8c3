"""Builds a command's settings from a preset or TOML file, with flags on top."""

import argparse
from pathlib import Path
from typing import Any, NoReturn, TypeVar

import tomli_w

from .config import Settings
from .data.locations import anchored
from .errors import InputError
from .options import NONE, choices, convert, fields_of, flag, overlay, suggest, value_type
from .presets import preset_names, read_config

S = TypeVar("S", bound=Settings)


class Parser(argparse.ArgumentParser):
    """Raises where argparse would print, so that one rank reports for all."""

    def __init__(self, command: str, description: str | None) -> None:
        super().__init__(f"rn50 {command}", description=description, allow_abbrev=False)
        self.add_argument(
            "--json", action="store_true", help="print one JSON object, and the rest on stderr"
        )

    def error(self, message: str) -> NoReturn:
        raise InputError(message)

    def parse(self, words: list[str]) -> argparse.Namespace:
        arguments, unknown = self.parse_known_args(words)
        if unknown:
            word = unknown[0].partition("=")[0]
            raise InputError(f"unknown setting {word}{suggest(word, self._option_string_actions)}")
        return arguments

    def add_settings(self, kind: type[Settings], presets: bool = False) -> None:
        if presets:
            names = ", ".join(preset_names())
            self.add_argument("--config", metavar="NAME_OR_FILE", help=f"a TOML file, or: {names}")
        unplaced = fields_of(kind)
        for base in reversed(kind.__mro__):
            own = [unplaced.pop(name) for name in list(unplaced) if name in vars(base)]
            group = self.add_argument_group(base.__doc__) if own else self
            for field in own:
                default = "" if field.default is None else f" (default: {field.default})"
                group.add_argument(
                    flag(field.name),
                    default=argparse.SUPPRESS,
                    metavar="|".join(choices(field)) or value_type(field).__name__.upper(),
                    help=(field.metadata["help"] + default).replace("%", "%%"),
                    nargs="?" if value_type(field) is bool else None,
                    const="true" if value_type(field) is bool else None,
                )


def resolve(kind: type[S], arguments: argparse.Namespace, **defaults: Any) -> S:
    """Layer the fields' defaults, `defaults`, the config file and the flags, in that order."""
    fields, typed = fields_of(kind), vars(arguments)
    if typed.get("config") is not None:
        # A config file describes a training run; other commands take the part that they know.
        written = {n: v for n, v in read_config(typed["config"]).items() if n in fields}
        defaults = overlay(defaults, written)
    flags = {n: convert(fields[n], typed[n], flag(n)) for n in fields if n in typed}
    return kind(**overlay(defaults, flags))


def to_toml(settings: Settings) -> str:
    """A config file that gives these settings back from any working folder."""
    return tomli_w.dumps(to_entries(settings))


def to_entries(settings: Settings) -> dict[str, Any]:
    entries = {}
    for name, field in fields_of(type(settings)).items():
        value = getattr(settings, name)
        if isinstance(value, Path):
            value = str(anchored(value, Path.cwd()))
        if value is not None or field.default is not None:
            entries[name] = NONE if value is None else value
    return entries
