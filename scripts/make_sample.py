"""Rebuilds common/sample from Debian's dataset-fashion-mnist: python -m scripts.make_sample"""

import gzip
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image

from common.data.formats.sources import open_dataset
from common.data.tools.pack import pack_dataset
from common.settings.locations import Location

SOURCE = Path("/usr/share/datasets/fashion-mnist")
TARGET = Path(__file__).parent.parent / "common" / "sample"
CLASSES = (
    *("t-shirt", "trouser", "pullover", "dress", "coat"),
    *("sandal", "shirt", "sneaker", "bag", "ankle-boot"),
)
# Split: the source's prefix, and the images taken of each class.
SPLITS = {"train": ("train", 512), "val": ("t10k", 100)}


def read_array(name: str, header_bytes: int) -> np.ndarray:
    return np.frombuffer(gzip.decompress((SOURCE / name).read_bytes()), np.uint8, -1, header_bytes)


def write_split(split: str, prefix: str, count: int, scratch: Path) -> None:
    images = read_array(f"{prefix}-images-idx3-ubyte.gz", 16).reshape(-1, 28, 28)
    labels = read_array(f"{prefix}-labels-idx1-ubyte.gz", 8)
    for label, name in enumerate(CLASSES):
        (scratch / name).mkdir()
        for index in np.flatnonzero(labels == label)[:count]:
            Image.fromarray(images[index]).save(scratch / name / f"{index}.png", optimize=True)
    target = TARGET / f"{split}.rec"
    target.unlink(missing_ok=True)
    pack_dataset(open_dataset(Location(scratch)), target)
    for unneeded in (".sources.lst", ".labels.npy"):
        target.with_suffix(unneeded).unlink()


if __name__ == "__main__":
    for split, (prefix, count) in SPLITS.items():
        with tempfile.TemporaryDirectory() as scratch:
            write_split(split, prefix, count, Path(scratch))
