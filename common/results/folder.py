"""A run's output folder. Only rank 0 writes to it."""

import itertools
import json
import os
import time
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

from ..errors import InputError
from ..files import try_lock, write_whole, writing

RESULT, CONFIG, METRICS = "result.txt", "config.toml", "metrics.jsonl"
SUMMARY, MODEL, CHECKPOINTS = "summary.json", "model.safetensors", "checkpoints"
SYSTEM, TENSORBOARD = "system.json", "tensorboard"
_LONGEST_LINE = 1 << 20


def read_finished_summary(folder: Path) -> dict[str, Any] | None:
    with suppress(OSError, ValueError, KeyError, TypeError):
        summary = json.loads((folder / SUMMARY).read_text())
        if summary["status"] in ("success", "completed", "target_missed"):
            return summary
    return None


class RunFolder:
    def __init__(self, path: Path, lock: IO[bytes] | None = None) -> None:
        """Only the process that holds the lock writes."""
        self.path, self._lock = path, lock

    @classmethod
    def claim(cls, requested: Path | None, resume: bool) -> "RunFolder":
        """Locks `result.txt` for as long as this process lives."""
        stamp = time.strftime("%Y%m%d-%H%M%S")
        fresh = (Path("runs", f"{stamp}-{n}" if n > 1 else stamp) for n in itertools.count(1))
        for path in [requested] if requested else fresh:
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
        others = (
            self.path / name for name in (CONFIG, METRICS, SUMMARY, MODEL, CHECKPOINTS, SYSTEM)
        )
        return (self.path / RESULT).stat().st_size > 0 or any(map(os.path.lexists, others))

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
        if self._lock:
            write_whole(self.path / name, os.fsencode(text))

    def release(self) -> None:
        """A run that was refused before its first step leaves nothing behind."""
        if self._lock:
            with suppress(OSError):
                if not (self.path / RESULT).stat().st_size:
                    (self.path / RESULT).unlink()
                    self.path.rmdir()
            self._lock.close()
            self._lock = None

    def _append(self, name: str, line: str) -> None:
        if self._lock:
            with writing(self.path / name), (self.path / name).open("a") as file:
                file.write(line + "\n")
