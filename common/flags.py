"""Builds a command's settings from a preset or TOML file, with flags on top."""

import argparse
import dataclasses
import difflib
import os
import tomllib
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NoReturn, TypeVar

import tomli_w

from .config import ALTERNATIVES, Settings, TrainSettings
from .data.locations import anchored
from .errors import InputError
from .files import read_text
from .options import NONE, choices, convert, flag, value_type

S = TypeVar("S", bound=Settings)

_PACKAGE = Path(__file__).parent
# The wheel carries the presets inside the package; a checkout keeps them beside it.
PRESETS = (_PACKAGE if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent) / "configs"
MAX_CONFIG_BYTES = 1 << 20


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
        for base in reversed(kind.__mro__):
            own = [f for f in _fields(kind).values() if f.name in vars(base)]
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
    fields, typed = _fields(kind), vars(arguments)
    layers = []
    if typed.get("config") is not None:
        # A config file describes a training run; other commands take the part that they know.
        layers.append({n: v for n, v in _read_config(typed["config"]).items() if n in fields})
    layers.append({n: convert(fields[n], typed[n], flag(n)) for n in fields if n in typed})
    values = defaults
    for layer in layers:
        for pair in ALTERNATIVES:
            if any(layer.get(name) is not None for name in pair):
                values |= dict.fromkeys(pair)
        values |= layer
    return kind(**values)


def to_toml(settings: Settings) -> str:
    """A config file that gives these settings back from any working folder."""
    return tomli_w.dumps(to_entries(settings))


def to_entries(settings: Settings) -> dict[str, Any]:
    entries = {}
    for name, field in _fields(type(settings)).items():
        value = getattr(settings, name)
        if isinstance(value, Path):
            value = str(anchored(value, Path.cwd()))
        if value is not None or field.default is not None:
            entries[name] = NONE if value is None else value
    return entries


def preset_names() -> list[str]:
    return sorted(path.stem for path in PRESETS.glob("*.toml"))


def suggest(word: str, known: Iterable[str]) -> str:
    close = difflib.get_close_matches(word, list(known), n=1)
    return f"; did you mean {close[0]}?" if close else ""


def _fields(kind: Any) -> dict[str, dataclasses.Field[Any]]:
    return {field.name: field for field in dataclasses.fields(kind)}


def _read_config(name: str) -> dict[str, Any]:
    fields = _fields(TrainSettings)
    path = PRESETS / f"{name}.toml" if name in preset_names() else Path(os.path.expanduser(name))
    if not path.exists():
        raise InputError(f"{name} is neither a file nor a preset ({', '.join(preset_names())})")
    try:
        entries = tomllib.loads(read_text(path, MAX_CONFIG_BYTES))
    except tomllib.TOMLDecodeError as error:
        raise InputError(f"{path} is not valid TOML: {error}") from None
    values: dict[str, Any] = {}
    for key, raw in entries.items():
        setting = key.lower().replace("-", "_")
        if isinstance(raw, dict):
            raise InputError(f"{path}: settings go at the top level, not under [{key}]")
        if setting not in fields:
            raise InputError(f"{path}: unknown setting {key}{suggest(setting, fields)}")
        if setting in values:
            raise InputError(f"{path}: {setting} is given twice")
        value = convert(fields[setting], raw, f"{path}: {key}")
        values[setting] = anchored(value, path.parent) if isinstance(value, Path) else value
    return values
