"""Recognises a label file's kind, and finds the one that belongs to a set of images."""

import glob
import os
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from ...errors import InputError
from ...files import visible_entries
from . import imagenet_labels
from .columns import is_label_title
from .image_files import FileStore, is_image_name
from .imagenet_labels import DEVKIT
from .name_index import NameIndex
from .split_names import split_of
from .tables import Row, Table

TABLE_SUFFIXES = (".lst", ".csv", ".tsv", ".txt")
KAGGLE_IMAGES = Path("ILSVRC/Data/CLS-LOC")
_ID_LISTS = ("synset_labels.txt", "imagenet_2012_validation_synset_labels.txt")
_IMAGE_FOLDERS = ("images", "imgs", "img", "pictures", "photos", "jpegimages")
_NAME_IT = "--data-val-labels, --data-train-labels or --labels"


@dataclass(frozen=True)
class LabelFile:
    path: Path
    description: str
    rows: Callable[[], Iterator[Row]]
    # Nothing but its place says that the column holds labels, so it might count the rows.
    is_guess: bool = False

    @classmethod
    def open(cls, path: Path, images: NameIndex, column: str | None = None) -> "LabelFile":
        if imagenet_labels.is_devkit(path):
            return cls(path, f"the devkit {path}", partial(imagenet_labels.devkit_rows, path))
        if path.is_dir():
            rows = partial(imagenet_labels.annotation_rows, path)
            return cls(path, f"the XML annotations in {path}", rows)

        table = Table.find(path, images.recogniser(path))
        if table is None:
            rows = partial(imagenet_labels.wordnet_id_rows, path, images.files.names)
            return cls(path, f"the WordNet ids of {path}, in the images' sorted order", rows)
        table = table.with_label(column)
        is_named = column is not None or is_label_title(table.label_title)
        is_listing = not table.header and table.name_column == 2  # im2rec's, with its row numbers
        return cls(path, table.describe(), table.rows, is_guess=not is_named and not is_listing)


def tables_in(folder: Path) -> list[Path]:
    """Kaggle's sample submission has the shape of a label file, and made-up labels."""
    _, files = visible_entries(folder)
    tables = (file for file in files if file.suffix.lower() in TABLE_SUFFIXES)
    return [table for table in tables if "submission" not in table.name.lower()]


def find_label_file(given: Path, images: NameIndex) -> Path | None:
    """For flat images. The nearest kind of place that has one decides."""
    given = Path(os.path.abspath(given))
    unreadable: list[InputError] = []

    def lists_them(table: Path) -> bool:
        try:
            return _lists(table, images)
        except InputError as error:
            unreadable.append(error)
            return False

    name = given.name if given.is_dir() else given.stem
    beside = tables_in(given.parent) if os.access(given.parent, os.R_OK) else []
    namesakes = [table for table in beside if table.stem.lower() == name.lower()]
    inside = tables_in(given) if given.is_dir() else []
    if found := _only(filter(lists_them, inside + namesakes), given):
        return found
    if namesakes:
        return _only(namesakes, given)  # reading it will say what is wrong with it

    if found := _imagenet_label_file(given, name, images.files):
        return found
    if found := _only(filter(lists_them, (t for t in beside if _may_label(t, name))), given):
        return found
    if unreadable:
        raise unreadable[0]
    return None


def refuse_flat(path: Path) -> InputError:
    return InputError(
        f"{path} is flat: it has no class folders and no label file was found; "
        f"name one with {_NAME_IT}"
    )


def find_images(table: Path) -> Path:
    """The folder whose images a table names, for when the table is given as the data."""
    folder = table.parent
    split = table.stem.removeprefix("LOC_").split("_")[0]
    roots = [folder / table.stem, folder / split, folder / KAGGLE_IMAGES / split, folder]
    roots += [folder / name for name in _IMAGE_FOLDERS]

    for root in filter(Path.is_dir, roots):
        holds = partial(_holds, root)
        if (found := Table.find(table, holds)) and _first_is_there(found, holds):
            return root
    if (found := Table.find(table, lambda name: False)) is None:
        raise InputError(f"{table} has no rows of an image's name and its label")
    line, cells = next(found.cells())
    raise InputError(
        f"{table} line {line}: {cells[found.name_column]} is not beside it; give the images' "
        f"folder as the data, and this file with {_NAME_IT}"
    )


def _lists(table: Path, images: NameIndex) -> bool:
    """Tells a label file from a stray text file."""
    is_image = images.recogniser(table)
    found = Table.find(table, is_image)
    return found is not None and _first_is_there(found, is_image)


def _first_is_there(table: Table, is_image: Callable[[str], bool]) -> bool:
    _, cells = next(table.cells(), (0, None))
    return cells is not None and is_image(cells[table.name_column])


def _only(candidates: Iterable[Path], images: Path) -> Path | None:
    found = list(candidates)
    if len(found) > 1:
        raise InputError(f"both {found[0]} and {found[1]} could label {images}; name one")
    return found[0] if found else None


def _imagenet_label_file(given: Path, name: str, files: FileStore) -> Path | None:
    above = given.parents[: len(KAGGLE_IMAGES.parts) + 1]
    candidates = [folder / f"LOC_{name}_solution.csv" for folder in above]
    if split_of(name) != "train":
        candidates += [given.parent / each for each in (f"{DEVKIT}.tar.gz", DEVKIT, *_ID_LISTS)]

    # ILSVRC/Data/CLS-LOC/val has its boxes in ILSVRC/Annotations/CLS-LOC/val.
    annotations = [given.parent / "Annotations" / name, given.parent / "Annotations"]
    for folder in above:
        if folder.name == "Data":
            annotations.append(folder.with_name("Annotations") / given.relative_to(folder))
    first = Path(files.names[0]).stem
    candidates += [folder for folder in annotations if (folder / f"{first}.xml").exists()]
    return next(filter(Path.exists, candidates), None)


def _may_label(table: Path, folder_name: str) -> bool:
    """Two splits may both hold a 1.jpg, so a table that is named for another is never taken."""
    if split := split_of(table.stem):
        return split == split_of(folder_name) and "label" in table.stem.lower()
    return folder_name.lower() in _IMAGE_FOLDERS


def _holds(folder: Path, name: str) -> bool:
    path = folder / name.replace("\\", "/")
    if not name or not path.absolute().is_relative_to(folder.absolute()):
        return False
    with_suffix = glob.iglob(glob.escape(str(path)) + ".*")
    return (is_image_name(name) and os.path.isfile(path)) or any(map(is_image_name, with_suffix))
