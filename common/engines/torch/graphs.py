"""Replays work as CUDA graphs, so that a step's thousand launches cost the host one.

A graph records kernels with their addresses and scalar arguments. Work can therefore be captured
only if it
- reads its inputs from fixed buffers, which the caller fills first: pixels, labels and lr;
- never reads a value on the host, so it has no `if` on a tensor (see update_rule.py);
- has already compiled, autotuned and connected, which the first calls do eagerly.

Each kind of work at each shape has its own graph. They run one at a time and share a memory pool,
so a graph's result holds only until the next replay. See "CUDA Graphs" in PyTorch's CUDA notes.
"""

import atexit
import weakref
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch

from ..protocol import WARM_UP_STEPS


class _Captured(NamedTuple):
    graph: torch.cuda.CUDAGraph
    result: Any


class Graphs:
    def __init__(self) -> None:
        self._stream = torch.cuda.Stream()
        self._pool = torch.cuda.graph_pool_handle()
        self._calls: Counter[Hashable] = Counter()
        self._captured: dict[Hashable, list[_Captured]] = {}

    def run(self, kind: Hashable, variants: Sequence[Callable[[], Any]], variant: int) -> Any:
        """The variants launch the same kernels, and share a warm-up. All ranks take one."""
        self._calls[kind] += 1
        if self._calls[kind] < WARM_UP_STEPS:
            return self._warm_up(variants[variant])

        if kind not in self._captured:
            self._captured[kind] = list(map(self._capture, variants))
        graph, result = self._captured[kind][variant]
        graph.replay()
        return result

    def release_at_exit(self) -> None:
        """NCCL does not shut down while a graph holds its collectives."""
        alive = weakref.ref(self)  # or a discarded engine would keep all its memory

        def release() -> None:
            if graphs := alive():
                graphs._captured.clear()

        atexit.register(release)

    def _warm_up(self, work: Callable[[], Any]) -> Any:
        """On the stream that will be captured, as libraries keep a workspace for each."""
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            result = work()
        torch.cuda.current_stream().wait_stream(self._stream)
        return result

    def _capture(self, work: Callable[[], Any]) -> _Captured:
        graph = torch.cuda.CUDAGraph()
        # DALI's and NCCL's threads go on calling CUDA meanwhile.
        with torch.cuda.graph(graph, self._pool, self._stream, capture_error_mode="thread_local"):
            result = work()
        return _Captured(graph, result)
