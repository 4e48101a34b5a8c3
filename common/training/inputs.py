"""How images reach a run: decoded for every crop, or decoded once and stored on the device."""

import itertools
import math
from dataclasses import dataclass

import numpy as np

from ..data import images
from ..data.pipeline.decoding import Decoder
from ..data.pipeline.loader import Batches, Loader
from ..data.pipeline.sampler import Sampler, Share
from ..data.pipeline.stored import StoredLoader
from ..distributed import hardware
from ..engines.protocol import Device
from ..engines.selection import ENGINES
from ..errors import InputError
from ..mlperf.rules import Division
from .context import RunContext, step_bytes_an_image, usable_bytes
from .datasets import Datasets
from .evaluation import Evaluator
from .schedule import Schedule, training_sizes

# Stored images are twice the training size, so that small crops stay sharp. Above this many pixels
# they have only the least margin, below which crops are much blurrier than the decoder's.
_AMPLE_SIZE = 256
_LEAST_MARGIN = 1.45
_HOST_MEMORY_FRACTION = 0.25


@dataclass(frozen=True)
class Inputs:
    """The same on every rank, but for the share."""

    context: RunContext
    data: Datasets
    schedule: Schedule
    share: Share | None
    stored_size: int | None = None
    note: str | None = None

    @classmethod
    def choose(
        cls, context: RunContext, data: Datasets, schedule: Schedule, division: Division
    ) -> "Inputs":
        """Collective."""
        settings = schedule.settings
        cluster = context.cluster
        samples = len(data.train)
        host_share = Share.of_host(cluster, samples) if settings.host_shares else None
        if division.keeps_the_method or settings.store_images is False:
            return cls(context, data, schedule, host_share)

        share = Share.of_rank(cluster, samples)
        stored = math.ceil(samples / (share.count if share else 1))
        val_bytes = math.ceil(len(data.val) / cluster.size) * 3 * settings.image_size**2
        (room,) = cluster.allreduce_min(_room_bytes(context, schedule) - val_bytes)
        least, wanted = cluster.from_root(lambda: _stored_sizes(data, schedule))
        size = min(wanted, math.isqrt(int(max(room, 0) / (3 * stored))))

        obstacle = None
        if not ENGINES[context.placement.engine].stores_images:
            obstacle = "only the torch engine stores them"
        elif size < least:
            needed = _gigabytes(3 * stored * least**2)
            obstacle = f"a rank's would take {needed}, and it has room for {_gigabytes(room)}"
        elif schedule.final_epoch == 1 and not settings.store_images:
            obstacle = "there is only one epoch"

        with cluster.sync_errors():
            if obstacle and settings.store_images:
                raise InputError(f"--store-images cannot be followed, as {obstacle}")
        if obstacle:
            note = f"Images are decoded for every crop, as {obstacle}"
            return cls(context, data, schedule, host_share, note=note)
        note = (
            f"Images are decoded once and stay on the device: {stored:,} a rank at {size} px, "
            f"in {_gigabytes(3 * stored * size**2 + val_bytes)}"
        )
        return cls(context, data, schedule, share, size, note)

    def training(self, device: Device, decoder: Decoder, steps_done: int) -> Batches:
        settings = self.schedule.settings
        train = self.data.train
        depth = settings.dali_prefetch_queue
        plans = self.schedule.plans(self.context.cluster.rank, steps_done, self.share)
        if self.stored_size is None:
            return Loader(train, plans, decoder.submit, depth, settings.crop_areas)

        assert settings.seed is not None
        share = self.share
        members = share.members(len(train), settings.seed) if share else np.arange(len(train))
        store = device.make_store(len(members), self.stored_size)
        return StoredLoader(
            train, plans, decoder.submit, depth, store, members, settings.crop_areas
        )

    def evaluator(self, device: Device, decoder: Decoder) -> Evaluator:
        settings = self.schedule.settings
        cluster = self.context.cluster
        val = self.data.val
        batch_size = self.context.batching.batch_size
        depth = settings.dali_prefetch_queue
        if self.stored_size is None:
            return Evaluator.streaming(val, decoder, batch_size, depth, cluster)

        sampler = Sampler(len(val), batch_size, cluster.rank, cluster.size)
        plans = sampler.evaluation()
        members = sampler.evaluation_shard()
        store = device.make_store(len(members), settings.image_size)
        loader = StoredLoader(val, itertools.cycle(plans), decoder.submit, depth, store, members)
        return Evaluator(loader, len(plans), cluster)


def _stored_sizes(data: Datasets, schedule: Schedule) -> tuple[int, int]:
    """The least that will do, and the best. Neither is above the pictures' own size."""
    largest = max(training_sizes(schedule.settings))
    least = math.ceil(largest * _LEAST_MARGIN)
    own = max(map(max, images.sample_sizes(data.train)))
    return min(least, own), min(max(min(2 * largest, _AMPLE_SIZE), least), own)


def _room_bytes(context: RunContext, schedule: Schedule) -> float:
    """From the memory's size and not from what is free, so that a resumed run decides alike."""
    if context.gpu is None:
        return _HOST_MEMORY_FRACTION * hardware.memory_bytes() / context.cluster.local_size
    engines = 2 if schedule.shallow_steps else 1
    step_bytes = engines * context.batching.batch_size * step_bytes_an_image(schedule.settings)
    return usable_bytes(context.gpu) - step_bytes


def _gigabytes(size_bytes: float) -> str:
    return f"{max(size_bytes, 0) / 1e9:.3g} GB"
