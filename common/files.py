"""Reading and writing files so that a failure names the file and leaves nothing half made."""

from __future__ import annotations

import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from .errors import InputError, RunError


class Progress:
    """Counts the steps of long reads, by which the watchdog tells a slow disk from a dead one."""

    count = 0

    @classmethod
    def note(cls) -> None:
        cls.count += 1


@contextmanager
def reading(path: Path | str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(f"cannot read {error.filename or path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text; save it as UTF-8") from None


@contextmanager
def writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise RunError(f"cannot write {path}: {error.strerror or error}") from None


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "rn50")


def is_hidden(name: str) -> bool:
    return name.startswith(".") or name == "__MACOSX"


def visible_entries(folder: Path) -> tuple[list[Path], list[Path]]:
    """Its folders and its files, each in sorted order."""
    with reading(folder), os.scandir(folder) as found:
        entries = sorted((each.name, each.is_dir()) for each in found if not is_hidden(each.name))
    folders = [folder / name for name, is_folder in entries if is_folder]
    return folders, [folder / name for name, is_folder in entries if not is_folder]


def refuse_above(path: Path, limit_bytes: int) -> None:
    if path.stat().st_size > limit_bytes:
        raise InputError(f"{path} is larger than the limit of {limit_bytes:,} bytes")


def read_text(path: Path, limit_bytes: int) -> str:
    with reading(path):
        refuse_above(path, limit_bytes)
        return path.read_text(encoding="utf-8-sig")


def write_whole(path: Path, content: bytes) -> None:
    """Readers see the complete file or none of it."""
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    with writing(path):
        try:
            partial.write_bytes(content)
            sync(partial)
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)


def sync(*paths: Path) -> None:
    for path in paths:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def try_lock(file: IO[Any]) -> bool:
    """False if another process holds the lock. It lasts as long as the file is open."""
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:  # some cluster file systems have no locks at all
        return not isinstance(error, BlockingIOError)
    return True
