"""Made-up JPEGs with ImageNet's counts and spread of sizes, for a rehearsal without the download.

A small pool of files is used over and over, as encoding a million would take hours. The quantiles
are those of 1,000 ImageNet files, one of each class, which weigh 110 kB on average.
"""

import io
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image

from .. import imagenet
from ..dataset import Dataset, SequentialStore

SOURCE = "synthetic:imagenet"
_POOL = 128
_SHARES = (0, 0.02, 0.1, 0.25, 0.5, 0.75, 0.9, 0.96, 0.99, 1)
_LONGER_SIDES = (75, 170, 350, 500, 500, 500, 594, 799, 1095, 2400)
_WIDTHS_OVER_HEIGHTS = (0.42, 0.65, 0.71, 0.96, 1.33, 1.47, 1.5, 1.54, 2, 3.42)
# The deviation of the grain that gives ImageNet's quantiles of bytes a pixel.
_GRAINS = (0, 0.3, 1, 2.5, 7.5, 15, 24, 35, 47, 80)
_QUALITY = 96


@dataclass(frozen=True)
class SyntheticStore(SequentialStore):
    split: str
    count: int
    seed: int

    def stream(self, random: np.random.Generator | None) -> Iterator[tuple[int, memoryview]]:
        pool = _pool(np.random.default_rng(self.seed))
        order = np.arange(self.count) if random is None else random.permutation(self.count)
        for sample in order.tolist():
            yield sample, pool[sample % _POOL]

    def describe(self, sample: int) -> str:
        return f"{SOURCE} {self.source_name(sample)}"

    def source_name(self, sample: int) -> str:
        return f"{self.split}_{sample}.JPEG"

    def find(self, text: str) -> int | None:
        return None


def synthetic_imagenet(fraction: float) -> dict[str, Dataset]:
    """Both splits. However small the fraction, each has every class."""
    splits = {}
    for split, whole in (("val", imagenet.VAL_SAMPLES), ("train", imagenet.TRAIN_SAMPLES)):
        count = max(round(fraction * whole), imagenet.CLASSES)
        labels = np.arange(count, dtype=np.int32) % imagenet.CLASSES
        store = SyntheticStore(split, count, seed=whole)
        splits[split] = Dataset(
            Path(SOURCE), store, labels, f"a made-up {split} set", synthetic=True
        )
    return splits


def _pool(random: np.random.Generator) -> list[memoryview]:
    def spread(quantiles: tuple[float, ...]) -> np.ndarray:
        return random.permutation(np.interp((np.arange(_POOL) + 0.5) / _POOL, _SHARES, quantiles))

    pool = []
    for side, aspect, grain in zip(
        spread(_LONGER_SIDES), spread(_WIDTHS_OVER_HEIGHTS), spread(_GRAINS), strict=True
    ):
        width = round(side * min(aspect, 1))
        height = round(side / max(aspect, 1))
        coarse = Image.fromarray(random.integers(0, 256, (6, 8, 3), np.uint8))
        noise = grain * random.standard_normal((height, width, 1), np.float32)
        pixels = (np.asarray(coarse.resize((width, height))) + noise).clip(0, 255)
        jpeg = io.BytesIO()
        Image.fromarray(pixels.astype(np.uint8)).save(jpeg, "JPEG", quality=_QUALITY)
        pool.append(memoryview(jpeg.getvalue()))
    return pool
