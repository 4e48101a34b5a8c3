"""What happens when: the step counts, each step's learning rate and image size, and evaluations."""

import bisect
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

from ..data.pipeline.sampler import Plan, Sampler, Share
from ..model.resnet import Network
from ..settings.schema import COSINE, DECAY_POWERS, Batching, TrainSettings

# For each fifth of a run, how far images have grown from their first size to their last.
_GROWTH = (0, 0, 1 / 3, 2 / 3, 1)
# BN's statistics are refitted on a sixteenth of an epoch, within these bounds.
_REFIT_FRACTION = 1 / 16
_LEAST_REFIT_IMAGES = 1024
_MOST_REFIT_BATCHES = 20  # the running average remembers no more
_AVERAGINGS_A_HALF_LIFE = 5  # as in MosaicML's run
_REFIT_EPOCH = 0  # whose order and crops it takes, and no step does


@dataclass(frozen=True)
class Schedule:
    """Steps and epochs count from 1, as in NVIDIA's submission."""

    settings: TrainSettings
    batching: Batching
    train_samples: int
    refits_bn_stats: bool = False

    @property
    def global_batch_size(self) -> int:
        return self.batching.global_batch_size

    @property
    def steps_per_epoch(self) -> int:
        """The last step is padded, so that an epoch takes every sample once."""
        return math.ceil(self.train_samples / self.global_batch_size)

    @property
    def total_steps(self) -> int:
        return self.last_step_of(self.settings.num_epochs)

    @property
    def final_step(self) -> int:
        """`--max-steps` cuts a run short, and leaves its schedule alone."""
        return min(self.total_steps, self.settings.max_steps or self.total_steps)

    @property
    def final_epoch(self) -> int:
        return math.ceil(self.epochs_after(self.final_step))

    @property
    def warmup_steps(self) -> float:
        return self.settings.warmup_epochs * self.steps_per_epoch

    @property
    def shallow_steps(self) -> int:
        return math.ceil(self.settings.shallow_share * self.total_steps)

    @property
    def evaluation_epochs(self) -> range:
        """The offset counts from 0, so offset 2 of period 4 gives 3, 7, 11..."""
        period = self.settings.eval_period
        epochs = range(self.settings.eval_offset % period + 1, self.final_epoch + 1, period)
        return epochs[bisect.bisect_left(epochs, self.settings.eval_from) :]

    def refit_batches(self, epoch: int) -> int:
        """How many of a rank's batches follow this epoch, to refit BN's statistics."""
        is_scored = epoch in self.evaluation_epochs or epoch == self.final_epoch
        if not self.refits_bn_stats or not is_scored:
            return 0
        least = min(_LEAST_REFIT_IMAGES, self.train_samples)
        images = max(_REFIT_FRACTION * self.train_samples, least)
        batches = math.ceil(images / (self.batching.batch_size * self.batching.ranks))
        return min(batches, _MOST_REFIT_BATCHES)

    def last_step_of(self, epoch: int) -> int:
        return epoch * self.steps_per_epoch

    def epochs_after(self, steps: int) -> float:
        return steps / self.steps_per_epoch

    def learning_rate(self, step: int) -> float:
        """Linear warmup, then from step H of the T steps a decay, or drops by a factor.

        lr(t) = end + (peak - end) f((T - t) / (T - H)), with f(x) = x^power or sin^2(x pi / 2)
        """
        settings = self.settings
        if step <= self.warmup_steps:
            return settings.lr * step / self.warmup_steps

        if not settings.lr_drop_epochs:
            held = max(self.warmup_steps, settings.hold_share * self.total_steps)
            left = min(1 - (step - held) / (self.total_steps - held), 1)
            if settings.lr_step_epochs == COSINE:
                height = math.sin(left * math.pi / 2) ** 2
            else:
                height = left ** DECAY_POWERS[settings.lr_step_epochs]
            return settings.end_lr + (settings.lr - settings.end_lr) * height

        drops = sum(step > self.last_step_of(epoch) for epoch in settings.lr_drop_epochs)
        return settings.lr * settings.lr_factor**drops

    def average_weight(self, step: int) -> float:
        """How far the weights' average moves towards them after this step. Mostly not at all."""
        half_life = self.settings.average_half_life
        interval = max((half_life or 0) // _AVERAGINGS_A_HALF_LIFE, 1)
        return 1 - 2 ** (-interval / half_life) if half_life and step % interval == 0 else 0.0

    def flops(self, network: Network) -> float:
        """Of all training steps, over all ranks."""
        sizes = training_sizes(self.settings)
        total = 0
        for part, size in enumerate(sizes):
            first, end = (math.ceil(n * self.total_steps / len(sizes)) for n in (part, part + 1))
            steps = max(min(end, self.final_step) - first, 0)
            shallow = min(max(self.shallow_steps - first, 0), steps)
            total += shallow * network.truncated(1).flops(size)
            total += (steps - shallow) * network.flops(size, training=not self.settings.dense_only)
        return float(total * self.global_batch_size)

    def plans(self, rank: int, steps_done: int = 0, share: Share | None = None) -> Iterator[Plan]:
        """Every batch that is left of the run, for one rank."""
        assert self.settings.seed is not None
        sampler = Sampler(
            self.train_samples, self.batching.batch_size, rank, self.batching.ranks, share
        )
        micro_batches = self.batching.micro_batches

        for epoch in range(steps_done // self.steps_per_epoch + 1, self.final_epoch + 1):
            steps_before = self.last_step_of(epoch - 1)
            skipped = max(steps_done - steps_before, 0)
            last_step = min(self.last_step_of(epoch), self.final_step)
            batches = range(skipped * micro_batches, (last_step - steps_before) * micro_batches)
            plans = sampler.training(self.settings.seed, epoch, batches)
            for batch, plan in zip(batches, plans, strict=True):
                step = steps_before + batch // micro_batches + 1
                yield replace(plan, image_size=self._image_size(step))

            if refit_batches := self.refit_batches(epoch):
                for plan in sampler.training(
                    self.settings.seed, _REFIT_EPOCH, range(refit_batches)
                ):
                    yield replace(plan, image_size=self._image_size(last_step))

    def _image_size(self, step: int) -> int:
        return self._sizes[(step - 1) * len(self._sizes) // self.total_steps]

    @cached_property
    def _sizes(self) -> list[int]:
        return training_sizes(self.settings)


def training_sizes(settings: TrainSettings) -> list[int]:
    """The size of the training images in each of a run's equal parts."""
    span = settings.last_size - settings.first_size
    return [settings.training_size(settings.first_size + span * grown) for grown in _GROWTH]


def sizes_by_depth(settings: TrainSettings) -> tuple[list[int], list[int]]:
    """The image sizes that the shallow network meets, and those that the whole one does."""
    sizes = training_sizes(settings)
    shallow_parts = settings.shallow_share * len(sizes)
    return sizes[: math.ceil(shallow_parts)], sizes[math.floor(shallow_parts) :]
