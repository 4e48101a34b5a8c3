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
_CLOSE_ENOUGH = 0.8
# What other trainers call our settings.
_USUAL_NAMES = {
    "learning_rate": "lr",
    "weight_decay": "wd",
    "momentum": "mom",
    "epochs": "num_epochs",
    "opt": "optimizer",
    "output": "output_dir csv",
    **dict.fromkeys(("pretrained", "weights", "model", "checkpoint"), "init_weights weights"),
    **dict.fromkeys(("image_size", "img_size", "input_size"), "image_shape"),
    **dict.fromkeys(("data", "data_dir", "data_path", "train_dir"), "data_train data_val"),
    **dict.fromkeys(("workers", "num_workers"), "dali_threads threads"),
    **dict.fromkeys(("topk", "top_k"), "top"),
}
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
    """A name that is close to it, or that other trainers use it for. Else nothing."""
    by_bare_name = {_bare(name): name for name in known}
    bare = _bare(word)
    close = [name for name in _USUAL_NAMES.get(bare, "").split() if name in by_bare_name]
    close += difflib.get_close_matches(bare, by_bare_name, n=1, cutoff=_CLOSE_ENOUGH)
    return f"; did you mean {by_bare_name[close[0]]}?" if close else ""


def _bare(name: str) -> str:
    return name.lstrip("-").lower().replace("-", "_")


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
