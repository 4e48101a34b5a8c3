"""Notices a validation set that is made of training images."""

import os

import numpy as np

from .bulk_read import MAX_RANGES
from .dataset import WHOLE_FILE, Dataset

_PROBES = 6
_MOST_COMPARED = 20_000  # for each probe, as a folder takes a system call for each
_MOST_WRAPPING_BYTES = 1024  # around an image, in a record or a tar


def overlap_note(val: Dataset, train: Dataset) -> str | None:
    """Looks for a few validation images among the training images of their class."""
    probes = np.unique(np.linspace(0, len(val) - 1, _PROBES).astype(int))
    found = sum(
        _holds(train, int(val.labels[probe]), image)
        for probe, image in zip(probes, val.read(probes), strict=True)
    )
    if train.has_unread_labels and val.store.layout() == train.store.layout():
        found = len(probes)
    if 2 * found <= len(probes):
        return None
    return (
        f"Warning: the validation set {val.path} is made of training images ({found} of "
        f"{len(probes)} that were tried are in {train.path}), so its top-1 is no test of the model"
    )


def _holds(data: Dataset, label: int, image: memoryview) -> bool:
    samples = np.flatnonzero(data.labels == label)[:_MOST_COMPARED]
    lengths = [
        _file_length(path) if length == WHOLE_FILE else length
        for path, _, length in data.store.extents(samples)
    ]
    wrapping = np.array(lengths, np.int64) - len(image)
    alike = samples[(wrapping >= 0) & (wrapping < _MOST_WRAPPING_BYTES)]
    groups = np.array_split(alike, len(alike) // MAX_RANGES + 1)
    wanted = bytes(image)
    return any(wanted in map(bytes, data.read(group)) for group in groups)


def _file_length(path: str) -> int:
    """An image that cannot be read is reported when training reaches it."""
    return os.path.getsize(path) if os.path.isfile(path) else 0
