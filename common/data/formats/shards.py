"""Recognises the sharded formats, which `rn50 prepare` and `rn50 verify` read."""

import re
from collections import defaultdict
from collections.abc import Sequence
from enum import StrEnum
from pathlib import Path

from ...errors import InputError
from ..dataset import Dataset
from . import webdataset

_TFRECORD = re.compile(r"\.tfrec(ords?)?(-\d+-of-\d+)?$|[-_]\d+-of-\d+$", re.IGNORECASE)
_NUMBERED = re.compile(r"(.*?)(\d+)-of-(\d+)")


class ShardFormat(StrEnum):
    PARQUET = "Parquet"
    WEBDATASET = "WebDataset"
    TFRECORD = "TFRecord"


def format_by_name(path: Path) -> ShardFormat | None:
    if path.suffix.lower() == ".parquet":
        return ShardFormat.PARQUET
    return ShardFormat.TFRECORD if _TFRECORD.search(path.name) else None


def format_of(path: Path) -> ShardFormat | None:
    if path.suffix.lower() == ".tar" and webdataset.is_webdataset(path):
        return ShardFormat.WEBDATASET
    return format_by_name(path)


def open_shards(
    path: Path, files: Sequence[Path], kind: ShardFormat, column: str | None
) -> Dataset:
    # Their libraries are slow to import.
    if kind is ShardFormat.PARQUET:
        from .parquet import open_parquet

        return open_parquet(path, files, column)
    if kind is ShardFormat.TFRECORD:
        from .tfrecord import open_tfrecord

        return open_tfrecord(path, files)
    return webdataset.open_webdataset(path, files)


def refuse_gaps(folder: Path, files: Sequence[Path]) -> None:
    """A download that stopped early would pass for a smaller set."""
    remedy = "to use the rest, give a pattern like 'train*'"
    counts: dict[tuple[str, int], int] = defaultdict(int)
    for file in files:
        if match := _NUMBERED.match(file.name):
            counts[match[1], int(match[3])] += 1
    for (prefix, expected), count in counts.items():
        if count != expected:
            raise InputError(f"{folder} has {count} of the {expected} shards {prefix}*; {remedy}")
    if counts:
        return

    numbers = (map(int, re.findall(r"\d+", file.stem)) for file in files)
    for place in map(set, zip(*numbers, strict=False)):
        if absent := next((n + 1 for n in sorted(place)[:-1] if n + 1 not in place), None):
            raise InputError(f"{folder} lacks shard {absent}; {remedy}")
