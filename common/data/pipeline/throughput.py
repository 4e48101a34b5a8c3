"""Times the training input with no model behind it."""

import itertools
import time
from collections.abc import Callable
from contextlib import closing
from typing import Any

from ...files import Progress
from ..dataset import Dataset
from .batches import EncodedBatch
from .loader import Loader
from .sampler import Sampler


def images_per_second(
    data: Dataset,
    sampler: Sampler,
    stage: Callable[[EncodedBatch], Any],
    depth: int,
    crop_areas: tuple[float, float],
    seconds: float,
    seed: int = 0,
) -> float:
    plans = sampler.training(seed, epoch=1, batches=itertools.count())
    with closing(Loader(data, plans, stage, depth, crop_areas)) as loader:
        for _ in range(depth + 1):  # start-up, and whatever was made ahead during it
            next(loader)

        started = time.perf_counter()
        batches = 0
        while (elapsed := time.perf_counter() - started) < seconds or not batches:
            next(loader)
            batches += 1
            Progress.note()
    return batches * sampler.batch_size / elapsed
