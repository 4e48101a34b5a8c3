"""Gives listed image files their classes: from their folders, a label file, or their names."""

import itertools
from array import array
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from ...errors import InputError
from ...model.resnet import MAX_CLASSES
from ..class_names import (
    WORDNET_ID,
    WORDNET_ID_IN_NAME,
    canonical,
    refuse_lookalikes,
    refuse_unusable,
    without_description,
)
from ..dataset import Dataset
from .columns import NUMBER
from .image_files import FileStore
from .label_files import LabelFile
from .name_index import AMBIGUOUS, UNMATCHED, NameIndex
from .split_names import splits_among
from .tables import Row

_LEAST_COUNTED_ROWS = 5


def is_flat(files: FileStore) -> bool:
    return 2 * sum("/" not in name for name in files.names) >= len(files.names)


def number_by_name(names: Iterable[str]) -> tuple[tuple[str, ...], np.ndarray]:
    """The classes in sorted order, as im2rec and torchvision have them, and each sample's."""
    seen: dict[str, int] = {}
    found = np.fromiter((seen.setdefault(name, len(seen)) for name in names), np.int32)
    return tuple(sorted(seen)), _sorted_numbers(seen)[found]


def label_by_folder(path: Path, files: FileStore, form: str) -> Dataset:
    _refuse_split_folders(path, files)
    folders = (name.partition("/")[0] if "/" in name else "" for name in files.names)
    class_names, labels = number_by_name(folders)
    notes = _ignored_files(path, files)

    if class_names[0] == "":
        class_names = class_names[1:]
        kept = np.flatnonzero(labels)
        loose = len(labels) - len(kept)
        if loose > len(kept) / len(class_names):
            raise InputError(
                f"{path} has class folders, but {loose:,} images lie outside them; "
                "sort those too, or give a label file"
            )
        notes += (f"{path}: ignored {loose:,} image(s) outside the class folders",)
        files = files.select(kept)
        labels = labels[kept] - 1

    refuse_unusable(class_names, path)
    refuse_lookalikes(class_names, path)
    return Dataset(path, files, labels, form, class_names, notes)


def label_by_name(path: Path, files: FileStore) -> Dataset | None:
    """None unless every file's name holds one WordNet id."""
    if not all(len(set(WORDNET_ID_IN_NAME.findall(name))) == 1 for name in files.names):
        return None
    class_names, labels = number_by_name(
        WORDNET_ID_IN_NAME.findall(name)[0] for name in files.names
    )
    form = "images with a WordNet id in each name"
    return Dataset(path, files, labels, form, class_names, _ignored_files(path, files))


def label_by_file(path: Path, images: NameIndex, label_file: LabelFile, whole: bool) -> Dataset:
    """The images that the file lists. With `whole`, it must list them all."""
    files = images.files
    keys_of = images.key_maker(label_file.path)
    keys = array("q")
    found = array("i")
    seen: dict[str, int] = {}
    for row in label_file.rows():
        keys.extend(keys_of(row.name))
        found.append(seen.setdefault(canonical(without_description(row.label)), len(seen)))
        if len(seen) > MAX_CLASSES:
            raise InputError(f"{label_file.path} has over the limit of {MAX_CLASSES:,} classes")
    if not found:
        raise InputError(f"{label_file.path} has no rows of an image's name and its label")

    samples = images.match(np.array(keys).reshape(-1, 2))
    _refuse_unmatched(samples, files, label_file)
    class_names, numbers = _number_labels(seen, np.array(found), label_file)
    if label_file.is_guess and len(seen) == len(found) >= _LEAST_COUNTED_ROWS:
        _refuse_row_numbers(class_names, numbers, label_file)

    order = samples.argsort()
    notes: tuple[str, ...] = ()
    if unlisted := len(files.names) - len(samples):
        example = files.names[int(np.setdiff1d(np.arange(len(files.names)), samples)[0])]
        gap = f"{label_file.path} has no label for {unlisted:,} of the images in {files.root}"
        if whole:
            raise InputError(f"{gap}, such as {example}; to use just its rows, give it as the data")
        notes = (f"{gap}; they are left out",)
        files = files.select(samples[order])

    form = f"images labelled by {label_file.description}"
    return Dataset(path, files, numbers[np.array(found)[order]], form, class_names, notes)


