"""Which samples each rank takes at each step, and the random numbers for their crops."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from .crops import DRAWS_A_SAMPLE

_ORDER_STREAM, _CROP_STREAM = 1, 2


@dataclass(frozen=True)
class Plan:
    """One rank's batch. It is always full: samples from `real` on are padding, with no label."""

    samples: np.ndarray
    real: int
    draws: np.ndarray | None = None  # uniform numbers for random crops; None crops the centre
    side: int | None = None  # to resize to, if not the decoder's own


@dataclass(frozen=True)
class Sampler:
    samples: int
    batch_size: int
    rank: int = 0
    ranks: int = 1
    accumulate: int = 1

    @property
    def steps_per_epoch(self) -> int:
        return math.ceil(self.samples / (self.batch_size * self.ranks * self.accumulate))

    def run(
        self, seed: int, epochs: int, steps_done: int = 0, sides: Sequence[int | None] = (None,)
    ) -> Iterator[Plan]:
        """Every batch that is left of a run, whose equal parts take `sides` in turn."""
        epochs_done, skipped = divmod(steps_done, self.steps_per_epoch)
        for epoch in range(epochs_done + 1, epochs + 1):
            for batch, plan in enumerate(self.training(seed, epoch, skipped)):
                step = (epoch - 1) * self.steps_per_epoch + skipped + batch // self.accumulate
                part = step * len(sides) // (epochs * self.steps_per_epoch)
                yield replace(plan, side=sides[part])
            skipped = 0

    def training(self, seed: int, epoch: int, skipped_steps: int = 0) -> Iterator[Plan]:
        """One shuffle of the whole set. A global batch does not depend on the number of ranks."""
        order = np.arange(self.samples, dtype=np.int32)
        np.random.default_rng([_ORDER_STREAM, epoch, seed]).shuffle(order)
        for batch in range(skipped_steps * self.accumulate, self.steps_per_epoch * self.accumulate):
            start = (batch * self.ranks + self.rank) * self.batch_size
            stream = np.random.PCG64([_CROP_STREAM, epoch, seed]).advance(start * DRAWS_A_SAMPLE)
            yield Plan(
                order[np.arange(start, start + self.batch_size) % self.samples],
                min(max(self.samples - start, 0), self.batch_size),
                np.random.Generator(stream).random((self.batch_size, DRAWS_A_SAMPLE)),
            )

    def evaluation(self) -> list[Plan]:
        """This rank's share of the set, which may be nothing."""
        share = np.arange(self.rank, self.samples, self.ranks, dtype=np.int32)
        batches = (share[i : i + self.batch_size] for i in range(0, len(share), self.batch_size))
        return [Plan(np.resize(batch, self.batch_size), len(batch)) for batch in batches]
