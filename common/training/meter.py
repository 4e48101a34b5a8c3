"""Counts and times the steps of an epoch over all ranks, and notices divergence."""

import math
import statistics
import time
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ..distributed.cluster import Cluster
from ..engines.protocol import Engine
from ..errors import diverged
from ..settings.schema import Batching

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
    timings: int  # that those rest on


class Meter:
    def __init__(self, engine: Engine, cluster: Cluster, batching: Batching) -> None:
        self._engine = engine
        self._cluster = cluster
        self._batching = batching
        self._skipped_in_a_row = 0
        self.start_epoch(0, 0.0)

    def start_epoch(self, step: int, waited_seconds: float) -> None:
        self._engine.take_totals()  # an evaluation's time is not the epoch's
        self._first_step = self.reported_step = step
        self._started = self._reported_at = time.perf_counter()
        self._waited_before = waited_seconds
        self._loss = 0.0
        self._samples = 0
        self._busy_seconds = 0.0
        self._forward_seconds: list[float] = []

    def interval(self, step: int) -> Interval:
        """Waits for the queued steps. Collective."""
        steps = step - self.reported_step
        own = self._engine.take_totals()
        loss, samples = self._cluster.allreduce_sum(np.array([own.loss, own.samples])).tolist()

        if own.skipped_steps == steps:
            self._skipped_in_a_row += steps
        else:
            self._skipped_in_a_row = 0
        if not math.isfinite(loss) or self._skipped_in_a_row >= _MAX_SKIPPED_IN_A_ROW:
            raise diverged(step)

        now = time.perf_counter()
        images_per_second = steps * self._batching.global_batch_size / (now - self._reported_at)
        self.reported_step = step
        self._reported_at = now

        self._loss += loss
        self._samples += int(samples)
        self._busy_seconds += own.busy_seconds
        self._forward_seconds.append(own.forward_seconds)
        return Interval(_mean_loss(loss, samples), images_per_second, own.skipped_steps)

    def end_epoch(self, waited_seconds: float) -> EpochTimes:
        """Collective."""
        steps = self.reported_step - self._first_step
        seconds = self._reported_at - self._started
        idle = max(seconds - self._busy_seconds, 0)
        # A host that is ahead of its device can wait for images at no cost.
        starved = min(waited_seconds - self._waited_before, idle)
        forward = statistics.median_low(self._forward_seconds) * self._batching.micro_batches

        ranks = self._cluster.allgather(
            _RankTimes(idle / seconds, starved / seconds, forward + starved / steps)
        )
        return EpochTimes(
            loss=_mean_loss(self._loss, self._samples),
            images=self._samples,
            seconds=seconds,
            idle_share=max(rank.idle_fraction for rank in ranks),
            input_wait_share=max(rank.starved_fraction for rank in ranks),
            rank_step_seconds=[rank.step_seconds for rank in ranks],
            timings=len(self._forward_seconds),
        )


class _RankTimes(NamedTuple):
    idle_fraction: float
    starved_fraction: float
    step_seconds: float


def _mean_loss(loss: float, samples: float) -> float | None:
    return loss / samples if samples else None