def _refuse_split_folders(path: Path, files: FileStore) -> None:
    """Above the classes or below them, splits would be mixed, or would pass for the classes."""
    below: dict[str, set[str]] = {}
    for name in files.names:
        top, *rest = name.split("/", 2)
        if rest:
            below.setdefault(top, set()).update(rest[:-1])

    if splits := splits_among({top: bool(inner) for top, inner in below.items()}):
        raise InputError(
            f"{path} holds a training and a validation folder, or other splits "
            f"({', '.join(splits)}), and not classes; name one of them"
        )
    for top, inner in below.items():
        if splits := splits_among(dict.fromkeys(inner, False)):
            raise InputError(
                f"{path}/{top} holds splits ({', '.join(splits)}), which would be mixed; "
                "put the splits above the classes"
            )


def _refuse_unmatched(samples: np.ndarray, files: FileStore, label_file: LabelFile) -> None:
    repeated = np.ones(len(samples), bool)
    repeated[np.unique(samples, return_index=True)[1]] = False
    for faulty, fault in (
        (samples == UNMATCHED, f"is not among the images in {files.root}"),
        (samples == AMBIGUOUS, f"could be more than one image in {files.root}"),
        (repeated, "is listed twice"),
    ):
        if faulty.any():
            row = _row_at(label_file, int(faulty.argmax()))
            raise InputError(f"{label_file.path} line {row.line}: {row.name} {fault}")


def _refuse_row_numbers(
    class_names: tuple[str, ...] | None, numbers: np.ndarray, label_file: LabelFile
) -> None:
    """For a column in which no value repeats."""
    if class_names is None and np.ptp(numbers) == len(numbers) - 1:
        fault = "counts the rows"
    elif class_names and not WORDNET_ID.match(class_names[0]):
        fault = "differs in every row"
    else:
        return
    raise InputError(
        f"{label_file.description} {fault}, so it is no label; if each image is a class of its "
        "own, head that column 'label'"
    )


def _number_labels(
    seen: dict[str, int], found: np.ndarray, label_file: LabelFile
) -> tuple[tuple[str, ...] | None, np.ndarray]:
    """The class names if the labels are names, and the class number of each distinct label."""
    numeric = [bool(NUMBER.fullmatch(label)) for label in seen]
    if not any(numeric):
        refuse_unusable(seen, label_file.path)
        refuse_lookalikes(seen, label_file.path)
        return tuple(sorted(seen)), _sorted_numbers(seen)

    mostly_numeric = 2 * np.array(numeric)[found].sum() >= len(found)
    expected = "a class number" if mostly_numeric else "a class name like the others"
    numbers = []
    for (label, index), is_number in zip(seen.items(), numeric, strict=True):
        number = float(label.replace(",", ".")) if is_number else -1.0
        is_class_number = 0 <= number < MAX_CLASSES and number.is_integer()
        is_odd = not is_class_number if mostly_numeric else is_number
        if is_odd:
            line = _row_at(label_file, int((found == index).argmax())).line
            raise InputError(
                f"{label_file.path} line {line}: the label {label!r} is not {expected}"
            )
        numbers.append(number)
    return None, np.array(numbers, np.int32)


def _sorted_numbers(seen: dict[str, int]) -> np.ndarray:
    numbers = np.empty(len(seen), np.int32)
    numbers[[seen[name] for name in sorted(seen)]] = np.arange(len(seen))
    return numbers


def _row_at(label_file: LabelFile, index: int) -> Row:
    return next(itertools.islice(label_file.rows(), index, None))


def _ignored_files(path: Path, files: FileStore) -> tuple[str, ...]:
    return (f"{path}: ignored {files.ignored:,} file(s) of other types",) if files.ignored else ()
