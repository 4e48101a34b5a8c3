"""What `train` and `eval` do before any tensor exists: quick checks, then the slow imports."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

import numpy as np

from .cluster import Cluster
from .config import EvalSettings, StepSettings, UpdateSettings
from .data.batches import made_up_batch
from .data.loader import Decoder, choose_decoder, make_decoder
from .data.locations import Location
from .engines.choice import Machine, import_engine, place
from .engines.protocol import Engine, Job, Learner, Placement
from .errors import InputError
from .resnet import Network, State

# On a GPU, two steps compile and autotune, and the third runs as all later ones will.
WARM_UP_STEPS = 3


@dataclass(frozen=True)
class Rig:
    """One rank's checked choices, from which its engine and decoders are made."""

    settings: StepSettings | EvalSettings
    cluster: Cluster
    placement: Placement
    batch_size: int
    accumulate: int
    cores: int

    @classmethod
    def check(
        cls, settings: StepSettings | EvalSettings, cluster: Cluster, data: Iterable[Location]
    ) -> "Rig":
        """Collective."""
        accumulate = settings.accumulate if isinstance(settings, StepSettings) else 1
        machine = Machine.probe(settings, cluster)
        with cluster.agreement():
            for location in data:
                location.paths()
            batch_size = settings.rank_batch_size(cluster.size, accumulate)
            choose_decoder(settings)
            placement = place(settings, machine, cluster)
        choices = cluster.gather(f"{placement.engine} in {placement.dtype} on {placement.device}")
        with cluster.agreement():
            if len(set(choices)) > 1:
                raise InputError(
                    f"the ranks chose {' and '.join(sorted(set(choices)))}; "
                    "give --engine, --dtype and --device"
                )
        return cls(settings, cluster, placement, batch_size, accumulate, machine.cores)

    @property
    def global_batch(self) -> int:
        return self.batch_size * self.cluster.size * self.accumulate

    def import_framework(self) -> None:
        """Collective."""
        with self.cluster.agreement():
            import_engine(self.placement)

    def decoder(self) -> Decoder:
        """Collective."""
        with self.cluster.agreement():
            return make_decoder(self.settings, self.batch_size, self.cores, self.placement.gpu)

    def engine(self, network: Network, state: State, update: UpdateSettings | None) -> Engine:
        """Collective."""
        size = self.settings.image_size
        job = Job(network, size, self.batch_size, self.placement, self.cluster, update)
        engine = import_engine(self.placement)(job)
        engine.load_state(state)
        return engine

    def warm_up(
        self, engine: Engine, train_decoder: Decoder, val_decoder: Decoder, sides: Iterable[int]
    ) -> None:
        """Compile, autotune and allocate on made-up data, then undo every change. Collective."""
        state, batch = engine.state(), made_up_batch(self.batch_size)
        for side in sorted(set(sides), reverse=True):  # the smaller reuse the memory of the largest
            images = train_decoder.decode(replace(batch, side=side))
            for _ in range(1 if self.placement.gpu is None else WARM_UP_STEPS):
                if self.accumulate > 1:
                    engine.train_step(images, batch.labels, lr=None)
                engine.train_step(images, batch.labels, lr=1e-6)
        engine.logits(val_decoder.decode(batch))
        engine.take_totals()
        engine.load_state(state)

    def compile_kernels(self, network: Network) -> None:
        """On one block of the network, for when the rest must wait until the data is open."""
        block = Network(network.classes, ((network.stem.outputs, 1, 1),))
        job = Job(block, 64, 8, self.placement, Cluster(), UpdateSettings())
        if job.uses_kernels:
            engine = import_engine(self.placement)(job)
            engine.train_step(np.zeros(job.image_shape, np.uint8), np.zeros(8, np.int32), lr=1.0)
            engine.take_totals()

    def describe(self, engine: Learner, decoder: Decoder | None = None) -> str:
        placement = self.placement
        return (
            f"Engine {placement.engine}: {engine.description}; {self.cluster.size} rank(s) of "
            f"{placement.threads} thread(s) on {placement.device_name}"
        ) + (f"; input by {decoder.description}" if decoder else "")
