"""Counts and times the steps over all ranks, and notices divergence, without holding a step up.

The loop only queues a report. The background thread waits for the device, reduces over the ranks
and tells the recorder, while the loop is already some steps further on.
"""

import math
import statistics
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Protocol

import numpy as np

from ..distributed.background import Background
from ..engines.protocol import Engine, Totals
from ..errors import diverged
from ..settings.schema import Batching
from .monitor import Monitor

# By then the loss scale has fallen from its ceiling to its floor, and no scale can help.
_MAX_SKIPPED_IN_A_ROW = 40


@dataclass(frozen=True)
class Position:
    epoch: int
    step: int  # steps done
    lr: float
    waited_seconds: float  # for images, since the run began


@dataclass(frozen=True)
class Interval:
    loss: float | None  # None if every step was skipped
    images_per_second: float
    skipped: int


@dataclass(frozen=True)
class EpochTimes:
    loss: float | None
    images: int
    seconds: float
    idle_share: float  # of the device that stood idle longest
    input_wait_share: float  # as much of a device's idle time as its host spent waiting for images
    # In step with each other, all ranks take equally long. This is the part that each does alone.
    rank_step_seconds: np.ndarray  # on rank 0 only
    timings: int  # that those rest on
    telemetry: dict[str, Any]


class Listener(Protocol):
    def steps_done(self, position: Position, interval: Interval) -> None: ...

    def epoch_measured(self, epoch: int, times: EpochTimes) -> None: ...


@dataclass
class _Epoch:
    """What the background thread has added up so far."""

    start: Position
    started_at: float
    loss: float = 0.0
    samples: int = 0
    busy_seconds: float = 0.0
    forward_seconds: list[float] = field(default_factory=list)


class Meter:
    def __init__(
        self,
        engine: Engine,
        background: Background,
        batching: Batching,
        monitor: Monitor,
        listener: Listener,
    ) -> None:
        self._engine = engine
        self._background = background
        self._batching = batching
        self._monitor = monitor
        self._listener = listener
        self._reports: deque[Future[None]] = deque()
        self.queued_step = 0

        # The background thread's own.
        self._epoch: _Epoch
        self._measured_step = 0
        self._measured_at = 0.0
        self._skipped_in_a_row = 0

    def start_epoch(self, position: Position) -> None:
        self._queue(self._start_epoch, position)

    def report(self, position: Position, ends_epoch: bool) -> None:
        """On the steps since the last report. Collective."""
        self._queue(partial(self._report, ends_epoch=ends_epoch), position)

    @property
    def pending(self) -> int:
        return len(self._reports)

    def settle(self, count: int | None = None) -> None:
        """Waits for that many of the oldest reports, or all, and raises what they found."""
        for _ in range(self.pending if count is None else min(count, self.pending)):
            self._reports.popleft().result()

    def _queue(self, job: Callable[[Position, Totals], None], position: Position) -> None:
        pending = self._engine.queue_totals()
        self._reports.append(self._background.submit(lambda: job(position, pending())))
        self.queued_step = position.step

    def _start_epoch(self, position: Position, since_last_epoch: Totals) -> None:
        """An evaluation's time is not the epoch's."""
        self._epoch = _Epoch(position, since_last_epoch.ended_at)
        self._measured_step = position.step
        self._measured_at = since_last_epoch.ended_at

    def _report(self, position: Position, own: Totals, ends_epoch: bool) -> None:
        steps = position.step - self._measured_step
        sums = self._background.cluster.allreduce_sum(np.array([own.loss, own.samples]))
        loss, samples = sums.tolist()

        if own.skipped_steps == steps:
            self._skipped_in_a_row += steps
        else:
            self._skipped_in_a_row = 0
        if not math.isfinite(loss) or self._skipped_in_a_row >= _MAX_SKIPPED_IN_A_ROW:
            raise diverged(position.step)

        seconds = max(own.ended_at - self._measured_at, own.busy_seconds, 1e-9)
        images_per_second = steps * self._batching.global_batch_size / seconds
        self._measured_step = position.step
        self._measured_at = own.ended_at

        self._monitor.sample()
        epoch = self._epoch
        epoch.loss += loss
        epoch.samples += int(samples)
        epoch.busy_seconds += own.busy_seconds
        epoch.forward_seconds.append(own.forward_seconds)

        # The collectives come first, as the listener may raise on rank 0 alone.
        times = self._epoch_times(position) if ends_epoch else None
        interval = Interval(_mean_loss(loss, samples), images_per_second, own.skipped_steps)
        self._listener.steps_done(position, interval)
        if times:
            self._listener.epoch_measured(position.epoch, times)

    def _epoch_times(self, end: Position) -> EpochTimes:
        cluster = self._background.cluster
        epoch = self._epoch
        seconds = max(self._measured_at - epoch.started_at, epoch.busy_seconds, 1e-9)
        idle = seconds - epoch.busy_seconds
        # A host that is ahead of its device can wait for images at no cost.
        starved = min(end.waited_seconds - epoch.start.waited_seconds, idle)
        forward = statistics.median_low(epoch.forward_seconds) * self._batching.micro_batches
        alone = forward + starved / (end.step - epoch.start.step)

        idle_share, input_wait_share = cluster.allreduce_max(idle / seconds, starved / seconds)
        return EpochTimes(
            loss=_mean_loss(epoch.loss, epoch.samples),
            images=epoch.samples,
            seconds=seconds,
            idle_share=idle_share,
            input_wait_share=input_wait_share,
            rank_step_seconds=cluster.gather_array(np.array([alone], np.float32)).ravel(),
            timings=len(epoch.forward_seconds),
            telemetry=self._monitor.take_epoch(cluster),
        )


def _mean_loss(loss: float, samples: float) -> float | None:
    return loss / samples if samples else None
