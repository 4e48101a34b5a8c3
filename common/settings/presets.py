"""The layers under the flags: config files, the presets that ship with rn50, and `--recipe`."""

import os
import tomllib
from pathlib import Path
from typing import Any

from ..errors import InputError
from ..files import read_text
from . import saved
from .fields import convert, fields_of, suggest
from .locations import anchored
from .schema import TrainSettings

Layer = dict[str, Any]

_PACKAGE = Path(__file__).parent.parent
# The wheel carries the presets inside the package; a checkout keeps them beside it.
PRESETS = (_PACKAGE if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent) / "configs"
BY_GPU_COUNT = "imagenet"
MAX_CONFIG_BYTES = 1 << 20
_MAX_BASES = 8
_BASE_KEY = "base"
_PROVEN_GPUS_KEY = "proven_gpus"
# A layer that gives one of a pair drops the other from the layers below.
_ALTERNATIVES = (("batch_size", "global_batch_size"), ("data_val", "val_split"))

# docs/fast.md has the measurements behind each entry.
FAST_RECIPE: Layer = {
    "optimizer": "muon",
    "lr": 6.0,
    "lars_eta": 0.01,
    "mom": 0.9,
    "wd": 2e-4,
    "warmup_epochs": 0.25,
    "lr_step_epochs": "linear",
    "loss": "sigmoid",
    "zero_gamma": True,
    "shallow_share": 0.8,
    "first_size": 0.5,
    "min_random_area": 0.5,
}

# A rate that suits one optimizer wrecks another.
OPTIMIZER_DEFAULTS: dict[str, Layer] = {
    "lars": {"lr": 2.0, "lars_eta": 0.001},
    "sgd": {"lr": 0.05},
    "sgdw": {"lr": 0.05},
    "adamw": {"lr": 1e-3},
    "muon": {"lr": 6.0, "lars_eta": 0.01},
}
_SHORT_RUN_WARMUP_FRACTION = 0.25


def overlay(below: Layer, above: Layer) -> Layer:
    """What the upper layer makes unfit in the lower ones is replaced too."""
    optimizer = above.get("optimizer")
    if optimizer and optimizer != below.get("optimizer", TrainSettings.optimizer):
        below = below | OPTIMIZER_DEFAULTS[optimizer]

    epochs = above.get("num_epochs")
    if epochs and below.get("warmup_epochs", TrainSettings.warmup_epochs) > epochs:
        below = below | {"warmup_epochs": _SHORT_RUN_WARMUP_FRACTION * epochs}

    for pair in _ALTERNATIVES:
        if any(above.get(name) is not None for name in pair):
            below = below | dict.fromkeys(pair)
    return below | above


def with_recipe(below: Layer, recipe: str | None) -> Layer:
    """The lower layers, as they are under a layer that names this recipe."""
    if recipe is None or recipe == below.get("recipe", "closed"):
        return below
    if recipe == "closed":
        return {name: value for name, value in below.items() if name not in FAST_RECIPE}

    # The recipe makes crops milder, so those that are milder still stay.
    area = max(below.get("min_random_area", 0), FAST_RECIPE["min_random_area"])
    return below | FAST_RECIPE | {"min_random_area": area}


def preset_names() -> list[str]:
    return sorted(path.stem for path in PRESETS.glob("*.toml"))


def read_config(name: str, folder: Path = Path(), depth: int = 0) -> Layer:
    """The settings of a preset or a file, on top of its recipe's and those of its `base`."""
    path = _find(name, folder)
    if depth > _MAX_BASES:
        raise InputError(f"{path}: its bases form a loop, or are more than {_MAX_BASES} deep")
    entries = _entries(path)
    entries.pop(_PROVEN_GPUS_KEY, None)

    base: Layer = {}
    if _BASE_KEY in entries:
        base = read_config(str(entries.pop(_BASE_KEY)), path.parent, depth + 1)

    if saved.was_saved(entries):
        return overlay(base, _converted(saved.migrate(entries, path), path))
    values = _converted(entries, path)
    return overlay(with_recipe(base, values.get("recipe")), values)


def read_toml(path: Path) -> Layer:
    try:
        return tomllib.loads(read_text(path, MAX_CONFIG_BYTES))
    except tomllib.TOMLDecodeError as error:
        raise InputError(f"{path} is not valid TOML: {error}") from None


def proven_gpus(name: str) -> int | None:
    """On how many GPUs that preset has converged, if that is known."""
    return _entries(PRESETS / f"{name}.toml").get(_PROVEN_GPUS_KEY)


def _find(name: str, folder: Path) -> Path:
    path = PRESETS / f"{name}.toml" if name in preset_names() else folder / os.path.expanduser(name)
    if not path.exists():
        raise InputError(f"{name} is neither a file nor a preset ({', '.join(preset_names())})")
    return path


def _entries(path: Path) -> Layer:
    entries: Layer = {}
    for key, raw in read_toml(path).items():
        setting = key.lower().replace("-", "_")
        if isinstance(raw, dict):
            raise InputError(f"{path}: settings go at the top level, not under [{key}]")
        if setting in entries:
            raise InputError(f"{path}: {setting} is given twice")
        entries[setting] = raw
    return entries


def _converted(entries: Layer, path: Path) -> Layer:
    fields = fields_of(TrainSettings)
    values = {}
    for key, raw in entries.items():
        if key not in fields:
            raise InputError(f"{path}: unknown setting {key}{suggest(key, fields)}")
        value = convert(fields[key], raw, f"{path}: {key}")
        values[key] = anchored(value, path.parent) if isinstance(value, Path) else value
    return values
