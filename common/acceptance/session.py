"""What the checks of `rn50 accept` share: the workload, the time, and each other's figures."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from ..data.dataset import Dataset
from ..distributed import affinity
from ..distributed.cluster import Cluster
from ..distributed.watchdog import Watchdog
from ..engines.protocol import Device, Engine, Work
from ..engines.selection import connect
from ..model.resnet import Network, State
from ..settings.schema import AcceptSettings
from ..training.context import RunContext
from .baseline import Baseline
from .timing import Timer, synthetic_step

ROUNDS = 12  # of one timing
_LEAST_ROUNDS = 5


@dataclass
class Session:
    settings: AcceptSettings
    context: RunContext
    watchdog: Watchdog
    network: Network
    baseline: Baseline
    data: Dataset | None
    started_at: float

    # Images a second, as far as checks have found them. The first is on rank 0 alone.
    rank_rates: np.ndarray | None = None
    slow_ranks: set[int] = field(default_factory=set)
    job_rate: float | None = None

    @property
    def cluster(self) -> Cluster:
        return self.context.cluster

    @property
    def images_a_step(self) -> int:
        """Of one rank."""
        return self.context.batching.batch_size * self.context.batching.micro_batches

    @cached_property
    def initial_state(self) -> State:
        return self.network.initial_state(0)

    def seconds(self, fraction: float) -> float:
        return fraction * 60 * self.settings.minutes

    def seconds_left(self) -> float:
        """Collective."""
        return self.cluster.broadcast(self.seconds(1) - (time.monotonic() - self.started_at))

    def timer(
        self, work: Work, wait: Work, seconds: float, rounds: int = ROUNDS, alone: bool = False
    ) -> Timer:
        """Whose rounds together take about that long, or longer if one call does. Collective.

        `alone` is for work that each rank does by itself, to be compared with the others'.
        """
        turns = affinity.turns(self.cluster) if alone and self.context.gpu is None else []
        timer = Timer(work, wait, self.cluster, self.watchdog, turns)
        return timer.calibrated(seconds / rounds, on_gpu=self.context.gpu is not None)

    def start_engine(self, group: Cluster, autotunes: bool = True) -> Engine:
        """One that trains with the ranks of this group. Collective in it."""
        self.watchdog.heartbeat("building the network", may_compile=True)
        context = replace(self.context, cluster=group)
        if not autotunes and context.gpu:  # each rank would tune the fast paths its own way
            plain = replace(context.placement, fused=False, compile=False, cuda_graph=False)
            context = replace(context, placement=plain)
        update = self.settings if group.size > 1 else replace(self.settings, bn_group=1)
        return context.start_engine(self.network, self.initial_state, update, autotunes)

    def step_timer(
        self, engine: Engine, seconds: float, rounds: int = ROUNDS, alone: bool = False
    ) -> Timer:
        """Collective."""
        step = synthetic_step(engine, self.settings, self.context.batching)
        return self.timer(step, engine.take_totals, seconds, rounds, alone)

    def rounds_within(self, timer: Timer, seconds: float) -> int:
        """Fewer than usual, where a single call is long. Collective."""
        if timer.calls > 1:
            return ROUNDS
        (round_seconds,) = self.cluster.allreduce_max(timer.round())
        return int(np.clip(seconds / round_seconds, _LEAST_ROUNDS, ROUNDS))

    @contextmanager
    def in_groups(self, group: int) -> Iterator[tuple[Cluster, Device]]:
        """The ranks that give the same number get an allreduce of their own. Collective."""
        ranks = self.cluster.split(group)
        device = connect(self.context.placement, ranks, self.watchdog)
        yield ranks, device
        device.disconnect()
