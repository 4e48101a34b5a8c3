"""`rn50.train`, `rn50.evaluate` and `rn50.predict`: the commands, for Python programs.

Keywords are the flags' names. Each function returns what `--json` prints, and raises `InputError`
or `RunError` where the command would fail. A missed target is a result, and not an error.
"""

import os
from collections.abc import Iterable
from functools import cache
from typing import Any

from . import cli
from .distributed.cluster import Cluster
from .distributed.hardware import allow_many_open_files, keep_freed_memory
from .distributed.joining import join
from .settings.fields import flag
from .settings.schema import TimeoutSettings
from .terminal import Terminal

PathLike = str | os.PathLike[str]


def train(**settings: Any) -> dict[str, Any]:
    """As in `train(config="finetune", data_train="photos", output_dir="runs/photos")`."""
    return _run("train", settings)


def evaluate(**settings: Any) -> dict[str, Any]:
    """As in `evaluate(weights="runs/photos", data_val="more-photos")`."""
    return _run("eval", settings)


def predict(paths: PathLike | Iterable[PathLike], **settings: Any) -> dict[str, Any]:
    """As in `predict("new.jpg", weights="runs/photos")`."""
    paths = [paths] if isinstance(paths, str | os.PathLike) else paths
    return _run("predict", settings, ["--", *(os.fspath(path) for path in paths)])


def _run(name: str, settings: dict[str, Any], operands: Iterable[str] = ()) -> dict[str, Any]:
    flags = [f"{flag(key)}={_as_text(value)}" for key, value in settings.items()]
    request = cli.parse([name, *flags, *operands])
    if request.mistake:
        raise request.mistake
    assert request.command

    cluster = _cluster()
    cluster.timeout_seconds = request.timeout_seconds
    terminal = Terminal(cluster.is_root)
    request.command.run(request.arguments, cluster, terminal)
    return cluster.broadcast(terminal.last_result)


@cache
def _cluster() -> Cluster:
    keep_freed_memory()
    allow_many_open_files()
    cluster = join(TimeoutSettings.timeout_seconds)
    cluster.may_end_the_process = cluster.size > 1
    return cluster


def _as_text(value: Any) -> str:
    return ",".join(map(str, value)) if isinstance(value, list | tuple) else str(value)
