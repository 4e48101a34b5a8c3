"""Where compiled kernels, tuned tiles and the self-test's verdicts are kept between runs.

A cache only saves time: one that is full, read-only or damaged must neither stop nor change a run.
"""

import atexit
import hashlib
import json
import os
import shutil
import tempfile
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

from ..errors import RunError
from ..files import cache_folder, write_whole

_FOLDER_VARIABLE = "RN50_KERNEL_CACHE"
_LEAST_FREE_BYTES = 256 << 20


def kernel_cache() -> Path | None:
    """The user's cache if it takes writes, else a folder that lasts for this run, if any does."""
    folder = Path(os.environ.get(_FOLDER_VARIABLE) or cache_folder())
    if is_usable(folder):
        return folder
    with suppress(OSError):
        # Through the environment, so that the self-test's processes share it.
        os.environ[_FOLDER_VARIABLE] = temporary = tempfile.mkdtemp(prefix="rn50-")
        atexit.register(shutil.rmtree, temporary, ignore_errors=True)
        if is_usable(Path(temporary)):
            return Path(temporary)
    return None


@cache
def is_usable(folder: Path) -> bool:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryFile(dir=folder, buffering=0) as probe:
            probe.write(b"\0")
        return shutil.disk_usage(folder).free >= _LEAST_FREE_BYTES
    except OSError:
        return False


@cache
def source_digest(folder: Path) -> str:
    sources = b"".join(path.read_bytes() for path in sorted(folder.rglob("*.py")))
    return hashlib.sha256(sources).hexdigest()[:16]


def entry_path(kind: str, key: Any) -> Path | None:
    folder = kernel_cache()
    name = hashlib.sha256(json.dumps(key).encode()).hexdigest()[:32]
    return folder and folder / kind / f"{name}.json"


def recall(kind: str, key: Any) -> Any:
    """What `remember` was given for this key, or None."""
    if path := entry_path(kind, key):
        with suppress(OSError, ValueError, KeyError, TypeError):
            return json.loads(path.read_bytes())["value"]
    return None


def remember(kind: str, key: Any, value: Any) -> None:
    if path := entry_path(kind, key):
        with suppress(OSError, RunError):
            path.parent.mkdir(exist_ok=True)
            write_whole(path, json.dumps({"key": key, "value": value}).encode())
