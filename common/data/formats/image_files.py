"""Lists the image files in a folder or in tars, and reads them where they lie."""

import os
import re
from array import array
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from ...errors import InputError
from ...files import is_hidden, reading
from ..class_names import WORDNET_ID
from ..dataset import REPLACED, WHOLE_FILE, BadImage, Extent, Names, refuse_too_many
from . import tars

IMAGE_SUFFIXES = (
    *(".jpeg", ".jpg", ".jpe", ".jfif"),
    *(".png", ".webp", ".bmp", ".gif", ".tif", ".tiff", ".ppm", ".pgm"),
)
NOT_IN_A_TAR = -1


@dataclass(frozen=True)
class FileStore:
    root: str
    names: Names  # relative to the root, if there is one
    archives: tuple[str, ...] = ()  # that hold the images, if they are not files of their own
    spans: np.ndarray | None = None  # images x (archive, offset, length, tar header's checksum)
    ignored: int = 0

    def extents(self, samples: np.ndarray) -> list[Extent]:
        if self.spans is None:
            return [(self.describe(sample), 0, WHOLE_FILE) for sample in samples.tolist()]
        extents = []
        for archive, offset, length, checksum in self.spans[samples].tolist():
            header = 0 if checksum == NOT_IN_A_TAR else tars.HEADER_BYTES
            extents.append((self.archives[archive], offset - header, header + length))
        return extents

    def unwrap(self, sample: int, stored: memoryview) -> memoryview:
        if self.spans is None:
            return stored
        *_, checksum = self.spans[sample].tolist()
        if checksum == NOT_IN_A_TAR:
            return stored
        if not tars.has_checksum(stored, checksum):
            raise BadImage(REPLACED)
        return stored[tars.HEADER_BYTES :]

    def describe(self, sample: int) -> str:
        if self.spans is None:
            return f"{self.root}/{self.names[sample]}" if self.root else self.names[sample]
        archive, *_ = self.spans[sample]
        return f"{self.archives[archive]}/{self.names[sample]}"

    def layout(self) -> bytearray:
        return self.names.buffer

    def source_name(self, sample: int) -> str:
        return self.names[sample]

    def find(self, text: str) -> int | None:
        return self.names.find(text)

    def select(self, samples: np.ndarray) -> "FileStore":
        spans = None if self.spans is None else self.spans[samples]
        return replace(self, names=Names(self.names[i] for i in samples), spans=spans)

    def inside(self, folder: str) -> "FileStore":
        """With names relative to a folder that holds every image."""
        names = Names(name[len(folder) + 1 :] for name in self.names)
        root = f"{self.root}/{folder}" if self.spans is None else self.root
        return replace(self, root=root, names=names)

    @property
    def common_folder(self) -> str:
        ends = [min(self.names), max(self.names)] if self.names else [""]
        return os.path.commonpath([os.path.dirname(name) for name in ends])


class SpanList:
    """Collects a FileStore of images that lie inside archives."""

    def __init__(self, root: Path, archives: Sequence[Path]) -> None:
        self._root = root
        self._archives = tuple(str(archive.absolute()) for archive in archives)
        self._names = Names()
        self._spans = array("q")

    def add(
        self, name: str, archive: int, offset: int, length: int, checksum: int = NOT_IN_A_TAR
    ) -> None:
        if length < 0:
            raise InputError(f"{self._archives[archive]}: {name} is not stored as a plain file")
        self._names.append(name)
        self._spans.extend((archive, offset, length, checksum))
        refuse_too_many(len(self._names), self._root)

    def store(self, ignored: int = 0) -> FileStore:
        spans = np.frombuffer(self._spans, np.int64).reshape(-1, 4)
        return FileStore(str(self._root.absolute()), self._names, self._archives, spans, ignored)


def is_image_name(name: str) -> bool:
    return name.lower().endswith(IMAGE_SUFFIXES)


def has_images(folder: Path) -> bool:
    return any(map(is_image_name, _walk(folder, "", ())))


def list_folder(root: Path) -> FileStore:
    """Every image below it, in sorted order."""
    names = Names()
    ignored = 0
    with reading(root):
        for name in _walk(root, "", ()):
            if is_image_name(name):
                names.append(name)
                refuse_too_many(len(names), root)
            else:
                ignored += 1
    return FileStore(str(root.absolute()), names, ignored=ignored)


def list_tars(root: Path, archives: Sequence[Path]) -> FileStore:
    """One tar, numbered parts of one, or one for each class, which then counts as a folder."""
    stems = [archive.stem for archive in archives]
    are_parts = len({re.sub(r"\d+", "", stem) for stem in stems}) == 1
    are_classes = len(archives) > 1 and (not are_parts or all(map(WORDNET_ID.match, stems)))

    spans = SpanList(root, archives)
    ignored = 0
    for index, archive in enumerate(archives):
        folder = f"{archive.stem}/" if are_classes else ""
        for name, offset, size, checksum in tars.members(archive):
            if is_image_name(name):
                spans.add(folder + name, index, offset, size, checksum)
            else:
                ignored += 1

    # `tar cf train.tar train` wraps everything in a folder that is not a class.
    files = spans.store(ignored)
    wrapper = files.common_folder
    return files.inside(wrapper) if wrapper else files


def _walk(folder: Path, prefix: str, ancestors: tuple[Path, ...]) -> Iterator[str]:
    real = folder.resolve()
    if real in ancestors:
        raise InputError(f"{folder} is a link to a folder that holds it")
    with os.scandir(folder) as entries:
        children = sorted((e.name, e.is_dir()) for e in entries if not is_hidden(e.name))
    for name, is_folder in children:
        if is_folder:
            yield from _walk(folder / name, f"{prefix}{name}/", (*ancestors, real))
        else:
            yield prefix + name
