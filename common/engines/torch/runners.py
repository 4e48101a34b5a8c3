"""How batches reach the step, and how it is timed: by a call on a CPU, and queued on a GPU."""

import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ...data.pipeline.stored import StoredCrops
from ..protocol import EngineConfig, Images, shape_of
from .graphs import Graphs
from .image_store import TorchImageStore
from .staging import StagingBuffers
from .step import Step

_SPANS_KEPT = 8  # more than the host is ever ahead by, so that reading the oldest never waits

Span = tuple[torch.cuda.Event, torch.cuda.Event]


class Times(NamedTuple):
    """The fields of `Totals` that have these names."""

    forward_seconds: float
    busy_seconds: float
    ended_at: float


class CpuRunner:
    def __init__(self) -> None:
        self._started = 0.0
        self._forward_seconds = 0.0
        self._busy_seconds = 0.0

    def accumulate(self, step: Step, images: Images, labels: np.ndarray) -> None:
        with self._busy():
            step.accumulate(_pixels(images), _as_int64(labels), self._forward_done)

    def train(self, step: Step, images: Images, labels: np.ndarray, lr: float) -> None:
        lr_tensor = torch.tensor([lr], dtype=torch.float32)
        with self._busy():
            step.train(_pixels(images), _as_int64(labels), lr_tensor, self._forward_done)

    def forward(self, model: Callable[[Tensor], None], images: Images) -> None:
        with self._busy():
            model(_pixels(images))

    def predict(self, model: Callable[[Tensor], Tensor], images: Images) -> Tensor:
        with self._busy():
            return model(_pixels(images))

    def to_host(self, values: Tensor) -> Callable[[], np.ndarray]:
        return values.clone().numpy

    def queue_times(self) -> Callable[[], Times]:
        times = Times(self._forward_seconds, self._busy_seconds, time.perf_counter())
        self._busy_seconds = 0.0
        return lambda: times

    @contextmanager
    def _busy(self) -> Iterator[None]:
        self._started = time.perf_counter()
        yield
        self._busy_seconds += time.perf_counter() - self._started

    def _forward_done(self) -> None:
        self._forward_seconds = time.perf_counter() - self._started


class GpuRunner:
    """Calls only queue work, so the host stays ahead of the device."""

    def __init__(self, config: EngineConfig) -> None:
        self._captures = config.placement.cuda_graph
        self.graphs = Graphs()

        # The fixed buffers that graphs read.
        self._copy_stream = torch.cuda.Stream()
        self._staging: dict[tuple[int, ...], StagingBuffers] = {}
        self._labels = torch.empty(config.batch_size, dtype=torch.int64, device="cuda")
        self._lr = torch.empty(1, device="cuda")

        # External events stay in a graph, as nodes that record the time. None can be read while a
        # replay is queued, so only each report's first step has them, in a graph of its own.
        self._forward_start = torch.cuda.Event(enable_timing=True, external=self._captures)
        self._forward_end = torch.cuda.Event(enable_timing=True, external=self._captures)
        self._has_timed_step = False
        self._spans: deque[Span] = deque()
        self._busy_seconds = 0.0

    def accumulate(self, step: Step, images: Images, labels: np.ndarray) -> None:
        pixels = self._feed_training(images, labels)
        self._queue("accumulate", pixels, partial(step.accumulate, pixels, self._labels, _nothing))

    def train(self, step: Step, images: Images, labels: np.ndarray, lr: float) -> None:
        pixels = self._feed_training(images, labels)
        self._lr.fill_(lr)
        train = partial(step.train, pixels, self._labels, self._lr)

        def timed() -> None:
            self._forward_start.record()
            train(self._forward_end.record)

        variants = (timed, partial(train, _nothing))
        self._queue("train", pixels, *variants, variant=int(self._has_timed_step))
        self._has_timed_step = True

    def forward(self, model: Callable[[Tensor], None], images: Images) -> None:
        pixels = self._feed(images)
        self._queue("forward", pixels, partial(model, pixels))

    def predict(self, model: Callable[[Tensor], Tensor], images: Images) -> Tensor:
        pixels = self._feed(images)
        return self._queue("predict", pixels, partial(model, pixels))

    def to_host(self, values: Tensor) -> Callable[[], np.ndarray]:
        """The result waits for the work that is queued so far, and for no other stream."""
        on_host = values.to("cpu", non_blocking=True, copy=True)
        copied = torch.cuda.Event(blocking=True)
        copied.record()

        def wait() -> np.ndarray:
            copied.synchronize()
            return on_host.numpy().copy()  # so that the pinned memory is free again

        return wait

    def queue_times(self) -> Callable[[], Times]:
        forward_seconds = 0.0
        if self._has_timed_step:
            self._forward_end.synchronize()  # long past, unless that was the latest step
            forward_seconds = self._forward_start.elapsed_time(self._forward_end) / 1000
        spans = list(self._spans)
        counted = self._busy_seconds

        self._has_timed_step = False
        self._spans.clear()
        self._busy_seconds = 0.0

        def wait() -> Times:
            busy_seconds = counted + sum(map(_seconds_of, spans))
            return Times(forward_seconds, busy_seconds, time.perf_counter())

        return wait

    def _feed(self, images: Images) -> Tensor:
        shape = shape_of(images)
        if shape not in self._staging:
            self._staging[shape] = StagingBuffers(shape, self._copy_stream)
        staging = self._staging[shape]
        if isinstance(images, StoredCrops):
            return _crop(images, staging.images)
        return staging.feed(images)

    def _feed_training(self, images: Images, labels: np.ndarray) -> Tensor:
        pixels = self._feed(images)
        self._labels.copy_(_as_int64(labels).pin_memory(), non_blocking=True)
        return pixels

    def _queue(
        self, kind: str, pixels: Tensor, *variants: Callable[[], Any], variant: int = 0
    ) -> Any:
        start = torch.cuda.Event(enable_timing=True)
        end = torch.cuda.Event(enable_timing=True)
        start.record()
        if self._captures:
            result = self.graphs.run((kind, pixels.shape), variants, variant)
        else:
            result = variants[variant]()
        end.record()

        self._spans.append((start, end))
        if len(self._spans) > _SPANS_KEPT:
            self._busy_seconds += _seconds_of(self._spans.popleft())
        return result


def _pixels(images: Images) -> Tensor:
    return _crop(images) if isinstance(images, StoredCrops) else torch.from_numpy(images)


def _crop(crops: StoredCrops, out: Tensor | None = None) -> Tensor:
    assert isinstance(crops.store, TorchImageStore)
    return crops.store.crop(crops, out)


def _seconds_of(span: Span) -> float:
    start, end = span
    end.synchronize()
    return start.elapsed_time(end) / 1000


def _nothing() -> None:
    pass


def _as_int64(labels: np.ndarray) -> Tensor:
    return torch.tensor(labels, dtype=torch.int64)
