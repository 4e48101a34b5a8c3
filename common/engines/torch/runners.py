"""How batches reach the step, and how it is timed: by a call on a CPU, and queued on a GPU."""

import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..protocol import EngineConfig, Images, shape_of
from .graphs import Graphs
from .staging import StagingBuffers
from .step import Step

_SPANS_KEPT = 8  # more than the host is ever ahead by, so that reading the oldest never waits


class CpuRunner:
    def __init__(self) -> None:
        self._started = 0.0
        self._forward_seconds = 0.0
        self._busy_seconds = 0.0

    def accumulate(self, step: Step, images: Images, labels: np.ndarray) -> None:
        with self._busy():
            step.accumulate(torch.from_numpy(images), _as_int64(labels), self._forward_done)

    def train(self, step: Step, images: Images, labels: np.ndarray, lr: float) -> None:
        lr_tensor = torch.tensor([lr], dtype=torch.float32)
        with self._busy():
            step.train(torch.from_numpy(images), _as_int64(labels), lr_tensor, self._forward_done)

    def forward(self, model: Callable[[Tensor], None], images: Images) -> None:
        with self._busy():
            model(torch.from_numpy(images))

    def predict(self, model: Callable[[Tensor], Tensor], images: Images) -> np.ndarray:
        with self._busy():
            return model(torch.from_numpy(images)).numpy()

    def to_host(self, values: Tensor) -> Tensor:
        return values

    def take_seconds(self) -> tuple[float, float]:
        """Those of the last forward pass, and of all work since the last call."""
        busy_seconds = self._busy_seconds
        self._busy_seconds = 0.0
        return self._forward_seconds, busy_seconds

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

        # External events stay in a graph, as nodes that record the time.
        self._forward_start = torch.cuda.Event(enable_timing=True, external=self._captures)
        self._forward_end = torch.cuda.Event(enable_timing=True, external=self._captures)
        self._has_trained = False
        self._spans: deque[tuple[torch.cuda.Event, torch.cuda.Event]] = deque()
        self._busy_seconds = 0.0

    def accumulate(self, step: Step, images: Images, labels: np.ndarray) -> None:
        pixels = self._feed_training(images, labels)

        def work() -> None:
            self._forward_start.record()
            step.accumulate(pixels, self._labels, self._forward_end.record)

        self._queue("accumulate", pixels, work)

    def train(self, step: Step, images: Images, labels: np.ndarray, lr: float) -> None:
        pixels = self._feed_training(images, labels)
        self._lr.fill_(lr)

        def work() -> None:
            self._forward_start.record()
            step.train(pixels, self._labels, self._lr, self._forward_end.record)

        self._queue("train", pixels, work)

    def forward(self, model: Callable[[Tensor], None], images: Images) -> None:
        pixels = self._feed(images)
        self._queue("forward", pixels, lambda: model(pixels))

    def predict(self, model: Callable[[Tensor], Tensor], images: Images) -> np.ndarray:
        pixels = self._feed(images)
        logits = self._queue("predict", pixels, lambda: model(pixels))
        return self.to_host(logits).numpy().copy()

    def to_host(self, values: Tensor) -> Tensor:
        """Waits for the work that is queued so far, and for no other stream."""
        on_host = values.to("cpu", non_blocking=True)
        torch.cuda.current_stream().record_event().synchronize()
        return on_host

    def take_seconds(self) -> tuple[float, float]:
        """Those of the last forward pass, and of all work since the last call."""
        self._count_spans(leave=0)
        busy_seconds = self._busy_seconds
        self._busy_seconds = 0.0
        if not self._has_trained:
            return 0.0, busy_seconds
        return self._forward_start.elapsed_time(self._forward_end) / 1000, busy_seconds

    def _feed(self, images: Images) -> Tensor:
        shape = shape_of(images)
        if shape not in self._staging:
            self._staging[shape] = StagingBuffers(shape, self._copy_stream)
        return self._staging[shape].feed(images)

    def _feed_training(self, images: Images, labels: np.ndarray) -> Tensor:
        pixels = self._feed(images)
        self._labels.copy_(_as_int64(labels).pin_memory(), non_blocking=True)
        self._has_trained = True
        return pixels

    def _queue(self, kind: str, pixels: Tensor, work: Callable[[], Any]) -> Any:
        start = torch.cuda.Event(enable_timing=True)
        end = torch.cuda.Event(enable_timing=True)
        start.record()
        result = self.graphs.run((kind, pixels.shape), work) if self._captures else work()
        end.record()

        self._spans.append((start, end))
        self._count_spans(leave=_SPANS_KEPT)
        return result

    def _count_spans(self, leave: int) -> None:
        while len(self._spans) > leave:
            start, end = self._spans.popleft()
            end.synchronize()
            self._busy_seconds += start.elapsed_time(end) / 1000


def _as_int64(labels: np.ndarray) -> Tensor:
    return torch.tensor(labels, dtype=torch.int64)
