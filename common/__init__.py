"""An MLPerf-style ResNet-50 trainer with one driver and two engines."""

import importlib
from typing import Any

from .errors import InputError, RunError

__all__ = ["InputError", "RunError", "evaluate", "predict", "train"]
__version__ = "0.4.2"


def __getattr__(name: str) -> Any:
    """api.py loads on first use, as the launchers must run without its libraries."""
    if name in __all__:
        return getattr(importlib.import_module(".api", __name__), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
