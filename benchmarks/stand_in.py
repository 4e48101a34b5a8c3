"""The real command with an engine and a decoder that only wait: python -m benchmarks.stand_in ...

The engine keeps a device's timeline. A step starts once every rank has queued it and the one before
has ended, as the gradient allreduce makes it, and the host may be two batches ahead, as on a GPU.
The ranks share that timeline through the file $TIMELINE. $STEP_SECONDS gives a step's length.
"""

import json
import os
import sys
import time
from collections import deque
from types import SimpleNamespace

import numpy as np

from common import fit
from common.cli import main
from common.data.pipeline.decoding import DecoderConfig
from common.distributed.hardware import peak_memory_mb
from common.engines import selection
from common.engines.protocol import Engine, Totals
from common.mlperf.rules import Division
from common.model.resnet import Network, Stage
from common.training.loop import Loop

EVALUATION_FRACTION = 0.3  # of a training step's time, for a batch
MOST_STEPS = 1 << 16
_BATCHES_AHEAD = 2


class Moment:
    """When a piece of the device's work ends, which is known once all ranks have queued it."""

    def __init__(self, before, queued_at, seconds):
        self._before = before
        self._queued_at = queued_at  # for a step, a view of every rank's
        self._seconds = seconds
        self._at = None if before else 0.0

    def wait(self):
        if self._at is None:
            before = self._before
            previous = before.wait() if before else 0.0
            while not self._queued_at.all():
                time.sleep(self._seconds / 16)
            self._at = max(previous, self._queued_at.max()) + self._seconds
            self._before = None
        time.sleep(max(self._at - time.perf_counter(), 0))
        return self._at


class WaitingEngine(Engine):
    description = "a stand-in that only waits"

    def __init__(self, config):
        self._config = config
        self._seconds = float(os.environ["STEP_SECONDS"])
        shape = (MOST_STEPS, config.cluster.size)
        self._timeline = np.asarray(np.memmap(os.environ["TIMELINE"], float, "r+", shape=shape))
        self._logits = np.zeros((config.batch_size, config.network.classes), np.float32)
        self._state = {}
        self._queue = deque([Moment(None, None, 0)])
        self._steps = 0
        self._unreported = 0

    def _launch(self, seconds, is_collective):
        while len(self._queue) > _BATCHES_AHEAD:
            self._queue.popleft().wait()
        queued_at = np.array([time.perf_counter()])
        if is_collective:
            self._timeline[self._steps, self._config.cluster.rank] = queued_at[0]
            queued_at = self._timeline[self._steps]
            self._steps += 1
        self._queue.append(Moment(self._queue[-1], queued_at, seconds))
        return self._queue[-1]

    def train_step(self, images, labels, lr):
        self._launch(self._seconds, is_collective=True)
        self._unreported += 1

    def update_bn_stats(self, images):
        self._launch(self._seconds * EVALUATION_FRACTION, is_collective=False)

    def queue_logits(self, images):
        moment = self._launch(self._seconds * EVALUATION_FRACTION, is_collective=False)
        return lambda: moment.wait() and self._logits

    def queue_totals(self):
        steps = self._unreported
        self._unreported = 0
        last = self._queue[-1]
        queued_at = time.perf_counter()
        samples = steps * self._config.batch_size
        times = (self._seconds / 3, steps * self._seconds)
        return lambda: Totals(7.0 * samples, samples, 0, *times, max(last.wait(), queued_at))

    def state(self, names=None):
        return {name: self._state[name] for name in names or self._state}

    def load_state(self, state):
        self._state |= state


def costs_of_the_loop(run):
    """Each rank writes what its process used while the loop ran."""

    def measured(loop):
        started = time.process_time()
        status = run(loop)
        costs = {"cpu_seconds": time.process_time() - started, "peak_mb": peak_memory_mb()}
        with open(f"{os.environ['TIMELINE']}.{loop.cluster.rank}.json", "w") as file:
            json.dump(costs, file)
        return status

    return measured


if __name__ == "__main__":
    device = SimpleNamespace(allreduce=lambda size_bytes: lambda: None, wait=lambda: None)
    module = SimpleNamespace(start=WaitingEngine, open_device=lambda *_: device)
    selection._import = lambda placement: module
    decoder = SimpleNamespace(description="a stand-in", submit=lambda batch: lambda: None)
    DecoderConfig.start = lambda config: decoder
    if os.environ.get("SMALL_STATE"):
        fit.Network = lambda classes: Network(classes, (Stage(8, 1, 1),))
    Division.decide = lambda *_: Division(("a real engine",), keeps_the_method=True)
    Loop.run = costs_of_the_loop(Loop.run)
    sys.exit(main())
