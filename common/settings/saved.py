"""Settings as a run saves them, in config.toml and in its checkpoints, and their migration.

Saved settings are already resolved, so no recipe is ever applied to them again.
"""

from pathlib import Path
from typing import Any

import tomli_w

from ..errors import InputError
from .fields import NONE, fields_of
from .locations import anchored
from .schema import Settings

VERSION_KEY = "format_version"
FORMAT_VERSION = 1

# Up to 0.3.0 there was no version. Those releases always saved these, and people seldom type one.
_ALWAYS_SAVED = frozenset(
    ("resume", "submission_status", "adam_epsilon", "lr_factor", "lars_form", "checkpoint_minutes")
)


def to_entries(settings: Settings) -> dict[str, Any]:
    """Plain values that give these settings back from any working folder."""
    entries = {}
    for name, field in fields_of(type(settings)).items():
        value = getattr(settings, name)
        if isinstance(value, Path):
            entries[name] = str(anchored(value, Path.cwd()))
        elif value is not None:
            entries[name] = value
        elif field.default is not None:
            entries[name] = NONE
    return entries


def to_saved(settings: Settings) -> dict[str, Any]:
    return {VERSION_KEY: FORMAT_VERSION} | to_entries(settings)


def to_toml(settings: Settings) -> str:
    return tomli_w.dumps(to_saved(settings))


def was_saved(entries: dict[str, Any]) -> bool:
    """By a run, though someone may have edited it since."""
    return VERSION_KEY in entries or 2 * len(_ALWAYS_SAVED & entries.keys()) > len(_ALWAYS_SAVED)


def migrate(saved: dict[str, Any], source: Path | str) -> dict[str, Any]:
    """What any release saved, as the entries that mean the same today."""
    entries = dict(saved)
    version = entries.pop(VERSION_KEY, 0)
    if version not in range(FORMAT_VERSION + 1):
        raise InputError(f"{source} has {VERSION_KEY} {version!r}; upgrade rn50 to read it")

    if version == 0:
        entries.setdefault("loss", "softmax")  # the only one up to 0.2.0
        entries.setdefault("host_shares", False)
        entries.setdefault("store_images", False)
        # True was their default, and meant "where possible". Today it demands the path.
        for name in ("fused", "cuda_graph"):
            if entries.get(name) is True:
                del entries[name]
    return entries
