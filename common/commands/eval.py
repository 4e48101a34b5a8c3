"""Score a safetensors file from rn50, torchvision or timm on a validation set."""

import dataclasses
from argparse import Namespace
from contextlib import closing
from typing import Any

from ..checkpoint.weights import load_weights
from ..data.class_names import read_class_names, without_description
from ..data.classes import align_with_model
from ..data.dataset import Dataset
from ..data.formats.sources import open_dataset
from ..data.imagenet import refuse_misordered_labels
from ..distributed.cluster import Cluster
from ..distributed.watchdog import Watchdog
from ..errors import Exit, InputError
from ..model.weights import Weights
from ..settings.locations import Location
from ..settings.parser import Parser, resolve
from ..settings.schema import EvalSettings
from ..terminal import Terminal
from ..training.context import RunContext
from ..training.evaluation import Evaluator

# Per rank, since any number of ranks must do.
_DEFAULTS = {"batch_size": 64, "global_batch_size": None}


def add_arguments(parser: Parser) -> None:
    parser.add_settings(EvalSettings)


def run(arguments: Namespace, cluster: Cluster, terminal: Terminal) -> int:
    with Watchdog(cluster) as watchdog:
        values, line = _evaluate(arguments, cluster, terminal, watchdog)
    terminal.result(values, line)
    return Exit.DONE


def _evaluate(
    arguments: Namespace, cluster: Cluster, terminal: Terminal, watchdog: Watchdog
) -> tuple[dict[str, Any], str]:
    with cluster.sync_errors():
        settings = resolve(EvalSettings, arguments, **_DEFAULTS)
    weights = cluster.from_root(lambda: _load(settings, terminal))
    if weights.image_size:
        settings = resolve(
            EvalSettings, arguments, **_DEFAULTS, image_shape=str(weights.image_size)
        )

    location = settings.validation_data
    context = RunContext.check(settings, cluster, [location])
    data = cluster.from_root(lambda: _open(location, weights))

    watchdog.heartbeat("the self-test", may_compile=True)
    context = context.with_proven_step(weights.network, [], terminal.note, len(data))
    context = context.with_proven_decoder(terminal.note)
    context.import_framework()
    decoder = context.start_decoder()
    engine = context.start_engine(weights.network, weights.state, update=None)
    for line in (context.describe(engine, decoder), *data.describe()):
        terminal.say(line)

    batch_size = context.batching.batch_size
    depth = settings.dali_prefetch_queue
    with (
        closing(Evaluator.streaming(data, decoder, batch_size, depth, cluster)) as evaluator,
        terminal.progress(evaluator.batches, "batches") as advance,
    ):

        def on_batch() -> None:
            watchdog.heartbeat("the evaluation")
            advance(1, "")

        score = evaluator.score(engine, on_batch)

    values = score.as_dict() | {
        "engine": context.placement.engine,
        "image_size": settings.image_size,
    }
    return values, f"{score.describe()} at {settings.image_size} px"


def _open(location: Location, weights: Weights) -> Dataset:
    data = align_with_model(open_dataset(location), weights.classes, weights.class_names)
    refuse_misordered_labels(data)
    return data


def _load(settings: EvalSettings, terminal: Terminal) -> Weights:
    assert settings.weights
    weights = load_weights(settings.weights, terminal.say)
    if settings.classes is None:
        return weights
    names = tuple(map(without_description, read_class_names(settings.classes)))
    outputs = weights.classes
    if len(names) != outputs:
        raise InputError(
            f"{settings.classes} names {len(names)} classes, but the model has {outputs}"
        )
    return dataclasses.replace(weights, class_names=names)
