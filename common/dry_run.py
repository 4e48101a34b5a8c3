"""What a run would do, worked out without a device and without writing anything."""

from typing import Any

from .config import TrainSettings
from .data import classes
from .data.sampler import Sampler
from .data.sources import open_dataset
from .errors import InputError
from .flags import to_entries
from .results.mllog import hyperparameters
from .results.rules import DataFacts, broken_rules, describe_division
from .schedule import evaluation_epochs, training_sides


def plan(settings: TrainSettings, ranks: int) -> tuple[dict[str, Any], list[str]]:
    """The facts, and the same as lines for people."""
    data, notes = _data_facts(settings)
    batch_size = settings.rank_batch_size(ranks, settings.accumulate)
    global_batch = batch_size * ranks * settings.accumulate
    steps = Sampler(data.train_samples, global_batch).steps_per_epoch
    broken = broken_rules(settings, global_batch, data)
    facts: dict[str, Any] = {
        "settings": to_entries(settings),
        "ranks": ranks,
        "batch_size": batch_size,
        "accumulate": settings.accumulate,
        "global_batch_size": global_batch,
        "train_samples": data.train_samples,
        "steps_per_epoch": steps,
        "steps": steps * settings.num_epochs,
        "warmup_steps": int(steps * settings.warmup_epochs),
        "evaluation_epochs": list(evaluation_epochs(settings)),
        "training_sides": list(dict.fromkeys(training_sides(settings))),
        "division": "open" if broken else "closed",
        "broken_rules": broken,
        "logged": hyperparameters(settings, batch_size, global_batch, steps),
    }
    return facts, [
        *(f"{name} = {value}" for name, value in facts["settings"].items()),
        "",
        *notes,
        f"Global batch {global_batch:,}: {ranks:,} rank(s) x {batch_size:,} images x "
        f"{settings.accumulate} batch(es) a step; BN spans {batch_size * settings.bn_group:,}",
        f"Steps: {steps:,} an epoch, {facts['steps']:,} in all, "
        f"{facts['warmup_steps']:,} of warmup",
        f"Training at {', '.join(map(str, facts['training_sides']))} px",
        f"Evaluations after epochs: {', '.join(map(str, facts['evaluation_epochs'])) or 'none'}",
        describe_division(broken),
    ]


def _data_facts(settings: TrainSettings) -> tuple[DataFacts, list[str]]:
    try:
        for location in (settings.training_data, settings.validation_data):
            location.paths()
    except InputError as absent:
        facts = DataFacts(
            settings.num_examples or classes.IMAGENET_TRAIN_SAMPLES,
            settings.num_val_examples or classes.IMAGENET_VAL_SAMPLES,
            settings.num_classes or classes.IMAGENET_CLASSES,
        )
        return facts, [f"Assuming {facts.train_samples:,} training images, as {absent}"]
    train, val = open_dataset(settings.training_data), open_dataset(settings.validation_data)
    return DataFacts.of(train, val, settings), []
