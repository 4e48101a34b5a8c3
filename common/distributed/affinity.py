"""Gives each rank cores of its own, on the NUMA node of its GPU. Linux then allocates there too."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from .cluster import Cluster
from .gpus import Gpu
from .hardware import core_of

_SYSTEM = Path("/sys")

_MOST_TURNS = 8


def bind(cluster: Cluster, gpu: Gpu | None) -> None:
    """A launcher that gave the ranks different cores has bound them already. Collective."""
    allowed = os.sched_getaffinity(0)
    all_allowed = cluster.local_allgather(allowed)
    all_wanted = cluster.local_allgather((allowed & _cpus_near(gpu)) or allowed)
    if any(other != allowed for other in all_allowed):
        return

    move_to(cpus_of_rank(cluster.local_rank, all_wanted))


def turns(cluster: Cluster) -> list[set[int]]:
    """The CPUs that this rank takes in turn, so that its host's ranks all meet the same ones.

    There are none if a launcher has bound the ranks, or if they are too many. Collective.
    """
    allowed = os.sched_getaffinity(0)
    pools = cluster.local_allgather(allowed)
    ranks = len(pools)
    can_turn = ranks <= min(_MOST_TURNS, len(allowed)) and all(pool == allowed for pool in pools)
    fewest, negated_most = cluster.allreduce_min(ranks * can_turn, -ranks)
    if fewest < 2 or fewest != -negated_most:  # every turn begins at a barrier of all hosts
        return []
    return [cpus_of_rank((cluster.local_rank + turn) % ranks, pools) for turn in range(ranks)]


@contextmanager
def running_on(cpus: set[int]) -> Iterator[None]:
    before = os.sched_getaffinity(0)
    move_to(cpus)
    try:
        yield
    finally:
        move_to(before)


def move_to(cpus: set[int]) -> None:
    for thread in os.listdir("/proc/self/task"):
        with suppress(ProcessLookupError):
            os.sched_setaffinity(int(thread), cpus)


def cpus_of_rank(rank: int, pools: Sequence[set[int]]) -> set[int]:
    """Ranks that want one pool of CPUs split it into runs of whole cores."""
    pool = pools[rank]
    cpus_by_core: dict[str, set[int]] = {}
    for cpu in sorted(pool, key=lambda cpu: (_node_of(cpu), cpu)):
        cpus_by_core.setdefault(core_of(cpu), set()).add(cpu)
    cores = list(cpus_by_core.values())

    rivals = pools.count(pool)
    if len(cores) < rivals:
        return pool
    place = pools[:rank].count(pool)
    return set().union(*cores[place * len(cores) // rivals : (place + 1) * len(cores) // rivals])


def _cpus_near(gpu: Gpu | None) -> set[int]:
    mask = _SYSTEM / "bus/pci/devices" / (gpu.bus_id.lower() if gpu else "") / "local_cpus"
    bits = int(mask.read_text().replace(",", ""), 16) if mask.exists() else 0
    return {cpu for cpu in range(bits.bit_length()) if bits >> cpu & 1}


def _node_of(cpu: int) -> list[str]:
    return [path.name for path in (_SYSTEM / f"devices/system/cpu/cpu{cpu}").glob("node*")]
