"""What a rank has to compute with, found before any framework is imported."""

import importlib.metadata
import importlib.util
import os
import shutil
import sysconfig
from dataclasses import dataclass
from pathlib import Path

from ..distributed import hardware
from ..distributed.affinity import bind
from ..distributed.cluster import Cluster
from ..distributed.gpus import Gpu, claim_gpu
from ..settings.schema import MachineSettings

_PACKAGES = ("mxnet", "horovod", "torch", "numba")


@dataclass(frozen=True)
class Machine:
    gpu_index: int | None
    gpu: Gpu | None
    packages: set[str]
    cores: int
    cpu_bfloat16: bool

    @classmethod
    def probe(cls, settings: MachineSettings, cluster: Cluster) -> "Machine":
        """Takes a GPU and, if asked, binds the rank to cores. Collective."""
        gpu_index, gpu = claim_gpu(settings.device, cluster, settings.gpu_list)
        if settings.bind:
            bind(cluster, gpu)

        packages = {name for name in _PACKAGES if importlib.util.find_spec(name)}
        if gpu and _has_cuda_mxnet():
            packages.add("mxnet-cuda")
        cores = hardware.cores_per_rank(cluster)
        return cls(gpu_index, gpu, packages, cores, hardware.cpu_has_bfloat16())


def compiler_obstacle() -> str | None:
    """Triton builds its launchers with the C compiler, against Python's headers."""
    if not importlib.util.find_spec("triton"):
        return "Triton is not installed"
    if not (os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")):
        return "Triton needs a C compiler; install gcc"
    header = Path(sysconfig.get_config_var("INCLUDEPY"), "Python.h")
    if not header.exists():
        return f"Triton needs {header}; install Python's development package, such as python3-dev"
    return None


def _has_cuda_mxnet() -> bool:
    """Every build is imported as `mxnet`, so only its distribution's name tells."""
    names = (distribution.name or "" for distribution in importlib.metadata.distributions())
    return any(name.replace("_", "-").startswith("mxnet-cu") for name in names)
