"""Runs reading and decoding ahead of the model, on threads of their own."""

import importlib.util
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from ..config import InputSettings
from ..errors import InputError
from .batches import EncodedBatch, read_batch
from .dataset import Dataset
from .pillow_decoder import PillowDecoder
from .sampler import Plan


class Decoder(Protocol):
    description: str

    def decode(self, batch: EncodedBatch) -> Any:
        """uint8 NHWC pixels: a NumPy array, or a DALI tensor list on the GPU."""

    def hand_over(self, batch: EncodedBatch) -> None:
        """All that `decode` does before decoding starts, so that the host's share can be timed."""


@dataclass(frozen=True)
class Batch:
    images: Any
    labels: np.ndarray


def choose_decoder(settings: InputSettings) -> str:
    installed = all(map(importlib.util.find_spec, ("cv2", "nvidia"))) and bool(
        importlib.util.find_spec("nvidia.dali")
    )
    if settings.decoder == "dali" and not installed:
        raise InputError("DALI is not installed: install rn50 with its [dali] extra")
    return settings.decoder or ("dali" if installed else "pillow")


def make_decoder(settings: InputSettings, batch_size: int, cores: int, gpu: int | None) -> Decoder:
    size, threads = settings.image_size, settings.dali_threads or cores
    if choose_decoder(settings) == "pillow":
        return PillowDecoder(size, threads)
    try:
        from .dali_decoder import DaliDecoder
    except ImportError as error:
        raise InputError(
            f"DALI is installed but does not load ({error}); try --decoder pillow"
        ) from None
    return DaliDecoder(size, batch_size, threads, gpu, settings.dali_hw_decoder_load)


class Loader(Iterator[Batch]):
    """A batch for each plan. A bad image raises when its batch is asked for."""

    def __init__(
        self,
        data: Dataset,
        plans: Iterable[Plan],
        decode: Callable[[EncodedBatch], Any],
        depth: int,
        crop_areas: tuple[float, float] = (1.0, 1.0),
    ) -> None:
        self._data, self._plans = data, iter(plans)
        self._decode, self._crop_areas = decode, crop_areas
        # One reader copies bytes while the other parses headers.
        self._reader, self._decoder = ThreadPoolExecutor(2), ThreadPoolExecutor(1)
        self._ahead = deque(self._request() for _ in range(depth))
        self.waited_seconds = 0.0

    def __next__(self) -> Batch:
        started = time.perf_counter()
        self._ahead.append(self._request())
        batch = self._ahead.popleft().result()
        self.waited_seconds += time.perf_counter() - started
        if batch is None:
            raise StopIteration
        return batch

    def close(self) -> None:
        self._decoder.shutdown(cancel_futures=True)
        self._reader.shutdown(cancel_futures=True)

    def _request(self) -> Future[Batch | None]:
        reading = self._reader.submit(self._read, next(self._plans, None))
        return self._decoder.submit(self._finish, reading)

    def _read(self, plan: Plan | None) -> EncodedBatch | None:
        return read_batch(self._data, plan, self._crop_areas) if plan else None

    def _finish(self, reading: Future[EncodedBatch | None]) -> Batch | None:
        encoded = reading.result()
        return Batch(self._decode(encoded), encoded.labels) if encoded else None
