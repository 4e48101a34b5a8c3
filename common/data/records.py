"""A data set in one or more .rec files."""

import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ..errors import InputError
from . import recordio
from .classes import read_class_names
from .dataset import BadImage, Dataset, Extent, Names
from .record_index import index_records

CLASS_LIST_SUFFIX = ".classes.txt"
_ID_BYTES = slice(16, 24)


@dataclass(frozen=True)
class RecordStore:
    files: tuple[str, ...]
    firsts: np.ndarray  # each file's first sample
    bounds: np.ndarray  # each file's offsets and size in turn

    def extents(self, samples: np.ndarray) -> list[Extent]:
        shards = np.searchsorted(self.firsts, samples, "right") - 1
        starts = self.bounds[samples + shards]
        lengths = self.bounds[samples + shards + 1] - starts
        files = (self.files[shard] for shard in shards.tolist())
        return list(zip(files, starts.tolist(), lengths.tolist(), strict=True))

    def unwrap(self, stored: bytes) -> memoryview:
        return recordio.unpack(stored)[2]

    def describe(self, sample: int) -> str:
        ((file, offset, _),) = self.extents(np.array([sample]))
        number = sample - self.firsts[self.files.index(file)]
        source = self._listed_names(file, [offset]).get(offset)
        return f"{file} record {number} at offset {offset}" + (f" ({source})" if source else "")

    def source_names(self) -> Names:
        names = Names()
        ends = [*self.firsts[1:], len(self.bounds) - len(self.files)]
        for shard, (file, first) in enumerate(zip(self.files, self.firsts, strict=True)):
            offsets = self.bounds[first + shard : ends[shard] + shard].tolist()
            listed = self._listed_names(file, offsets)
            for number, offset in enumerate(offsets):
                names.append(listed.get(offset) or f"{Path(file).name}#{number}")
        return names

    @staticmethod
    def _listed_names(file: str, offsets: list[int]) -> dict[int, str]:
        """Records keep no names, but the .lst that they were packed from maps their ids to some."""
        names: dict[int, str] = {}
        with suppress(OSError, ValueError), open(file, "rb") as records:
            listing = Path(file).with_suffix(".lst")
            with listing.open(encoding="utf-8-sig", errors="surrogateescape") as lines:
                wanted = {}
                for offset in offsets:
                    records.seek(offset)
                    head = records.read(_ID_BYTES.stop)
                    if head.startswith(recordio.MAGIC_BYTES):
                        wanted[str(int.from_bytes(head[_ID_BYTES], "little"))] = offset
                for line in lines:
                    if (record_id := line.partition("\t")[0]) in wanted:
                        names[wanted[record_id]] = line.rpartition("\t")[2].strip()
        return names


def open_records(path: Path, files: list[Path], idx: Path | None) -> Dataset:
    if idx and len(files) > 1:
        raise InputError(f"{idx} cannot index the {len(files)} shards of {path}; leave it out")
    if len({re.sub(r"\d+", "", file.stem) for file in files}) > 1:
        raise InputError(
            f"{path} mixes {files[0].name} with {files[-1].name}; name one file, or shards "
            "that differ only in a number, as in 'train_*.rec'"
        )
    indexes = [index_records(file, idx or file.with_suffix(".idx")) for file in files]
    counts = [len(index.labels) for index in indexes]
    store = RecordStore(
        tuple(str(file.absolute()) for file in files),
        np.cumsum([0, *counts[:-1]]),
        _joined([index.bounds for index in indexes]),
    )
    lists = {_class_list(file) for file in files}
    if len(lists) > 1:
        raise InputError(f"the shards of {path} have different class lists")
    labels, class_names = _joined([index.labels for index in indexes]), lists.pop()
    if class_names:
        labels[labels >= len(class_names)] = -1
    notes = tuple(index.note for index in indexes if index.note)
    return Dataset(path, store, labels, class_names, notes)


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


def _class_list(file: Path) -> tuple[str, ...] | None:
    listing = file.with_suffix(CLASS_LIST_SUFFIX)
    return read_class_names(listing) if listing.exists() else None


def _joined(arrays: list[np.ndarray]) -> np.ndarray:
    return arrays[0] if len(arrays) == 1 else np.concatenate(arrays)
