"""How long the device has been at work. MXNet has no events, so a thread waits for each step."""

import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

from mxnet.ndarray import NDArray


class BusyClock:
    def __init__(self) -> None:
        self._waiter = ThreadPoolExecutor(1)
        self._steps: list[Future[float]] = []
        self._idle_since = 0.0

    def watch(self, queued_at: float, result: NDArray) -> None:
        """`result` is the last thing that a step writes, and nothing else may use it."""
        self._steps.append(self._waiter.submit(self._wait, queued_at, result, ends_step=True))

    def time_part(self, queued_at: float, result: NDArray) -> Future[float]:
        """The seconds from a step's start until it has written this."""
        return self._waiter.submit(self._wait, queued_at, result, ends_step=False)

    def queue_seconds(self) -> Callable[[], float]:
        steps = self._steps
        self._steps = []
        return lambda: sum(step.result() for step in steps)

    def _wait(self, queued_at: float, result: NDArray, ends_step: bool) -> float:
        result.wait_to_read()
        now = time.perf_counter()
        started = max(queued_at, self._idle_since)
        if ends_step:
            self._idle_since = now
        return now - started
