"""Gives listed image files their classes: from their folders, or from a label file."""

import itertools
import os
import posixpath
import re
from array import array
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from ...errors import InputError
from ...model.resnet import MAX_CLASSES
from ..dataset import Dataset
from .image_files import FileStore, is_image_name
from .label_files import Row, read_rows

_NUMBER = re.compile(r"[-+]?\d+([.,]\d*)?(e[-+]?\d+)?", re.IGNORECASE)
_UNMATCHED, _AMBIGUOUS = -1, -2


def is_flat(files: FileStore) -> bool:
    return 2 * sum("/" not in name for name in files.names) >= len(files.names)


def label_by_folder(path: Path, files: FileStore) -> Dataset:
    """Classes are numbered in the sorted order of their folders, as by im2rec and torchvision."""
    seen: dict[str, int] = {"": 0}
    folders = (name.partition("/")[0] if "/" in name else "" for name in files.names)
    found = np.fromiter((seen.setdefault(f, len(seen)) for f in folders), np.int32)
    class_names = tuple(sorted(seen))[1:]
    if {"train", "val"} <= {name.lower()[:5].removesuffix("id") for name in class_names}:
        raise InputError(f"{path} holds a training and a validation folder; name one of them")
    labels = _sorted_numbers(seen)[found] - 1
    notes = _ignored_files(path, files)
    if loose := int((labels < 0).sum()):
        if loose > (len(labels) - loose) / len(class_names):
            raise InputError(
                f"{path} has class folders, but {loose:,} images lie outside them; "
                "sort those too, or give a label file"
            )
        notes += (f"{path}: ignored {loose:,} image(s) outside the class folders",)
        kept = np.flatnonzero(labels >= 0)
        files, labels = files.select(kept), labels[kept]
    return Dataset(path, files, labels, class_names, notes)


def label_by_file(path: Path, files: FileStore, label_file: Path, whole: bool) -> Dataset:
    """The images that the file lists. With `whole`, it must list them all."""
    exact = array("q")
    loose = array("q")
    found = array("i")
    seen: dict[str, int] = {}
    # Names may also be absolute, or relative to the label file.
    absolute = os.path.abspath(files.root)
    relative = os.path.relpath(files.root, label_file.parent)
    for row in read_rows(label_file):
        name = posixpath.normpath(row.name.replace("\\", "/"))
        name = name.removeprefix(absolute + "/").removeprefix(relative + "/")
        exact.append(hash(name))
        loose.append(hash(_loosely(name)))
        found.append(seen.setdefault(row.label, len(seen)))
        if len(seen) > MAX_CLASSES:
            raise InputError(f"{label_file} has more than the limit of {MAX_CLASSES:,} classes")
    if not found:
        raise InputError(f"{label_file} has no rows of an image's name and its label")
    samples = _match(exact, files.names)
    if (samples < 0).any():
        samples = np.where(samples < 0, _match(loose, map(_loosely, files.names)), samples)
    _refuse_unmatched(samples, files, label_file)
    class_names, numbers = _number_labels(seen, np.array(found), label_file)
    notes: tuple[str, ...] = ()
    if unlisted := len(files.names) - len(samples):
        example = files.names[int(np.setdiff1d(np.arange(len(files.names)), samples)[0])]
        gap = f"{label_file} has no label for {unlisted:,} of the images in {files.root}"
        if whole:
            raise InputError(f"{gap}, such as {example}; to use just its rows, give it as the data")
        notes = (f"{gap}; they are left out",)
    order = samples.argsort()
    if unlisted:
        files = files.select(samples[order])
    return Dataset(path, files, numbers[np.array(found)[order]], class_names, notes)


def _loosely(name: str) -> str:
    """Kaggle leaves out the extension, and Windows ignores case."""
    return (name.rpartition(".")[0] if is_image_name(name) else name).lower()


def _match(wanted: "array[int]", names: Iterable[str]) -> np.ndarray:
    """For each hash, the index of the one name that has it. Hashes spare a dict of every name."""
    hashes = np.fromiter(map(hash, names), np.int64)
    order = hashes.argsort()
    first, end = (np.searchsorted(hashes[order], wanted, side) for side in ("left", "right"))
    matches = np.append(order, _UNMATCHED)[first]
    return np.select([end == first, end > first + 1], [_UNMATCHED, _AMBIGUOUS], matches)


def _refuse_unmatched(samples: np.ndarray, files: FileStore, label_file: Path) -> None:
    repeated = np.ones(len(samples), bool)
    repeated[np.unique(samples, return_index=True)[1]] = False
    for faulty, fault in (
        (samples == _UNMATCHED, f"is not among the images in {files.root}"),
        (samples == _AMBIGUOUS, f"could be more than one image in {files.root}"),
        (repeated, "is listed twice"),
    ):
        if faulty.any():
            row = _row_at(label_file, int(faulty.argmax()))
            raise InputError(f"{label_file} line {row.line}: {row.name} {fault}")


def _number_labels(
    seen: dict[str, int], found: np.ndarray, label_file: Path
) -> tuple[tuple[str, ...] | None, np.ndarray]:
    """The class names if the labels are names, and the class number of each distinct label."""
    numeric = [bool(_NUMBER.fullmatch(label)) for label in seen]
    if not any(numeric):
        return tuple(sorted(seen)), _sorted_numbers(seen)
    mostly_numeric = 2 * np.array(numeric)[found].sum() >= len(found)
    numbers = []
    for (label, index), is_number in zip(seen.items(), numeric, strict=True):
        number = float(label.replace(",", ".")) if is_number else -1.0
        usable = 0 <= number < MAX_CLASSES and number.is_integer()
        if not usable if mostly_numeric else is_number:
            line = _row_at(label_file, int((found == index).argmax())).line
            expected = "a class number" if mostly_numeric else "a class name like the others"
            raise InputError(f"{label_file} line {line}: the label {label!r} is not {expected}")
        numbers.append(number)
    return None, np.array(numbers, np.int32)


def _sorted_numbers(seen: dict[str, int]) -> np.ndarray:
    numbers = np.empty(len(seen), np.int32)
    numbers[[seen[name] for name in sorted(seen)]] = np.arange(len(seen))
    return numbers


def _row_at(label_file: Path, index: int) -> Row:
    return next(itertools.islice(read_rows(label_file), index, None))


def _ignored_files(path: Path, files: FileStore) -> tuple[str, ...]:
    return (f"{path}: ignored {files.ignored:,} file(s) of other types",) if files.ignored else ()
