"""Which samples each rank takes, and the random numbers for their crops.

Both are a pure function of the seed, the epoch and a sample's position in that epoch:

    order       one permutation of the whole set, which every rank computes alike
    position    p = (batch * ranks + rank) * batch_size + i, for image i of a rank's batch
    sample      order[p]
    draws       numbers p * D to (p + 1) * D of the epoch's random stream, with D = DRAWS_A_SAMPLE

A step therefore covers the same positions however its global batch is cut into ranks and
micro-batches, and no state has to be saved to resume. PCG64 jumps to any place in its stream in
logarithmic time (O'Neill, 2014), so a rank draws only its own numbers.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from .crops import DRAWS_A_SAMPLE

_ORDER_STREAM = 1
_CROP_STREAM = 2


@dataclass(frozen=True)
class Plan:
    """One rank's batch. It is always full: samples from `real` on are padding, with no label."""

    samples: np.ndarray
    real: int
    draws: np.ndarray | None = None  # uniform numbers for random crops; None crops the centre
    image_size: int | None = None  # to resize to, if not the decoder's own


@dataclass(frozen=True)
class Sampler:
    samples: int
    batch_size: int
    rank: int = 0
    ranks: int = 1

    def training(self, seed: int, epoch: int, batches: Iterable[int]) -> Iterator[Plan]:
        """These of the rank's batches, counted from 0. Past the epoch's end all is padding."""
        order = np.arange(self.samples, dtype=np.int32)
        np.random.default_rng([_ORDER_STREAM, epoch, seed]).shuffle(order)

        for batch in batches:
            first = (batch * self.ranks + self.rank) * self.batch_size
            positions = np.arange(first, first + self.batch_size)
            stream = np.random.PCG64([_CROP_STREAM, epoch, seed]).advance(first * DRAWS_A_SAMPLE)
            yield Plan(
                samples=order[positions % self.samples],
                real=min(max(self.samples - first, 0), self.batch_size),
                draws=np.random.Generator(stream).random((self.batch_size, DRAWS_A_SAMPLE)),
            )

    def evaluation(self) -> list[Plan]:
        """This rank's shard of the set, which may be empty."""
        shard = np.arange(self.rank, self.samples, self.ranks, dtype=np.int32)
        batches = (shard[i : i + self.batch_size] for i in range(0, len(shard), self.batch_size))
        return [Plan(np.resize(batch, self.batch_size), len(batch)) for batch in batches]
