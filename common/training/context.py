"""One rank's checked choices, from which its engines and decoders are made."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace
from math import inf

import numpy as np

from ..data.pipeline.batches import synthetic_batch
from ..data.pipeline.decoding import Decoder, DecoderConfig
from ..distributed.cluster import Cluster
from ..distributed.gpus import Gpu, claim_gpu
from ..distributed.versions import machine_identity
from ..distributed.watchdog import Watchdog
from ..engines.machine import Machine
from ..engines.protocol import (
    WARM_UP_STEPS,
    BenchEngine,
    Device,
    Engine,
    EngineConfig,
    Placement,
    repeat_batch,
)
from ..engines.selection import connect, import_engine, place
from ..engines.selftest.decoder_trial import prove_decoder
from ..engines.selftest.ladder import SelfTest
from ..engines.selftest.step_ladder import step_ladder
from ..errors import InputError
from ..model.resnet import Network, Stage, State
from ..settings.locations import Location
from ..settings.schema import MAX_BATCH, Batching, ModelSettings, StepSettings, UpdateSettings
from ..terminal import Say

# What the plain 16-bit step needs: 21 GB for 400 images of 224 px, and a little to spare.
_BYTES_A_PIXEL = 1100
_RESERVED_BYTES = 4 << 30  # for weights, workspaces, NCCL and DALI
_WARM_UP_LR = 1e-6


def device_capacity(settings: StepSettings, cluster: Cluster) -> int:
    """The largest batch that fits every rank's device. Collective."""
    _, gpu = claim_gpu(settings.device, cluster, settings.gpu_list)
    (least,) = cluster.allreduce_min(images_that_fit(settings, gpu) if gpu else MAX_BATCH)
    return int(least)


