"""How the ranks agree on a step at which to stop or to save, though none waits for another.

A vote travels in the background, and is read when the next is cast. That is some steps later, and
the vote itself says how many: enough to cover PERIOD_SECONDS at the pace of the fastest rank.
"""

import math
import time
from concurrent.futures import Future
from functools import partial
from typing import NamedTuple

from ..distributed.background import Background

PERIOD_SECONDS = 0.25
_MOST_GROWTH = 4  # a host that is filling its device's queue seems far faster than it is


class Outcome(NamedTuple):
    stops: bool = False
    saves: bool = False


class Vote:
    def __init__(self, background: Background, step: int) -> None:
        self._background = background
        self._under_way: Future[list[float]] | None = None
        self._cast_at = time.monotonic()
        self._cast_step = step
        self._next_step = step + 1

    def is_due(self, step: int) -> bool:
        return step >= self._next_step

    def cast(self, step: int, stops: bool, saves: bool) -> Outcome:
        """Returns the outcome of the vote before. Collective."""
        stopped, saved, period = self._under_way.result() if self._under_way else (0, 0, 1)
        now = time.monotonic()
        steps = step - self._cast_step
        wanted = math.ceil(PERIOD_SECONDS * steps / max(now - self._cast_at, 1e-6))

        cluster = self._background.cluster
        ballot = partial(cluster.allreduce_max, stops, saves, min(wanted, _MOST_GROWTH * steps))
        self._under_way = self._background.submit(ballot)
        self._cast_at = now
        self._cast_step = step
        self._next_step = step + max(int(period), 1)
        return Outcome(bool(stopped), bool(saved))
