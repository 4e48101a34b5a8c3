"""The cores and memory that this machine offers a rank, found without importing a framework."""

import ctypes
import math
import os
import platform
import resource
from pathlib import Path

import psutil

from .cluster import Cluster

_MALLOC_TRIM_THRESHOLD, _MALLOC_MMAP_MAX = -1, -4


def cpu_has_bfloat16() -> bool:
    return "avx512_bf16" in cpuinfo("flags").split() or cpu_has_matrix_unit()


def cpu_has_matrix_unit() -> bool:
    """For bf16: Intel's AMX, or Arm's."""
    return not {"amx_bf16", "bf16"}.isdisjoint(cpuinfo("flags").split())


def cpu_name() -> str:
    return cpuinfo("model name") or platform.machine()


def cores_per_rank(cluster: Cluster) -> int:
    """The physical cores this rank may use, shared with its neighbours. Collective."""
    mine = os.sched_getaffinity(0)
    rivals = sum(1 for mask in cluster.local_allgather(mine) if mask & mine)
    cores = len({core_of(cpu) for cpu in mine})
    return max(1, int(min(cores / rivals, _container_cpu_limit() / cluster.local_size)))


def keep_freed_memory() -> None:
    """Stop glibc returning each batch's buffers to the kernel, only to fault them in again."""
    libc = ctypes.CDLL(None)
    libc.mallopt(_MALLOC_MMAP_MAX, 0)
    libc.mallopt(_MALLOC_TRIM_THRESHOLD, -1)


def memory_bytes() -> int:
    """The host's, or what a container or a scheduler allows of it."""
    own_group = Path("/proc/self/cgroup").read_text().strip().rpartition("::/")[2]
    group = Path("/sys/fs/cgroup", own_group)
    files = (folder / "memory.max" for folder in (group, *group.parents))
    limits = (file.read_text().strip() for file in files if file.exists())
    return min([psutil.virtual_memory().total, *(int(n) for n in limits if n.isdecimal())])


def peak_memory_mb() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10


def allow_many_open_files() -> None:
    """Each reading thread holds dozens, and the usual soft limit is 1,024."""
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(most, 1 << 16), most))


def cpuinfo(key: str) -> str:
    for line in Path("/proc/cpuinfo").read_text().splitlines():
        name, _, value = line.partition(":")
        if name.strip() == key:
            return value.strip()
    return ""


def core_of(cpu: int) -> str:
    siblings = Path(f"/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list")
    return siblings.read_text() if siblings.exists() else str(cpu)


def _container_cpu_limit() -> float:
    """`docker run --cpus` sets a quota and leaves every core visible."""
    limit = Path("/sys/fs/cgroup/cpu.max")
    quota, period = limit.read_text().split() if limit.exists() else ("max", "")
    return math.inf if quota == "max" else int(quota) / int(period)
