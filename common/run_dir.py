"""A run's output folder, and the summary that it holds. Only rank 0 writes to it."""

import dataclasses
import itertools
import json
import os
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from enum import StrEnum
from functools import partial
from pathlib import Path
from typing import IO, Any

from .errors import Exit, InputError, RunError
from .files import try_lock, write_whole, writing

RESULT = "result.txt"
CONFIG = "config.toml"
METRICS = "metrics.jsonl"
SUMMARY = "summary.json"
SYSTEM = "system.json"
MODEL = "model.safetensors"
CHECKPOINTS = "checkpoints"
TENSORBOARD = "tensorboard"
_LONGEST_LINE = 1 << 20


class Status(StrEnum):
    UNFINISHED = "unfinished"  # still running, or killed
    SUCCESS = "success"
    COMPLETED = "completed"  # every epoch of a run that has no target
    TARGET_MISSED = "target_missed"
    STOPPED = "stopped"  # by a signal, with a checkpoint
    FAILED = "failed"

    @property
    def is_finished(self) -> bool:
        return self in (Status.SUCCESS, Status.COMPLETED, Status.TARGET_MISSED)

    @property
    def exit(self) -> Exit:
        if self is Status.TARGET_MISSED:
            return Exit.TARGET_MISSED
        if self is Status.STOPPED:
            return Exit.STOPPED
        return Exit.DONE if self.is_finished else Exit.FAILED


@dataclasses.dataclass
class Summary:
    """summary.json. Its keys are a stored format."""

    status: Status = Status.UNFINISHED
    engine: str | None = None
    epochs: int = 0
    step: int = 0
    top1: float | None = None
    top5: float | None = None
    mean_recall: float | None = None
    eval_samples: int | None = None
    seconds_to_target: float | None = None
    images_per_second: float | None = None
    accuracy_threshold: float | None = None
    resumed: bool = False
    output_dir: str | None = None
    division: str | None = None
    device: str | None = None
    ranks: int | None = None
    global_batch_size: int | None = None
    classes: int | None = None
    train_samples: int | None = None
    seed: int | None = None
    gpu_joules: float | None = None
    gpu_joules_to_target: float | None = None
    stragglers: list[dict[str, Any]] = dataclasses.field(default_factory=list)
    seconds: float | None = None
    error: str | None = None

    def as_dict(self) -> dict[str, Any]:
        """`seconds` appears once the clock has stopped, and `error` after a failure."""
        entries = dataclasses.asdict(self) | {"status": self.status.value}
        for name in ("seconds", "error"):
            if entries[name] is None:
                del entries[name]
        return entries


def read_finished_summary(folder: Path) -> Summary | None:
    with suppress(OSError, ValueError, KeyError, TypeError):
        stored = json.loads((folder / SUMMARY).read_text())
        stored["status"] = Status(stored["status"])
        names = (field.name for field in dataclasses.fields(Summary))
        if stored["status"].is_finished:
            return Summary(**{name: stored[name] for name in names if name in stored})
    return None


class RunDir:
    def __init__(self, path: Path, lock: IO[bytes] | None = None) -> None:
        """Only the process that holds the lock writes."""
        self.path = path
        self._lock = lock
        # On a shared file system a write can take as long as several steps.
        self._writer = ThreadPoolExecutor(1)
        self._failure: RunError | None = None

    @classmethod
    def claim(cls, requested: Path | None, resume: bool) -> "RunDir":
        """Locks `result.txt` for as long as this process lives."""
        for path in [requested] if requested else _fresh_paths():
            try:
                path.mkdir(parents=True, exist_ok=True)
                lock = (path / RESULT).open("ab")
            except OSError as error:
                cause = "it is a file" if isinstance(error, FileExistsError) else error.strerror
                raise InputError(f"cannot write the run into {path}: {cause}") from None

            folder = cls(path, lock)
            if not try_lock(lock):
                refusal = f"another job is running in {path}"
            elif folder.is_used() and not resume:
                refusal = (
                    f"{path} already holds a run's output; give --resume or another --output-dir"
                )
                folder.release()
            else:
                return folder
        raise InputError(refusal)

    def is_used(self) -> bool:
        if (self.path / RESULT).stat().st_size:
            return True
        others = (CONFIG, METRICS, SUMMARY, MODEL, CHECKPOINTS, SYSTEM)
        return any(os.path.lexists(self.path / name) for name in others)

    def drop_torn_lines(self) -> None:
        """A kill or a full disk may have cut the last line that an earlier job wrote."""
        for path in (self.path / RESULT, self.path / METRICS):
            if self._lock and path.exists():
                with writing(path), path.open("r+b") as file:
                    start = file.seek(max(0, path.stat().st_size - _LONGEST_LINE))
                    file.truncate(start + file.read().rfind(b"\n") + 1)

    def append_result(self, line: str) -> None:
        self._append(RESULT, line)

    def append_metrics(self, **values: Any) -> None:
        self._append(METRICS, json.dumps(values))

    def write(self, name: str, text: str) -> None:
        self._queue(partial(write_whole, self.path / name, os.fsencode(text)))

    def flush(self) -> None:
        """Waits for the writes so far. This, or the next write, raises if one has failed."""
        self._writer.submit(lambda: None).result()
        self._raise_failure()

    def release(self) -> None:
        """A run that was refused before its first step leaves nothing behind."""
        if self._lock:
            with suppress(RunError):
                self.flush()
            with suppress(OSError):
                if not (self.path / RESULT).stat().st_size:
                    (self.path / RESULT).unlink()
                    self.path.rmdir()
            self._lock.close()
            self._lock = None

    def _append(self, name: str, line: str) -> None:
        def append() -> None:
            with writing(self.path / name), (self.path / name).open("a") as file:
                file.write(line + "\n")

        self._queue(append)

    def _queue(self, write: Callable[[], None]) -> None:
        def guarded() -> None:
            try:
                write()
            except RunError as error:
                self._failure = self._failure or error

        if self._lock:
            self._writer.submit(guarded)
            self._raise_failure()

    def _raise_failure(self) -> None:
        if failure := self._failure:
            self._failure = None
            raise failure


def _fresh_paths() -> Iterator[Path]:
    stamp = time.strftime("%Y%m%d-%H%M%S")
    yield Path("runs", stamp)
    for number in itertools.count(2):
        yield Path("runs", f"{stamp}-{number}")
