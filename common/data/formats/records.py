"""A data set in one or more .rec files."""

import bisect
import os
import re
from array import array
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from ...errors import InputError
from ...model.resnet import MAX_CLASSES
from ..class_names import note_lookalikes, read_names, told_apart
from ..dataset import REPLACED, UNREAD, BadImage, Dataset, Extent, Names
from . import recordio
from .columns import is_label_title
from .record_index import LABELS_SUFFIX, index_records, read_labels

CLASS_LIST_SUFFIX = ".classes.txt"
SOURCES_SUFFIX = ".sources.lst"


@dataclass(frozen=True)
class RecordStore:
    files: tuple[str, ...]
    firsts: np.ndarray  # each file's first sample
    bounds: np.ndarray  # each file's offsets and size in turn
    labels: np.ndarray  # as the records had them when they were indexed, or first read
    versions: tuple[tuple[int, ...], ...]  # of each file, when it was opened
    _listings: dict[str, "_Listing"] = field(default_factory=dict)

    def extents(self, samples: np.ndarray) -> list[Extent]:
        shards = np.searchsorted(self.firsts, samples, "right") - 1
        starts = self.bounds[samples + shards]
        lengths = self.bounds[samples + shards + 1] - starts
        files = (self.files[shard] for shard in shards.tolist())
        return list(zip(files, starts.tolist(), lengths.tolist(), strict=True))

    def unwrap(self, sample: int, stored: memoryview) -> memoryview:
        indexed = self.labels[sample]
        try:
            label, image = recordio.unpack(stored, alone=indexed != -1)
        except BadImage:
            if self._has_changed(sample):
                raise BadImage(REPLACED) from None
            raise

        if indexed == UNREAD:
            if not (label.is_integer() and 0 <= label < MAX_CLASSES):
                raise BadImage(f"its label {label:g} is not a class number")
            self.labels[sample] = label
        elif indexed >= 0 and label != indexed:
            stale = f"its label is not the one in the {LABELS_SUFFIX} file beside it; delete that"
            raise BadImage(REPLACED if self._has_changed(sample) else stale)
        return image

    def read_labels(self, samples: np.ndarray) -> np.ndarray:
        """Without their images."""
        labels = np.empty(len(samples), np.int32)
        shards = np.searchsorted(self.firsts, samples, "right") - 1
        for shard in np.unique(shards).tolist():
            places = samples[shards == shard] + shard
            labels[shards == shard] = read_labels(
                self.files[shard], self.bounds[places], self.bounds[places + 1]
            )
        return labels

    def _has_changed(self, sample: int) -> bool:
        shard = bisect.bisect_right(self.firsts, sample) - 1
        return _version(self.files[shard]) != self.versions[shard]

    def describe(self, sample: int) -> str:
        file, number, offset, source = self._locate(sample)
        return f"{file} record {number} at offset {offset}" + (f" ({source})" if source else "")

    def layout(self) -> bytes:
        return self.bounds.tobytes()

    def source_name(self, sample: int) -> str:
        file, number, _, source = self._locate(sample)
        return source or f"{os.path.basename(file)} record {number}"

    def find(self, text: str) -> int | None:
        """A listing's rows are in the order of the records, unless someone has sorted it since."""
        for first, file in zip(self.firsts.tolist(), self.files, strict=True):
            row = self._listing(file).names.find(text)
            if row is not None and first + row < len(self.labels):
                return first + row if text in self.source_name(first + row) else None
        return None

    def _listing(self, file: str) -> "_Listing":
        if file not in self._listings:
            self._listings[file] = _Listing(Path(file))
        return self._listings[file]

    def _locate(self, sample: int) -> tuple[str, int, int, str | None]:
        shard = bisect.bisect_right(self.firsts, sample) - 1
        file = self.files[shard]
        offset = int(self.bounds[sample + shard])
        return file, sample - self.firsts[shard], offset, self._listing(file).name_at(offset)


