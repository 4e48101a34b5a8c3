"""Recognises the form that a data set is in, and opens it."""

import shlex
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from ...errors import InputError
from ...files import reading, visible_entries
from ...settings.locations import Location
from ..class_names import WORDNET_ID
from ..dataset import Dataset
from . import shards
from .image_files import FileStore, has_images, list_folder, list_tars
from .label_files import (
    TABLE_SUFFIXES,
    LabelFile,
    find_images,
    find_label_file,
    refuse_flat,
    tables_in,
)
from .labelling import is_flat, label_by_file, label_by_folder, label_by_name
from .name_index import NameIndex
from .records import label_fault, open_records
from .split_names import split_of

_COMPRESSED = (".gz", ".tgz", ".zip", ".bz2", ".xz", ".zst", ".7z")


def open_dataset(location: Location, takes_shards: bool = False, lazily: bool = False) -> Dataset:
    """A data set in which every sample has a label. `lazily` may leave those UNREAD."""
    data = open_unchecked(location, takes_shards, lazily)
    if len(unusable := np.flatnonzero(data.labels == -1)):
        raise label_fault(data, int(unusable[0]))
    return data


def open_unchecked(location: Location, takes_shards: bool = False, lazily: bool = False) -> Dataset:
    """Like `open_dataset`, but a damaged record stays in, with the label -1."""
    paths = location.paths()
    path = paths[0] if len(paths) == 1 else location.given
    with reading(path):
        archives = _archives(location, paths)
        if archives and _is_records(archives[0]):
            _refuse_label_file(location, path)
            return open_records(location.given, archives, location.index, lazily)
        if location.index:
            raise InputError(f"{path} is not RecordIO, so {location.index} cannot be used")

        if archives and (kind := shards.format_of(archives[0])):
            if not takes_shards:
                raise _needs_packing(path, kind)
            _refuse_label_file(location, path)
            return shards.open_shards(path, archives, kind, location.label_column)

        if archives:
            return _label_images(location, path, list_tars(path, archives))
        if path.is_dir():
            return _label_images(location, path, list_folder(path))
        images = NameIndex(list_folder(find_images(path)))
        return label_by_file(
            path, images, LabelFile.open(path, images, location.label_column), whole=False
        )


def archives_in(folder: Path) -> list[Path]:
    """The files of a folder that hold many images each. Of two kinds, RecordIO comes first."""
    _, files = visible_entries(folder)
    records = [file for file in files if file.suffix.lower() == ".rec"]
    tars = [file for file in files if file.suffix.lower() == ".tar"]
    return records or list(filter(shards.format_by_name, files)) or tars


def _archives(location: Location, paths: list[Path]) -> list[Path]:
    """None for a folder of images or for a label file."""
    first = paths[0]
    if not first.is_dir() and not first.is_file():
        raise InputError(f"{first} is neither a file nor a folder")
    if first.name.lower().endswith(_COMPRESSED):
        raise InputError(f"{first} is compressed; unpack it first")
    if len(paths) == 1 and first.is_file() and first.suffix.lower() in TABLE_SUFFIXES:
        return []

    archives = paths
    if len(paths) == 1 and first.is_dir():
        archives = archives_in(first)
        if archives and has_images(first):
            _refuse_half_unpacked(first, archives)
            return []

    if not _is_records(first := archives[0] if archives else first):
        _refuse_mixed_splits(location.given, archives)
    is_class = bool(WORDNET_ID.match(first.stem))
    if archives and location.given.is_dir() and not is_class:
        shards.refuse_gaps(location.given, archives)
    return archives


def _is_records(path: Path) -> bool:
    """RecordIO has no fixed extension, so it is any file that is nothing else."""
    return not path.is_dir() and path.suffix.lower() != ".tar" and not shards.format_by_name(path)


def _label_images(location: Location, path: Path, files: FileStore) -> Dataset:
    if not files.names:
        raise InputError(f"{path} holds no images")

    # A folder that holds them all is a wrapper, as in val/images, unless it is the only class.
    wrapper = files.common_folder
    unwrapped = files.inside(wrapper) if wrapper else files
    images = NameIndex(unwrapped)
    label_file = location.labels
    if label_file is None and is_flat(unwrapped):
        label_file = find_label_file(path, images)
        if label_file is None and wrapper:
            label_file = find_label_file(path / wrapper, images)
    if label_file:
        return label_by_file(
            path, images, LabelFile.open(label_file, images, location.label_column), whole=True
        )

    if not is_flat(unwrapped):
        form = "class folders" + (f" in {wrapper}" if wrapper else "")
        if files.archives:
            form += f" in {len(files.archives):,} tar(s)"
        data = label_by_folder(path, unwrapped, form)
        _refuse_contrary_table(data, images)
        return data
    if by_name := label_by_name(path, unwrapped):
        return by_name
    if not wrapper:
        raise refuse_flat(path)
    return label_by_folder(path, files, "class folders")


def _refuse_contrary_table(data: Dataset, images: NameIndex) -> None:
    """Folders such as part1 and part2 are no classes, if a table beside them labels the images."""
    for table in tables_in(data.path) if data.path.is_dir() else ():
        try:
            labelled = label_by_file(data.path, images, LabelFile.open(table, images), whole=True)
        except InputError:  # it is about something else
            continue
        if len(labelled) != len(data):
            continue
        pairs = np.unique(np.column_stack([data.labels, labelled.labels]), axis=0)
        if len(pairs) > data.class_count:
            raise InputError(
                f"the folders of {data.path} and {table} give its images different classes; name "
                "that file as the labels, or move it away to go by the folders"
            )


def _refuse_label_file(location: Location, path: Path) -> None:
    if location.labels:
        raise InputError(f"{path} has its labels inside, so {location.labels} cannot be used")


def _refuse_half_unpacked(folder: Path, archives: Sequence[Path]) -> None:
    for archive in archives:
        unpacked = folder / archive.stem
        is_class_tar = archive.suffix == ".tar" and WORDNET_ID.match(archive.stem)
        if is_class_tar and not (unpacked.is_dir() and has_images(unpacked)):
            raise InputError(f"{folder} holds images, but {archive.name} is not unpacked yet")


def _refuse_mixed_splits(path: Path, archives: Sequence[Path]) -> None:
    splits = {split_of(archive.name) for archive in archives}
    if len(splits) > 1 and None not in splits:
        kind = shards.format_of(archives[0])
        raise InputError(
            f"{path} holds {kind or 'tar'} files of several splits; name one with a pattern like "
            f"'*train*', or pack them all with: rn50 prepare {shlex.quote(str(path))} data"
        )


def _needs_packing(path: Path, kind: shards.ShardFormat) -> InputError:
    packed = f"data/{split_of(path.name) or 'train'}.rec"
    return InputError(
        f"{path} is {kind}, which is too slow to read at random; pack it once with: "
        f"rn50 prepare {shlex.quote(str(path))} {packed}"
    )
