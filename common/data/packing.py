"""Writes a data set as shuffled RecordIO, with its index, listing and class list."""

import io
import os
import shutil
import tempfile
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import numpy as np
from PIL import Image

from ..errors import InputError
from ..files import writing
from . import images, recordio
from .dataset import BadImage, Dataset
from .records import CLASS_LIST_SUFFIX

# The .rec comes last, so that it appears only once the others are in place.
_SUFFIXES = (".idx", ".lst", CLASS_LIST_SUFFIX, ".rec")
_RECORDS_A_TASK = 64
_JPEG_QUALITY = 95
_ONE_LINE = str.maketrans("\t\r\n", "???")

Record = list[bytes | memoryview]


def refuse_existing(target: Path) -> None:
    if os.path.lexists(target):
        raise InputError(f"{target} exists; remove it or name another output")


def pack_dataset(
    data: Dataset,
    target: Path,
    seed: int = 0,
    max_side: int | None = None,
    threads: int = 1,
    on_progress: Callable[[int], None] = lambda count: None,
) -> None:
    refuse_existing(target)
    order = np.random.default_rng(seed).permutation(len(data))
    with writing(target):
        target.parent.mkdir(parents=True, exist_ok=True)
        scratch = Path(tempfile.mkdtemp(".partial", f".{target.stem}.", target.parent))
        try:
            parts = {suffix: scratch / suffix.replace(".", "_") for suffix in _SUFFIXES}
            _write_records(parts, _records(data, order, max_side, threads), on_progress)
            _write_listing(parts[".lst"], data, order)
            if data.class_names:
                parts[CLASS_LIST_SUFFIX].write_bytes(os.fsencode("\n".join(data.class_names) + "\n"))
            _move_into_place(parts, target)
        finally:
            shutil.rmtree(scratch)


def _records(
    data: Dataset, order: np.ndarray, max_side: int | None, threads: int
) -> Iterator[list[Record]]:
    """Groups of packed records in order, with a bounded number in the making."""

    def pack_group(first: int) -> list[Record]:
        samples = order[first : first + _RECORDS_A_TASK]
        records = []
        for index, (sample, image) in enumerate(zip(samples, data.read(samples), strict=True)):
            try:
                stored = _fitted(image, max_side)
            except BadImage as error:
                raise data.refusal(sample, error) from None
            records.append(recordio.pack(stored, int(data.labels[sample]), first + index))
        return records

    with ThreadPoolExecutor(threads) as pool:
        ahead: deque[Future[list[Record]]] = deque()
        for first in range(0, len(order), _RECORDS_A_TASK):
            ahead.append(pool.submit(pack_group, first))
            if len(ahead) > threads:
                yield ahead.popleft().result()
        for group in ahead:
            yield group.result()


def _fitted(image: memoryview, max_side: int | None) -> bytes | memoryview:
    height, width, _ = images.read_header(image)
    if max_side is None or max(height, width) <= max_side:
        return image
    pixels, encoded = images.decode(image), io.BytesIO()
    pixels.thumbnail((max_side, max_side), Image.Resampling.LANCZOS)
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
                number, offset = number + 1, offset + sum(map(len, record))
            # Start writing to disk now, or the final sync has it all to do.
            os.posix_fadvise(records.fileno(), start, offset - start, os.POSIX_FADV_DONTNEED)
            on_progress(len(group))


def _write_listing(path: Path, data: Dataset, order: np.ndarray) -> None:
    names = data.store.source_names()
    with path.open("w", encoding="utf-8", errors="surrogateescape") as listing:
        for number, sample in enumerate(order):
            listing.write(f"{number}\t{data.labels[sample]}\t{names[sample].translate(_ONE_LINE)}\n")


def _move_into_place(parts: dict[str, Path], target: Path) -> None:
    refuse_existing(target)
    for suffix, part in parts.items():
        final = target.with_suffix(suffix)
        # A .lst that is already there is the user's own, and may be this very data's source.
        if part.exists() and not (suffix == ".lst" and final.exists()):
            with part.open("rb") as file:
                os.fsync(file.fileno())
            part.replace(final)
