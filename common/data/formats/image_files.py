"""Lists the image files in a folder or a tar, and reads them where they lie."""

import os
import tarfile
from array import array
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO

import numpy as np

from ...errors import InputError
from ...files import reading
from ..dataset import WHOLE_FILE, Extent, Names, refuse_too_many

IMAGE_SUFFIXES = (
    *(".jpeg", ".jpg", ".jpe", ".jfif"),
    *(".png", ".webp", ".bmp", ".gif", ".tif", ".tiff", ".ppm", ".pgm"),
)
_TAR_END = bytes(tarfile.BLOCKSIZE)


@dataclass(frozen=True)
class FileStore:
    root: str
    names: Names  # relative to the root
    spans: np.ndarray | None = None  # the offset and length of each, if the root is a tar
    ignored: int = 0

    def extents(self, samples: np.ndarray) -> list[Extent]:
        if self.spans is None:
            return [(f"{self.root}/{self.names[i]}", 0, WHOLE_FILE) for i in samples.tolist()]
        return [(self.root, offset, length) for offset, length in self.spans[samples].tolist()]

    def unwrap(self, stored: memoryview) -> memoryview:
        return stored

    def describe(self, sample: int) -> str:
        return f"{self.root}/{self.names[sample]}"

    def layout(self) -> bytearray:
        return self.names.buffer

    def source_name(self, sample: int) -> str:
        return self.names[sample]

    def select(self, samples: np.ndarray) -> "FileStore":
        spans = None if self.spans is None else self.spans[samples]
        return FileStore(self.root, Names(self.names[i] for i in samples), spans, self.ignored)


def is_image_name(name: str) -> bool:
    return name.lower().endswith(IMAGE_SUFFIXES)


def has_images(folder: Path) -> bool:
    return any(is_image_name(name) for (name,) in _walk(folder, "", ()))


def list_images(root: Path) -> FileStore:
    """Every image below a folder in sorted order, or in a tar in its own order."""
    names = Names()
    spans = array("q")
    ignored = 0
    in_folder = root.is_dir()
    with reading(root):
        for name, *span in _walk(root, "", ()) if in_folder else _tar_members(root):
            if not is_image_name(name):
                ignored += 1
                continue
            names.append(name)
            spans.extend(span)
            refuse_too_many(len(names), root)
    if in_folder:
        return FileStore(str(root.absolute()), names, None, ignored)

    # `tar cf train.tar train` wraps everything in a folder that is not a class.
    ends = [min(names), max(names)] if names else [""]
    if wrapper := os.path.commonpath([os.path.dirname(name) for name in ends]):
        names = Names(name[len(wrapper) + 1 :] for name in names)
    return FileStore(str(root.absolute()), names, np.array(spans).reshape(-1, 2), ignored)


def _is_hidden(name: str) -> bool:
    return name.startswith(".") or name == "__MACOSX"


def _walk(folder: Path, prefix: str, ancestors: tuple[Path, ...]) -> Iterator[tuple[str]]:
    real = folder.resolve()
    if real in ancestors:
        raise InputError(f"{folder} is a link to a folder that holds it")
    with os.scandir(folder) as entries:
        children = sorted((e.name, e.is_dir()) for e in entries if not _is_hidden(e.name))
    for name, is_folder in children:
        if is_folder:
            yield from _walk(folder / name, f"{prefix}{name}/", (*ancestors, real))
        else:
            yield (prefix + name,)


def _tar_members(path: Path) -> Iterator[tuple[str, int, int]]:
    """A tar within the tar counts as a folder: ImageNet's training tar holds one for each class."""
    try:
        with path.open("rb", buffering=0) as file:
            for name, offset, size in _members(file, 0, os.fstat(file.fileno()).st_size):
                if not name.lower().endswith(".tar"):
                    yield name, offset, size
                    continue
                folder = name[: -len(".tar")]
                for inner, inner_offset, inner_size in _members(file, offset, offset + size):
                    yield f"{folder}/{inner}", inner_offset, inner_size
    except tarfile.TarError as error:
        raise InputError(f"{path} is not a whole, uncompressed tar: {error}") from None


def _members(file: IO[bytes], start: int, end: int) -> Iterator[tuple[str, int, int]]:
    file.seek(start)
    with tarfile.TarFile(fileobj=file) as tar:
        while member := tar.next():
            tar.members.clear()  # type: ignore[attr-defined]  # it would keep them all
            name = os.path.normpath(member.name).lstrip("/")
            if member.isdir() or any(map(_is_hidden, name.split("/"))):
                continue
            if member.isreg() and not member.issparse():
                yield name, member.offset_data, member.size
            elif is_image_name(name):
                raise tarfile.ReadError(f"{name} is not stored as a plain file")
        # tarfile takes a cut or a corrupt header for the end.
        file.seek(tar.offset)
        if tar.offset >= end or file.read(tarfile.BLOCKSIZE) != _TAR_END:
            raise tarfile.ReadError(f"it is cut off or corrupt at offset {tar.offset}")
