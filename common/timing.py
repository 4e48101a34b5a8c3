"""Times an engine's work on made-up images, for `rn50 bench`."""

import math
import statistics
import time
from collections.abc import Callable
from contextlib import nullcontext
from typing import NamedTuple

import numpy as np

from .config import BenchStepSettings
from .engines.protocol import WARM_UP_STEPS, Engine
from .files import writing
from .startup import Rig

_LEAST_ROUNDS = 3
_ROUND_SECONDS = 0.5  # long enough that waiting for the device at its end costs nothing
_RATE = 1e-4  # small enough that no optimizer diverges on noise


class Seconds(NamedTuple):
    median: float
    least: float
    most: float


def made_up_step(engine: Engine, rig: Rig, settings: BenchStepSettings) -> Callable[[], object]:
    """The calls that the loop makes for a step, or for a batch of an evaluation."""
    random, size = np.random.default_rng(rig.cluster.rank), settings.image_size
    images = random.integers(0, 256, (rig.batch_size, size, size, 3), np.uint8)
    labels = random.integers(settings.num_classes, size=rig.batch_size)

    def step() -> None:
        for passes_left in reversed(range(rig.accumulate)):
            engine.train_step(images, labels, None if passes_left else _RATE)

    return (lambda: engine.logits(images)) if settings.evaluate else step


def measure(
    work: Callable[[], object], engine: Engine, rig: Rig, settings: BenchStepSettings
) -> Seconds:
    """What one call takes on the slowest rank. Collective."""
    cluster = rig.cluster

    def timed(calls: int) -> float:
        started = time.perf_counter()
        for _ in range(calls):
            work()
        engine.take_totals()
        return max(cluster.gather(time.perf_counter() - started)) / calls

    timed(WARM_UP_STEPS if rig.placement.gpu is not None else 1)
    rounds = [timed(1)]
    calls = math.ceil(_ROUND_SECONDS / rounds[0])
    if calls > 1:
        rounds.clear()
    while len(rounds) < _LEAST_ROUNDS or sum(rounds) * calls < settings.seconds:
        rounds.append(timed(calls))
    if path := settings.profile:
        with cluster.agreement(), writing(path):
            path.touch()
        with engine.tracing(path) if cluster.is_root else nullcontext():
            timed(2)
    return Seconds(statistics.median(rounds), min(rounds), max(rounds))
