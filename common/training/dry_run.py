"""What a run would do, worked out without a device and without writing anything."""

from pathlib import Path
from typing import Any

from ..checkpoint.weights import load_weights
from ..data import imagenet
from ..distributed.cluster import Cluster
from ..errors import InputError
from ..mlperf.log import hyperparameters
from ..mlperf.rules import DataProfile, Division
from ..model.resnet import Network
from ..settings.locations import is_on_the_hub
from ..settings.saved import to_entries
from ..settings.schema import NO_VALIDATION_SET, DryRunSettings, TrainSettings
from .datasets import Datasets
from .schedule import Schedule, training_sizes

NO_DATA = Path("(none)")  # stands for a data set that was not named


def plan(
    settings: TrainSettings, ranks: int, target_seconds: float = DryRunSettings.target_seconds
) -> tuple[dict[str, Any], list[str]]:
    """What `--json` prints, and the same as lines for people."""
    data, notes = _data_profile(settings)
    batching = settings.batching(ranks)
    schedule = Schedule(settings, batching, data.train_samples)
    division = Division.decide(settings, schedule.global_batch_size, data)
    entries = to_entries(settings)
    if settings.data_train == NO_DATA:
        entries = {
            name: value for name, value in entries.items() if getattr(settings, name) != NO_DATA
        }
    sizes = list(dict.fromkeys(training_sizes(settings)))
    petaflop = schedule.flops(Network(data.outputs)) / 1e15
    needed_rate = schedule.final_step * schedule.global_batch_size / (ranks * target_seconds)

    values = {
        "settings": entries,
        "ranks": ranks,
        "batch_size": batching.batch_size,
        "accumulate": batching.micro_batches,
        "global_batch_size": schedule.global_batch_size,
        "train_samples": data.train_samples,
        "steps_per_epoch": schedule.steps_per_epoch,
        "steps": schedule.final_step,
        "warmup_steps": int(schedule.warmup_steps),
        "evaluation_epochs": list(schedule.evaluation_epochs),
        "training_sides": sizes,
        "pflop": petaflop,
        "target_seconds": target_seconds,
        "images_per_second_per_device": needed_rate,
        "division": division.name,
        "broken_rules": list(division.broken_rules),
        "logged": hyperparameters(settings, batching, schedule.total_steps),
    }
    lines = [
        *(f"{name} = {value}" for name, value in entries.items()),
        "",
        *notes,
        f"Global batch {schedule.global_batch_size:,}: {ranks:,} rank(s) x "
        f"{batching.batch_size:,} images x {batching.micro_batches} batch(es) a step; "
        f"BN spans {batching.batch_size * settings.bn_group:,}",
        f"Steps: {schedule.steps_per_epoch:,} an epoch, {schedule.final_step:,} in all, "
        f"{int(schedule.warmup_steps):,} of warmup",
        f"Training at {', '.join(map(str, sizes))} px",
        f"Work: {petaflop:,.4g} PFLOP; to take {target_seconds:g} s, each device must train on "
        f"{needed_rate:,.0f} images/s",
        f"Evaluations after epochs: {', '.join(map(str, schedule.evaluation_epochs)) or 'none'}",
        *division.describe(),
    ]
    return values, lines


def _data_profile(settings: TrainSettings) -> tuple[DataProfile, list[str]]:
    """Data that was named is opened just as training opens it."""
    if settings.data_train == NO_DATA and settings.data_val in (NO_DATA, None):
        profile = DataProfile(
            settings.num_examples or imagenet.TRAIN_SAMPLES,
            settings.num_val_examples or imagenet.VAL_SAMPLES,
            settings.num_classes or imagenet.CLASSES,
        )
        return profile, [
            f"No data was named, so assuming {profile.train_samples:,} training images"
        ]

    if settings.data_train == NO_DATA:
        raise InputError("--data-train is required")
    if settings.data_val == NO_DATA:
        raise InputError(NO_VALIDATION_SET)
    if settings.init_weights and not is_on_the_hub(settings.init_weights):
        load_weights(settings.init_weights)
    data = Datasets.open(settings, Cluster(), checkpoint=None, say=print)
    return data.profile, data.describe()
