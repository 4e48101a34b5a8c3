"""Finds the training and validation sets inside a download."""

from pathlib import Path

from .sources import KAGGLE_IMAGES

_LAYOUTS = (
    ("ILSVRC2012_img_train.tar", "ILSVRC2012_img_val.tar"),
    ("train", "val"),
    ("train.rec", "val.rec"),
)


def find_splits(root: Path) -> dict[str, Path]:
    """`train` and `val`, or nothing if `root` is not a folder that holds both."""
    for depth in range(len(KAGGLE_IMAGES.parts) + 1):
        folder = root.joinpath(*KAGGLE_IMAGES.parts[depth:])
        for train, val in _LAYOUTS:
            if (folder / train).exists() and (folder / val).exists():
                return {"train": folder / train, "val": folder / val}
    return {}
