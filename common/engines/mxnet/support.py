"""What the MXNet engine can do. This file does not import MXNet."""

import importlib
import re
from pathlib import Path

from ...errors import RunError
from ...settings.schema import MachineSettings, RecipeSettings, UpdateSettings
from ..machine import Machine
from ..protocol import FastPaths
from ..selftest.isolation import failure_of

# MXNet 1.9.1 holds no PTX, and machine code up to sm_86, which also runs on sm_89.
_OLDEST_GPU = (5, 0)
_NEWEST_GPU = (8, 9)


class MxnetSupport:
    framework = "MXNet"
    stores_images = False

    def obstacle(self, settings: MachineSettings, machine: Machine, ranks: int) -> str | None:
        return _machine_obstacle(machine, ranks) or _settings_obstacle(settings)

    def allreduce_library(self, on_gpu: bool) -> str:
        return "Horovod"

    def fastest_dtype(self, machine: Machine) -> str:
        return "float16" if machine.gpu else "float32"

    def fast_paths(self, settings: MachineSettings, machine: Machine, dtype: str) -> FastPaths:
        return FastPaths()

    def faults(self, machine: Machine) -> list[str]:
        if "horovod" in machine.packages and (failure := failure_of(_refuse_two_mpi_libraries)):
            return [
                f"Horovod does not fit this MPI ({failure}); remove the environment and run "
                "scripts/setup.sh with the right mpirun on the PATH"
            ]
        return []


def _machine_obstacle(machine: Machine, ranks: int) -> str | None:
    gpu = machine.gpu
    if gpu and not _OLDEST_GPU <= gpu.capability <= _NEWEST_GPU:
        major, minor = gpu.capability
        return f"MXNet has no code for the {gpu.name} (sm_{major}{minor})"
    if "mxnet" not in machine.packages:
        return "MXNet is not installed: run scripts/setup.sh mxnet"
    if gpu and "mxnet-cuda" not in machine.packages:
        return "this MXNet is a CPU build: run scripts/setup.sh mxnet-cu112, or give --device cpu"
    if ranks > 1 and "horovod" not in machine.packages:
        return "MXNet needs Horovod for more than one rank: scripts/setup.sh builds it"
    return None


def _settings_obstacle(settings: MachineSettings) -> str | None:
    if settings.dtype == "bfloat16":
        return "MXNet cannot train in bfloat16: give another --dtype"
    if isinstance(settings, UpdateSettings) and settings.bn_group > 1:
        return "stock MXNet cannot share BN statistics between ranks: leave out --bn-group"
    if isinstance(settings, UpdateSettings) and settings.optimizer == "muon":
        return "MXNet has no Muon: give --optimizer lars, with a --lr and --lars-eta that suit it"
    if isinstance(settings, UpdateSettings) and settings.optimizer == "sgdw":
        return "the MXNet engine has no decoupled decay for SGD: give another --optimizer"
    if isinstance(settings, UpdateSettings) and settings.average_half_life:
        return "the MXNet engine keeps no weight average: give --average-half-life none"
    if isinstance(settings, RecipeSettings) and settings.store_images:
        return "the MXNet engine stores no images: leave out --store-images"
    if settings.compile:
        return "MXNet has no compiler: leave out --compile"
    return None


def _refuse_two_mpi_libraries() -> None:
    import mpi4py

    mpi4py.rc.initialize = False
    for module in ("mpi4py.MPI", "horovod.mxnet"):
        importlib.import_module(module)
    loaded = set(re.findall(r"/\S*/libmpi(?:ch)?\.so\S*", Path("/proc/self/maps").read_text()))
    if len(loaded) > 1:
        raise RunError(f"it and mpi4py load {' and '.join(sorted(loaded))}")
