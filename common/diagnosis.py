"""What `rn50 doctor` looks at. Each check gives facts, and faults that end with their remedy."""

import importlib
import os
import re
import shutil
import statistics
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from . import hardware
from .cluster import Cluster
from .config import MachineSettings
from .engines.choice import Machine, import_engine, place
from .engines.ladder import compiler_obstacle
from .engines.protocol import Placement
from .errors import InputError, RunError
from .gpus import visible_gpus
from .isolation import CallFailed, call_isolated
from .versions import PACKAGES, versions

_LEAST_SHARED_MEMORY = 512 << 20
_ALLREDUCE_FLOATS = 25_557_032  # ResNet-50's gradient


@dataclass
class Findings:
    facts: dict[str, Any] = field(default_factory=dict)
    faults: list[str] = field(default_factory=list)


def examine_rank(cluster: Cluster) -> Findings:
    """Collective."""
    found = Findings({"host": cluster.hosts[cluster.rank], "versions": versions()})
    try:
        machine = Machine.probe(MachineSettings(), cluster)
    except InputError as error:  # on every rank
        found.faults.append(str(error))
        machine = Machine.probe(MachineSettings(device="cpu"), cluster)
    gpus = visible_gpus() if machine.gpu else []
    found.facts["devices"] = [gpu.name for gpu in gpus] or [hardware.cpu_name()]
    _check_engines(found, machine, cluster)
    _check_mpi(found, cluster)
    _check_cores(found, machine, cluster)
    free = shutil.disk_usage("/dev/shm").free if os.path.isdir("/dev/shm") else 0
    found.facts["shared_memory_mb"] = free >> 20
    if free < _LEAST_SHARED_MEMORY:
        found.faults.append(
            f"/dev/shm has {free >> 20} MB free, and MPI and NCCL pass gradients through it; "
            "enlarge it, in Docker with --ipc=host or --shm-size=1g"
        )
    return found


def compare_ranks(ranks: list[Findings]) -> Iterator[str]:
    for name in ("rn50", "python", *PACKAGES):
        hosts = {rank.facts["versions"].get(name, "none"): rank.facts["host"] for rank in ranks}
        if len(hosts) > 1:
            where = " and ".join(f"{version} on {host}" for version, host in hosts.items())
            yield f"{name} is {where}; install the same version on every host"


def time_allreduce(cluster: Cluster) -> dict[str, float]:
    """Through MPI, in host memory. Collective."""
    gradient, seconds = np.ones(_ALLREDUCE_FLOATS, np.float32), []
    for _ in range(5):
        cluster.barrier()
        started = time.perf_counter()
        cluster.sum(gradient)
        seconds.append(time.perf_counter() - started)
    median = max(cluster.gather(statistics.median(seconds)))
    return {"seconds": median, "gigabytes_per_second": gradient.nbytes / median / 1e9}


def _check_engines(found: Findings, machine: Machine, cluster: Cluster) -> None:
    obstacles = {}
    for name in ("mxnet", "torch"):
        try:
            placement = place(MachineSettings(engine=name), machine, cluster)
        except InputError as error:
            obstacles[name] = str(error)
            continue
        if name == "torch" and machine.gpu and (obstacle := compiler_obstacle()):
            found.faults.append(f"the fused GPU step cannot be built: {obstacle}")
        if failure := _trial(partial(_load_engine, placement)):
            obstacles[name] = failure
            found.faults.append(failure)
    found.facts["engines"] = {name: obstacles.get(name, "usable") for name in ("mxnet", "torch")}
    if len(obstacles) == 2 and not found.faults:
        found.faults.append(f"no engine can run: {'; '.join(obstacles.values())}")


def _check_mpi(found: Findings, cluster: Cluster) -> None:
    if cluster.comm:
        from mpi4py import MPI

        found.facts["mpi"] = " ".join(MPI.Get_library_version().splitlines()[0].split())
        if MPI.Query_thread() < MPI.THREAD_MULTIPLE:
            found.faults.append("MPI lacks MPI_THREAD_MULTIPLE; use a build of it with threads")
    uses_horovod = (
        "horovod" in found.facts["versions"] and found.facts["engines"]["mxnet"] == "usable"
    )
    if uses_horovod and (failure := _trial(_refuse_two_mpi_libraries)):
        found.faults.append(
            f"Horovod does not fit this MPI ({failure}); remove the environment and run "
            "scripts/setup.sh with the right mpirun on the PATH"
        )


def _refuse_two_mpi_libraries() -> None:
    import mpi4py

    mpi4py.rc.initialize = False
    for module in ("mpi4py.MPI", "horovod.mxnet"):
        importlib.import_module(module)
    loaded = set(re.findall(r"/\S*/libmpi(?:ch)?\.so\S*", Path("/proc/self/maps").read_text()))
    if len(loaded) > 1:
        raise RunError(f"it and mpi4py load {' and '.join(sorted(loaded))}")


def _check_cores(found: Findings, machine: Machine, cluster: Cluster) -> None:
    mine = os.sched_getaffinity(0)
    masks = cluster.gather(mine)
    used = set().union(*(masks[rank] for rank in cluster.local_ranks))
    allowed = os.sched_getaffinity(1)  # the host's, or the container's
    found.facts |= {"cpus": sorted(mine), "threads": machine.cores}
    neighbours = len(cluster.local_ranks)
    if neighbours > len(used):
        found.faults.append(
            f"{neighbours} ranks share {len(used)} CPU(s); start fewer ranks, or give them more"
        )
    elif cluster.comm and 2 * len(used) <= len(allowed):
        found.faults.append(
            f"the ranks are bound to {len(used)} of {len(allowed)} CPUs; "
            "pass --bind-to none to mpirun, or ask the scheduler for more CPUs a task"
        )


def _trial(function: Callable[[], None]) -> str | None:
    """A broken library may crash, so it gets a process of its own. None if it works."""
    try:
        call_isolated(function)
    except CallFailed as failure:
        return str(failure)
    return None


def _load_engine(placement: Placement) -> None:
    import_engine(placement)
