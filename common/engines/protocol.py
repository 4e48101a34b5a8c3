"""What the driver asks of an engine."""

from collections.abc import Collection
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from ..cluster import Cluster
from ..config import UpdateSettings
from ..resnet import Network, State

# uint8 pixels, batch x height x width x RGB: a NumPy array, or a DALI tensor list on the GPU.
Images = Any

# On a GPU, two steps compile and autotune, and the third runs as all later ones will.
WARM_UP_STEPS = 3
_KERNEL_CHANNELS = 64  # the fused kernels take multiples of this


def shape_of(images: Images) -> tuple[int, ...]:
    return images.shape if isinstance(images, np.ndarray) else (len(images), *images.shape()[0])


@dataclass(frozen=True)
class Placement:
    """Where and how one rank computes."""

    engine: str
    gpu: int | None
    device_name: str
    dtype: str
    threads: int
    compile: bool = False
    fused: bool = False
    cuda_graph: bool = False

    @property
    def device(self) -> str:
        return "cpu" if self.gpu is None else "gpu"


@dataclass(frozen=True)
class Job:
    network: Network
    image_size: int
    batch_size: int
    placement: Placement
    cluster: Cluster
    update: UpdateSettings | None = None  # None builds an engine that only predicts
    autotunes: bool = True  # which a few steps would not repay

    @property
    def uses_kernels(self) -> bool:
        widths = (width for width, _, _ in self.network.stages)
        return self.placement.fused and all(width % _KERNEL_CHANNELS == 0 for width in widths)

    @property
    def image_shape(self) -> tuple[int, int, int, int]:
        return (self.batch_size, self.image_size, self.image_size, 3)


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


class Learner(Protocol):
    """What the loop needs of an engine."""

    description: str

    def train_step(self, images: Images, labels: np.ndarray, lr: float | None) -> None:
        """Queue one batch, in which a label of -1 adds no loss. With no rate, its gradient is only
        accumulated. With one, the mean over all ranks and accumulated batches is applied. The
        images may be smaller than the job's."""

    def take_totals(self) -> Totals:
        """Wait for the queued steps, and report them."""

    def logits(self, images: Images) -> np.ndarray:
        """Predict with the running BN statistics."""

    def state(self, names: Collection[str] | None = None) -> State:
        """fp32 copies of weights, statistics and optimizer state, the same on both engines."""

    def load_state(self, state: State) -> None:
        """Overwrite the named tensors and leave the rest."""


class Engine(Learner, Protocol):
    def reduce_gradients(self) -> int:
        """Queue a step's allreduce alone, and return the bytes that each rank gives to it."""

    def tracing(self, path: Path) -> AbstractContextManager[None]:
        """Profiles the block into a trace for Perfetto or chrome://tracing."""
