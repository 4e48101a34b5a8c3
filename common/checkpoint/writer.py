"""Says when a checkpoint is due, and writes it while training goes on."""

import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

from ..distributed.cluster import Cluster
from ..engines.protocol import Engine
from ..errors import diverged
from ..model.resnet import Network, is_finite, pack_bn_stats, unpack_bn_stats
from ..settings.saved import to_saved
from ..settings.schema import TrainSettings
from .format import RANK_BN_STATS, Checkpoint, DataIdentity, save_checkpoint

# Each rank's own BN statistics make a resumed run exact. Beyond this many, only their mean is kept.
_MAX_RANK_BN_STATS = 256


class CheckpointWriter:
    def __init__(
        self,
        folder: Path,
        settings: TrainSettings,
        cluster: Cluster,
        network: Network,
        data: DataIdentity,
        saved_step: int,
        on_saved: Callable[[int, float, float], None],
    ) -> None:
        """`on_saved` gets the step, how long training paused, and how long writing took."""
        self._folder = folder
        self._settings = settings
        self._cluster = cluster
        self._network = network
        self._data = data
        self._on_saved = on_saved

        self._thread = ThreadPoolExecutor(1)
        self._writing: Future[None] | None = None
        self._saved_at = time.monotonic()
        self._saved_step = saved_step
        self._is_requested = False

    def falls_due(self) -> bool:
        """True once for each checkpoint, on rank 0, and never while the last is being written."""
        if not self._cluster.is_root or not self._settings.keep_checkpoints or self._is_requested:
            return False
        if self._writing and not self._writing.done():
            return False
        has_failed = bool(self._writing and self._writing.exception())  # the next save says so
        minutes = (time.monotonic() - self._saved_at) / 60
        self._is_requested = has_failed or minutes >= self._settings.checkpoint_minutes
        return self._is_requested

    def save(self, engine: Engine, step: int, clock_seconds: float) -> None:
        """Collective."""
        if not self._settings.keep_checkpoints or step == self._saved_step:
            return
        cluster = self._cluster
        started = time.monotonic()
        self.wait()

        own_stats = pack_bn_stats(engine.state(self._network.bn_stats))
        mean_stats = cluster.allreduce_mean(own_stats)
        keeps_each = cluster.size <= _MAX_RANK_BN_STATS
        rank_stats = cluster.gather_array(own_stats) if keeps_each else mean_stats[None]

        if cluster.is_root:
            state = engine.state() | unpack_bn_stats(mean_stats, self._network)
            state[RANK_BN_STATS] = rank_stats
            paused_seconds = time.monotonic() - started
            checkpoint = Checkpoint(
                step=step,
                seconds=clock_seconds,
                ranks=cluster.size,
                global_batch_size=self._settings.batching(cluster.size).global_batch_size,
                settings=to_saved(self._settings),
                data=self._data,
                state=state,
            )
            self._writing = self._thread.submit(self._write, checkpoint, paused_seconds)
        self._saved_at = time.monotonic()
        self._saved_step = step
        self._is_requested = False

    def wait(self) -> None:
        """Until the last checkpoint is on disk. Raises if it could not be written. Collective."""
        self._cluster.from_root(lambda: self._writing and self._writing.result())

    def close(self) -> None:
        self._thread.shutdown()

    def _write(self, checkpoint: Checkpoint, paused_seconds: float) -> None:
        started = time.monotonic()
        if not is_finite(checkpoint.state):
            raise diverged(checkpoint.step)
        save_checkpoint(self._folder, checkpoint, self._settings.keep_checkpoints)
        self._on_saved(checkpoint.step, paused_seconds, time.monotonic() - started)
