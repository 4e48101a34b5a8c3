"""Finds where a run left off, and what has changed since."""

import dataclasses
import hashlib
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from ..data.class_names import canonical
from ..data.dataset import Dataset
from ..distributed.cluster import Cluster
from ..engines.protocol import Engine
from ..engines.update_rule import AVERAGE
from ..errors import InputError
from ..files import writing
from ..model.resnet import Network, unpack_bn_stats
from ..run_dir import (
    CHECKPOINTS,
    CONFIG,
    MODEL,
    RESULT,
    SUMMARY,
    Status,
    Summary,
    read_finished_summary,
)
from ..settings.fields import fields_of, flag
from ..settings.presets import read_toml
from ..settings.saved import migrate, to_entries
from ..settings.schema import Batching, TrainSettings
from ..terminal import Say
from .format import RANK_BN_STATS, Checkpoint, Damaged, DataIdentity, newest_checkpoint


def finished_summary(folder: Path, settings: TrainSettings, say: Say) -> Summary | None:
    """A job that is queued again after its end must leave its results alone."""
    summary = read_finished_summary(folder)
    if summary is None or _is_extended(summary, settings):
        return None

    with suppress(InputError):
        before = migrate(read_toml(folder / CONFIG), folder / CONFIG)
        given = to_entries(settings)
        del given["output_dir"], given["resume"]
        _name_changes({name: before[name] for name in given if name in before}, given, say)
    say(
        "This run has finished, so nothing was trained; for other settings use another --output-dir"
    )
    return summary


def find_checkpoint(folder: Path, say: Say) -> Checkpoint | None:
    def set_aside(path: Path, error: Damaged) -> None:
        aside = path.with_name(f"damaged-{path.name}-{time.time_ns()}")
        with writing(aside):
            path.rename(aside)
        say(f"{error}; moved it to {aside.name}, and trying the one before")

    checkpoint = newest_checkpoint(folder / CHECKPOINTS, set_aside)
    if checkpoint is None:
        # Starting afresh would replace these, unless they are the stub of a run that died early.
        died_early = (folder / RESULT).stat().st_size and not (folder / MODEL).exists()
        taken = next((name for name in (MODEL, CONFIG, SUMMARY) if (folder / name).exists()), None)
        if taken and not died_early:
            raise InputError(f"{folder} has a {taken} but no checkpoint; use another --output-dir")
        say(f"No checkpoint in {folder}: starting afresh")
    return checkpoint


def adapt(
    checkpoint: Checkpoint, settings: TrainSettings, batching: Batching, say: Say
) -> Checkpoint:
    """Names each setting that changed, and refuses those that the saved state cannot follow."""
    before = migrate(checkpoint.settings, f"the checkpoint of step {checkpoint.step}")
    now = to_entries(settings)
    for name, old, new in (
        ("the global batch size", checkpoint.global_batch_size, batching.global_batch_size),
        ("--optimizer", before["optimizer"], now["optimizer"]),
    ):
        if old != new:
            raise InputError(f"cannot resume: {name} was {old} and is now {new}")

    _name_changes(before, now, say)
    if checkpoint.ranks != batching.ranks:
        say(f"Changed: the number of ranks from {checkpoint.ranks} to {batching.ranks}")

    state = dict(checkpoint.state)
    if before["dtype"] != now["dtype"]:
        state.pop("loss_scale", None)
    if not settings.average_half_life:
        state = {name: value for name, value in state.items() if not name.startswith(AVERAGE)}
    return dataclasses.replace(checkpoint, state=state)


def identify(data: Dataset) -> dict[str, Any]:
    """Where not all labels are known, the digest is of the layout alone, under another name."""
    is_whole = not data.has_unread_labels
    digest = hashlib.sha256(data.labels.data if is_whole else b"")
    digest.update(data.store.layout())
    return {
        "samples": len(data),
        "classes": data.class_count,
        "class_names": list(data.class_names or ()),
        "digest" if is_whole else "layout_digest": digest.hexdigest(),
    }


def check_data(checkpoint: Checkpoint, now: DataIdentity, outputs: int, say: Say) -> None:
    old = checkpoint.data["train"]
    new = now["train"]
    for name, was, becomes in (
        ("the number of training images", old["samples"], new["samples"]),
        ("the number of classes", old["classes"], new["classes"]),
        ("the number of outputs", len(checkpoint.state["fc.bias"]), outputs),
        *(
            ("a class", canonical(a), canonical(b))
            for a, b in zip(old["class_names"], new["class_names"], strict=False)
        ),
    ):
        if was != becomes:
            raise InputError(f"cannot resume: {name} was {was} and is now {becomes}")

    for split, name in (("train", "training"), ("val", "validation")):
        digests = {"digest", "layout_digest"} & checkpoint.data[split].keys() & now[split].keys()
        if any(checkpoint.data[split][key] != now[split][key] for key in digests):
            say(f"Changed: the {name} data's files, order or labels")


def restore(engine: Engine, checkpoint: Checkpoint, network: Network, cluster: Cluster) -> None:
    """Empties the checkpoint's state, which is hundreds of megabytes."""
    state = checkpoint.state
    rank_stats = state.pop(RANK_BN_STATS)
    if len(rank_stats) == cluster.size:
        state |= unpack_bn_stats(rank_stats[cluster.rank], network)
    engine.load_state(state)
    state.clear()


def _is_extended(summary: Summary, settings: TrainSettings) -> bool:
    """Whether the settings now ask for more than the finished run did."""
    target = settings.accuracy_threshold
    succeeded = summary.status is Status.SUCCESS
    is_met = succeeded and target is not None and target <= (summary.top1 or 0)
    has_steps_left = settings.max_steps is None or settings.max_steps > summary.step
    return not is_met and has_steps_left and settings.num_epochs > summary.epochs


def _name_changes(before: dict[str, Any], now: dict[str, Any], say: Say) -> None:
    # What an earlier release did not store, it ran with the default of.
    defaults = {name: fields_of(TrainSettings)[name].default for name in now}
    before = {name: value for name, value in defaults.items() if value is not None} | before
    for name in sorted(before.keys() | now.keys()):
        if (old := before.get(name, "unset")) != (new := now.get(name, "unset")):
            say(f"Changed: {flag(name)} from {old} to {new}")
