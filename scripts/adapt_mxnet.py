"""Edits the installed MXNet 1.9.1, its last release, so that it imports with NumPy 2.

`mxnet.numpy`, Gluon and the RecordIO writer use names that NumPy has since removed. The symbol and
NDArray interfaces that rn50 uses are not touched.
"""

import importlib.util
import re
from pathlib import Path

import numpy as np

CONSTANTS = {
    "PZERO": "0.0",
    "NZERO": "-0.0",
    "PINF": "onp.inf",
    "NINF": "-onp.inf",
    "NAN": "onp.nan",
    "NaN": "onp.nan",
}


def replace(path: Path, pattern: str, replacement: str) -> None:
    path.write_text(re.sub(pattern, replacement, path.read_text(), flags=re.MULTILINE))


def adapt(package: Path) -> None:
    for name, value in CONSTANTS.items():
        replace(package / "numpy/utils.py", rf"onp\.{name}$", value)
    replace(package / "gluon/contrib/estimator/event_handler.py", r"np\.Inf\b", "np.inf")
    replace(package / "recordio.py", r"\.tostring\(\)", ".tobytes()")

    fallbacks = package / "numpy/fallback.py"
    for name in re.findall(r"^(\w+) = onp\.\1$", fallbacks.read_text(), re.MULTILINE):
        if not hasattr(np, name):
            replace(fallbacks, rf"^({name} = .*| +'{name}',)\n", "")

    # These two need distutils, and only let NumPy's functions take mxnet.numpy's arrays.
    hooks = r"^from \. import (numpy_dispatch_protocol|numpy_op_fallback)\n"
    replace(package / "__init__.py", hooks, "")

    # Or pip would put an old NumPy back.
    for metadata in package.parent.glob("mxnet*.dist-info/METADATA"):
        replace(metadata, r"^Requires-Dist: numpy .*", "Requires-Dist: numpy")


if __name__ == "__main__":
    adapt(Path(importlib.util.find_spec("mxnet").origin).parent)
