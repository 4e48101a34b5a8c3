"""Finds the records of a .rec file and their labels.

The index is `bounds`, n + 1 offsets for n records: record i is the bytes from bounds[i] to
bounds[i + 1]. A .idx file is only a hint, as a stale one would pair images with wrong labels. It is
accepted if its offsets tile the file exactly, that is, if at each one there is a frame with

    8 + length rounded up to 4 = bounds[i + 1] - bounds[i]

Training opens a large file lazily: it tries that at a few offsets, and checks the other records as
it reads them. Its labels come from the file that `rn50 prepare` wrote, or stay UNREAD until then.

Failing that, the offsets come from the cache of an earlier scan, or from a new scan for the magic
number, which the format keeps out of payloads (see recordio.py).
"""

import hashlib
import io
import mmap
import os
import warnings
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ...errors import InputError, RunError
from ...files import Progress, cache_folder, reading, write_whole
from ...model.resnet import MAX_CLASSES
from ..dataset import MAX_IMAGE_BYTES, UNREAD, BadImage, refuse_too_many
from . import recordio

LABELS_SUFFIX = ".labels.npy"
LEAST_LAZY_RECORDS = 20_000  # fewer are all checked in under half a second
_PROBES = 128
_RECORDS_A_TASK = 1024
_READERS = 16  # cold storage serves many scattered reads at once
_SCAN_BYTES = 8 << 20
# In words from a record's start: magic, length, label count, scalar label, first array label.
_FIELDS = np.array([0, 1, 2, 3, 8])


@dataclass(frozen=True)
class RecordIndex:
    bounds: np.ndarray  # each record's offset, then the file's size
    labels: np.ndarray  # -1 where a record is damaged or its label is not a class number
    note: str | None = None


def index_records(path: Path, idx: Path, lazily: bool = False) -> RecordIndex:
    with reading(path), path.open("rb", buffering=0) as file:
        if file.read(4) != recordio.MAGIC_BYTES:
            raise InputError(f"{path} is not a RecordIO file")
        status = os.fstat(file.fileno())
        cache = _cache_file(path, status)

        for hint in (idx, cache):
            bounds = _bounds(_read_offsets(hint), status.st_size)
            if bounds is not None:
                if lazily and len(bounds) > LEAST_LAZY_RECORDS and (index := _probed(path, bounds)):
                    return index
                labels, exact = _inspect(file.fileno(), bounds)
                if exact.all():
                    return RecordIndex(bounds, labels)

        bounds = np.append(_scan(file, path), status.st_size)
        labels, exact = _inspect(file.fileno(), bounds)
        if not exact.all():
            bounds = np.union1d(bounds, _damaged_starts(file.fileno(), bounds, exact))
            return RecordIndex(bounds, _inspect(file.fileno(), bounds)[0])

    _refuse_lost_tail(path, idx, bounds)
    _remember(cache, bounds[:-1])
    fault = f"does not match the {len(labels):,} records" if idx.exists() else "is missing"
    return RecordIndex(bounds, labels, f"{idx} {fault}, so the index of {path.name} was rebuilt")


