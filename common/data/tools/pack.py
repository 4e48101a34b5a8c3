"""Writes a data set as shuffled RecordIO, with its index, listing and class list."""

import io
import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from PIL import Image

from ...errors import InputError
from ...files import sync, try_lock, writing
from .. import images
from ..dataset import BadImage, Dataset
from ..formats import recordio
from ..formats.records import CLASS_LIST_SUFFIX, SOURCES_SUFFIX
from .parallel import map_ahead

# The .rec comes last, so that it appears only once the others are in place.
_SUFFIXES = (".idx", SOURCES_SUFFIX, CLASS_LIST_SUFFIX, ".rec")
_RECORDS_A_TASK = 64
_JPEG_QUALITY = 95
_ONE_LINE = str.maketrans("\t\r\n", "???")

Record = list[bytes | memoryview]


def refuse_existing(data: Dataset, target: Path) -> None:
    paths = [target]
    if not data.class_names:  # an old class list would give its names to these labels
        paths.append(target.with_suffix(CLASS_LIST_SUFFIX))
    for path in paths:
        if os.path.lexists(path):
            raise InputError(f"{path} exists; remove it or name another output")


def pack_dataset(
    data: Dataset,
    target: Path,
    seed: int = 0,
    max_side: int | None = None,
    threads: int = 1,
    on_progress: Callable[[int], None] = lambda count: None,
) -> None:
    order = np.random.default_rng(seed).permutation(len(data))
    with writing(target), _scratch_folder(target) as scratch:
        refuse_existing(data, target)
        parts = {suffix: scratch / suffix.replace(".", "_") for suffix in _SUFFIXES}
        _write_records(parts, _records(data, order, max_side, threads), on_progress)
        _write_sources(parts[SOURCES_SUFFIX], data, order)
        if data.class_names:
            parts[CLASS_LIST_SUFFIX].write_bytes(os.fsencode("\n".join(data.class_names) + "\n"))
        else:
            del parts[CLASS_LIST_SUFFIX]
        sync(*parts.values())
        for suffix, part in parts.items():
            part.replace(target.with_suffix(suffix))


@contextmanager
def _scratch_folder(target: Path) -> Iterator[Path]:
    """Its name is fixed, so that the next run reclaims the space of one that was killed."""
    scratch = target.with_name(target.name + ".partial")
    scratch.mkdir(parents=True, exist_ok=True)
    with (scratch / "lock").open("w") as lock:
        if not try_lock(lock):
            raise InputError(f"another process is writing {target}")
        try:
            yield scratch
        finally:
            shutil.rmtree(scratch, ignore_errors=True)


def _records(
    data: Dataset, order: np.ndarray, max_side: int | None, threads: int
) -> Iterator[list[Record]]:
    resized = data.resized or max_side is not None

    def pack_group(first: int) -> list[Record]:
        samples = order[first : first + _RECORDS_A_TASK]
        records = []
        for index, (sample, image) in enumerate(zip(samples, data.read(samples), strict=True)):
            try:
                stored = _fitted(image, max_side)
            except BadImage as error:
                raise data.refusal(sample, error) from None
            records.append(recordio.pack(stored, int(data.labels[sample]), first + index, resized))
        return records

    return map_ahead(pack_group, range(0, len(order), _RECORDS_A_TASK), threads)


def _fitted(image: memoryview, max_side: int | None) -> bytes | memoryview:
    height, width, _ = images.read_header(image)
    if max_side is None or max(height, width) <= max_side:
        return image

    pixels = images.decode(image)
    pixels.thumbnail((max_side, max_side), Image.Resampling.LANCZOS)
    encoded = io.BytesIO()
    pixels.save(encoded, "JPEG", quality=_JPEG_QUALITY)
    return encoded.getvalue()


def _write_records(
    parts: dict[str, Path], groups: Iterator[list[Record]], on_progress: Callable[[int], None]
) -> None:
    with parts[".rec"].open("wb") as records, parts[".idx"].open("w") as index:
        number = offset = 0
        for group in groups:
            start = offset
            for record in group:
                index.write(f"{number}\t{offset}\n")
                records.writelines(record)
                number += 1
                offset += sum(map(len, record))
            # Start writing to disk now, or the final sync has it all to do.
            os.posix_fadvise(records.fileno(), start, offset - start, os.POSIX_FADV_DONTNEED)
            on_progress(len(group))


def _write_sources(path: Path, data: Dataset, order: np.ndarray) -> None:
    with path.open("w", encoding="utf-8", errors="surrogateescape") as listing:
        for number, sample in enumerate(order):
            name = data.store.source_name(sample).translate(_ONE_LINE)
            listing.write(f"{number}\t{data.labels[sample]}\t{name}\n")
