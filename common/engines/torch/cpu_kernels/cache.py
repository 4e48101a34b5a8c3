"""Numba's cache of compiled kernels, made safe against stale, damaged and unwritable files."""

from contextlib import suppress
from pathlib import Path
from typing import Any

import numba
from numba.core.caching import FunctionCache

from ...caches import is_usable, kernel_cache, source_digest


class _ForgivingCache(FunctionCache):  # type: ignore[misc]
    def load_overload(self, signature: Any, context: Any) -> Any:
        try:
            return super().load_overload(signature, context)
        except Exception:  # a damaged file can raise anything
            with suppress(OSError):
                self.flush()
            return None

    def save_overload(self, signature: Any, compiled: Any) -> None:
        with suppress(OSError):
            super().save_overload(signature, compiled)


def enable_cache(kernel: Any) -> None:
    # Numba notices a change to a kernel's own file, but not to those that it calls into. Its cache
    # also names modules, and a checkout's files load as both `common` and `rn50`.
    name = f"kernels-{__name__.partition('.')[0]}-{source_digest(Path(__file__).parent)}"
    root = kernel_cache()
    # Given a folder that it cannot write, Numba would use __pycache__, whatever the sources.
    if root and is_usable(root / name):
        numba.config.CACHE_DIR = str(root / name)
        kernel._cache = _ForgivingCache(kernel.py_func)
