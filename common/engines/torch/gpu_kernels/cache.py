"""Triton's cache of compiled kernels, made safe against damaged and unwritable files."""

import hashlib
from contextlib import suppress
from pathlib import Path

from triton import knobs
from triton.runtime.cache import FileCacheManager

from ...caches import is_usable, kernel_cache


class _CheckedCache(FileCacheManager):  # type: ignore[misc]
    """A group is the files of one kernel. One that fails its checksum is compiled again."""

    def put_group(self, filename: str, group: dict[str, str]) -> str:
        self.put(_checksum(group), f"{filename}.sha256", binary=False)
        return super().put_group(filename, group)

    def get_group(self, filename: str) -> dict[str, str] | None:
        with suppress(OSError, ValueError):
            group = super().get_group(filename)
            if group and Path(self.cache_dir, f"{filename}.sha256").read_text() == _checksum(group):
                return group
        return None


def guard_cache() -> None:
    knobs.cache.manager_class = knobs.cache.manager_class or _CheckedCache
    if not is_usable(Path(knobs.cache.dir)) and (root := kernel_cache()):
        knobs.cache.dir = str(root / "triton")


def _checksum(group: dict[str, str]) -> str:
    contents = b"".join(Path(path).read_bytes() for _, path in sorted(group.items()))
    return hashlib.sha256(contents).hexdigest()
