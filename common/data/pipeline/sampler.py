"""Which samples each rank takes, and the random numbers for their crops.

Both are a pure function of the seed, the epoch and a sample's position in that epoch:

    order       one permutation of the whole set, which every rank computes alike
    position    p = (batch * ranks + rank) * batch_size + i, for image i of a rank's batch
    sample      order[p]
    draws       numbers p * D to (p + 1) * D of the epoch's random stream, with D = DRAWS_A_SAMPLE

A step therefore covers the same positions however its global batch is cut into ranks and
micro-batches, and no state has to be saved to resume. PCG64 jumps to any place in its stream in
logarithmic time (O'Neill, 2014), so a rank draws only its own numbers.

With shares, the seed first deals the set out among groups of ranks, once for the whole run. Each
group then does the above within its share, so it never reads another's. Shares differ in size by at
most one sample, so an epoch has as many steps as without them.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from ...distributed.cluster import Cluster
from .crops import DRAWS_A_SAMPLE

_ORDER_STREAM = 1
_CROP_STREAM = 2
_SHARE_STREAM = 3
_LEAST_SHARE = 1024  # NVIDIA's largest submission converges on shares of 357


@dataclass(frozen=True)
class Plan:
    """One rank's batch. It is always full: samples from `real` on are padding, with no label."""

    samples: np.ndarray
    real: int
    draws: np.ndarray | None = None  # uniform numbers for random crops; None crops the centre
    image_size: int | None = None  # to resize to, if not the decoder's own
    is_whole: bool = False  # takes no crop at all


@dataclass(frozen=True)
class Share:
    """One of `count` parts of a set, and this rank's place among the ranks that train on it."""

    index: int
    count: int
    place: int

    @classmethod
    def of_host(cls, cluster: Cluster, samples: int) -> "Share | None":
        """None where hosts differ in their ranks, or a share would be too small to mix well."""
        hosts = len(cluster.hosts)
        are_alike = np.ptp(np.bincount(cluster.host_indices)) == 0
        if hosts == 1 or not are_alike or samples < hosts * _LEAST_SHARE:
            return None
        return cls(int(cluster.host_indices[cluster.rank]), hosts, cluster.local_rank)

    @classmethod
    def of_rank(cls, cluster: Cluster, samples: int) -> "Share | None":
        """None for one rank, or where a share would be too small to mix well."""
        is_worth_it = cluster.size > 1 and samples >= cluster.size * _LEAST_SHARE
        return cls(cluster.rank, cluster.size, 0) if is_worth_it else None

    def members(self, samples: int, seed: int) -> np.ndarray:
        """In the order in which they are stored."""
        return _members(samples, seed, self.index, self.count)


@lru_cache(maxsize=1)
def _members(samples: int, seed: int, index: int, count: int) -> np.ndarray:
    order = np.arange(samples, dtype=np.int32)
    np.random.default_rng([_SHARE_STREAM, seed]).shuffle(order)
    return np.sort(order[index::count])


@dataclass(frozen=True)
class Sampler:
    samples: int
    batch_size: int
    rank: int = 0
    ranks: int = 1
    share: Share | None = None

    def training(self, seed: int, epoch: int, batches: Iterable[int]) -> Iterator[Plan]:
        """These of the rank's batches, counted from 0. Past the epoch's end all is padding."""
        if share := self.share:
            order = share.members(self.samples, seed).copy()
            np.random.default_rng([_ORDER_STREAM, epoch, seed, share.index]).shuffle(order)
        else:
            share = Share(0, 1, self.rank)
            order = np.arange(self.samples, dtype=np.int32)
            np.random.default_rng([_ORDER_STREAM, epoch, seed]).shuffle(order)

        for batch in batches:
            first = (batch * self.ranks // share.count + share.place) * self.batch_size
            positions = np.arange(first, first + self.batch_size)
            first_draw = (batch * self.ranks + self.rank) * self.batch_size * DRAWS_A_SAMPLE
            stream = np.random.PCG64([_CROP_STREAM, epoch, seed]).advance(first_draw)
            yield Plan(
                samples=order[positions % len(order)],
                real=min(max(len(order) - first, 0), self.batch_size),
                draws=np.random.Generator(stream).random((self.batch_size, DRAWS_A_SAMPLE)),
            )

    def evaluation_shard(self) -> np.ndarray:
        """This rank's part of the set, which may be empty."""
        return np.arange(self.rank, self.samples, self.ranks, dtype=np.int32)

    def evaluation(self) -> list[Plan]:
        shard = self.evaluation_shard()
        batches = (shard[i : i + self.batch_size] for i in range(0, len(shard), self.batch_size))
        return [Plan(np.resize(batch, self.batch_size), len(batch)) for batch in batches]
