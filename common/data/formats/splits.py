"""Finds the training and validation sets inside a download."""

import re
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

from ...errors import InputError
from ...files import visible_entries
from ...settings.locations import Location
from . import shards
from .image_files import has_images, is_image_name
from .label_files import KAGGLE_IMAGES
from .sources import archives_in
from .split_names import split_of, splits_among

_MOST_DEPTH = 4
# Where Kaggle and Hugging Face keep the images, beside other folders.
_USUAL_PLACES = (*KAGGLE_IMAGES.parts, "data")


@dataclass(frozen=True)
class Splits:
    train: Location
    val: Location
    notes: tuple[str, ...]


def find_splits(root: Path) -> Splits | None:
    """None if `root` is not a folder that holds two."""
    folder = root
    for _ in range(_MOST_DEPTH + 1):
        if not folder.is_dir():
            break
        folders, files = visible_entries(folder)
        found = _split_folders(folders)
        for split, archives in _split_archives(folder).items():
            found.setdefault(split, archives)  # what has been unpacked comes first
        if "train" in found and len(found) > 1:
            return _choose(folder, found)

        inner = folders if len(folders) == 1 else [f for f in folders if f.name in _USUAL_PLACES]
        if not inner or (len(folders) == 1 and sum(is_image_name(f.name) for f in files) > 1):
            break
        folder = inner[0]
    return None


def _split_folders(folders: list[Path]) -> dict[str, list[Path]]:
    named = [folder for folder in folders if split_of(folder.name)]
    with_data = [folder for folder in named if archives_in(folder) or has_images(folder)]
    others = [folder for folder in folders if folder not in named and has_images(folder)]

    # With no other folder beside it, one split's folder may go with another split's tar.
    kept = [folder.name for folder in with_data]
    if others:
        kept = splits_among({folder.name: False for folder in (*with_data, *others)})
    found = defaultdict(list)
    for folder in with_data:
        if folder.name in kept:
            found[str(split_of(folder.name))].append(folder)
    return found


def _split_archives(folder: Path) -> dict[str, list[Path]]:
    archives = archives_in(folder)
    names = [archive.stem for archive in archives if archive.suffix == ".tar"]
    are_classes = len(names) > 2 * sum(bool(split_of(name)) for name in names)

    found = defaultdict(list)
    for archive in [] if are_classes else archives:
        if split := split_of(archive.name):
            found[split].append(archive)
    return found


def _choose(folder: Path, found: dict[str, list[Path]]) -> Splits:
    val = "val" if "val" in found else "test"
    notes: tuple[str, ...] = ()
    if val == "test":
        notes = (f"{folder} has no validation split, so its test split serves as one",)
    elif "test" in found:
        notes = (f"{folder}: its test split is left out",)
    return Splits(_location(folder, found["train"]), _location(folder, found[val]), notes)


def _location(folder: Path, paths: list[Path]) -> Location:
    if len(paths) == 1 and "-of-" not in paths[0].name:
        return Location(paths[0])

    # Shards differ only in their numbers, and in the hash that Hugging Face once added.
    kinds = {re.sub(r"-of-\d+.*|\d+", "", path.name) for path in paths}
    if len(kinds) > 1 or paths[0].is_dir():
        raise InputError(
            f"both {paths[0]} and {paths[-1]} could be that split; pack each set by itself, as in: "
            "rn50 prepare SET data/train.rec"
        )
    shards.refuse_gaps(folder, paths)
    pattern = re.sub(r"\d+(-of-\d+.*|\D*)$", "*", paths[0].name, count=1)
    return Location(folder / pattern, parts=tuple(paths))
