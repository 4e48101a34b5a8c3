"""Decodes a whole data set, and compares its counts with ImageNet's."""

from collections.abc import Iterator, Sequence

import numpy as np

from ...errors import InputError
from .. import imagenet, images
from ..dataset import BadImage, Dataset
from ..formats.records import label_fault
from .scan import Group, scan

# Split: its images, and the fewest and most in a class.
_IMAGENET = {
    "training": (imagenet.TRAIN_SAMPLES, 732, 1300),
    "validation": (imagenet.VAL_SAMPLES, 50, 50),
}
_CLOSE_ENOUGH = 0.05


def find_faults(data: Dataset, threads: int) -> Iterator[list[str | None]]:
    """For each sample in order, in groups: what is wrong with it, or None."""

    def check_group(group: Group) -> list[str | None]:
        found: Sequence[memoryview | None]
        try:
            found = group.read()
        except InputError:  # so read them one by one
            found = [None] * len(group.samples)
        return [
            _fault(data, sample, image) for sample, image in zip(group.samples, found, strict=True)
        ]

    return scan(data, check_group, threads)


def class_counts(data: Dataset) -> dict[str, int]:
    counts = np.bincount(data.labels[data.labels >= 0], minlength=data.class_count)
    return dict(zip(data.class_names or map(str, range(len(counts))), counts.tolist(), strict=True))


def compare_with_imagenet(counts: dict[str, int]) -> tuple[str, list[str]] | None:
    """The split that these counts resemble and how they differ, or None if they resemble none."""
    total = sum(counts.values())
    split = "training" if total > 4 * imagenet.VAL_SAMPLES else "validation"
    expected, fewest, most = _IMAGENET[split]
    if not (_is_near(len(counts), imagenet.CLASSES) or _is_near(total, expected)):
        return None
    differences = []
    if total != expected:
        differences.append(f"{total:,} images, not {expected:,}")
    if len(counts) != imagenet.CLASSES:
        differences.append(f"{len(counts):,} classes, not {imagenet.CLASSES:,}")
    if odd := [name for name, count in counts.items() if not fewest <= count <= most]:
        usual = fewest if fewest == most else f"{fewest} to {most}"
        differences.append(f"{len(odd):,} class(es) without {usual} images, such as {odd[0]}")
    return split, differences


def _fault(data: Dataset, sample: int, image: memoryview | None) -> str | None:
    if data.labels[sample] < 0:
        return str(label_fault(data, sample))
    try:
        images.decode(data.read(np.array([sample]))[0] if image is None else image)
    except BadImage as error:
        return str(data.refusal(sample, error))
    except InputError as error:
        return str(error)
    return None


def _is_near(value: int, expected: int) -> bool:
    return abs(value - expected) <= _CLOSE_ENOUGH * expected
