"""Config files, the presets that ship with rn50, and which of those suits a number of GPUs."""

import math
import os
import tomllib
from pathlib import Path
from typing import Any

from .config import TrainSettings
from .data.locations import anchored
from .errors import InputError
from .files import read_text
from .options import convert, fields_of, overlay, suggest

_PACKAGE = Path(__file__).parent
# The wheel carries the presets inside the package; a checkout keeps them beside it.
PRESETS = (_PACKAGE if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent) / "configs"
BY_GPU_COUNT = "imagenet"
MAX_CONFIG_BYTES = 1 << 20
_MAX_BASES = 8
# A recipe for far more GPUs takes up to twice the epochs; one for far fewer starves each GPU.
_MOST_TIMES_FEWER, _MOST_TIMES_MORE = 16, 4
_BASE, _PROVEN_GPUS = "base", "proven_gpus"


def preset_names() -> list[str]:
    return sorted(path.stem for path in PRESETS.glob("*.toml"))


def read_config(name: str, folder: Path = Path(), depth: int = 0) -> dict[str, Any]:
    """The settings of a preset or a file, on top of those of its `base`."""
    path = _find(name, folder)
    if depth > _MAX_BASES:
        raise InputError(f"{path}: its bases form a loop, or are more than {_MAX_BASES} deep")
    entries, fields = _entries(path), fields_of(TrainSettings)
    base = read_config(str(entries.pop(_BASE)), path.parent, depth + 1) if _BASE in entries else {}
    entries.pop(_PROVEN_GPUS, None)
    values = {}
    for key, raw in entries.items():
        if key not in fields:
            raise InputError(f"{path}: unknown setting {key}{suggest(key, fields)}")
        value = convert(fields[key], raw, f"{path}: {key}")
        values[key] = anchored(value, path.parent) if isinstance(value, Path) else value
    return overlay(base, values)


def nearest_recipe(gpus: int) -> str:
    """The preset that was proven on the nearest number of GPUs, and whose batch divides."""
    recipes = {
        name: (proven, read_config(name))
        for name in preset_names()
        if (proven := _entries(PRESETS / f"{name}.toml").get(_PROVEN_GPUS))
    }

    def suitable(count: int) -> list[str]:
        return [
            name
            for name, (proven, values) in recipes.items()
            if proven <= count * _MOST_TIMES_FEWER
            and count <= proven * _MOST_TIMES_MORE
            and values["global_batch_size"] % count == 0
            and count % values.get("bn_group", 1) == 0
        ]

    def distance(name: str) -> tuple[float, int, bool]:
        proven, values = recipes[name]
        # Among equals: the fewest epochs, then NVIDIA's newest submission.
        return round(abs(math.log(proven / gpus)), 6), values["num_epochs"], "h100" not in name

    if names := suitable(gpus):
        return min(names, key=distance)
    largest = max(values["global_batch_size"] for _, values in recipes.values())
    fewer = next(count for count in range(min(gpus, largest), 0, -1) if suitable(count))
    raise InputError(
        f"no proven recipe has a global batch that divides among {gpus} GPUs; use {fewer} of them"
    )


def _find(name: str, folder: Path) -> Path:
    path = PRESETS / f"{name}.toml" if name in preset_names() else folder / os.path.expanduser(name)
    if not path.exists():
        raise InputError(f"{name} is neither a file nor a preset ({', '.join(preset_names())})")
    return path


def _entries(path: Path) -> dict[str, Any]:
    try:
        written = tomllib.loads(read_text(path, MAX_CONFIG_BYTES))
    except tomllib.TOMLDecodeError as error:
        raise InputError(f"{path} is not valid TOML: {error}") from None
    entries: dict[str, Any] = {}
    for key, raw in written.items():
        setting = key.lower().replace("-", "_")
        if isinstance(raw, dict):
            raise InputError(f"{path}: settings go at the top level, not under [{key}]")
        if setting in entries:
            raise InputError(f"{path}: {setting} is given twice")
        entries[setting] = raw
    return entries
