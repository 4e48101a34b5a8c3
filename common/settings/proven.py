"""Which closed recipe `--config imagenet` takes on a number of GPUs."""

import math
from argparse import Namespace
from dataclasses import dataclass

from ..errors import InputError
from .presets import preset_names, proven_gpus, read_config
from .schema import MOST_BATCH_ROUNDING, dividing_batch

_LARGEST_BATCH = 67_840  # that has a reference convergence point
# NVIDIA gives 64 GPUs 50 images each, at 69% of the speed of 400. Below that, speed falls quickly.
_LEAST_EFFICIENT_BATCH = 48
_LEAST_BATCH = 4


@dataclass(frozen=True)
class Choice:
    name: str
    proven_gpus: int
    epochs: int
    global_batch_size: int
    rounding: float  # how far that is from the preset's own

    @property
    def is_rounded(self) -> bool:
        return self.rounding > 0


def take_nearest_preset(arguments: Namespace, gpus: int) -> str:
    """Makes it the command line's config, and returns a line that says so."""
    choice = nearest_preset(gpus)
    arguments.config = choice.name
    line = f"Recipe for {gpus:,} rank(s): {choice.name}"
    if choice.is_rounded and not {"batch_size", "global_batch_size"} & vars(arguments).keys():
        arguments.global_batch_size = choice.global_batch_size
        line += f", with its global batch rounded to {choice.global_batch_size:,}"
    return line


def nearest_preset(gpus: int) -> Choice:
    """NVIDIA's own for that size; else the shortest that keeps each GPU busy; else the nearest."""
    choices = [choice for name in preset_names() if (choice := _fitted(name, gpus))]
    if not choices:
        raise InputError(
            f"no proven recipe has a global batch for {gpus:,} GPUs; name a preset, and give "
            "--global-batch-size"
        )

    def distance(choice: Choice) -> tuple[float, bool]:
        return round(abs(math.log(choice.proven_gpus / gpus)), 6), "h100" not in choice.name

    submitted = [c for c in choices if c.name.startswith("imagenet-") and c.proven_gpus == gpus]
    if submitted:
        return min(submitted, key=distance)
    if busy := [c for c in choices if c.global_batch_size >= gpus * _LEAST_EFFICIENT_BATCH]:
        return min(busy, key=lambda c: (c.epochs, c.is_rounded, -_batch_class(c), distance(c)))
    return min(choices, key=lambda c: (distance(c), c.epochs))


def _batch_class(choice: Choice) -> int:
    """Of equally long recipes, one with twice the batch has half the steps."""
    return round(math.log2(choice.global_batch_size))


def _fitted(name: str, gpus: int) -> Choice | None:
    proven = proven_gpus(name)
    values = read_config(name)
    if not proven or gpus % values.get("bn_group", 1):
        return None

    wanted = values["global_batch_size"]
    batch = dividing_batch(wanted, gpus, values["max_batch_size"])
    rounding = abs(batch / wanted - 1)
    if rounding > MOST_BATCH_ROUNDING or not gpus * _LEAST_BATCH <= batch <= _LARGEST_BATCH:
        return None
    return Choice(name, proven, values["num_epochs"], batch, rounding)
