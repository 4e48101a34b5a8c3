"""Give each image's likeliest classes, with their probabilities."""

from argparse import Namespace
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np

from ..data.dataset import Dataset, Names
from ..data.formats.image_files import FileStore, list_folder
from ..data.pipeline.loader import Loader
from ..data.pipeline.sampler import Sampler
from ..distributed.cluster import Cluster
from ..distributed.watchdog import Watchdog
from ..errors import Exit, InputError
from ..model.weights import Weights
from ..report.spreadsheet import refuse_existing, write_csv
from ..settings.parser import Parser
from ..settings.schema import PredictSettings
from ..terminal import Terminal
from ..training.context import RunContext
from ..training.evaluation import predictions
from ..training.inference import load_model, start_model

MAX_IMAGES = 2_000_000  # as all results are held until the end


def add_arguments(parser: Parser) -> None:
    parser.add_argument("paths", type=Path, nargs="+", help="images, or folders of them")
    parser.add_settings(PredictSettings)


def run(arguments: Namespace, cluster: Cluster, terminal: Terminal) -> int:
    cluster.refuse_ranks("predict")
    with Watchdog(cluster) as watchdog:
        settings, weights = load_model(PredictSettings, arguments, cluster, watchdog, terminal.note)
        refuse_existing(settings.csv)
        data = _list_images(arguments.paths)
        context = RunContext.check(settings, cluster, [])
        context, engine, decoder = start_model(context, weights, len(data), watchdog, terminal.note)

        results: list[dict[str, Any]] = []
        plans = Sampler(len(data), context.batching.batch_size).evaluation()
        with closing(Loader(data, plans, decoder.submit, settings.dali_prefetch_queue)) as loader:
            for logits, labels in predictions(engine, loader):
                watchdog.heartbeat("predicting")
                for top in _likeliest(logits[labels >= 0], weights, settings.top):
                    results.append({"path": data.store.source_name(len(results)), "top": top})
                    terminal.say(_describe(results[-1]))

    if settings.csv:
        _write_table(settings.csv, results)
    terminal.result({"predictions": results}, f"Wrote {settings.csv}" if settings.csv else "")
    return Exit.DONE


def _list_images(paths: list[Path]) -> Dataset:
    names = Names()
    for path in paths:
        if not path.is_dir() and not path.is_file():
            raise InputError(f"{path} is neither a file nor a folder")
        found = [f"{path}/{name}" for name in list_folder(path).names] if path.is_dir() else [path]
        if not found:
            raise InputError(f"{path} holds no images")
        if len(names) + len(found) > MAX_IMAGES:
            raise InputError(f"{path} brings the images above the limit of {MAX_IMAGES:,} a call")
        for name in found:
            names.append(str(name))
    return Dataset(paths[0], FileStore("", names), np.zeros(len(names), np.int32), "images")


def _likeliest(logits: np.ndarray, weights: Weights, count: int) -> Iterator[list[dict[str, Any]]]:
    """A softmax over the classes that the model was trained on."""
    logits = logits[:, : weights.classes].astype(np.float64)
    if not np.isfinite(logits).all():
        raise InputError("the model's outputs are not finite; try --dtype float32")
    odds = np.exp(logits - logits.max(axis=1, keepdims=True))
    names = weights.class_names

    for probabilities in odds / odds.sum(axis=1, keepdims=True):
        labels = np.argsort(-probabilities, kind="stable")[:count].tolist()
        yield [
            {
                "class": names[label] if names else str(label),
                "label": label,
                "probability": float(probabilities[label]),
            }
            for label in labels
        ]


def _describe(result: dict[str, Any]) -> str:
    classes = "; ".join(f"{each['class']} {each['probability']:.1%}" for each in result["top"])
    return f"{result['path']}: {classes}"


def _write_table(path: Path, results: list[dict[str, Any]]) -> None:
    places = range(1, len(results[0]["top"]) + 1)
    header = ["path", *(f"{name}_{n}" for n in places for name in ("class", "probability"))]

    def row(result: dict[str, Any]) -> list[object]:
        cells = [result["path"]]
        for each in result["top"]:
            cells += [each["class"], round(each["probability"], 6)]
        return cells

    write_csv(path, header, map(row, results))
