"""WebDataset: tars in which a sample is the files that share a name up to its first dot."""

import itertools
import json
import os
from array import array
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np

from ...errors import InputError
from ...files import reading
from ..class_names import read_names
from ..dataset import Dataset
from . import tars
from .declared_classes import with_declared_names
from .image_files import SpanList, is_image_name

_CLASS_LIST = "classnames.txt"
_MAX_LABEL_BYTES = 1 << 20
_MOST_PROBED_SAMPLES = 4

Sample = dict[str, tars.Member]  # by extension


def is_webdataset(path: Path) -> bool:
    with reading(path), path.open("rb", buffering=0) as file:
        for sample in itertools.islice(_samples(path), _MOST_PROBED_SAMPLES):
            if _images(sample) and ("cls" in sample or _label(sample, file.fileno()) is not None):
                return True
    return False


def open_webdataset(path: Path, shards: Sequence[Path]) -> Dataset:
    spans = SpanList(path, shards)
    labels = array("q")
    for index, shard in enumerate(shards):
        with reading(shard), shard.open("rb", buffering=0) as file:
            for sample in _samples(shard):
                name = next(iter(sample.values())).name
                images = _images(sample)
                if not images and "cls" not in sample:  # notes on the whole shard
                    continue
                if len(images) != 1:
                    raise InputError(f"{shard}: the sample of {name} has {len(images)} images")
                label = _label(sample, file.fileno())
                if label is None:
                    raise InputError(
                        f"{shard}: the sample of {name} has no class number, in a .cls file or as "
                        "the label of a .json file beside it"
                    )
                (image,) = images
                spans.add(image.name, index, image.offset, image.size, image.checksum)
                labels.append(label)

    form = f"{len(shards):,} WebDataset shard(s), labelled by each sample's .cls or .json"
    data = Dataset(path, spans.store(), np.array(labels), form)
    folder = shards[0].absolute().parent
    listing = next(filter(Path.is_file, (folder / _CLASS_LIST, folder.parent / _CLASS_LIST)), None)
    return with_declared_names(data, read_names(listing) if listing else None, listing or path)


def _samples(shard: Path) -> Iterator[Sample]:
    def key(member: tars.Member) -> tuple[str, str]:
        folder, _, name = member.name.rpartition("/")
        return folder, name.partition(".")[0]

    for _, members in itertools.groupby(tars.members(shard), key):
        yield {each.name.rpartition("/")[2].partition(".")[2].lower(): each for each in members}


def _images(sample: Sample) -> list[tars.Member]:
    return [member for member in sample.values() if is_image_name(member.name)]


def _label(sample: Sample, descriptor: int) -> int | None:
    member = sample.get("cls") or sample.get("json")
    if member is None or not 0 < member.size <= _MAX_LABEL_BYTES:
        return None
    with suppress(ValueError, KeyError, TypeError, RecursionError):
        content = os.pread(descriptor, member.size, member.offset)
        label = int(content) if "cls" in sample else json.loads(content)["label"]
        if type(label) is int and abs(label) < 2**31:
            return label
    return None
