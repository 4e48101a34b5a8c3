"""Train ResNet-50 and report the time to accuracy. Flags override --config."""

import dataclasses
import secrets
from argparse import Namespace
from typing import Any

from ..cluster import Cluster
from ..config import TrainSettings
from ..errors import Exit
from ..fit import fit
from ..flags import Parser, resolve
from ..results.folder import RunFolder, claim_folder
from ..startup import Rig
from ..terminal import Terminal


def add_arguments(parser: Parser) -> None:
    parser.add_settings(TrainSettings, presets=True)


def run(arguments: Namespace, cluster: Cluster, terminal: Terminal) -> int:
    with cluster.agreement():
        given = resolve(TrainSettings, arguments)
    rig = Rig.check(given, cluster, [given.training_data, given.validation_data])
    folder = RunFolder(cluster.from_root(lambda: claim_folder(given.output_dir)), cluster.is_root)
    try:
        summary = fit(_settle(given, rig), rig, folder, terminal)
    finally:
        folder.release_if_unused()
    terminal.say(f"Output: {folder.path}")
    terminal.result(summary, _verdict(summary, given.accuracy_threshold))
    return Exit.TARGET_MISSED if summary["status"] == "target_missed" else Exit.DONE


def _settle(given: TrainSettings, rig: Rig) -> TrainSettings:
    """Fill in what was left to chance or to the machine, so that config.toml repeats the run."""
    placement = rig.placement
    chosen: dict[str, Any] = {
        "engine": placement.engine,
        "device": placement.device,
        "dtype": placement.dtype,
        "seed": rig.cluster.from_root(lambda: secrets.randbits(31)),
        "submission_platform": f"{rig.cluster.size} rank(s) on {placement.device_name}",
    }
    unset = {name: value for name, value in chosen.items() if getattr(given, name) is None}
    return dataclasses.replace(given, output_dir=None, **unset)


def _verdict(summary: dict[str, Any], target: float | None) -> str:
    reached = f"{summary['top1']:.2%} top-1 after {summary['epochs']} epoch(s)"
    seconds = f"{summary['seconds']:.1f} s"
    if target is None:
        return f"Finished in {seconds}: {reached}"
    if summary["status"] == "success":
        return f"Time to accuracy: {seconds} ({reached}, target {target:.2%})"
    return f"Target of {target:.2%} missed: {reached}, in {seconds}"
