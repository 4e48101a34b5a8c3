"""Reads the rows of a label file: .lst, Kaggle's CSV, "name label" text, or ImageNet's devkit."""

import csv
import io
import re
import tarfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from ..errors import InputError
from ..files import reading, refuse_above
from .classes import WORDNET_ID
from .image_files import IMAGE_SUFFIXES, is_image_name

LABEL_SUFFIXES = (".lst", ".csv", ".tsv", ".txt")
DEVKIT = "ILSVRC2012_devkit_t12"
MAX_LABEL_FILE_BYTES = 4 << 30
_MAX_LINE = 1 << 16
_MAX_DEVKIT_BYTES = 64 << 20
_DEVKIT_FILES = ("meta.mat", "ILSVRC2012_validation_ground_truth.txt")
_SUFFIX = "|".join(map(re.escape, IMAGE_SUFFIXES))
# The first separator after the file's extension is the row's; a name may hold the others.
_AFTER_NAME = re.compile(rf"(?:{_SUFFIX})\"? *([\t,; ])", re.IGNORECASE)
_SPACED_NAME = re.compile(rf"(.+?(?:{_SUFFIX})|\S+) +(.*)", re.IGNORECASE)
_SPACED_LST = re.compile(rf"(\d+) +([\d.]+) +(.+(?:{_SUFFIX}))", re.IGNORECASE)


class Row(NamedTuple):
    line: int
    name: str
    label: str


def read_rows(path: Path) -> Iterator[Row]:
    if path.is_dir() or path.name.endswith((".tar.gz", ".tgz", ".tar")):
        yield from _devkit_rows(path)
        return
    with reading(path), path.open(encoding="utf-8-sig") as file:
        refuse_above(path, MAX_LABEL_FILE_BYTES)
        in_heading = True
        for number, line in enumerate(iter(lambda: file.readline(_MAX_LINE), ""), start=1):
            if len(line) == _MAX_LINE:
                raise InputError(f"{path} line {number} is longer than {_MAX_LINE:,} characters")
            fields = _split(line.strip())
            if not fields or (fields[0].startswith("#") and not is_image_name(fields[0])):
                continue
            if in_heading and _is_heading(fields):
                continue
            in_heading = False
            yield _row(fields, number, path)


def _split(line: str) -> list[str]:
    after_name = _AFTER_NAME.search(line)
    separator = after_name[1] if after_name else next((s for s in "\t;," if s in line), " ")
    if separator == " ":
        match = _SPACED_LST.fullmatch(line) or _SPACED_NAME.fullmatch(line)
        fields = [field.strip('"') for field in match.groups()] if match else [line]
    elif '"' in line:
        fields = next(csv.reader([line], delimiter=separator, skipinitialspace=True))
    else:
        fields = line.split(separator)
    return list(filter(None, map(str.strip, fields)))


def _is_heading(fields: list[str]) -> bool:
    """A title or column names: no file name, and no label that is a number or a WordNet id."""
    labelled = len(fields) > 1 and (fields[1].isdigit() or WORDNET_ID.match(fields[1]))
    return not labelled and not any(map(is_image_name, fields))


def _row(fields: list[str], number: int, path: Path) -> Row:
    column = next((i for i, field in enumerate(fields) if is_image_name(field)), 0)
    if len(fields) < 2:
        raise InputError(f"{path} line {number} needs a name and a label, but is {fields[0]!r}")
    if column > 2:
        raise InputError(f"{path} line {number} has {column - 1} labels, and one is needed")
    label = fields[column - 1] if column == len(fields) - 1 else fields[column + 1]
    wordnet = WORDNET_ID.match(label)  # Kaggle follows it with bounding boxes
    return Row(number, fields[column], wordnet[0] if wordnet else label)


def _devkit_rows(path: Path) -> Iterator[Row]:
    """The devkit numbers classes in an order of its own, so go through their WordNet ids."""
    from scipy.io.matlab import MatReadError, loadmat

    try:
        with reading(path):
            meta, truth = _devkit_files(path)
        synsets = loadmat(io.BytesIO(meta), squeeze_me=True)["synsets"]
        wordnet_ids = {int(synset["ILSVRC2012_ID"]): str(synset["WNID"]) for synset in synsets}
        labels = [wordnet_ids[int(word)] for word in truth.split()]
    except (KeyError, ValueError, EOFError, zlib.error, tarfile.TarError, MatReadError) as error:
        raise InputError(f"{path} is not a whole ILSVRC2012 devkit: {error!r}") from None
    for number, label in enumerate(labels, start=1):
        yield Row(number, f"ILSVRC2012_val_{number:08}.JPEG", label)


def _devkit_files(path: Path) -> list[bytes]:
    if path.is_dir():
        return [(path / "data" / name).read_bytes() for name in _DEVKIT_FILES]
    refuse_above(path, _MAX_DEVKIT_BYTES)
    with tarfile.open(path) as tar:
        members = {Path(member.name).name: member for member in tar if member.isreg()}
        files = (tar.extractfile(members[name]) for name in _DEVKIT_FILES)
        return [file.read(_MAX_DEVKIT_BYTES) for file in files if file]
