"""Runs reading and decoding ahead of the model, on threads of their own."""

import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..dataset import Dataset
from .batches import EncodedBatch, read_batch
from .decoding import Pending
from .sampler import Plan

_Submitted = tuple[Pending, np.ndarray, np.ndarray]


@dataclass(frozen=True)
class Batch:
    images: Any
    labels: np.ndarray
    boxes: np.ndarray  # of the crops, in the images' own pixels


class Batches(Iterator[Batch]):
    waited_seconds: float  # for which `next` has kept its caller

    def close(self) -> None:
        raise NotImplementedError


class Loader(Batches):
    """A batch for each plan. A bad image raises when its batch is asked for."""

    def __init__(
        self,
        data: Dataset,
        plans: Iterable[Plan],
        submit: Callable[[EncodedBatch], Pending],
        depth: int,
        crop_areas: tuple[float, float] = (1.0, 1.0),
    ) -> None:
        self._data = data
        self._plans = iter(plans)
        self._submit = submit
        self._crop_areas = crop_areas

        # One reader copies bytes while the other parses headers.
        self._reader = ThreadPoolExecutor(2)
        self._decoder = ThreadPoolExecutor(1)
        self._ahead = deque(self._request() for _ in range(depth))
        self.waited_seconds = 0.0

    def __next__(self) -> Batch:
        started = time.perf_counter()
        self._ahead.append(self._request())
        submitted = self._ahead.popleft().result()
        if submitted is None:
            raise StopIteration
        pending, labels, boxes = submitted
        batch = Batch(pending(), labels, boxes)
        self.waited_seconds += time.perf_counter() - started
        return batch

    def close(self) -> None:
        self._decoder.shutdown(cancel_futures=True)
        self._reader.shutdown(cancel_futures=True)

    def _request(self) -> Future[_Submitted | None]:
        reading = self._reader.submit(self._read, next(self._plans, None))
        return self._decoder.submit(self._start, reading)

    def _read(self, plan: Plan | None) -> EncodedBatch | None:
        return read_batch(self._data, plan, self._crop_areas) if plan else None

    def _start(self, reading: Future[EncodedBatch | None]) -> _Submitted | None:
        encoded = reading.result()
        return (self._submit(encoded), encoded.labels, encoded.boxes) if encoded else None
