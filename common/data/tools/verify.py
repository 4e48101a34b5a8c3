"""Decodes a whole data set, and compares its counts with ImageNet's."""

from collections.abc import Iterator

import numpy as np

from ...errors import InputError
from .. import images
from ..classes import IMAGENET_CLASSES, IMAGENET_TRAIN_SAMPLES, IMAGENET_VAL_SAMPLES
from ..dataset import BadImage, Dataset
from ..formats.records import label_fault
from .parallel import map_ahead

_SAMPLES_A_TASK = 32
# Split: its images, and the fewest and most in a class.
_IMAGENET = {
    "training": (IMAGENET_TRAIN_SAMPLES, 732, 1300),
    "validation": (IMAGENET_VAL_SAMPLES, 50, 50),
}
_CLOSE_ENOUGH = 0.05


def find_faults(data: Dataset, threads: int) -> Iterator[list[str | None]]:
    """For each sample in order, in groups: what is wrong with it, or None."""

    def check_group(first: int) -> list[str | None]:
        return [_fault(data, s) for s in range(first, min(first + _SAMPLES_A_TASK, len(data)))]

    return map_ahead(check_group, range(0, len(data), _SAMPLES_A_TASK), threads)


def class_counts(data: Dataset) -> dict[str, int]:
    counts = np.bincount(data.labels[data.labels >= 0], minlength=data.class_count)
    return dict(zip(data.class_names or map(str, range(len(counts))), counts.tolist(), strict=True))


def compare_with_imagenet(counts: dict[str, int]) -> tuple[str, list[str]] | None:
    """The split that these counts resemble and how they differ, or None if they resemble none."""
    total = sum(counts.values())
    split = "training" if total > 4 * IMAGENET_VAL_SAMPLES else "validation"
    expected, fewest, most = _IMAGENET[split]
    if not (_is_near(len(counts), IMAGENET_CLASSES) or _is_near(total, expected)):
        return None
    differences = []
    if total != expected:
        differences.append(f"{total:,} images, not {expected:,}")
    if len(counts) != IMAGENET_CLASSES:
        differences.append(f"{len(counts):,} classes, not {IMAGENET_CLASSES:,}")
    if odd := [name for name, count in counts.items() if not fewest <= count <= most]:
        usual = fewest if fewest == most else f"{fewest} to {most}"
        differences.append(f"{len(odd):,} class(es) without {usual} images, such as {odd[0]}")
    return split, differences


def _fault(data: Dataset, sample: int) -> str | None:
    if data.labels[sample] < 0:
        return str(label_fault(data, sample))
    try:
        images.decode(data.read(np.array([sample]))[0])
    except BadImage as error:
        return str(data.refusal(sample, error))
    except InputError as error:
        return str(error)
    return None


def _is_near(value: int, expected: int) -> bool:
    return abs(value - expected) <= _CLOSE_ENOUGH * expected
