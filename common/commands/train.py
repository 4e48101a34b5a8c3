"""Train ResNet-50 and report the time to accuracy. Flags override --config."""

import dataclasses
import secrets
from argparse import Namespace
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

from ..checkpoint import resume
from ..checkpoint.format import Checkpoint
from ..distributed.cluster import Cluster
from ..distributed.failures import explain
from ..distributed.watchdog import Watchdog
from ..errors import Exit, InputError
from ..fit import fit
from ..run_dir import CONFIG, RunDir, Status, Summary
from ..settings import nvidia
from ..settings.fields import convert, fields_of, flag
from ..settings.parser import Parser, resolve
from ..settings.presets import BY_GPU_COUNT
from ..settings.proven import take_nearest_preset
from ..settings.schema import MAX_BATCH, DryRunSettings, MachineSettings, TrainSettings
from ..terminal import Terminal
from ..training import dry_run
from ..training.context import RunContext, device_capacity


def add_arguments(parser: Parser) -> None:
    parser.add_settings(TrainSettings, presets=True)
    parser.add_settings(DryRunSettings)
    nvidia.add_flags(parser)


def run(arguments: Namespace, cluster: Cluster, terminal: Terminal) -> int:
    with cluster.sync_errors():
        mode = resolve(DryRunSettings, arguments)
        ranks = _planned_ranks(mode, arguments, cluster)
        given = _resolve(arguments, mode, ranks, terminal)

    if mode.dry_run:
        values, lines = cluster.from_root(
            lambda: dry_run.plan(given.fitted(ranks), ranks, mode.target_seconds)
        )
        terminal.result(values, "\n".join(lines))
        return Exit.DONE

    path, summary = _train(given, cluster, terminal)
    terminal.say(f"Output: {path}")
    terminal.result(summary.as_dict(), _verdict(summary))
    return summary.status.exit


def _train(given: TrainSettings, cluster: Cluster, terminal: Terminal) -> tuple[Path, Summary]:
    """Collective."""
    # The folder is released last, as the watchdog records a failure in it.
    with ExitStack() as cleanup, Watchdog(cluster) as watchdog:
        watchdog.timeout_seconds = given.timeout_seconds  # a resumed run's may be a saved one
        capacity = device_capacity(given, cluster) if given.max_batch_size else MAX_BATCH
        with cluster.sync_errors():
            given = given.fitted(cluster.size, capacity)
        context = RunContext.check(given, cluster, given.data_locations)
        run_dir = _claim_run_dir(given, cluster)
        cleanup.callback(run_dir.release)

        path = run_dir.path
        if finished := cluster.from_root(
            partial(resume.finished_summary, path, given, terminal.say)
        ):
            return path, finished

        settings, checkpoint = cluster.from_root(partial(_finalize, given, context, path, terminal))
        watchdog.explain = partial(explain, batching=context.batching)
        return path, fit(settings, context, run_dir, checkpoint, terminal, watchdog)


def _claim_run_dir(given: TrainSettings, cluster: Cluster) -> RunDir:
    """Rank 0 holds its lock, and the others only know its path. Collective."""
    with cluster.sync_errors():
        claimed = RunDir.claim(given.output_dir, given.resume) if cluster.is_root else None
    path = cluster.from_root(lambda: claimed and claimed.path)
    assert path
    return claimed or RunDir(path)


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
        terminal.say(take_nearest_preset(arguments, ranks))
    if saved := _saved_config(arguments):
        arguments.config = str(saved)
    if mode.dry_run:  # a plan needs no data
        defaults |= dict.fromkeys(("data_train", "data_val"), dry_run.NO_DATA)
    return resolve(TrainSettings, arguments, **defaults)


def _saved_config(arguments: Namespace) -> Path | None:
    """That of the run to resume, if the command line does not describe a run by itself."""
    typed = vars(arguments)
    names_data = "data_train" in typed and ("data_val" in typed or "val_split" in typed)
    is_whole = arguments.config is not None or names_data
    if is_whole or not {"resume", "output_dir"} <= typed.keys():
        return None
    fields = fields_of(TrainSettings)
    resumes, folder = (convert(fields[n], typed[n], flag(n)) for n in ("resume", "output_dir"))
    if not resumes or folder is None:
        return None
    if not (folder / CONFIG).is_file():
        raise InputError(
            f"{folder} holds no run to resume; to start one, give --config or its data"
        )
    return (folder / CONFIG).absolute()


def _finalize(
    given: TrainSettings, context: RunContext, folder: Path, terminal: Terminal
) -> tuple[TrainSettings, Checkpoint | None]:
    """Fills in what was left to chance or to the machine, so that config.toml repeats the run."""
    checkpoint = resume.find_checkpoint(folder, terminal.say) if given.resume else None
    placement = context.placement
    chosen: dict[str, Any] = {
        "engine": placement.engine,
        "device": placement.device,
        "dtype": placement.dtype,
        "seed": checkpoint.settings["seed"] if checkpoint else secrets.randbits(31),
        "submission_platform": f"{context.cluster.size} rank(s) on {placement.device_name}",
    }
    unset = {name: value for name, value in chosen.items() if getattr(given, name) is None}
    settings = dataclasses.replace(given, output_dir=None, resume=False, **unset)

    if checkpoint:
        checkpoint = resume.adapt(checkpoint, settings, context.batching, terminal.say)
    return settings, checkpoint


def _verdict(summary: Summary) -> str:
    if summary.status is Status.STOPPED:
        return f"Stopped by a signal, with a checkpoint of step {summary.step}; --resume carries on"

    target = summary.accuracy_threshold
    reached = f"{summary.top1:.2%} top-1 after {summary.epochs} epoch(s)"
    seconds = f"{summary.seconds:.1f} s" + (" of a resumed run" if summary.resumed else "")
    if summary.status is Status.COMPLETED and target is not None:
        return f"Ended by --max-steps {summary.step} in {seconds}: {summary.top1:.2%} top-1"
    if summary.status is Status.COMPLETED:
        return f"Finished in {seconds}: {reached}"
    if summary.status is Status.SUCCESS:
        return f"Time to accuracy: {seconds} ({reached}, target {target:.2%})"
    return f"Target of {target:.2%} missed: {reached}, in {seconds}"
