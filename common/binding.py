"""Gives each rank cores of its own, on the NUMA node of its GPU. Linux then allocates there too."""

import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from .cluster import Cluster
from .gpus import Gpu
from .hardware import core_of

_SYSTEM = Path("/sys")


def bind(cluster: Cluster, gpu: Gpu | None) -> None:
    """A launcher that gave the ranks different cores has bound them already. Collective."""
    allowed = os.sched_getaffinity(0)
    everyone = cluster.gather((allowed, allowed & _cpus_near(gpu) or allowed))
    masks, pools = zip(*(everyone[rank] for rank in cluster.local_ranks), strict=True)
    if all(mask == allowed for mask in masks):
        mine = share_of(cluster.local_rank, pools)
        for thread in os.listdir("/proc/self/task"):
            with suppress(ProcessLookupError):
                os.sched_setaffinity(int(thread), mine)


def share_of(rank: int, pools: Sequence[set[int]]) -> set[int]:
    """Ranks that want one pool of CPUs split it into runs of whole cores."""
    cores: dict[str, set[int]] = {}
    for cpu in sorted(pools[rank], key=lambda cpu: (_node_of(cpu), cpu)):
        cores.setdefault(core_of(cpu), set()).add(cpu)
    place, rivals = pools[:rank].count(pools[rank]), pools.count(pools[rank])
    run = list(cores.values())[place * len(cores) // rivals : (place + 1) * len(cores) // rivals]
    return set().union(*run) if len(cores) >= rivals else pools[rank]


def _cpus_near(gpu: Gpu | None) -> set[int]:
    mask = _SYSTEM / "bus/pci/devices" / (gpu.bus_id.lower() if gpu else "") / "local_cpus"
    bits = int(mask.read_text().replace(",", ""), 16) if mask.exists() else 0
    return {cpu for cpu in range(bits.bit_length()) if bits >> cpu & 1}


def _node_of(cpu: int) -> list[str]:
    return [path.name for path in (_SYSTEM / f"devices/system/cpu/cpu{cpu}").glob("node*")]
