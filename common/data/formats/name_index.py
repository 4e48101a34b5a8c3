"""Matches the names in a label file with listed images. Hashes spare a dict of every name."""

import os
import posixpath
import unicodedata
from collections.abc import Callable, Iterable
from functools import cached_property
from pathlib import Path

import numpy as np

from .image_files import FileStore, is_image_name

UNMATCHED = -1
AMBIGUOUS = -2

Keys = tuple[int, int]  # of a name as it is, and as loosely spelt


class NameIndex:
    def __init__(self, files: FileStore) -> None:
        self.files = files

    def key_maker(self, label_file: Path) -> Callable[[str], Keys]:
        """Names may be relative to the images' folder, relative to the label file, or absolute."""
        absolute = os.path.abspath(self.files.root) + "/"
        relative = os.path.relpath(self.files.root, label_file.parent) + "/"

        def keys(name: str) -> Keys:
            name = posixpath.normpath(name.replace("\\", "/"))
            name = name.removeprefix(absolute).removeprefix(relative)
            return hash(name), hash(_loosely(name))

        return keys

    def recogniser(self, label_file: Path) -> Callable[[str], bool]:
        keys = self.key_maker(label_file)
        return lambda name: bool(self.match(np.array([keys(name)])) != UNMATCHED)

    def match(self, keys: np.ndarray) -> np.ndarray:
        """For each pair of keys, the sample that it names, or UNMATCHED or AMBIGUOUS."""
        exact, loose = keys.T
        samples = self._exact.find(exact)
        if (samples < 0).any():
            samples = np.where(samples < 0, self._loose.find(loose), samples)
        return samples

    @cached_property
    def _exact(self) -> "_Hashes":
        return _Hashes(self.files.names)

    @cached_property
    def _loose(self) -> "_Hashes":
        return _Hashes(map(_loosely, self.files.names))


class _Hashes:
    def __init__(self, names: Iterable[str]) -> None:
        hashes = np.fromiter(map(hash, names), np.int64)
        order = hashes.argsort()
        self._sorted = hashes[order]
        self._samples = np.append(order, UNMATCHED)

    def find(self, wanted: np.ndarray) -> np.ndarray:
        first = np.searchsorted(self._sorted, wanted, "left")
        count = np.searchsorted(self._sorted, wanted, "right") - first
        return np.select([count == 0, count > 1], [UNMATCHED, AMBIGUOUS], self._samples[first])


def _loosely(name: str) -> str:
    """Kaggle leaves out the extension, Windows ignores case, and macOS splits accents off."""
    stem = name.rpartition(".")[0] if is_image_name(name) else name
    return unicodedata.normalize("NFC", stem).lower()
