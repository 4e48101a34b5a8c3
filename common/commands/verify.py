"""Decode a whole data set, count each class and name every bad image."""

from argparse import Namespace
from pathlib import Path

from ..data.formats.sources import open_unchecked
from ..data.imagenet import refuse_misordered_labels
from ..data.tools import verify
from ..distributed.cluster import Cluster
from ..distributed.hardware import cores_per_rank
from ..errors import Exit
from ..settings.locations import Location
from ..settings.parser import Parser, resolve
from ..settings.schema import VerifySettings
from ..terminal import Terminal


def add_arguments(parser: Parser) -> None:
    parser.add_argument("path", type=Path, help="a data set in any form")
    parser.add_settings(VerifySettings)


def run(arguments: Namespace, cluster: Cluster, terminal: Terminal) -> int:
    cluster.refuse_ranks("verify")
    settings = resolve(VerifySettings, arguments)
    location = Location(arguments.path, labels=settings.labels, label_column=settings.label_column)
    data = open_unchecked(location, takes_shards=True)
    terminal.say("\n".join(data.describe()))
    refuse_misordered_labels(data)

    bad: list[str] = []
    with terminal.progress(len(data), "images") as advance:
        for faults in verify.find_faults(data, settings.threads or cores_per_rank(cluster)):
            bad += filter(None, faults)
            advance(len(faults), f"{len(bad):,} bad")

    counts = verify.class_counts(data)
    lines = [f"{count:>9,}  {name}" for name, count in counts.items()]
    if len(counts) == 1:
        lines.append("Every image has the same class, so training would refuse this set.")
    imagenet = None
    if resemblance := verify.compare_with_imagenet(counts):
        split, differences = resemblance
        imagenet = {"split": split, "matches": not differences, "differences": differences}
        verdict = f"but has {'; '.join(differences)}" if differences else "and its counts match"
        lines.append(f"This looks like ImageNet's {split} set, {verdict}.")

    for line in lines + [f"Bad: {fault}" for fault in bad]:
        terminal.say(line)
    terminal.result(
        {
            "form": data.form,
            "samples": len(data),
            "classes": len(counts),
            "class_counts": counts,
            "bad": bad,
            "imagenet": imagenet,
        },
        f"{data.path}: {len(data):,} images in {len(counts):,} classes, {len(bad):,} bad",
    )
    return Exit.BAD_INPUT if bad else Exit.DONE