def images_that_fit(settings: StepSettings, gpu: Gpu) -> int:
    return max(usable_bytes(gpu) // step_bytes_an_image(settings), 1)


def usable_bytes(gpu: Gpu) -> int:
    return max(gpu.memory_bytes - _RESERVED_BYTES, gpu.memory_bytes // 4)


def step_bytes_an_image(settings: StepSettings) -> int:
    return _BYTES_A_PIXEL * settings.image_size**2 * (2 if settings.dtype == "float32" else 1)


@dataclass(frozen=True)
class RunContext:
    settings: StepSettings | ModelSettings
    cluster: Cluster
    batching: Batching
    placement: Placement
    decoder_config: DecoderConfig
    gpu: Gpu | None

    @classmethod
    def check(
        cls, settings: StepSettings | ModelSettings, cluster: Cluster, data: Iterable[Location]
    ) -> "RunContext":
        """Quick, so that a mistake is reported before any framework loads. Collective."""
        machine = Machine.probe(settings, cluster)
        with cluster.sync_errors():
            for location in data:
                location.paths()
            batching = settings.batching(cluster.size)
            decoder = DecoderConfig.first_choice(
                settings, batching.batch_size, machine.cores, machine.gpu_index
            )
            placement = place(settings, machine, cluster)

        # What one rank lacks, none takes, so that all have the same ladders to climb.
        unfused, no_dali = cluster.allreduce_any(not placement.fused, decoder.library == "pillow")
        placement = replace(placement, fused=not unfused)
        if no_dali:
            decoder = replace(decoder.on_cpu, library="pillow")

        _refuse_mixed_ranks(placement, cluster)
        return cls(settings, cluster, batching, placement, decoder, machine.gpu)

    def connect(self, watchdog: Watchdog) -> Device:
        """Loads the framework, and joins and tries its allreduce. Collective."""
        return connect(self.placement, self.cluster, watchdog)

    def connect_early(self, watchdog: Watchdog) -> Device | None:
        """So that a broken network shows before minutes of compiling. Collective.

        A GPU that admits only one process must stay free for the self-test's trials.
        """
        (is_exclusive,) = self.cluster.allreduce_any(bool(self.gpu and self.gpu.is_exclusive))
        return self.connect(watchdog) if self.cluster.size > 1 and not is_exclusive else None

    def with_proven_step(
        self, network: Network, training_sizes: Collection[int], say: Say, images: float = inf
    ) -> "RunContext":
        """With the path that the self-test picks for a run over that many images. Collective."""
        update = self.settings if training_sizes else None
        assert update is None or isinstance(update, UpdateSettings)
        ladder = step_ladder(self.settings, self._engine_config(network, update), training_sizes)

        test = self._self_test(say)
        if self.gpu:
            batches = images / (self.batching.batch_size * self.cluster.size)
            return replace(self, placement=test.fastest_that_agrees(ladder, batches))
        return replace(self, placement=test.first_that_agrees(ladder))

    def with_proven_decoder(self, say: Say) -> "RunContext":
        """Collective."""
        return replace(
            self, decoder_config=prove_decoder(self.decoder_config, self._self_test(say))
        )

    def import_framework(self) -> None:
        """Collective."""
        with self.cluster.sync_errors():
            import_engine(self.placement)

    def start_decoder(self) -> Decoder:
        """Collective."""
        with self.cluster.sync_errors():
            return self.decoder_config.start()

    def start_engine(
        self, network: Network, state: State, update: UpdateSettings | None, autotunes: bool = True
    ) -> BenchEngine:
        """Collective."""
        config = replace(self._engine_config(network, update), autotunes=autotunes)
        engine = import_engine(self.placement)(config)
        engine.load_state({name: state[name] for name in network.tensors})
        return engine

    def warm_up(
        self, engine: Engine, train_decoder: Decoder, val_decoder: Decoder, sizes: Iterable[int]
    ) -> None:
        """Compiles, autotunes and allocates on synthetic data, and leaves no trace. Collective."""
        state = engine.state()
        batch = synthetic_batch(self.batching.batch_size)
        calls = WARM_UP_STEPS if self.gpu else 1
        micro_batches = min(self.batching.micro_batches, 2)  # more would only repeat a call

        for size in sorted(set(sizes), reverse=True):  # the smaller reuse the memory of the largest
            images = train_decoder.submit(replace(batch, image_size=size))()
            for _ in range(calls):
                repeat_batch(engine, images, batch.labels, _WARM_UP_LR, micro_batches)
                if self.gpu:  # where it has a CUDA graph of its own
                    engine.update_bn_stats(images)
        engine.average_bn_stats()
        for _ in range(calls):
            engine.logits(val_decoder.submit(batch)())

        engine.take_totals()
        engine.load_state(state)

    def compile_kernels(self, network: Network) -> None:
        """On one block of the network, for when the rest must wait until the data is open."""
        block = Network(network.classes, (Stage(network.stem.outputs, blocks=1, stride=1),))
        config = EngineConfig(block, 64, 8, self.placement, Cluster(), UpdateSettings())
        if config.uses_kernels:
            engine = import_engine(self.placement)(config)
            images = np.zeros(
                (config.batch_size, config.image_size, config.image_size, 3), np.uint8
            )
            engine.train_step(images, np.zeros(config.batch_size, np.int32), lr=1.0)
            engine.take_totals()

    def describe(self, engine: Engine, decoder: Decoder | None = None) -> str:
        placement = self.placement
        line = (
            f"Engine {placement.engine}: {engine.description}; {self.cluster.size} rank(s) of "
            f"{placement.threads} thread(s) on {placement.device_name}"
        )
        return f"{line}; input by {decoder.description}" if decoder else line

    def _self_test(self, say: Say) -> SelfTest:
        return SelfTest(self.cluster, machine_identity(self.gpu, self.cluster), say)

    def _engine_config(self, network: Network, update: UpdateSettings | None) -> EngineConfig:
        return EngineConfig(
            network,
            self.settings.image_size,
            self.batching.batch_size,
            self.placement,
            self.cluster,
            update,
        )


def _refuse_mixed_ranks(placement: Placement, cluster: Cluster) -> None:
    """Collective."""
    choice = f"{placement.engine} in {placement.dtype} on {placement.device}"
    first = cluster.broadcast(choice)
    with cluster.sync_errors():
        if choice != first:
            raise InputError(
                f"the ranks chose {first} and {choice}; give --engine, --dtype and --device"
            )
