"""The versions of the software that a result depends on."""

import importlib.metadata
import platform
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

from .. import __version__
from . import hardware
from .cluster import Cluster
from .gpus import Gpu

PACKAGES = (
    *("numpy", "mpi4py", "mpich", "mxnet", "mxnet-cu112", "horovod", "torch", "triton", "numba"),
    *("nvidia-cudnn-cu12", "nvidia-cudnn-cu13", "nvidia-nvimgcodec-cu12"),
    *("nvidia-nccl-cu12", "nvidia-nccl-cu13"),
    *("nvidia-dali-cuda110", "nvidia-dali-cuda120", "pillow", "mlperf-logging"),
)


@cache
def versions() -> dict[str, str]:
    found = {"rn50": __version__, "python": platform.python_version()}
    for name in PACKAGES:
        with suppress(importlib.metadata.PackageNotFoundError):
            found[name] = importlib.metadata.version(name)
    return found


def machine_identity(gpu: Gpu | None, cluster: Cluster) -> list[Any]:
    """This rank's device, driver and libraries: when one changes, the self-test runs again."""
    if gpu is None:
        return [hardware.cpu_name(), hardware.cpuinfo("flags"), cluster.local_rank, versions()]
    driver = Path("/proc/driver/nvidia/version")
    return [repr(gpu), driver.read_text() if driver.exists() else "", versions()]
