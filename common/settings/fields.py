"""Declares settings as dataclass fields, and turns what users typed into checked values."""

import dataclasses
import difflib
import math
import operator
import os
import types
import typing
from collections.abc import Iterable
from pathlib import Path
from typing import Any, Literal

from ..errors import InputError

NONE = "none"
_BOOLEANS = {"true": True, "1": True, "yes": True, "false": False, "0": False, "no": False}
_EXPECTED = {int: "a whole number", float: "a number", bool: "true or false", str: "text"}
_LIMITS = {
    "least": (operator.ge, "at least"),
    "most": (operator.le, "at most"),
    "above": (operator.gt, "above"),
    "below": (operator.lt, "below"),
}


def option(default: Any, text: str, aliases: dict[str, str] | None = None, **limits: float) -> Any:
    """A setting with its help text. Limits are `least`, `most`, `above` and `below`."""
    metadata = {"help": text, "aliases": aliases or {}, "limits": limits}
    return dataclasses.field(default=default, metadata=metadata)


def fields_of(kind: Any) -> dict[str, dataclasses.Field[Any]]:
    return {field.name: field for field in dataclasses.fields(kind)}


def suggest(word: str, known: Iterable[str]) -> str:
    close = difflib.get_close_matches(word, list(known), n=1)
    return f"; did you mean {close[0]}?" if close else ""


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def value_type(field: dataclasses.Field[Any]) -> Any:
    """The field's type, less `| None`."""
    return typing.get_args(field.type)[0] if _is_optional(field) else field.type


def choices(field: dataclasses.Field[Any]) -> tuple[str, ...]:
    kind = value_type(field)
    return typing.get_args(kind) if typing.get_origin(kind) is Literal else ()


def convert(field: dataclasses.Field[Any], raw: object, where: str) -> Any:
    """The value of a flag's text or a TOML entry. `where` names it in an error."""
    text = ",".join(map(str, raw)) if isinstance(raw, list) else str(raw)
    word = text.strip().lower()
    kind = value_type(field)

    if word == NONE and _is_optional(field):
        return None
    if allowed := choices(field):
        word = field.metadata["aliases"].get(word, word)
        if word not in allowed:
            raise InputError(f"{where} must be one of {', '.join(allowed)}, not {text!r}")
        return word
    if not word:
        raise InputError(f"{where} is empty")
    if kind is Path:
        return Path(os.path.expanduser(text))

    try:
        value = _BOOLEANS[word] if kind is bool else kind(text)
    except (KeyError, ValueError):
        raise InputError(f"{where} must be {_EXPECTED[kind]}, not {text!r}") from None
    if kind in (int, float):
        _check_limits(value, field.metadata["limits"], where)
    return value


def _is_optional(field: dataclasses.Field[Any]) -> bool:
    return types.NoneType in typing.get_args(field.type)


def _check_limits(value: float, limits: dict[str, float], where: str) -> None:
    if isinstance(value, float) and not math.isfinite(value):
        raise InputError(f"{where} must be a finite number, not {value}")
    for name, limit in limits.items():
        holds, wording = _LIMITS[name]
        if not holds(value, limit):
            raise InputError(f"{where} must be {wording} {limit}, not {value}")
