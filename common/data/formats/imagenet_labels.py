"""ImageNet's own label files: its devkit, its XML annotations, and one WordNet id a line."""

import io
import re
import tarfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from xml.etree import ElementTree

from ...errors import InputError
from ...files import reading, refuse_above, visible_entries
from ..class_names import WORDNET_ID
from ..dataset import Names
from .tables import Row, read_lines

DEVKIT = "ILSVRC2012_devkit_t12"
_DEVKIT_FILES = ("meta.mat", "ILSVRC2012_validation_ground_truth.txt")
_MAX_DEVKIT_BYTES = 64 << 20
_MAX_ANNOTATION_BYTES = 1 << 20


def is_devkit(path: Path) -> bool:
    if path.is_dir():
        return not any(path.glob("*.xml"))
    return path.name.endswith((".tar.gz", ".tgz", ".tar"))


def annotation_rows(folder: Path) -> Iterator[Row]:
    """An image's class is that of its boxes."""
    _, files = visible_entries(folder)
    for number, path in enumerate((file for file in files if file.suffix == ".xml"), start=1):
        try:
            with reading(path):
                refuse_above(path, _MAX_ANNOTATION_BYTES)
                names = ElementTree.parse(path).findall("object/name")
        except (ElementTree.ParseError, ValueError, LookupError) as error:
            raise InputError(f"{path} is not whole XML: {error}") from None
        classes = {(name.text or "").strip() for name in names} - {""}
        if len(classes) != 1:
            raise InputError(f"{path} names {len(classes)} classes, and one is needed")
        yield Row(number, path.stem, classes.pop())


def wordnet_id_rows(path: Path, images: Names) -> Iterator[Row]:
    """Line n is the class of the n-th image in sorted order."""
    lines = ((number, line.strip().strip('",;')) for number, line in enumerate(read_lines(path), 1))
    labels = [(number, label) for number, label in lines if label]
    if labels and not WORDNET_ID.match(labels[0][1]) and not labels[0][1].isdecimal():
        del labels[0]  # a header
    if labels and all(label.isdecimal() for _, label in labels):
        raise InputError(
            f"{path} has no rows of an image's name and its label, only numbers. ImageNet's bare "
            "ground truth counts classes in the devkit's own order, which is not the training "
            f"set's; give the whole devkit, {DEVKIT}.tar.gz"
        )
    if not labels or not all(WORDNET_ID.match(label) for _, label in labels):
        raise InputError(f"{path} has no rows of an image's name and its label")

    ids = [label for _, label in labels]
    if len(ids) != len(images) or ids == sorted(set(ids)):
        raise InputError(
            f"{path} looks like a list of classes: it has {len(ids):,} WordNet ids, and not one "
            f"for each of the {len(images):,} images"
        )
    names = sorted(images)
    if names != sorted(names, key=lambda name: re.sub(r"\d+", lambda n: n[0].zfill(20), name)):
        raise InputError(
            f"{path} has no image names, and the images sort differently as text and as numbers; "
            "put each one's name before its id"
        )
    for (number, label), name in zip(labels, names, strict=True):
        yield Row(number, name, label)


def devkit_rows(path: Path) -> Iterator[Row]:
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
