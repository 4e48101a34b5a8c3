"""What a run would do, worked out without a device and without writing anything."""

from typing import Any

from ..data import classes
from ..data.formats.sources import open_dataset
from ..errors import InputError
from ..mlperf.log import hyperparameters
from ..mlperf.rules import DataProfile, Division
from ..settings.saved import to_entries
from ..settings.schema import TrainSettings
from .schedule import Schedule, training_sizes


def plan(settings: TrainSettings, ranks: int) -> tuple[dict[str, Any], list[str]]:
    """What `--json` prints, and the same as lines for people."""
    data, notes = _data_profile(settings)
    batching = settings.batching(ranks)
    schedule = Schedule(settings, batching, data.train_samples)
    division = Division.decide(settings, schedule.global_batch_size, data)
    entries = to_entries(settings)
    sizes = list(dict.fromkeys(training_sizes(settings)))

    values = {
        "settings": entries,
        "ranks": ranks,
        "batch_size": batching.batch_size,
        "accumulate": batching.micro_batches,
        "global_batch_size": schedule.global_batch_size,
        "train_samples": data.train_samples,
        "steps_per_epoch": schedule.steps_per_epoch,
        "steps": schedule.total_steps,
        "warmup_steps": int(schedule.warmup_steps),
        "evaluation_epochs": list(schedule.evaluation_epochs),
        "training_sides": sizes,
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
        f"Steps: {schedule.steps_per_epoch:,} an epoch, {schedule.total_steps:,} in all, "
        f"{int(schedule.warmup_steps):,} of warmup",
        f"Training at {', '.join(map(str, sizes))} px",
        f"Evaluations after epochs: {', '.join(map(str, schedule.evaluation_epochs)) or 'none'}",
        division.describe(),
    ]
    return values, lines


def _data_profile(settings: TrainSettings) -> tuple[DataProfile, list[str]]:
    try:
        for location in (settings.training_data, settings.validation_data):
            location.paths()
    except InputError as absent:
        profile = DataProfile(
            settings.num_examples or classes.IMAGENET_TRAIN_SAMPLES,
            settings.num_val_examples or classes.IMAGENET_VAL_SAMPLES,
            settings.num_classes or classes.IMAGENET_CLASSES,
        )
        return profile, [f"Assuming {profile.train_samples:,} training images, as {absent}"]
    train, val = open_dataset(settings.training_data), open_dataset(settings.validation_data)
    return DataProfile.of(train, val, settings), []
