"""The one index that every source becomes: arrays, with no Python object for a sample."""

import bisect
import mmap
import os
from array import array
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Protocol

import numpy as np

from ..errors import InputError
from ..files import Progress, reading
from .bulk_read import MAX_RANGES, read_ranges

MAX_SAMPLES = 200_000_000
MAX_IMAGE_BYTES = 128 << 20
WHOLE_FILE = -1
_MOST_FILES_DROPPED = 4096
UNREAD = -2  # the label of a record that nothing has looked at yet

Extent = tuple[str, int, int]  # file, offset, and length or WHOLE_FILE


REPLACED = "the file has changed since it was opened; start again, and leave it alone meanwhile"


class BadImage(Exception):
    """Why one sample is unusable. Whoever knows the sample adds its name."""


class Store(Protocol):
    """Where the samples' bytes lie."""

    def extents(self, samples: np.ndarray) -> list[Extent]: ...

    def unwrap(self, sample: int, stored: memoryview) -> memoryview:
        """The encoded image within an extent's bytes. Refuses bytes that are not this sample's."""

    def describe(self, sample: int) -> str:
        """Enough for a user to find the sample."""

    def layout(self) -> bytes | bytearray:
        """What changes if samples are renamed, reordered or repacked, but not if they are moved."""

    def source_name(self, sample: int) -> str:
        """The name of the file that the sample first was."""

    def find(self, text: str) -> int | None:
        """The first sample whose source name holds this text, if the names are known."""


class SequentialStore(Store):
    """One that can be read only in its own order, which is enough to pack it or to verify it."""

    def stream(self, random: np.random.Generator | None) -> Iterator[tuple[int, memoryview]]:
        """Every sample with its image: in order, or as mixed as is cheap."""
        raise NotImplementedError

    def extents(self, samples: np.ndarray) -> list[Extent]:
        raise TypeError("this store has no random access")

    def unwrap(self, sample: int, stored: memoryview) -> memoryview:
        return stored

    def layout(self) -> bytes:
        raise TypeError("this store cannot be trained on")


@dataclass(frozen=True)
class Dataset:
    path: Path
    store: Store
    labels: np.ndarray  # int32; -1 where a record has no usable label, or UNREAD
    form: str  # how it was read, as in "class folders"
    class_names: tuple[str, ...] | None = None
    notes: tuple[str, ...] = ()
    resized: bool = False
    synthetic: bool = False
    is_cold: bool = False  # whatever is read is first dropped from the page cache
    # For labels that are UNREAD: the number that they must stay below, and why.
    label_limit: tuple[int, str] | None = None

    def __post_init__(self) -> None:
        if not len(self):
            raise InputError(f"{self.path} holds no images")
        refuse_too_many(len(self), self.path)

    def __len__(self) -> int:
        return len(self.labels)

    @property
    def class_count(self) -> int:
        return len(self.class_names) if self.class_names else int(self.labels.max()) + 1

    @property
    def has_unread_labels(self) -> bool:
        return bool(self.labels.min() == UNREAD)

    @property
    def class_sizes(self) -> np.ndarray:
        """Among the labels that are known."""
        return np.bincount(self.labels[self.labels >= 0])

    @property
    def seen_classes(self) -> np.ndarray:
        return np.flatnonzero(self.class_sizes)

    def describe(self) -> list[str]:
        """Lines that tell a user how the data was read."""
        counts = f"{len(self):,} images in {len(self.seen_classes):,} classes"
        if self.has_unread_labels:
            counts = f"{len(self):,} images, with {len(self.seen_classes):,} classes in a sample"
        return [f"Read {self.path} as {self.form}: {counts}", *self.notes]

    def read(self, samples: np.ndarray) -> list[memoryview]:
        """The encoded images."""
        images: list[memoryview] = []
        for start in range(0, len(samples), MAX_RANGES):
            group = samples[start : start + MAX_RANGES]
            try:
                stored = _read_extents(self.store.extents(group), self.is_cold)
                images += map(self.store.unwrap, group.tolist(), stored)
            except (BadImage, OSError) as error:
                if len(group) == 1:
                    raise self.refusal(group[0], getattr(error, "strerror", error)) from None
                del images[start:]
                images += (self.read(one)[0] for one in group[:, None])  # to name the culprit
        return images

    def cold(self, drops_files: bool) -> "Dataset":
        """For timing storage. One rank of each host drops whole files, as the kernel may hold them
        in pieces larger than a record."""
        probes = np.unique(np.linspace(0, len(self) - 1, _MOST_FILES_DROPPED).astype(int))
        extents = self.store.extents(probes) if drops_files else []
        for path in {path for path, _, length in extents if length != WHOLE_FILE}:
            with reading(path), open(path, "rb") as file:
                with suppress(OSError):  # a read-only file system may refuse
                    os.fdatasync(file.fileno())  # pages that were just written cannot be dropped
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        return replace(self, is_cold=True)

    def labels_of(self, samples: np.ndarray) -> np.ndarray:
        """Of samples that have been read."""
        labels = self.labels[samples]
        if self.label_limit and labels.max() >= self.label_limit[0]:
            cause = f"its label {labels.max()} is out of range, as {self.label_limit[1]}"
            raise self.refusal(samples[labels.argmax()], cause)
        return labels

    def refusal(self, sample: int, cause: object) -> InputError:
        return InputError(f"{self.store.describe(int(sample))}: {cause}")


class Names:
    """Many strings in one buffer."""

    def __init__(self, names: Iterable[str] = ()) -> None:
        self.buffer = bytearray()
        self._ends = array("q", [0])
        for name in names:
            self.append(name)

    def append(self, name: str) -> None:
        self.buffer += os.fsencode(name)
        self._ends.append(len(self.buffer))

    def find(self, text: str) -> int | None:
        place = self.buffer.find(os.fsencode(text))
        return None if place < 0 else bisect.bisect_right(self._ends, place) - 1

    def __len__(self) -> int:
        return len(self._ends) - 1

    def __getitem__(self, index: int) -> str:
        return os.fsdecode(bytes(self.buffer[self._ends[index] : self._ends[index + 1]]))

    def __iter__(self) -> Iterator[str]:
        return map(self.__getitem__, range(len(self)))


def refuse_too_many(count: int, path: Path) -> None:
    """Whatever lists or scans a set calls this as it goes."""
    Progress.note()
    if count > MAX_SAMPLES:
        raise InputError(f"{path} holds more than the limit of {MAX_SAMPLES:,} images")


def _read_extents(extents: list[Extent], is_cold: bool) -> list[memoryview]:
    with ExitStack() as stack:
        descriptors: dict[str, int] = {}
        ranges = []
        for path, offset, length in extents:
            if path not in descriptors:
                descriptors[path] = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
                stack.callback(os.close, descriptors[path])
            descriptor = descriptors[path]
            if length == WHOLE_FILE:
                length = os.fstat(descriptor).st_size
            if length > MAX_IMAGE_BYTES:
                raise BadImage(f"its {length:,} bytes exceed the limit of {MAX_IMAGE_BYTES:,}")
            ranges.append((descriptor, offset, length))
            if is_cold:  # the kernel drops only pages that lie wholly inside
                first = offset - offset % mmap.PAGESIZE
                size = offset + length - first + mmap.PAGESIZE
                os.posix_fadvise(descriptor, first, size, os.POSIX_FADV_DONTNEED)
        return read_ranges(ranges)
