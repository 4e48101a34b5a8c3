"""Reads the rows of a label file: .lst, Kaggle's CSV, "name label" text, or ImageNet's devkit."""

import csv
import io
import re
import tarfile
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from ...errors import InputError
from ...files import reading, refuse_above
from ..classes import WORDNET_ID, without_description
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
_NAME_TITLE = re.compile(r"(image|img|file)[ _]?(id|name|path)?|path|name", re.IGNORECASE)
_LABEL_TITLE = re.compile(r"label|class|category|target|PredictionString", re.IGNORECASE)
_NUMBER = re.compile(r"\d+(\.\d*)?")
_SEVERAL_NUMBERS = re.compile(r"[-\d.]+(\s+[-\d.]+)+")
_AMBIGUOUS = "has several columns that could be the label; head one of them 'label'"
_INCOMPLETE = "needs a name and a label"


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
        heading: list[str] = []
        columns = None
        for number, line in enumerate(iter(lambda: file.readline(_MAX_LINE), ""), start=1):
            if len(line) == _MAX_LINE:
                raise InputError(f"{path} line {number} is longer than {_MAX_LINE:,} characters")
            fields = _split(line.strip(" \n"))
            if not fields or (fields[0].startswith("#") and not any(map(is_image_name, fields))):
                continue
            if columns is None and not _has_titles(heading) and _is_heading(fields):
                heading = fields
                continue
            try:
                columns = columns or _find_columns(fields, heading)
                yield columns.row(number, fields)
            except ValueError as error:
                raise InputError(f"{path} line {number} {error}") from None


class _Columns(NamedTuple):
    """Fixed by the first row, so that a gap in a later one cannot shift its meaning."""

    name: int
    label: int
    width: int

    def row(self, number: int, fields: list[str]) -> Row:
        if len(fields) > self.width:
            raise ValueError("has more columns than the first row")
        padded = fields + [""] * (self.width - len(fields))
        name, label = padded[self.name], padded[self.label]
        if not name or not label:
            raise ValueError(_INCOMPLETE)
        if _SEVERAL_NUMBERS.fullmatch(label):
            raise ValueError(_AMBIGUOUS)
        return Row(number, name, without_description(label))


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
    fields = [field.strip() for field in fields]
    while fields and not fields[-1]:
        fields.pop()
    return fields


def _has_titles(heading: list[str]) -> bool:
    """Column names end the heading; a title above them does not."""
    known = (_NAME_TITLE.fullmatch(f) or _LABEL_TITLE.fullmatch(f) or f == "id" for f in heading)
    return len(heading) > 1 and any(known)


def _is_heading(fields: list[str]) -> bool:
    """A title or column names: no file name, and no label that is a number or a WordNet id."""
    labelled = len(fields) > 1 and any(_NUMBER.fullmatch(f) or WORDNET_ID.match(f) for f in fields)
    return not labelled and not any(map(is_image_name, fields))


def _find_columns(fields: list[str], heading: list[str]) -> _Columns:
    def where(test: Callable[[str], object], cells: list[str] = fields) -> list[int]:
        return [column for column, cell in enumerate(cells) if test(cell)]

    titles = heading if len(heading) >= len(fields) else []
    plain = where(lambda cell: cell and not WORDNET_ID.match(cell))
    name = (where(is_image_name) or where(_NAME_TITLE.fullmatch, titles) or plain or [0])[0]
    others = [column for column in range(where(bool)[0], len(fields)) if column != name]
    # A first column of row numbers, as im2rec and pandas write.
    unnumbered = (
        others[1:]
        if len(others) == 2 and others[0] < name and fields[others[0]].isdigit()
        else others
    )
    for candidates in (where(_LABEL_TITLE.fullmatch, titles), where(WORDNET_ID.match), unnumbered):
        if len(candidates) == 1 and candidates[0] != name:
            return _Columns(name, candidates[0], max(len(fields), len(titles)))
    if not others:
        raise ValueError(_INCOMPLETE)
    raise ValueError(_AMBIGUOUS)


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
