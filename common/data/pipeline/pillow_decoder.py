"""Decodes, crops, resizes and flips with Pillow, where DALI is not installed."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from PIL import Image

from .batches import EncodedBatch


class PillowDecoder:
    description = "Pillow"

    def __init__(self, image_size: int, threads: int) -> None:
        self._size = image_size
        self._threads = threads
        self._pool = ThreadPoolExecutor(threads)

    def submit(self, batch: EncodedBatch) -> Callable[[], np.ndarray]:
        size = (batch.image_size or self._size,) * 2
        pixels = np.empty((len(batch.images), *size, 3), np.uint8)
        # Threads take from one iterator: images differ in cost, and a task for each is too dear.
        indices = iter(range(len(pixels)))

        def fill(_: int) -> None:
            for index in indices:
                image = batch.pillow_crop(index)
                if image.size != size:
                    image = image.resize(size, Image.Resampling.BILINEAR)
                if batch.flips[index]:
                    image = image.transpose(Image.Transpose.FLIP_LEFT_RIGHT)
                pixels[index] = np.asarray(image)

        list(self._pool.map(fill, range(self._threads)))
        return lambda: pixels

    def hand_over(self, batch: EncodedBatch) -> Callable[[], None]:
        """Pillow reads the bytes where they are."""
        return lambda: None
