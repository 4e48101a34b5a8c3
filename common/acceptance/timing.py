"""Times an engine's work on synthetic images, for `rn50 bench`."""

import math
import statistics
import time
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import NamedTuple

import numpy as np

from ..distributed.watchdog import Watchdog
from ..engines.protocol import WARM_UP_STEPS, BenchEngine, repeat_batch
from ..files import writing
from ..settings.schema import BenchStepSettings
from ..training.context import RunContext

_LEAST_ROUNDS = 3
_ROUND_SECONDS = 0.5  # long enough that waiting for the device at its end costs nothing
_LR = 1e-4  # small enough that no optimizer diverges on noise


class Seconds(NamedTuple):
    median: float
    least: float
    most: float


def synthetic_step(
    engine: BenchEngine, context: RunContext, settings: BenchStepSettings
) -> Callable[[], object]:
    """The calls that the loop makes for a step, or for a batch of an evaluation."""
    random = np.random.default_rng(context.cluster.rank)
    batching = context.batching
    size = settings.image_size
    images = random.integers(0, 256, (batching.batch_size, size, size, 3), np.uint8)
    labels = random.integers(settings.num_classes, size=batching.batch_size)

    if settings.evaluate:
        return partial(engine.logits, images)
    return partial(repeat_batch, engine, images, labels, _LR, batching.micro_batches)


def measure(
    work: Callable[[], object],
    engine: BenchEngine,
    context: RunContext,
    settings: BenchStepSettings,
    watchdog: Watchdog,
) -> Seconds:
    """What one call takes on the slowest rank. Collective."""
    cluster = context.cluster

    def timed(calls: int) -> float:
        started = time.perf_counter()
        for _ in range(calls):
            work()
        engine.take_totals()
        (slowest,) = cluster.allreduce_max(time.perf_counter() - started)
        watchdog.heartbeat("the timing")
        return slowest / calls

    timed(WARM_UP_STEPS if context.placement.gpu is not None else 1)
    rounds = [timed(1)]
    calls = math.ceil(_ROUND_SECONDS / rounds[0])
    if calls > 1:
        rounds.clear()
    while len(rounds) < _LEAST_ROUNDS or sum(rounds) * calls < settings.seconds:
        rounds.append(timed(calls))

    if path := settings.profile:
        with cluster.sync_errors(), writing(path):
            path.touch()
        with engine.tracing(path) if cluster.is_root else nullcontext():
            timed(2)
    return Seconds(statistics.median(rounds), min(rounds), max(rounds))
