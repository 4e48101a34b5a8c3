"""What `rn50 doctor` looks at. It finds properties, and faults that end with their remedy."""

import os
import shutil
import statistics
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from ..distributed import hardware
from ..distributed.cluster import Cluster
from ..distributed.gpus import visible_gpus
from ..distributed.versions import PACKAGES, versions
from ..distributed.watchdog import Watchdog
from ..engines.machine import Machine
from ..engines.protocol import Placement
from ..engines.selection import ENGINES, connect, import_engine, place
from ..engines.selftest.isolation import failure_of
from ..errors import InputError
from ..settings.schema import MachineSettings

_LEAST_SHARED_MEMORY = 512 << 20
_GRADIENT_BYTES = 4 * 25_557_032
_TIMINGS = 5
_USABLE = "usable"


@dataclass
class Findings:
    properties: dict[str, Any] = field(default_factory=dict)
    faults: list[str] = field(default_factory=list)


def examine_rank(settings: MachineSettings, cluster: Cluster) -> tuple[Findings, Machine]:
    """Collective."""
    found = Findings({"host": cluster.host, "versions": versions()})
    try:
        machine = Machine.probe(settings, cluster)
    except InputError as error:  # on every rank
        found.faults.append(str(error))
        machine = Machine.probe(MachineSettings(device="cpu"), cluster)
    gpus = visible_gpus() if machine.gpu else []
    found.properties["devices"] = [gpu.name for gpu in gpus] or [hardware.cpu_name()]

    _check_engines(found, machine, cluster)
    _check_mpi(found, cluster)
    _check_cores(found, machine, cluster)
    _check_shared_memory(found)
    return found, machine


def compare_ranks(ranks: list[Findings]) -> Iterator[str]:
    for name in ("rn50", "python", *PACKAGES):
        hosts = {
            rank.properties["versions"].get(name, "none"): rank.properties["host"] for rank in ranks
        }
        if len(hosts) > 1:
            where = " and ".join(f"{version} on {host}" for version, host in hosts.items())
            yield f"{name} is {where}; install the same version on every host"


def time_allreduce(
    settings: MachineSettings,
    machine: Machine,
    found: Findings,
    cluster: Cluster,
    watchdog: Watchdog,
) -> dict[str, Any] | None:
    """Of one gradient, through the engine that would train. None if there is none. Collective."""
    usable = [name for name, state in found.properties["engines"].items() if state == _USABLE]
    engine = cluster.broadcast(settings.engine or next(iter(usable), None))
    (is_lacking,) = cluster.allreduce_any(engine not in usable)
    if cluster.size == 1 or is_lacking:
        return None

    with cluster.sync_errors():
        placement = place(replace(settings, engine=engine), machine, cluster)
    device = connect(placement, cluster, watchdog)
    seconds = statistics.median(device.allreduce(_GRADIENT_BYTES) for _ in range(_TIMINGS))
    (slowest,) = cluster.allreduce_max(seconds)
    return {
        "library": ENGINES[placement.engine].allreduce_library(placement.gpu is not None),
        "seconds": slowest,
        "gigabytes_per_second": _GRADIENT_BYTES / slowest / 1e9,
    }


def _check_engines(found: Findings, machine: Machine, cluster: Cluster) -> None:
    obstacles = {}
    for name, support in ENGINES.items():
        try:
            placement = place(MachineSettings(engine=name), machine, cluster)
        except InputError as error:
            obstacles[name] = str(error)
            continue
        if failure := failure_of(partial(_load_engine, placement)):  # a broken library may crash
            obstacles[name] = failure
            found.faults.append(failure)
        else:
            found.faults += support.faults(machine)

    found.properties["engines"] = {name: obstacles.get(name, _USABLE) for name in ENGINES}
    if len(obstacles) == len(ENGINES) and not found.faults:
        found.faults.append(f"no engine can run: {'; '.join(obstacles.values())}")


def _check_mpi(found: Findings, cluster: Cluster) -> None:
    if cluster.comm:
        from mpi4py import MPI

        found.properties["mpi"] = " ".join(MPI.Get_library_version().splitlines()[0].split())


def _check_cores(found: Findings, machine: Machine, cluster: Cluster) -> None:
    mine = os.sched_getaffinity(0)
    used = set().union(*cluster.local_allgather(mine))
    allowed = os.sched_getaffinity(1)  # the host's, or the container's
    found.properties |= {"cpus": sorted(mine), "threads": machine.cores}

    neighbours = cluster.local_size
    if neighbours > len(used):
        found.faults.append(
            f"{neighbours} ranks share {len(used)} CPU(s); start fewer ranks, or give them more"
        )
    elif cluster.comm and 2 * len(used) <= len(allowed):
        found.faults.append(
            f"the ranks are bound to {len(used)} of {len(allowed)} CPUs; "
            "pass --bind-to none to mpirun, or ask the scheduler for more CPUs a task"
        )


def _check_shared_memory(found: Findings) -> None:
    free = shutil.disk_usage("/dev/shm").free if os.path.isdir("/dev/shm") else 0
    found.properties["shared_memory_mb"] = free >> 20
    if free < _LEAST_SHARED_MEMORY:
        found.faults.append(
            f"/dev/shm has {free >> 20} MB free, and MPI and NCCL pass gradients through it; "
            "enlarge it, in Docker with --ipc=host or --shm-size=1g"
        )


def _load_engine(placement: Placement) -> None:
    import_engine(placement)
