"""Counts and times the steps of an epoch over all ranks, and notices divergence."""

import math
import statistics
import time
from dataclasses import dataclass

import numpy as np

from .cluster import Cluster
from .engines.protocol import Learner
from .errors import diverged

# By then the loss scale has fallen from its ceiling to its floor, and no scale can help.
_MAX_SKIPPED_IN_A_ROW = 40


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
    rank_step_seconds: list[float]
    timings: int


class Meter:
    def __init__(self, engine: Learner, cluster: Cluster, global_batch: int) -> None:
        self._engine, self._cluster, self._global_batch = engine, cluster, global_batch
        self._skipped_in_a_row = 0
        self.start_epoch(0, 0.0)

    def start_epoch(self, step: int, waited_seconds: float) -> None:
        self._engine.take_totals()  # an evaluation's time is not the epoch's
        self._first_step = self.reported_step = step
        self._started = self._reported_at = time.perf_counter()
        self._waited_before = waited_seconds
        self._sums = np.zeros(2)
        self._busy_seconds = 0.0
        self._forward_seconds: list[float] = []

    def interval(self, step: int) -> Interval:
        """Waits for the queued steps. Collective."""
        mine, steps = self._engine.take_totals(), step - self.reported_step
        sums = self._cluster.sum(np.array([mine.loss, mine.samples]))
        all_skipped = mine.skipped_steps == steps
        self._skipped_in_a_row = self._skipped_in_a_row + steps if all_skipped else 0
        if not math.isfinite(sums[0]) or self._skipped_in_a_row >= _MAX_SKIPPED_IN_A_ROW:
            raise diverged(step)
        now = time.perf_counter()
        rate = steps * self._global_batch / (now - self._reported_at)
        self.reported_step, self._reported_at = step, now
        self._sums += sums
        self._busy_seconds += mine.busy_seconds
        self._forward_seconds.append(mine.forward_seconds)
        return Interval(_mean_loss(sums), rate, mine.skipped_steps)

    def end_epoch(self, waited_seconds: float, passes_a_step: int) -> EpochTimes:
        """Collective."""
        seconds = self._reported_at - self._started
        idle = max(seconds - self._busy_seconds, 0)
        # A host that is ahead of its device can wait for images at no cost.
        starved = min(waited_seconds - self._waited_before, idle)
        steps = self.reported_step - self._first_step
        alone = statistics.median_low(self._forward_seconds) * passes_a_step + starved / steps

        shares = self._cluster.gather((idle / seconds, starved / seconds, alone))
        idle_shares, starved_shares, alones = zip(*shares, strict=True)
        return EpochTimes(
            loss=_mean_loss(self._sums),
            images=int(self._sums[1]),
            seconds=seconds,
            idle_share=max(idle_shares),
            input_wait_share=max(starved_shares),
            rank_step_seconds=list(alones),
            timings=len(self._forward_seconds),
        )


def _mean_loss(sums: np.ndarray) -> float | None:
    return float(sums[0] / sums[1]) if sums[1] else None
