"""Train ResNet-50 and report the time to accuracy. Flags override --config."""

import dataclasses
import secrets
from argparse import Namespace
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

from .. import dry_run, nvidia, resume
from ..checkpoint import Checkpoint
from ..cluster import Cluster
from ..config import MAX_BATCH, DryRunSettings, MachineSettings, TrainSettings
from ..errors import Exit
from ..failures import explain
from ..fit import fit
from ..flags import Parser, resolve
from ..presets import BY_GPU_COUNT, nearest_recipe
from ..results.folder import RunFolder
from ..results.recorder import Recorder
from ..startup import Rig, room_for_images
from ..terminal import Terminal
from ..watchdog import Watchdog

_STATUSES = {"target_missed": Exit.TARGET_MISSED, "stopped": Exit.STOPPED}


def add_arguments(parser: Parser) -> None:
    parser.add_settings(TrainSettings, presets=True)
    parser.add_settings(DryRunSettings)
    nvidia.add_flags(parser)


def run(arguments: Namespace, cluster: Cluster, terminal: Terminal) -> int:
    with cluster.agreement():
        mode = resolve(DryRunSettings, arguments)
        ranks = _planned_ranks(mode, arguments, cluster)
        given = _resolve(arguments, mode, ranks, terminal)
    limits_batch = given.max_batch_size and not mode.dry_run
    room = room_for_images(given, cluster) if limits_batch else MAX_BATCH
    with cluster.agreement():
        given = given.fitted(ranks, room)
    if mode.dry_run:
        facts, lines = cluster.from_root(lambda: dry_run.plan(given, ranks))
        terminal.result(facts, "\n".join(lines))
        return Exit.DONE
    # The folder is released last, as the watchdog records a failure in it.
    with ExitStack() as cleanup, Watchdog(cluster, given.timeout_seconds) as watchdog:
        rig = Rig.check(given, cluster, [given.training_data, given.validation_data])
        with cluster.agreement():
            claimed = RunFolder.claim(given.output_dir, given.resume) if cluster.is_root else None
        path = cluster.from_root(lambda: claimed and claimed.path)
        assert path
        folder = claimed or RunFolder(path)
        cleanup.callback(folder.release)
        summary = cluster.from_root(lambda: resume.finished_summary(path, given, terminal.say))
        if summary is None:
            settings, start = cluster.from_root(lambda: _settle(given, rig, folder, terminal))
            recorder = Recorder(settings, rig, folder, terminal, start)
            watchdog.explain = partial(explain, batch=(rig.batch_size, rig.accumulate))
            watchdog.record = recorder.failed
            fit(settings, rig, recorder, watchdog, start)
            summary = recorder.summary
    terminal.say(f"Output: {path}")
    terminal.result(summary, _verdict(summary))
    return _STATUSES.get(summary["status"], Exit.DONE)


def _planned_ranks(mode: DryRunSettings, arguments: Namespace, cluster: Cluster) -> int:
    if mode.dry_run and cluster.size == 1:
        return mode.ranks or len(MachineSettings(gpus=vars(arguments).get("gpus")).gpu_list) or 1
    return mode.ranks or cluster.size


def _resolve(
    arguments: Namespace, mode: DryRunSettings, ranks: int, terminal: Terminal
) -> TrainSettings:
    defaults = nvidia.implied_settings(arguments)
    if idle := nvidia.check_flags(arguments):
        terminal.say(f"No effect, as they tune NVIDIA's own code: {' '.join(idle)}")
    if arguments.config == BY_GPU_COUNT:
        arguments.config = nearest_recipe(ranks)
        terminal.say(f"Recipe for {ranks:,} rank(s): {arguments.config}")
    if mode.dry_run:  # a plan needs no data
        defaults |= {"data_train": Path("train.rec"), "data_val": Path("val.rec")}
    return resolve(TrainSettings, arguments, **defaults)


def _settle(
    given: TrainSettings, rig: Rig, folder: RunFolder, terminal: Terminal
) -> tuple[TrainSettings, Checkpoint | None]:
    """Fill in what was left to chance or to the machine, so that config.toml repeats the run."""
    start = resume.find_checkpoint(folder.path, terminal.say) if given.resume else None
    placement = rig.placement
    chosen: dict[str, Any] = {
        "engine": placement.engine,
        "device": placement.device,
        "dtype": placement.dtype,
        "seed": start.settings["seed"] if start else secrets.randbits(31),
        "submission_platform": f"{rig.cluster.size} rank(s) on {placement.device_name}",
    }
    unset = {name: value for name, value in chosen.items() if getattr(given, name) is None}
    settings = dataclasses.replace(given, output_dir=None, resume=False, **unset)
    return settings, start and resume.adapt(
        start, settings, rig.cluster.size, rig.global_batch, terminal.say
    )


def _verdict(summary: dict[str, Any]) -> str:
    target = summary["accuracy_threshold"]
    if summary["status"] == "stopped":
        return (
            f"Stopped by a signal, with a checkpoint of step {summary['step']}; --resume carries on"
        )
    reached = f"{summary['top1']:.2%} top-1 after {summary['epochs']} epoch(s)"
    seconds = f"{summary['seconds']:.1f} s" + (
        " of a resumed run" if summary.get("resumed") else ""
    )
    if target is None:
        return f"Finished in {seconds}: {reached}"
    if summary["status"] == "success":
        return f"Time to accuracy: {seconds} ({reached}, target {target:.2%})"
    return f"Target of {target:.2%} missed: {reached}, in {seconds}"
