"""How batches reach the step: by a call on a CPU, and through a replayed CUDA graph on a GPU."""

import ctypes
import functools
import time
from collections import Counter, deque

import numpy as np
import torch
from torch import Tensor

from ..protocol import Images, Job, shape_of
from .step import Step

_STEPS_BEFORE_CAPTURE = 2  # compiling, autotuning and connecting cannot be captured


class CpuRunner:
    def __init__(self) -> None:
        self._forward_seconds = 0.0

    def on_device(self, images: Images) -> Tensor:
        return torch.from_numpy(images)

    def run(self, step: Step, images: Images, labels: np.ndarray, lr: float | None) -> None:
        started = time.perf_counter()

        def forward_done() -> None:
            self._forward_seconds = time.perf_counter() - started

        rate = None if lr is None else torch.tensor([lr], dtype=torch.float32)
        step(self.on_device(images), torch.tensor(labels, dtype=torch.int64), rate, forward_done)

    def forward_seconds(self) -> float:
        return self._forward_seconds


class _Inlet:
    """The device memory that batches of one image size pass through."""

    def __init__(self, shape: tuple[int, ...]) -> None:
        self.images = torch.empty(shape, dtype=torch.uint8, device="cuda")
        self.staging = deque((torch.empty_like(self.images), torch.cuda.Event()) for _ in range(2))


class GpuRunner:
    """Calls only queue work, so the host stays ahead of the device."""

    def __init__(self, job: Job) -> None:
        self._captures, self._inlet = job.placement.cuda_graph, functools.cache(_Inlet)
        self._labels = torch.empty(job.batch_size, dtype=torch.int64, device="cuda")
        self._lr = torch.empty(1, device="cuda")
        self._copying, self._stream = torch.cuda.Stream(), torch.cuda.Stream()
        # External events stay in a graph, as nodes that record the time.
        self._marks = [
            torch.cuda.Event(enable_timing=True, external=self._captures) for _ in range(2)
        ]
        # One graph for each image size, with the update and without.
        self._graphs: dict[tuple[int, bool], torch.cuda.CUDAGraph] = {}
        self._pool = torch.cuda.graph_pool_handle()
        self._calls: Counter[tuple[int, bool]] = Counter()

    def on_device(self, images: Images) -> Tensor:
        """The copy overlaps the step before, so it must not fill a buffer that is still read."""
        inlet = self._inlet(shape_of(images))
        inlet.staging.rotate()
        buffer, free = inlet.staging[0]
        free.synchronize()
        if isinstance(images, np.ndarray):
            with torch.cuda.stream(self._copying):
                buffer.copy_(torch.from_numpy(images))
        else:
            images.copy_to_external(ctypes.c_void_p(buffer.data_ptr()))
        inlet.images.copy_(buffer)
        free.record()
        return inlet.images

    def run(self, step: Step, images: Images, labels: np.ndarray, lr: float | None) -> None:
        pixels, rate = self.on_device(images), None if lr is None else self._lr
        kind = (pixels.shape[1], lr is not None)
        self._labels.copy_(torch.tensor(labels, dtype=torch.int64).pin_memory(), non_blocking=True)
        self._lr.fill_(lr or 0.0)

        def queue() -> None:
            self._marks[0].record()
            step(pixels, self._labels, rate, self._marks[1].record)

        self._calls[kind] += 1
        if not self._captures:
            queue()
        elif self._calls[kind] <= _STEPS_BEFORE_CAPTURE:
            # On the stream that will be captured, as libraries keep a workspace for each.
            self._stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(self._stream):
                queue()
            torch.cuda.current_stream().wait_stream(self._stream)
        else:
            if kind not in self._graphs:
                self._graphs[kind] = graph = torch.cuda.CUDAGraph()
                # DALI's and NCCL's threads go on calling CUDA meanwhile.
                with torch.cuda.graph(graph, self._pool, self._stream, "thread_local"):
                    queue()
            self._graphs[kind].replay()

    def forward_seconds(self) -> float:
        torch.cuda.synchronize()
        return self._marks[0].elapsed_time(self._marks[1]) / 1000 if self._calls else 0.0

    def release_graphs(self) -> None:
        """NCCL does not shut down while a graph holds its collectives."""
        self._graphs.clear()
