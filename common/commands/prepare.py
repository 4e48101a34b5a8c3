"""Pack a data set, or both splits of a download, into shuffled RecordIO."""

import re
import signal
from argparse import Namespace
from dataclasses import replace
from functools import partial
from pathlib import Path

from ..data.classes import align_with_training
from ..data.dataset import Dataset
from ..data.formats import synthetic
from ..data.formats.sources import open_dataset
from ..data.formats.split_names import split_of
from ..data.formats.splits import find_splits
from ..data.imagenet import refuse_misordered_labels
from ..data.tools.pack import pack_dataset, refuse_unpackable
from ..distributed.cluster import Cluster
from ..distributed.hardware import cores_per_rank
from ..errors import Exit, InputError
from ..files import reading
from ..settings.locations import Location
from ..settings.parser import Parser, resolve
from ..settings.schema import PrepareSettings
from ..terminal import Terminal


def add_arguments(parser: Parser) -> None:
    parser.add_argument(
        "source",
        type=Path,
        help="a data set in any form, a folder with two splits, or synthetic:imagenet",
    )
    parser.add_argument("output", type=Path, help="a folder, or for one set a .rec file")
    parser.add_settings(PrepareSettings)


def run(arguments: Namespace, cluster: Cluster, terminal: Terminal) -> int:
    cluster.refuse_ranks("prepare")
    settings = resolve(PrepareSettings, arguments)
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that it cleans up
    targets = _open_sources(arguments.source, arguments.output, settings, terminal)

    # A run that was killed in its second split has left the first, which it may find again.
    finished = [target for target in targets if target.exists()]
    may_exist = set(finished) if len(finished) < len(targets) else set()
    for target, data in targets.items():
        refuse_unpackable(data, target, target in may_exist)

    threads = settings.threads or cores_per_rank(cluster)
    for target, data in targets.items():
        with terminal.progress(len(data), "images") as advance:
            on_progress = partial(advance, note="")
            pack_dataset(
                data,
                target,
                settings.seed,
                settings.max_side,
                threads,
                on_progress,
                target in may_exist,
            )

    outputs = [
        {"path": str(target), "samples": len(data), "classes": data.class_count, "form": data.form}
        for target, data in targets.items()
    ]
    lines = (f"{o['path']}: {o['samples']:,} images in {o['classes']:,} classes" for o in outputs)
    samples = sum(map(len, targets.values()))
    terminal.result({"samples": samples, "outputs": outputs}, "\n".join(lines))
    return Exit.DONE


def _open_sources(
    source: Path, output: Path, settings: PrepareSettings, terminal: Terminal
) -> dict[Path, Dataset]:
    """Each file to write, and the data for it."""

    def open_set(location: Location) -> Dataset:
        data = open_dataset(
            replace(location, label_column=settings.label_column), takes_shards=True
        )
        terminal.say("\n".join(data.describe()))
        return data

    is_file = output.suffix == ".rec"
    if str(source) == synthetic.SOURCE:
        if is_file:
            raise InputError(f"{source} has two splits, so the output must be a folder")
        made_up = synthetic.synthetic_imagenet(settings.fraction or 1)
        return {output / f"{split}.rec": data for split, data in made_up.items()}
    if settings.fraction:
        raise InputError(f"--fraction is for {synthetic.SOURCE} alone")

    with reading(source):
        splits = find_splits(source)
    if splits is None:
        data = open_set(Location(source, labels=settings.labels))
        refuse_misordered_labels(data)
        return {output if is_file else output / f"{_set_name(source)}.rec": data}
    if is_file:
        raise InputError(f"{source} holds two splits, so the output must be a folder, not {output}")

    for note in splits.notes:
        terminal.say(note)
    # The smaller first: a fault in it should not wait for a million images to be listed or packed.
    val = open_set(replace(splits.val, labels=settings.labels))
    train = open_set(splits.train)
    val = align_with_training(val, train)
    refuse_misordered_labels(val, train)
    return {output / "val.rec": val, output / "train.rec": train}


def _set_name(source: Path) -> str:
    name = source.resolve().name
    if (split := split_of(name)) in ("train", "val"):
        return split
    return re.sub(r"[*?\[\]]", "", name.partition(".")[0]) or "data"
