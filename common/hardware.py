"""What this machine offers a rank, found without importing a framework."""

import ctypes
import math
import os
import platform
import resource
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from .cluster import Cluster
from .errors import InputError

_CUDA_CAPABILITY_MAJOR, _CUDA_CAPABILITY_MINOR = 75, 76
_MALLOC_TRIM_THRESHOLD, _MALLOC_MMAP_MAX = -1, -4


@dataclass(frozen=True)
class Gpu:
    name: str
    capability: tuple[int, int]
    bus_id: str = ""
    memory_bytes: int = 0


def visible_gpus() -> list[Gpu]:
    """Ask the CUDA driver, which unlike NVML obeys CUDA_VISIBLE_DEVICES."""
    try:
        cuda = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return []
    count = ctypes.c_int()
    if cuda.cuInit(0) or cuda.cuDeviceGetCount(ctypes.byref(count)):
        return []
    gpus = []
    for index in range(count.value):
        device, major, minor = ctypes.c_int(), ctypes.c_int(), ctypes.c_int()
        name, bus_id = ctypes.create_string_buffer(256), ctypes.create_string_buffer(32)
        memory = ctypes.c_size_t()
        cuda.cuDeviceGet(ctypes.byref(device), index)
        cuda.cuDeviceGetName(name, len(name), device)
        cuda.cuDeviceGetAttribute(ctypes.byref(major), _CUDA_CAPABILITY_MAJOR, device)
        cuda.cuDeviceGetAttribute(ctypes.byref(minor), _CUDA_CAPABILITY_MINOR, device)
        cuda.cuDeviceGetPCIBusId(bus_id, len(bus_id), device)
        cuda.cuDeviceTotalMem_v2(ctypes.byref(memory), device)
        capability = (major.value, minor.value)
        gpus.append(Gpu(name.value.decode(), capability, bus_id.value.decode(), memory.value))
    return gpus


def gpu_index(
    device: str | None, gpus: list[Gpu], cluster: Cluster, listed: Sequence[int] = ()
) -> int | None:
    """Which GPU this rank takes, or None for the CPU."""
    if device == "gpu" and not gpus:
        raise InputError("--device gpu was given, but the CUDA driver shows no GPU")
    if device == "cpu" or not gpus:
        return None
    if len(gpus) == 1 and "SLURM_GPUS_PER_TASK" in os.environ:
        return 0  # Slurm shows each rank only its own GPU
    usable = [index for index in listed or range(len(gpus)) if index < len(gpus)]
    if len(cluster.local_ranks) > len(usable):
        raise InputError(
            f"{len(cluster.local_ranks)} ranks on one host need a GPU each, but it shows "
            f"{len(usable)}{' of --gpus' * bool(listed)}; start fewer ranks or give --device cpu"
        )
    return usable[cluster.local_rank]


def cpu_has_bfloat16() -> bool:
    return "avx512_bf16" in cpu_fact("flags").split() or cpu_has_matrix_unit()


def cpu_has_matrix_unit() -> bool:
    """For bf16: Intel's AMX, or Arm's."""
    return not {"amx_bf16", "bf16"}.isdisjoint(cpu_fact("flags").split())


def cpu_name() -> str:
    return cpu_fact("model name") or platform.machine()


def core_share(cluster: Cluster) -> int:
    """The physical cores this rank may use, shared with its neighbours. Collective."""
    mine = os.sched_getaffinity(0)
    masks = cluster.gather(mine)
    rivals = sum(1 for rank in cluster.local_ranks if masks[rank] & mine)
    cores = len({core_of(cpu) for cpu in mine})
    return max(1, int(min(cores / rivals, _container_cpu_limit() / len(cluster.local_ranks))))


def keep_freed_memory() -> None:
    """Stop glibc returning each batch's buffers to the kernel, only to fault them in again."""
    libc = ctypes.CDLL(None)
    libc.mallopt(_MALLOC_MMAP_MAX, 0)
    libc.mallopt(_MALLOC_TRIM_THRESHOLD, -1)


def peak_memory_mb() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10


def allow_many_open_files() -> None:
    """Each reading thread holds dozens, and the usual soft limit is 1,024."""
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(most, 1 << 16), most))


def cpu_fact(key: str) -> str:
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
