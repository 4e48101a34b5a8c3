"""What the driver asks of an engine."""

import time
from collections.abc import Callable, Collection
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from ..data.pipeline.stored import ImageStore, StoredCrops
from ..distributed.cluster import Cluster
from ..model.resnet import Network, State
from ..settings.schema import EngineName, MachineSettings, UpdateSettings
from .machine import Machine

# uint8 pixels, batch x height x width x RGB: a NumPy array, a DALI tensor list on the GPU, or the
# `StoredCrops` that stand for them.
Images = Any
Work = Callable[[], object]

# On a GPU, two steps compile and autotune, and the third runs as all later ones will.
WARM_UP_STEPS = 3
_KERNEL_CHANNELS = 64  # the fused kernels take multiples of this


def shape_of(images: Images) -> tuple[int, ...]:
    if isinstance(images, np.ndarray | StoredCrops):
        return images.shape
    return len(images), *images.shape()[0]


@dataclass(frozen=True)
class FastPaths:
    """Those that an engine has for a machine and these settings."""

    fused: bool = False
    compiled: bool = False
    cuda_graph: bool = False


class Support(Protocol):
    """What an engine says of itself, without importing its framework."""

    framework: str
    stores_images: bool

    def obstacle(self, settings: MachineSettings, machine: Machine, ranks: int) -> str | None:
        """Why it cannot run, with the remedy, or None if it can."""

    def allreduce_library(self, on_gpu: bool) -> str: ...

    def fastest_dtype(self, machine: Machine) -> str: ...

    def fast_paths(self, settings: MachineSettings, machine: Machine, dtype: str) -> FastPaths: ...

    def faults(self, machine: Machine) -> list[str]:
        """What `rn50 doctor` should report of an installation that loads."""


@dataclass(frozen=True)
class Placement:
    """Where and how one rank computes."""

    engine: EngineName
    gpu: int | None
    device_name: str
    dtype: str
    threads: int
    compile: bool = False
    fused: bool = False
    cuda_graph: bool = False
    may_compile: bool = False  # if the self-test finds the fused step wanting
    rejoins: bool = field(default=False, repr=False)  # will leave its allreduce for other groups'

    @property
    def device(self) -> str:
        return "cpu" if self.gpu is None else "gpu"


@dataclass(frozen=True)
class EngineConfig:
    network: Network
    image_size: int
    batch_size: int
    placement: Placement
    cluster: Cluster
    update: UpdateSettings | None = None  # None builds an engine that only predicts
    autotunes: bool = True  # without it, the plain path's kernels are the deterministic ones

    @property
    def uses_kernels(self) -> bool:
        widths_suit = all(stage.width % _KERNEL_CHANNELS == 0 for stage in self.network.stages)
        return self.placement.fused and widths_suit


@dataclass(frozen=True)
class Totals:
    """This rank's steps since the last report. A skipped step adds no loss and no samples."""

    loss: float
    samples: int
    skipped_steps: int
    # Of one of those batches. No rank waits for another in it.
    forward_seconds: float = field(compare=False)
    # For how long the device was at work, on these steps and on any predictions.
    busy_seconds: float = field(compare=False)
    ended_at: float = field(default_factory=time.perf_counter, compare=False)


class Engine(Protocol):
    """A step is `accumulate` for each micro-batch but the last, and then `train_step`.

    Both only queue work. A label of -1 adds no loss, and images may be smaller than configured.
    """

    description: str

    def accumulate(self, images: Images, labels: np.ndarray) -> None:
        """Adds this batch's gradient to the step's."""

    def train_step(self, images: Images, labels: np.ndarray, lr: float) -> None:
        """Adds this batch's gradient too, and applies the mean over all ranks and micro-batches.

        It is one call so that the allreduce can overlap with the backward pass. Collective.
        """

    def update_bn_stats(self, images: Images) -> None:
        """Moves the running statistics as a step would, and nothing else. Collective in a group."""

    def average_bn_stats(self) -> None:
        """Each rank saw other images, and all must evaluate one model. Collective."""

    def update_average(self, weight: float) -> None:
        """Moves the weights' average that far towards them."""
        raise TypeError("this engine keeps no average")

    def swap_average(self) -> None:
        """Puts the average in the weights' place, or back again."""
        raise TypeError("this engine keeps no average")

    def queue_totals(self) -> Callable[[], Totals]:
        """Closes a report. Any thread may call the result, which waits for those steps alone."""

    def queue_logits(self, images: Images) -> Callable[[], np.ndarray]:
        """Predicts with the running BN statistics. The result waits for this batch alone."""

    def take_totals(self) -> Totals:
        """Waits for all that is queued."""
        return self.queue_totals()()

    def logits(self, images: Images) -> np.ndarray:
        return self.queue_logits(images)()

    def state(self, names: Collection[str] | None = None) -> State:
        """fp32 copies of weights, BN statistics and optimizer state, the same on both engines."""

    def load_state(self, state: State) -> None:
        """Overwrites the named tensors and leaves the rest."""


class BenchEngine(Engine, Protocol):
    """With what `rn50 bench` needs too."""

    def reduce_gradients(self) -> int:
        """Queues a step's allreduce alone, and returns the bytes that each rank gives to it."""

    def tracing(self, path: Path) -> AbstractContextManager[None]:
        """Profiles the block into a trace for Perfetto or chrome://tracing."""


def repeat_batch(
    engine: Engine, images: Images, labels: np.ndarray, lr: float, micro_batches: int
) -> None:
    """A step whose micro-batches are all this one, for warming up, checking and timing."""
    for _ in range(micro_batches - 1):
        engine.accumulate(images, labels)
    engine.train_step(images, labels, lr)


class Device(Protocol):
    """A rank's device and its links to the others. Each call of a `Work` only queues it."""

    def allreduce(self, size_bytes: int) -> Work:
        """A sum over the ranks, through the library that reduces gradients. Collective."""

    def matmul(self, size: int) -> Work:
        """A product of square matrices, in the run's precision."""

    def copy(self, size_bytes: int) -> Work:
        """Within the device's memory."""

    def wait(self) -> None: ...

    def disconnect(self) -> None:
        """So that the rank can join another group. Collective."""

    def make_store(self, images: int, size: int) -> ImageStore:
        """Room for that many square images, if the engine `stores_images`."""
        raise TypeError("this engine stores no images")
