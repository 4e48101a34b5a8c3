"""Recognises the form that a data set is in, and opens it."""

import glob
import os
from pathlib import Path

from ...errors import InputError
from ...files import reading
from ...settings.locations import Location
from ..dataset import Dataset
from .image_files import has_images, list_images
from .label_files import DEVKIT, LABEL_SUFFIXES, read_rows
from .labelling import is_flat, label_by_file, label_by_folder
from .records import label_fault, open_records

KAGGLE_IMAGES = Path("ILSVRC/Data/CLS-LOC")


def open_dataset(location: Location) -> Dataset:
    """A data set in which every sample has a label."""
    data = open_unchecked(location)
    if data.labels.min() < 0:
        raise label_fault(data, int(data.labels.argmin()))
    return data


def open_unchecked(location: Location) -> Dataset:
    """Like `open_dataset`, but a damaged record stays in, with the label -1."""
    paths = location.paths()
    path = paths[0]
    label_file = location.labels
    with reading(path):
        shards = _files_with(path, (".rec",)) if len(paths) == 1 and path.is_dir() else []
        if shards and not has_images(path):
            paths = shards
        if len(paths) > 1 or _is_records(paths[0]):
            if label_file:
                raise InputError(f"{path} has its labels inside, so {label_file} cannot be used")
            return open_records(location.given, paths, location.index)
        if location.index:
            raise InputError(f"{path} is not RecordIO, so {location.index} cannot be used")
        if path.is_file() and path.suffix.lower() in LABEL_SUFFIXES:
            return label_by_file(path, list_images(_images_of(path)), path, whole=False)
        files = list_images(path)
        if not files.names:
            raise InputError(f"{path} holds no images")
        if label_file or is_flat(files):
            return label_by_file(path, files, label_file or _labels_of(path), whole=True)
        return label_by_folder(path, files)


def _is_records(path: Path) -> bool:
    if not path.is_dir() and not path.is_file():
        raise InputError(f"{path} is neither a file nor a folder")
    if path.name.lower().endswith((".gz", ".tgz", ".zip", ".bz2", ".xz")):
        raise InputError(f"{path} is compressed; unpack it first")
    return path.is_file() and path.suffix.lower() not in (*LABEL_SUFFIXES, ".tar")


def _files_with(folder: Path, suffixes: tuple[str, ...]) -> list[Path]:
    with os.scandir(folder) as entries:
        names = [e.name for e in entries if e.name.lower().endswith(suffixes) and e.is_file()]
    return [folder / name for name in sorted(names) if not name.startswith(".")]


def _labels_of(images: Path) -> Path:
    """The one label file that belongs to a flat folder or tar."""
    images = Path(os.path.abspath(images))
    inside = _files_with(images, LABEL_SUFFIXES) if images.is_dir() else []
    beside = [f for f in _files_with(images.parent, LABEL_SUFFIXES) if f.stem == images.stem]
    above = images.parents[: len(KAGGLE_IMAGES.parts) + 1]
    kaggle = [folder / f"LOC_{images.name}_solution.csv" for folder in above]
    devkits = [images.parent / name for name in (DEVKIT + ".tar.gz", DEVKIT)]
    for candidates in (inside + beside, kaggle, devkits[:1], devkits[1:]):
        found = [f for f in candidates if f.exists() and (f in devkits or _lists(f, images))]
        if len(found) > 1:
            raise InputError(f"both {found[0]} and {found[1]} could label {images}; name one")
        if found:
            return found[0]
    if len(beside) == 1:
        return beside[0]  # reading it will say what is wrong with it
    raise InputError(
        f"{images} is flat: it has no class folders and no label file was found; "
        "name one with --data-val-labels, --data-train-labels or --labels"
    )


def _images_of(label_file: Path) -> Path:
    folder = label_file.parent
    split = label_file.stem.removeprefix("LOC_").split("_")[0]
    candidates = (folder / label_file.stem, folder / split, folder / KAGGLE_IMAGES / split, folder)
    first = next(read_rows(label_file), None)
    if first is None:
        raise InputError(f"{label_file} has no rows of an image's name and its label")
    for root in (*candidates, folder / "images"):
        if _holds(root, first.name):
            return root
    raise InputError(
        f"{label_file} line {first.line}: {first.name} is not beside it; give the images' folder "
        "as the data, and this file with --data-val-labels, --data-train-labels or --labels"
    )


def _lists(candidate: Path, images: Path) -> bool:
    """Tells a label file from a stray text file."""
    try:
        first = next(read_rows(candidate), None)
    except InputError:
        return False
    return first is not None and (images.is_file() or _holds(images, first.name))


def _holds(folder: Path, name: str) -> bool:
    path = folder / name.replace("\\", "/")
    if not folder.is_dir() or not path.absolute().is_relative_to(folder.absolute()):
        return False
    return os.path.isfile(path) or any(glob.iglob(glob.escape(str(path)) + ".*"))
