"""Writes a data set as shuffled RecordIO, with its index, labels, listing and class list."""

import filecmp
import io
import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from ...errors import InputError
from ...files import sync, try_lock, writing
from .. import images
from ..dataset import BadImage, Dataset
from ..formats import recordio
from ..formats.record_index import LABELS_SUFFIX
from ..formats.records import CLASS_LIST_SUFFIX, SOURCES_SUFFIX
from .scan import Group, scan

# The .rec comes last, so that it appears only once the others are in place.
_SUFFIXES = (".idx", LABELS_SUFFIX, SOURCES_SUFFIX, CLASS_LIST_SUFFIX, ".rec")
_JPEG_QUALITY = 95
_ONE_LINE = str.maketrans("\t\r\n", "???")


class _Record(NamedTuple):
    sample: int
    pieces: list[bytes | memoryview]


def refuse_unpackable(data: Dataset, target: Path, may_exist: bool = False) -> None:
    paths = [] if may_exist else [target]
    if not data.class_names:  # an old class list would give its names to these labels
        paths.append(target.with_suffix(CLASS_LIST_SUFFIX))
    for path in paths:
        if os.path.lexists(path):
            raise _exists(path)

    for name in data.class_names or ():
        if name != name.encode(errors="replace").decode():
            raise InputError(f"{data.path}: the class name {name!a} is not UTF-8; rename it")


def pack_dataset(
    data: Dataset,
    target: Path,
    seed: int = 0,
    max_side: int | None = None,
    threads: int = 1,
    on_progress: Callable[[int], None] = lambda count: None,
    may_exist: bool = False,
) -> None:
    """With `may_exist`, a target is left as it is if it holds just what would be written."""
    with writing(target), _scratch_folder(target) as scratch:
        refuse_unpackable(data, target, may_exist)
        parts = {suffix: scratch / suffix.replace(".", "_") for suffix in _SUFFIXES}
        groups = scan(data, partial(_pack_group, data, max_side), threads, seed)
        _write_records(parts, data, groups, on_progress)
        if data.class_names:
            parts[CLASS_LIST_SUFFIX].write_text("\n".join(data.class_names) + "\n", "utf-8")
        else:
            del parts[CLASS_LIST_SUFFIX]

        targets = {part: target.with_suffix(suffix) for suffix, part in parts.items()}
        if os.path.lexists(target):
            if not all(
                old.is_file() and filecmp.cmp(new, old, shallow=False)
                for new, old in targets.items()
            ):
                raise _exists(target)
            return
        sync(*targets)
        for part, path in targets.items():
            part.replace(path)


def _exists(path: Path) -> InputError:
    return InputError(f"{path} exists; remove it or name another output")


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


def _pack_group(data: Dataset, max_side: int | None, group: Group) -> list[_Record]:
    mark = recordio.RESIZED if data.resized or max_side is not None else 0
    if data.synthetic:
        mark = recordio.SYNTHETIC
    records = []
    for index, (sample, image) in enumerate(zip(group.samples.tolist(), group.read(), strict=True)):
        try:
            stored = _fitted(image, max_side)
        except BadImage as error:
            raise data.refusal(sample, error) from None
        pieces = recordio.pack(stored, int(data.labels[sample]), group.first + index, mark)
        records.append(_Record(sample, pieces))
    return records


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
    parts: dict[str, Path],
    data: Dataset,
    groups: Iterator[list[_Record]],
    on_progress: Callable[[int], None],
) -> None:
    with (
        parts[".rec"].open("wb") as records,
        parts[".idx"].open("w") as index,
        parts[SOURCES_SUFFIX].open("w", encoding="utf-8", errors="surrogateescape") as listing,
    ):
        labels = np.empty(len(data), np.int32)
        number = offset = 0
        for group in groups:
            start = offset
            for sample, pieces in group:
                name = data.store.source_name(sample).translate(_ONE_LINE)
                listing.write(f"{number}\t{data.labels[sample]}\t{name}\n")
                index.write(f"{number}\t{offset}\n")
                records.writelines(pieces)
                labels[number] = data.labels[sample]
                number += 1
                offset += sum(map(len, pieces))
            # Start writing to disk now, or the final sync has it all to do.
            os.posix_fadvise(records.fileno(), start, offset - start, os.POSIX_FADV_DONTNEED)
            on_progress(len(group))

    with parts[LABELS_SUFFIX].open("wb") as file:
        np.save(file, labels)
