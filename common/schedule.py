"""What happens when: each step's learning rate and image size, and the epochs of evaluation."""

import math

from .config import DECAY_POWERS, TrainSettings
from .resnet import Network

# For each fifth of a run, how far images have grown from their first size to their last.
_GROWTH = (0, 0, 1 / 3, 2 / 3, 1)
_SIDE_STEP, _LEAST_SIDE = 16, 32


def learning_rate(settings: TrainSettings, step: int, steps_per_epoch: int) -> float:
    """The rate for `step`, counted from 1 as in NVIDIA's submission."""
    warmup = settings.warmup_epochs * steps_per_epoch
    if step <= warmup:
        return settings.lr * step / warmup
    if power := DECAY_POWERS.get(settings.lr_step_epochs):
        left = 1 - (step - warmup) / (settings.num_epochs * steps_per_epoch - warmup)
        return settings.end_lr + (settings.lr - settings.end_lr) * left**power
    drops = sum(step > epoch * steps_per_epoch for epoch in settings.lr_drop_epochs)
    return settings.lr * settings.lr_factor**drops


def training_sides(settings: TrainSettings) -> list[int]:
    """The size of the training images in each of a run's equal parts."""
    full, first, last = settings.image_size, settings.first_size, settings.last_size

    def side(share: float) -> int:
        rounded = max(round(full * share / _SIDE_STEP) * _SIDE_STEP, _LEAST_SIDE)
        return full if math.isclose(share, 1) else min(rounded, full)

    return [side(first + (last - first) * grown) for grown in _GROWTH]


def training_phases(settings: TrainSettings, network: Network) -> list[tuple[Network, list[int]]]:
    """Each network that a run trains, with the image sizes that it meets."""
    sides = training_sides(settings)
    edge = settings.shallow_share * len(sides)
    shallow = [(network.first_blocks, sides[: math.ceil(edge)])] if edge else []
    return [*shallow, (network, sides[math.floor(edge) :])]


def evaluation_epochs(settings: TrainSettings) -> range:
    """Epochs count from 1 and the offset from 0, so offset 2 of period 4 gives 3, 7, 11..."""
    first = settings.eval_offset % settings.eval_period + 1
    return range(first, settings.num_epochs + 1, settings.eval_period)
