"""Checkpoints on disk: a folder of safetensors and JSON that appears whole or not at all."""

import dataclasses
import hashlib
import json
import re
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import safetensors
import safetensors.numpy

from ..errors import InputError, RunError
from ..files import reading, sync, writing
from ..model.resnet import State

FORMAT_VERSION = 1
METADATA = "checkpoint.json"
TENSORS = "state.safetensors"
_NAME = re.compile(r"step-(\d+)")
_PARTIAL = ".partial"
# Beside the engine's state: ranks x each rank's packed BN statistics, or just their mean.
RANK_BN_STATS = "rank_statistics"

DataIdentity = dict[str, dict[str, Any]]  # of the `train` and `val` sets


class Damaged(InputError):
    """A checkpoint that is not what was written."""


@dataclass(frozen=True)
class Checkpoint:
    step: int  # steps done, which fixes the epoch and the place in it
    seconds: float
    ranks: int
    global_batch_size: int
    settings: dict[str, Any]
    data: DataIdentity
    state: State


def save_checkpoint(folder: Path, checkpoint: Checkpoint, keep: int) -> None:
    """Older ones go only once this one is safely on disk."""
    target = folder / f"step-{checkpoint.step:09}"
    partial = folder / _PARTIAL
    metadata = {name: value for name, value in vars(checkpoint).items() if name != "state"}

    with writing(target):
        try:
            shutil.rmtree(partial, ignore_errors=True)
            partial.mkdir(parents=True)
            safetensors.numpy.save_file(checkpoint.state, partial / TENSORS)
            metadata["version"] = FORMAT_VERSION
            metadata["sha256"] = _checksum(partial / TENSORS, metadata)
            (partial / METADATA).write_text(json.dumps(metadata, indent=1))
            shutil.copymode(partial / METADATA, partial / TENSORS)  # safetensors ignores the umask

            sync(partial / TENSORS, partial / METADATA, partial)
            partial.rename(target)
            sync(folder, folder.parent)
        except safetensors.SafetensorError as error:
            raise RunError(f"cannot write {target}: {error}") from None
        finally:
            shutil.rmtree(partial, ignore_errors=True)

        for old in list_checkpoints(folder)[:-keep]:
            shutil.rmtree(old.rename(partial))  # never half deleted under its own name


def load_checkpoint(path: Path) -> Checkpoint:
    try:
        metadata = json.loads((path / METADATA).read_text())
        if metadata["version"] > FORMAT_VERSION:
            raise InputError(f"{path} was written by a newer rn50; upgrade to read it")
        if metadata.pop("sha256") != _checksum(path / TENSORS, metadata):
            raise ValueError("its checksum is wrong")
    except (FileNotFoundError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise Damaged(f"{path} is damaged: {error}") from None
    except OSError as error:  # the checkpoint may be sound, so do not give it up
        raise InputError(f"cannot read {path}: {error.strerror}") from None

    names = (field.name for field in dataclasses.fields(Checkpoint) if field.name != "state")
    state = safetensors.numpy.load_file(path / TENSORS)
    return Checkpoint(**{name: metadata[name] for name in names}, state=state)


def newest_checkpoint(
    folder: Path, on_damage: Callable[[Path, Damaged], None]
) -> Checkpoint | None:
    for path in reversed(list_checkpoints(folder)):
        try:
            return load_checkpoint(path)
        except Damaged as error:
            on_damage(path, error)
    return None


def list_checkpoints(folder: Path) -> list[Path]:
    """Oldest first."""
    with reading(folder):
        paths = list(folder.iterdir()) if folder.exists() else []
    steps = {path: int(match[1]) for path in paths if (match := _NAME.fullmatch(path.name))}
    return sorted(steps, key=lambda path: steps[path])


def _checksum(tensors: Path, metadata: dict[str, Any]) -> str:
    with tensors.open("rb") as file:
        digest = hashlib.file_digest(file, "sha256")
    digest.update(json.dumps(metadata, sort_keys=True).encode())
    return digest.hexdigest()