class _Listing:
    """Records keep no names, but the .lst beside them maps their ids to the files packed."""

    def __init__(self, file: Path) -> None:
        self._file = file
        self.names = Names()
        ids = array("Q")

        ours = file.with_suffix(SOURCES_SUFFIX)
        listing = ours if ours.exists() else file.with_suffix(".lst")
        with (
            suppress(OSError, ValueError, OverflowError),
            listing.open(encoding="utf-8-sig", errors="surrogateescape") as lines,
        ):
            for line in filter(None, map(str.strip, lines)):
                ids.append(int(line.partition("\t")[0]))
                self.names.append(line.rpartition("\t")[2])
        self._rows = np.argsort(ids)
        self._ids = np.sort(ids)

    def name_at(self, offset: int) -> str | None:
        if not self.names:
            return None
        with suppress(OSError, BadImage), self._file.open("rb", buffering=0) as records:
            record_id, _ = recordio.identify(
                os.pread(records.fileno(), recordio.HEAD_BYTES, offset)
            )
            place = self._ids.searchsorted(np.uint64(record_id))
            if place < len(self._ids) and self._ids[place] == record_id:
                return self.names[self._rows[place]]
        return None


def open_records(path: Path, files: list[Path], idx: Path | None, lazily: bool = False) -> Dataset:
    if idx and len(files) > 1:
        raise InputError(f"{idx} cannot index the {len(files)} shards of {path}; leave it out")
    if len({re.sub(r"\d+", "", file.stem) for file in files}) > 1:
        raise InputError(
            f"{path} mixes {files[0].name} with {files[-1].name}; name one file, or shards "
            "that differ only in a number, as in 'train_*.rec'"
        )

    indexes = [index_records(file, idx or file.with_suffix(".idx"), lazily) for file in files]
    counts = [len(index.labels) for index in indexes]
    store = RecordStore(
        tuple(str(file.absolute()) for file in files),
        np.cumsum([0, *counts[:-1]]),
        _joined([index.bounds for index in indexes]),
        _joined([index.labels for index in indexes]),
        tuple(map(_version, files)),
    )

    lists = {_class_list(file) for file in files}
    if len(lists) > 1:
        raise InputError(f"the shards of {path} have different class lists")
    class_names = lists.pop()
    labels = store.labels
    notes = tuple(index.note for index in indexes if index.note)
    form = "RecordIO" if len(files) == 1 else f"{len(files):,} RecordIO shards"

    if class_names:
        listing = files[0].with_suffix(CLASS_LIST_SUFFIX)
        if (
            is_label_title(class_names[0])
            and labels.max() == len(class_names) - 2
            and UNREAD not in labels
        ):
            raise InputError(
                f"{listing} starts with {class_names[0]}, which may be a header or class 0, and "
                "its last class has no image; remove a header"
            )
        if labels.max() >= len(class_names):
            labels = np.where(labels < len(class_names), labels, -1)
        notes += note_lookalikes(class_names, listing)
        form += f", with the class names of {listing.name}"

    marks = set(map(_mark, files))
    is_synthetic = recordio.SYNTHETIC in marks
    if is_synthetic:
        form += " of made-up images"
    return Dataset(
        path, store, labels, form, class_names, notes, recordio.RESIZED in marks, is_synthetic
    )


def label_fault(data: Dataset, sample: int) -> InputError:
    """Why the index holds no label for this record."""
    ((file, offset, length),) = data.store.extents(np.array([sample]))
    try:
        data.read(np.array([sample]))
        with open(file, "rb") as records:
            records.seek(offset)
            label = recordio.unpack(records.read(length))[0]
    except InputError as error:
        return error
    except (BadImage, OSError) as error:
        return data.refusal(sample, error)
    known = f"one of the {len(data.class_names)} listed classes" if data.class_names else None
    return data.refusal(sample, f"its label {label:g} is not {known or 'a class number'}")


def _version(file: Path | str) -> tuple[int, ...]:
    status = os.stat(file)
    return status.st_ino, status.st_size, status.st_mtime_ns


def _mark(file: Path) -> int:
    with suppress(BadImage), file.open("rb") as records:
        return recordio.identify(records.read(recordio.HEAD_BYTES))[1]
    return 0


def _class_list(file: Path) -> tuple[str, ...] | None:
    listing = file.with_suffix(CLASS_LIST_SUFFIX)
    return told_apart(read_names(listing)) if listing.exists() else None


def _joined(arrays: list[np.ndarray]) -> np.ndarray:
    return arrays[0] if len(arrays) == 1 else np.concatenate(arrays)