def read_labels(path: Path | str, starts: np.ndarray, ends: np.ndarray) -> np.ndarray:
    """Of the records with these bounds, and -1 for one that is unsound or does not fill them."""
    head_bytes = 4 * (int(_FIELDS[-1]) + 1)
    with reading(path), open(path, "rb", buffering=0) as file:
        descriptor = file.fileno()
        os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_RANDOM)
        offsets = starts.tolist()
        for offset in offsets:  # all announced first, so that the disk works in parallel
            os.posix_fadvise(descriptor, offset, head_bytes, os.POSIX_FADV_WILLNEED)
        heads = b"".join(os.pread(descriptor, head_bytes, o).ljust(head_bytes) for o in offsets)
        fields = np.frombuffer(heads, "<u4").reshape(-1, head_bytes // 4)[:, _FIELDS]
        labels, exact = _judge(descriptor, starts, ends - starts, fields)
    return np.where(exact, labels, -1)


def _probed(path: Path, bounds: np.ndarray) -> RecordIndex | None:
    """None if a probe finds anything amiss."""
    count = len(bounds) - 1
    probes = np.linspace(0, count - 1, _PROBES).astype(int)
    found = read_labels(path, bounds[probes], bounds[probes + 1])
    if found.min() < 0:
        return None

    with suppress(OSError, ValueError, EOFError):
        stored = np.load(path.with_suffix(LABELS_SUFFIX), allow_pickle=False)
        fits = stored.shape == (count,) and stored.dtype == np.int32
        if fits and (stored[probes] == found).all() and stored.min() >= 0:
            return RecordIndex(bounds, stored)

    labels = np.full(count, UNREAD, np.int32)
    labels[probes] = found
    return RecordIndex(bounds, labels)


def _read_offsets(idx: Path) -> np.ndarray:
    """Sorted. An index that cannot be read has none."""
    try:
        with warnings.catch_warnings(action="ignore"):  # NumPy warns of an empty file
            offsets = np.loadtxt(idx, np.int64, usecols=-1, ndmin=1, encoding="utf-8-sig")
    except (OSError, ValueError, OverflowError):
        return np.zeros(0, np.int64)
    refuse_too_many(len(offsets), idx)
    offsets.sort()
    return offsets


def _bounds(offsets: np.ndarray, size: int) -> np.ndarray | None:
    bounds = np.append(offsets, size)
    in_order = bounds[0] == 0 and (bounds[1:] > bounds[:-1]).all()
    return bounds if in_order and not np.bitwise_or.reduce(offsets) % 4 else None


def _refuse_lost_tail(path: Path, idx: Path, bounds: np.ndarray) -> None:
    """An index that is right as far as the file goes, and then goes on, is not stale."""
    listed = _read_offsets(idx)
    count = len(bounds) - 1
    if (
        len(listed) > count
        and (listed[:count] == bounds[:-1]).all()
        and listed[count] - bounds[-1] in range(4)
    ):
        raise InputError(
            f"{path} is cut off after {count:,} of the {len(listed):,} records in {idx.name}; "
            "if it is meant to be shorter, remove that index"
        )


def _inspect(descriptor: int, bounds: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each record's label, and whether the record fills its bounds exactly."""
    count = len(bounds) - 1
    labels = np.empty(count, np.int32)
    exact = np.empty(count, bool)

    def inspect_stripe(reader: int) -> None:
        for first in range(reader * _RECORDS_A_TASK, count, _READERS * _RECORDS_A_TASK):
            last = first + _RECORDS_A_TASK
            Progress.note()
            labels[first:last], exact[first:last] = _inspect_run(
                descriptor, bounds[first : last + 1]
            )

    with ThreadPoolExecutor(_READERS) as pool:
        list(pool.map(inspect_stripe, range(_READERS)))
    return labels, exact


def _inspect_run(descriptor: int, bounds: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    base = int(bounds[0]) // mmap.PAGESIZE * mmap.PAGESIZE
    starts = bounds[:-1] - base
    spans = np.diff(bounds)
    with mmap.mmap(descriptor, int(bounds[-1]) - base, offset=base, prot=mmap.PROT_READ) as mapped:
        mapped.madvise(mmap.MADV_RANDOM)
        fields = np.zeros((len(starts), len(_FIELDS)), "<u4")
        if len(mapped) >= 4:
            words = np.frombuffer(mapped, "<u4", len(mapped) // 4)
            fields = words.take(starts[:, None] // 4 + _FIELDS, mode="clip")
            del words  # a mapping cannot close under an array
    return _judge(descriptor, bounds[:-1], spans, fields)


def _judge(
    descriptor: int, starts: np.ndarray, spans: np.ndarray, fields: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    magic, length, label_count, scalar, first = fields.T
    values = np.where(label_count > 0, first, scalar).view("<f4")
    # The flag bits count as length here, so a split record is not exact yet.
    exact = (magic == recordio.MAGIC) & (recordio.FRAME.size + (length + np.int64(3) & -4) == spans)
    plain = exact & (label_count <= 1) & (length >= recordio.HEADER.size + 4)
    values[~plain] = np.nan

    for index in np.flatnonzero((magic == recordio.MAGIC) & ~plain):
        with suppress(BadImage):
            stored = _stored(descriptor, starts[index], spans[index])
            exact[index] = recordio.stored_length(stored) - spans[index] in range(4)
            values[index] = recordio.unpack(stored)[0]

    with np.errstate(invalid="ignore"):
        usable = (values >= 0) & (values < MAX_CLASSES) & (values == np.floor(values))
    return np.where(usable, values, -1), exact


def _scan(file: io.FileIO, path: Path) -> np.ndarray:
    """The format keeps the magic number out of payloads, so each one starts a record or a part."""
    found = [np.zeros(1, np.int64)]
    count = 0
    for offset in range(4, os.fstat(file.fileno()).st_size, _SCAN_BYTES):
        block = os.pread(file.fileno(), _SCAN_BYTES + 4, offset)
        words = np.frombuffer(block, "<u4", len(block) // 4)
        starts = np.flatnonzero(words[:-1] == recordio.MAGIC)
        starts = starts[words[starts + 1] >> recordio.LENGTH_BITS <= recordio.FIRST]
        found.append(offset + 4 * starts)
        count += len(starts)
        refuse_too_many(count, path)
    return np.concatenate(found)


def _damaged_starts(descriptor: int, bounds: np.ndarray, exact: np.ndarray) -> np.ndarray:
    """Bytes after a sound record are a record that lost its magic number."""
    starts = []
    for index in np.flatnonzero(~exact):
        with suppress(BadImage):
            stored = _stored(descriptor, bounds[index], bounds[index + 1] - bounds[index])
            end = bounds[index] + recordio.stored_length(stored)
            starts.append(min(end, bounds[index + 1]))
    return np.array(starts, np.int64)


def _stored(descriptor: int, start: int, span: int) -> bytes:
    return os.pread(descriptor, min(int(span), MAX_IMAGE_BYTES), int(start))


def _cache_file(path: Path, status: os.stat_result) -> Path:
    identity = f"{path.resolve()!r} {status.st_size} {status.st_mtime_ns}"
    return cache_folder() / f"{hashlib.sha256(identity.encode()).hexdigest()[:32]}.idx"


def _remember(cache: Path, offsets: np.ndarray) -> None:
    """A scan reads the whole file, so keep its result, though never in the data's folder."""
    text = io.BytesIO()
    for start in range(0, len(offsets), 1 << 16):
        text.write(b"".join(b"%d\n" % n for n in offsets[start : start + (1 << 16)].tolist()))
    with suppress(OSError, RunError):
        cache.parent.mkdir(parents=True, exist_ok=True)
        write_whole(cache, text.getvalue())
