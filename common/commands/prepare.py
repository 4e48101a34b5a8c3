"""Pack a data set, or both splits of an ImageNet download, into shuffled RecordIO."""

import re
import signal
from argparse import Namespace
from pathlib import Path

from ..data.classes import align_with_training
from ..data.dataset import Dataset
from ..data.formats.sources import open_dataset
from ..data.formats.splits import find_splits
from ..data.tools.pack import pack_dataset, refuse_existing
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
        "source", type=Path, help="anything that --data-train takes, or a folder with both splits"
    )
    parser.add_argument("output", type=Path, help="a folder, or for one set a .rec file")
    parser.add_settings(PrepareSettings)


def run(arguments: Namespace, cluster: Cluster, terminal: Terminal) -> int:
    cluster.refuse_ranks("prepare")
    settings = resolve(PrepareSettings, arguments)
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that it cleans up
    targets = _open_sources(arguments.source, arguments.output, settings.labels)
    for target, data in targets.items():
        refuse_existing(data, target)

    threads = settings.threads or cores_per_rank(cluster)
    outputs = []
    for target, data in targets.items():
        for note in data.notes:
            terminal.say(note)
        with terminal.progress(len(data), "images") as advance:
            pack_dataset(
                data, target, settings.seed, settings.max_side, threads, lambda n: advance(n, "")
            )
        outputs.append({"path": str(target), "samples": len(data), "classes": data.class_count})

    lines = (f"{o['path']}: {o['samples']:,} images in {o['classes']:,} classes" for o in outputs)
    terminal.result(
        {"samples": sum(map(len, targets.values())), "outputs": outputs}, "\n".join(lines)
    )
    return Exit.DONE


def _open_sources(source: Path, output: Path, labels: Path | None) -> dict[Path, Dataset]:
    """Each file to write, and the data for it."""
    is_file = output.suffix == ".rec"
    with reading(source):
        splits = find_splits(source)
    if not splits:
        target = output if is_file else output / f"{_split_name(source)}.rec"
        return {target: open_dataset(Location(source, labels=labels))}
    if is_file:
        raise InputError(f"{source} holds two splits, so the output must be a folder, not {output}")
    # The smaller first: a fault in it should not wait for a million images to be listed or packed.
    val = open_dataset(Location(splits["val"], labels=labels))
    train = open_dataset(Location(splits["train"]))
    return {output / "val.rec": align_with_training(val, train), output / "train.rec": train}


def _split_name(source: Path) -> str:
    name = source.resolve().name
    split = re.search(r"(?<![a-z])(train|val)(?![a-z])", name)
    return split[0] if split else re.sub(r"[*?\[\]]", "", name.partition(".")[0]) or "data"
