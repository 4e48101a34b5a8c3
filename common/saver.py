"""Decides when to take a checkpoint, and writes it while training goes on."""

import math
import signal
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

from .checkpoint import Checkpoint, save_checkpoint
from .cluster import Cluster
from .config import ResilienceSettings
from .engines.protocol import Learner
from .errors import diverged
from .resnet import Network, State, pack_statistics, unpack_statistics

# Each rank's own BN statistics make a resumed run exact. Beyond this many, only their mean is kept.
_MAX_RANK_STATISTICS = 256
_RANK_STATISTICS = "rank_statistics"
_STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT)
_ECHO_SECONDS = 1.0  # a terminal and a launcher may both deliver one Ctrl-C


class Saver:
    """`poll`, `save` and `wait` are collective."""

    def __init__(
        self,
        settings: ResilienceSettings,
        folder: Path,
        cluster: Cluster,
        describe: Callable[[int, State], Checkpoint],
        on_saved: Callable[[int, float, float], None],
    ) -> None:
        """`on_saved` gets the step, how long training paused, and how long writing took."""
        self._settings, self._folder, self._cluster = settings, folder, cluster
        self._describe, self._on_saved = describe, on_saved
        self._writer = ThreadPoolExecutor(1)
        self._writing: Future[None] | None = None
        self._saved_at = time.monotonic()
        self._handlers: dict[signal.Signals, Any] = {}
        self.signalled = False

    def catch_signals(self) -> None:
        """Until `close`, a signal only sets `signalled`, and a second Ctrl-C does not wait."""
        noted_at = math.inf

        def note(number: int, _: object) -> None:
            nonlocal noted_at
            if number == signal.SIGINT and time.monotonic() > noted_at + _ECHO_SECONDS:
                raise KeyboardInterrupt
            self.signalled, noted_at = True, min(noted_at, time.monotonic())

        # With no checkpoint to take, a signal may as well end the job at once.
        numbers = _STOP_SIGNALS if self._settings.keep_checkpoints else ()
        self._handlers = {number: signal.signal(number, note) for number in numbers}

    def poll(self) -> tuple[bool, bool]:
        """Whether any rank was told to stop, and whether a checkpoint is due."""
        writing = self._writing
        idle = writing is None or writing.done()
        overdue = time.monotonic() - self._saved_at >= 60 * self._settings.checkpoint_minutes
        due = self._cluster.is_root and idle and overdue and self._settings.keep_checkpoints > 0
        failed = writing is not None and idle and writing.exception() is not None
        # The next save reports a failed write, once the engine has finished its queued steps.
        stop, due = self._cluster.any(self.signalled, due or failed)
        return stop, due

    def save(self, step: int, engine: Learner, network: Network) -> None:
        if not self._settings.keep_checkpoints:
            return
        started = time.monotonic()
        self.wait()
        cluster, mine = self._cluster, pack_statistics(engine.state(network.statistics))
        mean = cluster.mean(mine)
        each = cluster.gather(mine) if cluster.size <= _MAX_RANK_STATISTICS else [mean]
        if cluster.is_root:
            state = engine.state() | unpack_statistics(mean, network)
            state[_RANK_STATISTICS] = np.stack(each)
            paused = time.monotonic() - started
            self._writing = self._writer.submit(self._write, self._describe(step, state), paused)
        self._saved_at = time.monotonic()

    def wait(self) -> None:
        """Until the last checkpoint is on disk. Raises on every rank if it could not be written."""
        self._cluster.from_root(lambda: self._writing and self._writing.result())

    def close(self) -> None:
        self._writer.shutdown()
        for number, handler in self._handlers.items():
            signal.signal(number, handler)

    def _write(self, checkpoint: Checkpoint, paused_seconds: float) -> None:
        started = time.monotonic()
        if not all(np.isfinite(value).all() for value in checkpoint.state.values()):
            raise diverged(checkpoint.step)
        save_checkpoint(self._folder, checkpoint, self._settings.keep_checkpoints)
        self._on_saved(checkpoint.step, paused_seconds, time.monotonic() - started)


def restore(engine: Learner, state: State, network: Network, cluster: Cluster) -> None:
    state = dict(state)
    each = state.pop(_RANK_STATISTICS)
    if len(each) == cluster.size:
        state |= unpack_statistics(each[cluster.rank], network)
    engine.load_state(state)
