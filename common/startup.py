"""What `train` and `eval` do before any tensor exists: quick checks, then the slow imports."""

from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, replace
from math import inf

import numpy as np

from .cluster import Cluster
from .config import MAX_BATCH, EvalSettings, StepSettings, UpdateSettings
from .data.batches import made_up_batch
from .data.decoding import Decoder, Decoding
from .data.locations import Location
from .engines.choice import Machine, import_engine, place
from .engines.ladder import step_ladder
from .engines.protocol import WARM_UP_STEPS, Engine, Job, Learner, Placement
from .errors import InputError
from .gpus import Gpu, claim_gpu
from .resnet import Network, State
from .selftest import SelfTest
from .versions import machine_identity

Say = Callable[[str], None]

# What the plain 16-bit step needs: 21 GB for 400 images of 224 px, and a little to spare.
_BYTES_A_PIXEL = 1100
_RESERVED_BYTES = 4 << 30  # for weights, workspaces, NCCL and DALI


def room_for_images(settings: StepSettings, cluster: Cluster) -> int:
    """The largest batch that fits every rank's device. Collective."""
    _, gpu = claim_gpu(settings.device, cluster, settings.gpu_list)
    return min(cluster.gather(images_that_fit(settings, gpu) if gpu else MAX_BATCH))


def images_that_fit(settings: StepSettings, gpu: Gpu) -> int:
    each = _BYTES_A_PIXEL * settings.image_size**2 * (2 if settings.dtype == "float32" else 1)
    free = max(gpu.memory_bytes - _RESERVED_BYTES, gpu.memory_bytes // 4)
    return max(free // each, 1)


@dataclass(frozen=True)
class Rig:
    """One rank's checked choices, from which its engine and decoders are made."""

    settings: StepSettings | EvalSettings
    cluster: Cluster
    placement: Placement
    batch_size: int
    accumulate: int
    decoding: Decoding
    gpu: Gpu | None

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
            decoding = Decoding.first_choice(settings, batch_size, machine.cores, machine.gpu_index)
            placement = place(settings, machine, cluster)
        # What one rank lacks, none takes, so that all have the same ladders to climb.
        unfused, no_dali = cluster.any(not placement.fused, decoding.library == "pillow")
        placement = replace(placement, fused=not unfused)
        if no_dali:
            decoding = replace(decoding.on_cpu, library="pillow")

        choices = cluster.gather(f"{placement.engine} in {placement.dtype} on {placement.device}")
        with cluster.agreement():
            if len(set(choices)) > 1:
                raise InputError(
                    f"the ranks chose {' and '.join(sorted(set(choices)))}; "
                    "give --engine, --dtype and --device"
                )
        return cls(settings, cluster, placement, batch_size, accumulate, decoding, machine.gpu)

    @property
    def global_batch(self) -> int:
        return self.batch_size * self.cluster.size * self.accumulate

    def with_proven_step(
        self, network: Network, training_sizes: Collection[int], say: Say, images: float = inf
    ) -> "Rig":
        """With the path that the self-test picks for a run over that many images. It comes before
        the framework's import, as its trials need the device to themselves. Collective."""
        update = self.settings if training_sizes else None
        assert update is None or isinstance(update, UpdateSettings)
        ladder = step_ladder(self.settings, self._job(network, update), training_sizes)
        test = self._self_test(say)
        if self.gpu:
            batches = images / (self.batch_size * self.cluster.size)
            return replace(self, placement=test.fastest_that_agrees(ladder, batches))
        return replace(self, placement=test.first_that_agrees(ladder))

    def with_proven_decoding(self, say: Say) -> "Rig":
        """Collective."""
        return replace(self, decoding=self.decoding.proven(self._self_test(say)))

    def _self_test(self, say: Say) -> SelfTest:
        return SelfTest(self.cluster, machine_identity(self.gpu, self.cluster), say)

    def _job(self, network: Network, update: UpdateSettings | None) -> Job:
        size = self.settings.image_size
        return Job(network, size, self.batch_size, self.placement, self.cluster, update)

    def import_framework(self) -> None:
        """Collective."""
        with self.cluster.agreement():
            import_engine(self.placement)

    def decoder(self) -> Decoder:
        """Collective."""
        with self.cluster.agreement():
            return self.decoding.start()

    def engine(self, network: Network, state: State, update: UpdateSettings | None) -> Engine:
        """Collective."""
        engine = import_engine(self.placement)(self._job(network, update))
        engine.load_state(state)
        return engine

    def warm_up(
        self, engine: Engine, train_decoder: Decoder, val_decoder: Decoder, sides: Iterable[int]
    ) -> None:
        """Compile, autotune and allocate on made-up data, then undo every change. Collective."""
        state, batch = engine.state(), made_up_batch(self.batch_size)
        calls = 1 if self.placement.gpu is None else WARM_UP_STEPS
        for side in sorted(set(sides), reverse=True):  # the smaller reuse the memory of the largest
            images = train_decoder.submit(replace(batch, side=side))()
            for _ in range(calls):
                if self.accumulate > 1:
                    engine.train_step(images, batch.labels, lr=None)
                engine.train_step(images, batch.labels, lr=1e-6)
        for _ in range(calls):
            engine.logits(val_decoder.submit(batch)())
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
