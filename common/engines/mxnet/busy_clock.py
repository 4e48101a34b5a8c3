"""How long the device has been at work. MXNet has no events, so a thread waits for each step."""

import time
from concurrent.futures import Future, ThreadPoolExecutor

from mxnet.ndarray import NDArray


class BusyClock:
    def __init__(self) -> None:
        self._waiter = ThreadPoolExecutor(1)
        self._steps: list[Future[float]] = []
        self._idle_since = 0.0

    def watch(self, queued_at: float, result: NDArray) -> None:
        """`result` is the last thing that a step writes, and nothing else may use it."""
        self._steps.append(self._waiter.submit(self._wait, queued_at, result))

    def take_seconds(self) -> float:
        seconds = sum(step.result() for step in self._steps)
        self._steps.clear()
        return seconds

    def _wait(self, queued_at: float, result: NDArray) -> float:
        result.wait_to_read()
        started = max(queued_at, self._idle_since)
        self._idle_since = time.perf_counter()
        return self._idle_since - started
