"""What `rn50 doctor` looks at. It finds properties, and faults that end with their remedy."""

import ctypes
import os
import resource
import shutil
import statistics
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

from ..distributed import hardware
from ..distributed.cluster import Cluster
from ..distributed.gpus import visible_gpus
from ..distributed.telemetry import Sensor
from ..distributed.versions import versions
from ..distributed.watchdog import Watchdog
from ..engines.machine import Machine
from ..engines.protocol import Placement
from ..engines.selection import ENGINES, connect, import_engine, place
from ..engines.selftest.isolation import failure_of
from ..errors import InputError
from ..settings.schema import MachineSettings
from .timing import Timer

_LEAST_SHARED_MEMORY = 512 << 20
_LEAST_LOCKED_MEMORY = 1 << 30
_INFINIBAND = Path("/sys/class/infiniband")
_GRADIENT_BYTES = 4 * 25_557_032
_TIMINGS = 5
_USABLE = "usable"


@dataclass
class Findings:
    properties: dict[str, Any] = field(default_factory=dict)
    faults: list[str] = field(default_factory=list)
    is_blocked: bool = False  # by a fault that lets nothing train


def examine_rank(settings: MachineSettings, cluster: Cluster) -> tuple[Findings, Machine]:
    """Collective."""
    found = Findings({"host": cluster.host, "versions": versions()})
    try:
        machine = Machine.probe(settings, cluster)
    except InputError as error:  # on every rank
        found.faults.append(str(error))
        found.is_blocked = True
        machine = Machine.probe(MachineSettings(device="cpu"), cluster)
    gpus = visible_gpus() if machine.gpu else []
    found.properties["devices"] = [gpu.name for gpu in gpus] or [hardware.cpu_name()]
    found.properties["device_summary"] = _summarize_devices(machine, cluster)

    _check_gpu(found, machine)
    _check_infiniband(found, machine, cluster)
    _check_engines(found, machine, cluster)
    _check_mpi(found, cluster)
    _check_cores(found, machine, cluster)
    _check_shared_memory(found)
    return found, machine


def compare_ranks(ranks: list[Findings]) -> Iterator[tuple[list[int], str]]:
    """Each way in which some ranks differ from most: those ranks, and the fault."""
    described = [
        rank.properties["versions"] | {"the device": rank.properties["device_summary"]}
        for rank in ranks
    ]
    for name in sorted({name for each in described for name in each}):
        holders = defaultdict(list)
        for rank, each in enumerate(described):
            holders[each.get(name, "missing")].append(rank)
        usual = max(holders, key=lambda version: len(holders[version]))
        usual_host = ranks[holders.pop(usual)[0]].properties["host"]
        for version, odd_ranks in holders.items():
            yield (
                odd_ranks,
                f"{name} is {version}, but {usual} on {usual_host}; make the hosts alike",
            )


def all_faults(ranks: list[Findings]) -> list[tuple[list[int], str]]:
    """What several ranks found alike comes once, with all of them."""
    holders = defaultdict(list)
    for rank, found in enumerate(ranks):
        for fault in found.faults:
            holders[fault].append(rank)
    return [*((where, fault) for fault, where in holders.items()), *compare_ranks(ranks)]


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
    timer = Timer(device.allreduce(_GRADIENT_BYTES), device.wait, cluster, watchdog)
    seconds = statistics.median(timer.round() for _ in range(_TIMINGS))
    (slowest,) = cluster.allreduce_max(seconds)
    return {
        "library": ENGINES[placement.engine].allreduce_library(placement.gpu is not None),
        "seconds": slowest,
        "gigabytes_per_second": _GRADIENT_BYTES / slowest / 1e9,
    }


def _summarize_devices(machine: Machine, cluster: Cluster) -> str:
    if gpu := machine.gpu:
        return f"{cluster.local_size} x {gpu.name} with {gpu.memory_bytes / 2**30:.0f} GiB"
    return hardware.cpu_name()


def _check_gpu(found: Findings, machine: Machine) -> None:
    if machine.gpu:
        sensor = Sensor(machine.gpu)
        found.properties["telemetry"] = sensor.obstacle or "by NVML"
        if driver := sensor.driver():
            found.properties["versions"] = versions() | {"NVIDIA's driver": driver}
        found.faults += sensor.faults()


def _check_infiniband(found: Findings, machine: Machine, cluster: Cluster) -> None:
    """Without RDMA, NCCL falls back to sockets in silence. RoCE and EFA show up as InfiniBand."""
    if machine.gpu is None or len(cluster.hosts) == 1:
        return
    states = _INFINIBAND.glob("*/ports/*/state")
    active = sorted({state.parents[2].name for state in states if "ACTIVE" in state.read_text()})
    found.properties["infiniband"] = active or "none"
    if not active:
        found.faults.append(
            "no InfiniBand port is active, so gradients would travel over TCP; check ibstat, and "
            "give a container /dev/infiniband"
        )
        return

    try:
        ctypes.CDLL("libibverbs.so.1")
    except OSError:
        found.faults.append("libibverbs is missing, so NCCL cannot use InfiniBand; install it")
    limit, _ = resource.getrlimit(resource.RLIMIT_MEMLOCK)
    if 0 <= limit < _LEAST_LOCKED_MEMORY:
        found.faults.append(
            f"only {limit >> 10:,} kB of memory may be locked, too little for InfiniBand; set "
            "ulimit -l unlimited, or in Docker --ulimit memlock=-1"
        )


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
    if len(obstacles) == len(ENGINES):
        found.is_blocked = True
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
