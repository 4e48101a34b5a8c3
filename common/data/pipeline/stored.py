"""Decodes each of a rank's images once, and takes all its crops from the copy on the device.

A stored image is the whole picture, squeezed into a square. Boxes are still drawn in the picture's
own pixels, so they are the very ones that the decoder would get. The store fills as the first epoch
asks for images, so decoding overlaps with training, and a resumed run fills it in the same way.
"""

import itertools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any, Protocol

import numpy as np

from ..dataset import Dataset
from . import crops
from .batches import EncodedBatch
from .decoding import Pending
from .loader import Batch, Batches, Loader
from .sampler import Plan

# The columns of a table of crops, in stored pixels. A flipped one starts at its right edge, and has
# a negative width.
ROW, TOP, HEIGHT, LEFT, WIDTH = range(5)
EDGE_SLACK = 1e-3  # of a pixel: one that lies just beside a crop must not be rounded into it


class ImageStore(Protocol):
    size: int

    def put(self, rows: np.ndarray, images: Any, is_resized: np.ndarray | None = None) -> None:
        """`images` come from a decoder. Those that will be resized again are sharpened along the
        axes that `is_resized` marks, which is images x (height, width)."""

    def read(self, crops: "StoredCrops") -> np.ndarray:
        """On the host, for checks. An engine takes `crops` as they are."""


@dataclass(frozen=True)
class StoredCrops:
    store: ImageStore
    table: np.ndarray
    size: int

    @property
    def shape(self) -> tuple[int, ...]:
        return len(self.table), self.size, self.size, 3


class StoredLoader(Batches):
    """A batch for each plan. An evaluation's one crop of each image is stored as it is."""

    def __init__(
        self,
        data: Dataset,
        plans: Iterable[Plan],
        submit: Callable[[EncodedBatch], Pending],
        depth: int,
        store: ImageStore,
        members: np.ndarray,
        crop_areas: tuple[float, float] = (1.0, 1.0),
    ) -> None:
        """`members` are the samples that the plans hold, in order. Each has a row of the store."""
        self._data = data
        self._store = store
        self._members = members
        self._crop_areas = crop_areas
        self._picture_sizes = np.zeros((len(members), 2), np.int64)
        self._is_full = False

        self._plans, ahead = itertools.tee(plans)
        self._decoded = Loader(data, self._plans_to_decode(ahead), submit, depth)
        self.waited_seconds = 0.0

    def __next__(self) -> Batch:
        plan = next(self._plans)
        rows = self._members.searchsorted(plan.samples)
        if not self._is_full:
            self._fill(rows, is_training=plan.draws is not None)

        sizes = self._picture_sizes[rows]
        if plan.draws is None:
            boxes, flips = crops.whole_images(sizes)
        else:
            boxes, flips = crops.random_crops(sizes, plan.draws, self._crop_areas)
        table = crop_table(rows, boxes * np.tile(self._store.size / sizes, 2), flips)

        labels = self._data.labels[plan.samples]
        labels[plan.real :] = -1
        return Batch(
            StoredCrops(self._store, table, plan.image_size or self._store.size), labels, boxes
        )

    def close(self) -> None:
        self._decoded.close()

    def _fill(self, rows: np.ndarray, is_training: bool) -> None:
        decoded = next(self._decoded)
        sizes = decoded.boxes[:, 2:]
        self._store.put(rows, decoded.images, sizes != self._store.size if is_training else None)
        self._picture_sizes[rows] = sizes
        self._is_full = bool(self._picture_sizes.all())
        self.waited_seconds = self._decoded.waited_seconds

    def _plans_to_decode(self, plans: Iterator[Plan]) -> Iterator[Plan]:
        is_planned = np.zeros(len(self._members), bool)
        for plan in plans:
            yield replace(plan, image_size=self._store.size, is_whole=plan.draws is not None)
            is_planned[self._members.searchsorted(plan.samples)] = True
            if is_planned.all():
                return


def crop_table(rows: np.ndarray, boxes: np.ndarray, flips: np.ndarray) -> np.ndarray:
    top, left, height, width = boxes.T
    return np.column_stack(
        [rows, top, height, left + flips * width, np.where(flips, -width, width)]
    )
