"""How batches reach the step: by a call on a CPU, and through a replayed CUDA graph on a GPU."""

import atexit
import ctypes
import functools
import time
import weakref
from collections import Counter, deque
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..protocol import WARM_UP_STEPS, Images, Job, shape_of
from .step import Step

_Kind = tuple[str, torch.Size]
_SPANS_KEPT = 8  # more than the host is ever ahead by, so that reading the oldest never waits


class CpuRunner:
    def __init__(self) -> None:
        self._forward_seconds = self._busy_seconds = 0.0

    def run(self, step: Step, images: Images, labels: np.ndarray, lr: float | None) -> None:
        started = time.perf_counter()

        def forward_done() -> None:
            self._forward_seconds = time.perf_counter() - started

        rate = None if lr is None else torch.tensor([lr], dtype=torch.float32)
        step(torch.from_numpy(images), torch.tensor(labels, dtype=torch.int64), rate, forward_done)
        self._busy_seconds += time.perf_counter() - started

    def predict(self, model: Callable[[Tensor], Tensor], images: Images) -> np.ndarray:
        started = time.perf_counter()
        logits = model(torch.from_numpy(images)).numpy()
        self._busy_seconds += time.perf_counter() - started
        return logits

    def to_host(self, values: Tensor) -> Tensor:
        return values

    def take_seconds(self) -> tuple[float, float]:
        """Those of the last forward pass, and of all work since the last call."""
        busy, self._busy_seconds = self._busy_seconds, 0.0
        return self._forward_seconds, busy


class _Staging:
    """The memory that a batch passes through, while the step before it still runs."""

    def __init__(self, shape: tuple[int, ...]) -> None:
        self.on_device = torch.empty(shape, dtype=torch.uint8, device="cuda")
        # The allocator may have handed out memory that a queued step still uses.
        self.free = torch.cuda.Event()
        self.free.record()

    @functools.cached_property
    def pinned(self) -> Tensor:
        return torch.empty(self.on_device.shape, dtype=torch.uint8, pin_memory=True)


class _Inlet:
    """Brings batches of one image size to the place that a graph reads."""

    def __init__(self, shape: tuple[int, ...], copying: torch.cuda.Stream) -> None:
        self._images = torch.empty(shape, dtype=torch.uint8, device="cuda")
        self._staging = deque(_Staging(shape) for _ in range(2))
        self._copying = copying

    def feed(self, images: Images) -> Tensor:
        self._staging.rotate()
        staging = self._staging[0]
        staging.free.synchronize()
        if isinstance(images, np.ndarray):
            staging.pinned.copy_(torch.from_numpy(images))
            with torch.cuda.stream(self._copying):
                staging.on_device.copy_(staging.pinned, non_blocking=True)
            torch.cuda.current_stream().wait_stream(self._copying)
        else:
            images.copy_to_external(ctypes.c_void_p(staging.on_device.data_ptr()))
        self._images.copy_(staging.on_device)
        staging.free.record()
        return self._images


class GpuRunner:
    """Calls only queue work, so the host stays ahead of the device."""

    def __init__(self, job: Job) -> None:
        self._captures = job.placement.cuda_graph
        self._inlet = functools.cache(functools.partial(_Inlet, copying=torch.cuda.Stream()))
        self._labels = torch.empty(job.batch_size, dtype=torch.int64, device="cuda")
        self._lr = torch.empty(1, device="cuda")
        self._stream = torch.cuda.Stream()
        # External events stay in a graph, as nodes that record the time.
        self._marks = [
            torch.cuda.Event(enable_timing=True, external=self._captures) for _ in range(2)
        ]
        self._has_trained = False
        self._spans: deque[list[torch.cuda.Event]] = deque()
        self._busy_seconds = 0.0
        # A graph, and what it returns, for each kind of work at each image size.
        self._graphs: dict[_Kind, tuple[torch.cuda.CUDAGraph, Any]] = {}
        self._pool = torch.cuda.graph_pool_handle()
        self._calls: Counter[_Kind] = Counter()

    def run(self, step: Step, images: Images, labels: np.ndarray, lr: float | None) -> None:
        pixels = self._inlet(shape_of(images)).feed(images)
        self._labels.copy_(torch.tensor(labels, dtype=torch.int64).pin_memory(), non_blocking=True)
        self._lr.fill_(lr or 0.0)

        def queue() -> None:
            self._marks[0].record()
            step(pixels, self._labels, None if lr is None else self._lr, self._marks[1].record)

        self._timed(("accumulate" if lr is None else "update", pixels.shape), queue)
        self._has_trained = True

    def predict(self, model: Callable[[Tensor], Tensor], images: Images) -> np.ndarray:
        pixels = self._inlet(shape_of(images)).feed(images)
        logits = self._timed(("predict", pixels.shape), lambda: model(pixels))
        return self.to_host(logits).numpy().copy()

    def to_host(self, values: Tensor) -> Tensor:
        """Waits for the work that is queued so far, and for no other stream."""
        on_host = values.to("cpu", non_blocking=True)
        torch.cuda.current_stream().record_event().synchronize()
        return on_host

    def take_seconds(self) -> tuple[float, float]:
        """Those of the last forward pass, and of all work since the last call."""
        self._count_spans(leave=0)
        busy, self._busy_seconds = self._busy_seconds, 0.0
        forward = self._marks[0].elapsed_time(self._marks[1]) / 1000 if self._has_trained else 0.0
        return forward, busy

    def release_graphs_at_exit(self) -> None:
        """NCCL does not shut down while a graph holds its collectives."""
        alive = weakref.ref(self)  # or a discarded engine would keep all its memory

        def release() -> None:
            if runner := alive():
                runner._graphs.clear()

        atexit.register(release)

    def _timed(self, kind: _Kind, queue: Callable[[], Any]) -> Any:
        span = [torch.cuda.Event(enable_timing=True) for _ in range(2)]
        span[0].record()
        result = self._launch(kind, queue)
        span[1].record()
        self._spans.append(span)
        self._count_spans(leave=_SPANS_KEPT)
        return result

    def _count_spans(self, leave: int) -> None:
        while len(self._spans) > leave:
            start, end = self._spans.popleft()
            end.synchronize()
            self._busy_seconds += start.elapsed_time(end) / 1000

    def _launch(self, kind: _Kind, queue: Callable[[], Any]) -> Any:
        if not self._captures:
            return queue()

        self._calls[kind] += 1
        if self._calls[kind] < WARM_UP_STEPS:  # compiling and connecting cannot be captured
            # On the stream that will be captured, as libraries keep a workspace for each.
            self._stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(self._stream):
                result = queue()
            torch.cuda.current_stream().wait_stream(self._stream)
            return result

        if kind not in self._graphs:
            graph = torch.cuda.CUDAGraph()
            # DALI's and NCCL's threads go on calling CUDA meanwhile.
            with torch.cuda.graph(graph, self._pool, self._stream, "thread_local"):
                self._graphs[kind] = graph, queue()
        graph, result = self._graphs[kind]
        graph.replay()
        return result
