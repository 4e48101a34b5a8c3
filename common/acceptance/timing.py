"""Times work on every rank at once, for `rn50 bench`, `doctor` and `accept`."""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from ..distributed.affinity import running_on
from ..distributed.cluster import Cluster
from ..distributed.watchdog import Watchdog
from ..engines.protocol import WARM_UP_STEPS, Engine, Work, repeat_batch
from ..settings.schema import Batching, BenchStepSettings

STEP_DEFAULTS = {"batch_size": 32, "global_batch_size": None}
_LR = 1e-4  # small enough that no optimizer diverges on noise


@dataclass(frozen=True)
class Timer:
    """Times rounds of calls. The ranks start each round together, and make equally many calls."""

    work: Work
    wait: Callable[[], object]
    cluster: Cluster
    watchdog: Watchdog
    # Unbound CPU ranks own no cores, and a neighbour can slow one core by a quarter for seconds.
    # So each round is repeated on each of these sets of CPUs.
    turns: Sequence[set[int]] = ()
    calls: int = 1

    def calibrated(self, round_seconds: float, on_gpu: bool) -> "Timer":
        """Warms up, and finds how many calls fill a round. Collective."""
        self.watchdog.heartbeat("the warm-up", may_compile=True)
        for _ in range(WARM_UP_STEPS if on_gpu else 1):
            self.work()
        self.wait()

        # One call alone would also time the wait for it.
        round_seconds /= len(self.turns) or 1
        calls = 1
        while True:
            timer = replace(self, calls=calls)
            (seconds,) = self.cluster.allreduce_max(timer.round())
            if seconds * calls >= round_seconds / 8:
                calls = max(round(round_seconds / seconds), 1)
                return replace(self, calls=calls)
            calls = max(4 * calls, math.ceil(round_seconds / 8 / max(seconds, 1e-6)))

    def round(self, under_load: Callable[[], object] = lambda: None) -> float:
        """This rank's seconds for one call. Collective."""
        if not self.turns:
            return self._time_calls(under_load)

        seconds = []
        for cpus in self.turns:
            with running_on(cpus):
                seconds.append(self._time_calls(under_load))
        return sum(seconds) / len(seconds)

    def _time_calls(self, under_load: Callable[[], object]) -> float:
        self.cluster.barrier()
        started = time.perf_counter()
        for _ in range(self.calls):
            self.work()
            self.watchdog.heartbeat("the timing")
        under_load()
        self.wait()
        return (time.perf_counter() - started) / self.calls

    def rates(self, rounds: int, amount: float = 1.0) -> np.ndarray:
        """ranks x rounds, of `amount` a call, each second. It has no rows but on rank 0."""
        return self.cluster.gather_array(amount / np.array([self.round() for _ in range(rounds)]))


def synthetic_step(
    engine: Engine, settings: BenchStepSettings, batching: Batching, seed: int = 0
) -> Work:
    """The calls that the loop makes for a step, or for a batch of an evaluation."""
    random = np.random.default_rng(seed)
    size = settings.image_size
    images = random.integers(0, 256, (batching.batch_size, size, size, 3), np.uint8)
    labels = random.integers(settings.num_classes, size=batching.batch_size)

    if settings.evaluate:
        return partial(engine.queue_logits, images)
    return partial(repeat_batch, engine, images, labels, _LR, batching.micro_batches)
