"""Finds and reads MLPerf logs of ResNet runs, whoever wrote them."""

import itertools
import json
import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from ..errors import InputError
from ..files import is_hidden, reading, refuse_above
from ..run_dir import RESULT
from .rules import TARGET_TOP1

MAX_LOGS = 200
MAX_LOG_BYTES = 256 << 20
TOKEN = ":::MLLOG "
_SEARCH_DEPTH = 5
_NUMBERS = ("eval_accuracy", "global_batch_size", "train_samples", "eval_samples")
_EPOCH_EVENTS = ("eval_accuracy", "epoch_start", "epoch_stop")


class Event(NamedTuple):
    seconds: float
    key: str
    value: Any
    metadata: dict[str, Any]


class Evaluation(NamedTuple):
    seconds: float  # on the clock
    epoch: float
    top1: float


@dataclass(frozen=True)
class Log:
    path: Path
    events: list[Event]

    @cached_property
    def first(self) -> dict[str, Event]:
        return {event.key: event for event in reversed(self.events)}

    def value(self, key: str) -> Any:
        return self.first[key].value if key in self.first else None

    @property
    def started(self) -> float:
        return self.first.get("run_start", self.events[-1]).seconds

    @property
    def closed(self) -> bool:
        return bool(self.value("submission_division") == "closed")

    @cached_property
    def evaluations(self) -> list[Evaluation]:
        found = (event for event in self.events if event.key == "eval_accuracy")
        return [
            Evaluation(e.seconds - self.started, e.metadata["epoch_num"], e.value) for e in found
        ]

    @property
    def cut_off(self) -> bool:
        return "run_stop" not in self.first and "run_resumed" not in self.first

    @property
    def failure(self) -> str | None:
        """Why the run does not count."""
        if "run_resumed" in self.first:
            return "was resumed"
        if self.cut_off:
            return "is cut off, with no run_stop"
        best = max((evaluation.top1 for evaluation in self.evaluations), default=None)
        claimed = self.first["run_stop"].metadata.get("status") == "success"
        if not claimed or best is None or (self.closed and best < TARGET_TOP1):
            return "did not reach its target"
        return None

    def outcome(self) -> dict[str, Any]:
        last = self.evaluations[-1] if self.evaluations else None
        timed = "run_stop" in self.first and "run_resumed" not in self.first
        return {
            "file": str(self.path),
            "minutes": (self.first["run_stop"].seconds - self.started) / 60 if timed else None,
            "epochs": last and last.epoch,
            "top1": last and last.top1,
            "converged": not self.failure,
            "failure": self.failure,
        }


def read_logs(paths: Sequence[Path]) -> list[Log]:
    """Each path is a log, or a folder with logs or runs in or below it."""
    files = list({file.resolve(): file for path in paths for file in _find(path)}.values())
    if len(files) > MAX_LOGS:
        raise InputError(f"{paths[0]} gives more than the limit of {MAX_LOGS} logs")
    return [read_log(file) for file in files]


def read_log(path: Path) -> Log:
    with reading(path):
        refuse_above(path, MAX_LOG_BYTES)
        # Other programs' lines share these files, in any encoding.
        with path.open(encoding="utf-8", errors="replace") as file:
            log = Log(path, list(_events(path, file)))
        if not path.stat().st_size:
            raise InputError(f"{path} is empty")

    if not log.events:
        raise InputError(f"{path} is not an MLPerf log in UTF-8: it has no whole {TOKEN}line")
    if (benchmark := log.value("submission_benchmark")) != "resnet":
        found = f"a log of {benchmark!s:.40}" if benchmark else "a log that names no benchmark"
        raise InputError(f"{path} is {found}, not of resnet")

    stops = [event for event in log.events if event.key == "run_stop"]
    starts = [event for event in log.events if event.key == "run_start"]
    if "run_resumed" not in log.first and stops:
        if not starts or stops[0].seconds <= starts[0].seconds:
            raise InputError(f"{path} has no run_start before its run_stop")
        if starts[-1].seconds > stops[0].seconds:
            raise InputError(f"{path} holds more than one run; give each a file of its own")
    return log


def is_number(value: object) -> bool:
    return isinstance(value, int | float) and abs(value) < 1e18 and not math.isnan(value)


def _find(path: Path) -> list[Path]:
    with reading(path):
        if not path.is_dir():
            return [path]
        names = ("result_*.txt", RESULT)
        patterns = ["*/" * depth + name for depth in range(_SEARCH_DEPTH) for name in names]
        patterns.append("*.log")  # as NVIDIA's launchers name them
        for pattern in patterns:
            # macOS leaves a ._x.log beside each x.log.
            visible = (
                log
                for log in path.glob(pattern)
                if not any(map(is_hidden, log.relative_to(path).parts))
            )
            if found := list(itertools.islice(visible, MAX_LOGS + 1)):
                return sorted(found, key=_natural_order)
    raise InputError(f"{path} holds no result_*.txt, {RESULT} or *.log")


def _natural_order(path: Path) -> str:
    return re.sub(r"\d+", lambda digits: digits[0].zfill(20), str(path))


def _events(path: Path, lines: Iterator[str]) -> Iterator[Event]:
    for number, line in enumerate(lines, start=1):
        if TOKEN in line:
            try:
                yield _event(line.partition(TOKEN)[2])
            except (ValueError, KeyError, TypeError, RecursionError):
                if line.endswith("\n"):  # else the file is cut off here
                    raise InputError(f"{path}, line {number}: a damaged {TOKEN}line") from None


def _event(text: str) -> Event:
    entry = json.JSONDecoder().raw_decode(text.lstrip())[0]
    key = str(entry["key"])
    value = entry["value"]
    metadata = dict(entry["metadata"] or {})

    numbers = [entry["time_ms"]]
    if key in _NUMBERS:
        numbers.append(value)
    if key in _EPOCH_EVENTS:
        numbers.append(metadata["epoch_num"])
    if not all(map(is_number, numbers)):
        raise ValueError
    return Event(entry["time_ms"] / 1000, key, value, metadata)
