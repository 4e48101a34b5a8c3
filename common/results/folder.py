"""A run's output folder. Only rank 0 writes to it."""

import itertools
import json
import os
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from ..errors import InputError
from ..files import write_whole, writing

RESULT, CONFIG, METRICS = "result.txt", "config.toml", "metrics.jsonl"
SUMMARY, MODEL = "summary.json", "model.safetensors"


def claim_folder(requested: Path | None) -> Path:
    """Creating `result.txt` is the claim: of two jobs that race, only one can."""
    if requested is not None:
        if not _claim(requested):
            raise InputError(f"{requested} already holds a run's output; give another --output-dir")
        return requested
    stamp = time.strftime("%Y%m%d-%H%M%S")
    folders = (Path("runs", f"{stamp}-{n}" if n > 1 else stamp) for n in itertools.count(1))
    return next(filter(_claim, folders))


def _claim(folder: Path) -> bool:
    try:
        if any(os.path.lexists(folder / name) for name in (CONFIG, METRICS, SUMMARY, MODEL)):
            return False
        folder.mkdir(parents=True, exist_ok=True)
        with suppress(FileExistsError):
            (folder / RESULT).touch(exist_ok=False)
            return True
        return False
    except OSError as error:
        cause = "it is a file" if isinstance(error, FileExistsError) else error.strerror
        raise InputError(f"cannot write the run into {folder}: {cause}") from None


class RunFolder:
    def __init__(self, path: Path, writes: bool) -> None:
        self.path, self.writes = path, writes

    def append_result(self, line: str) -> None:
        self._append(RESULT, line)

    def append_metrics(self, **values: Any) -> None:
        self._append(METRICS, json.dumps(values))

    def write(self, name: str, text: str) -> None:
        if self.writes:
            write_whole(self.path / name, os.fsencode(text))

    def release_if_unused(self) -> None:
        """A run that was refused before its first step leaves the folder free for the next try."""
        with suppress(OSError):
            if self.writes and not (self.path / RESULT).stat().st_size:
                (self.path / RESULT).unlink()
                self.path.rmdir()

    def _append(self, name: str, line: str) -> None:
        if self.writes:
            with writing(self.path / name), (self.path / name).open("a") as file:
                file.write(line + "\n")
