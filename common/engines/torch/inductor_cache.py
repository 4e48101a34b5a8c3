"""Keeps torch.compile's cache from stopping a run."""

import os
import shutil
from contextlib import suppress
from functools import cache
from pathlib import Path

from torch._inductor.runtime.cache_dir_utils import default_cache_dir

from ..caches import is_usable, kernel_cache

_VARIABLE = "TORCHINDUCTOR_CACHE_DIR"


@cache
def guard_inductor_cache() -> None:
    folder = Path(os.environ.get(_VARIABLE) or default_cache_dir())
    if not is_usable(folder) and (root := kernel_cache()):
        folder = root / "inductor"
        os.environ[_VARIABLE] = str(folder)
    remove_emptied_entries(folder)


def remove_emptied_entries(folder: Path) -> None:
    """Files are renamed into place without a sync, so a crash leaves them whole or empty."""
    for path in list(folder.rglob("*")):
        parts = path.relative_to(folder).parts
        if path.suffix == ".lock" or any(part.startswith((".", "tmp")) for part in parts):
            continue  # in use by another process
        with suppress(OSError):
            if path.is_file() and not path.stat().st_size:
                path.unlink()
                if parts[0] == "triton":  # a kernel needs every file of its folder
                    shutil.rmtree(path.parent)
