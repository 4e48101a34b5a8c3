"""Score a safetensors file from rn50, torchvision or timm on a validation set."""

import dataclasses
from argparse import Namespace
from contextlib import closing

from ..cluster import Cluster
from ..config import EvalSettings
from ..data.classes import align_with_model, read_class_names, without_description
from ..data.sources import open_dataset
from ..errors import Exit, InputError
from ..evaluation import Evaluator
from ..flags import Parser, resolve
from ..results.recorder import describe_score
from ..startup import Rig
from ..terminal import Terminal
from ..weights import Weights, load_weights

# Per rank, since any number of ranks must do.
_DEFAULTS = {"batch_size": 64, "global_batch_size": None}


def add_arguments(parser: Parser) -> None:
    parser.add_settings(EvalSettings)


def run(arguments: Namespace, cluster: Cluster, terminal: Terminal) -> int:
    with cluster.agreement():
        settings = resolve(EvalSettings, arguments, **_DEFAULTS)
    weights = cluster.from_root(lambda: _load(settings, terminal))
    if weights.image_size:
        settings = resolve(
            EvalSettings, arguments, **_DEFAULTS, image_shape=str(weights.image_size)
        )
    location = settings.validation_data
    rig, network = Rig.check(settings, cluster, [location]), weights.network
    data = cluster.from_root(
        lambda: align_with_model(open_dataset(location), weights.classes, weights.class_names)
    )
    rig = rig.with_proven_step(network, [], terminal.note, len(data))
    rig = rig.with_proven_decoding(terminal.note)
    rig.import_framework()
    decoder, engine = rig.decoder(), rig.engine(network, weights.state, update=None)
    for line in (rig.describe(engine, decoder), *data.notes):
        terminal.say(line)
    depth = settings.dali_prefetch_queue
    with (
        closing(Evaluator(data, decoder, rig.batch_size, depth, cluster)) as evaluator,
        terminal.progress(evaluator.batches, "batches") as advance,
    ):
        score = evaluator.score(engine, lambda: advance(1, ""))
    facts = {"engine": rig.placement.engine, "image_size": settings.image_size}
    terminal.result(score.as_dict() | facts, f"{describe_score(score)} at {settings.image_size} px")
    return Exit.DONE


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
