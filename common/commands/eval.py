"""Score a model on a validation set: its accuracy, each class's recall, and what it confuses."""

from argparse import Namespace
from collections import Counter
from contextlib import closing
from dataclasses import replace
from typing import Any

import numpy as np

from ..data.class_names import canonical, without_description
from ..data.classes import align_with_model
from ..data.dataset import Dataset
from ..data.formats.sources import open_dataset
from ..data.holdout import hold_out
from ..data.imagenet import refuse_misordered_labels
from ..data.pipeline.sampler import Sampler
from ..distributed.cluster import Cluster
from ..distributed.watchdog import Watchdog
from ..errors import Exit
from ..model.weights import Weights
from ..report.spreadsheet import refuse_existing, write_csv
from ..settings.parser import Parser
from ..settings.schema import EvalSettings
from ..terminal import Terminal
from ..training.context import RunContext
from ..training.evaluation import Evaluator, Score
from ..training.inference import load_model, start_model

_CLASSES_SHOWN = 20
_CONFUSIONS_SHOWN = 5
_CONFUSIONS_KEPT = 100


def add_arguments(parser: Parser) -> None:
    parser.add_settings(EvalSettings)


def run(arguments: Namespace, cluster: Cluster, terminal: Terminal) -> int:
    with Watchdog(cluster) as watchdog:
        settings, weights = load_model(EvalSettings, arguments, cluster, watchdog, terminal.say)
        context = RunContext.check(settings, cluster, [settings.validation_data])
        data = cluster.from_root(lambda: _open(settings, weights))
        score, predicted = _predict(context, weights, data, terminal, watchdog)

    def class_name(label: int) -> str:
        names = data.class_names or weights.class_names or ()
        return names[label] if label < len(names) else str(label)

    wrong = np.flatnonzero(predicted != data.labels)
    mistakes = [(class_name(data.labels[n]), class_name(predicted[n])) for n in wrong]
    with cluster.sync_errors():
        if settings.missed and cluster.is_root:
            rows = zip(map(data.store.describe, wrong.tolist()), mistakes, strict=True)
            write_csv(settings.missed, ("image", "class", "predicted"), ((i, *m) for i, m in rows))

    recalls = {
        class_name(label): score.class_correct[label] / score.class_sizes[label]
        for label in np.flatnonzero(score.class_sizes).tolist()
    }
    confusions = [
        {"class": true, "predicted": taken, "count": count}
        for (true, taken), count in Counter(mistakes).most_common(_CONFUSIONS_KEPT)
    ]
    values = score.as_dict() | {
        "engine": context.placement.engine,
        "image_size": settings.image_size,
        "recall": {name: float(recall) for name, recall in recalls.items()},
        "confusions": confusions,
    }
    verdict = f"{score.describe(with_recall=True)} at {settings.image_size} px"
    terminal.result(values, "\n".join([*_describe(recalls, confusions), verdict]))
    return Exit.DONE


def _open(settings: EvalSettings, weights: Weights) -> Dataset:
    refuse_existing(settings.missed)
    data = open_dataset(settings.validation_data)
    if settings.val_split:
        _, data = hold_out(data, settings.val_split)

    names = weights.class_names
    if settings.classes and names:
        names = tuple(map(without_description, names))
    own_names = set(map(canonical, data.class_names or ()))
    if weights.has_foreign_names and not own_names <= set(map(canonical, names or ())):
        names = None
    data = align_with_model(data, weights.classes, names)
    refuse_misordered_labels(data)
    return replace(data, class_names=data.class_names or names)


def _predict(
    context: RunContext, weights: Weights, data: Dataset, terminal: Terminal, watchdog: Watchdog
) -> tuple[Score, np.ndarray]:
    """The score, and each image's predicted class. Collective."""
    cluster = context.cluster
    context, engine, decoder = start_model(context, weights, len(data), watchdog, terminal.note)
    for line in (context.describe(engine, decoder), *data.describe()):
        terminal.say(line)

    batch_size = context.batching.batch_size
    depth = context.settings.dali_prefetch_queue
    own: list[int] = []
    with (
        closing(Evaluator.streaming(data, decoder, batch_size, depth, cluster)) as evaluator,
        terminal.progress(evaluator.batches, "batches") as advance,
    ):

        def on_batch(logits: np.ndarray, labels: np.ndarray) -> None:
            own.extend(logits[labels >= 0].argmax(axis=1).tolist())
            watchdog.heartbeat("the evaluation")
            advance(1, "")

        score = evaluator.score(engine, weights.network.classes, on_batch)

    predicted = np.zeros(len(data), np.int32)
    predicted[Sampler(len(data), batch_size, cluster.rank, cluster.size).evaluation_shard()] = own
    return score, cluster.allreduce_sum(predicted)


def _describe(recalls: dict[str, float], confusions: list[dict[str, Any]]) -> list[str]:
    lines = ["Recall of each class:"]
    shown = list(recalls)
    if len(recalls) > _CLASSES_SHOWN:
        lines = [f"The lowest recalls; --json gives all {len(recalls):,}:"]
        shown = sorted(recalls, key=lambda name: recalls[name])[:_CLASSES_SHOWN]
    lines += [f"{recalls[name]:>9.1%}  {name}" for name in shown]

    if confusions:
        lines.append("Commonest confusions:")
    for each in confusions[:_CONFUSIONS_SHOWN]:
        lines.append(f"{each['count']:>9,}  {each['class']} taken for {each['predicted']}")
    return lines
