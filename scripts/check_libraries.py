"""Fails if a framework needs a shared library that nothing provides. The Dockerfile runs it.

Loading the frameworks would not do, as that takes a GPU's driver.
"""

import importlib.util
import re
import subprocess
import sys
import sysconfig
from pathlib import Path

PACKAGES = ("mxnet", "horovod", "torch", "nvidia.dali", "cv2")
# The container runtime mounts these.
DRIVER = re.compile(r"libcuda\.so\.1|libnvidia-.*|libnvcuvid\.so\.1")


def missing_for(package: str, bundled: set[str]) -> set[str]:
    spec = importlib.util.find_spec(package)
    files = [f for root in spec.submodule_search_locations for f in Path(root).rglob("*.so*")]
    listing = subprocess.run(["ldd", *files], capture_output=True, text=True).stdout
    names = set(re.findall(r"(\S+) => not found", listing)) - bundled
    return {name for name in names if not DRIVER.fullmatch(name)}


if __name__ == "__main__":
    # Wheels load each other's libraries by hand, where ldd does not look.
    bundled = {file.name for file in Path(sysconfig.get_path("platlib")).rglob("*.so*")}
    installed = [
        name
        for name in PACKAGES
        if importlib.util.find_spec(name.partition(".")[0]) and importlib.util.find_spec(name)
    ]
    missing = {name: sorted(missing_for(name, bundled)) for name in installed}
    for name, libraries in missing.items():
        print(f"{name}: {'lacks ' + ', '.join(libraries) if libraries else 'has every library'}")
    sys.exit(any(missing.values()))
