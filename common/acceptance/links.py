"""The engine's own allreduce: over all ranks, within each host, and between pairs of hosts.

Rates are bus bandwidths, as nccl-tests gives them: bytes / seconds x 2 (n - 1) / n on n ranks,
which is what each link carries in a ring. The hosts stand in a circle, and each is paired with its
two neighbours, in at most three rounds however many there are. So a bad host slows both of its
pairs, and a bad link one.
"""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from ..distributed.cluster import Cluster
from ..engines.protocol import Device
from .judging import Judgement, fixed, peers, time_until_clear
from .results import Result
from .session import ROUNDS, Session

Unit = tuple[int, ...]  # one host, or two

TOLERANCE = 0.2  # a lost lane or a wrong route costs half or more
_SIZES_ON_A_GPU = (1 << 16, 1 << 20, 1 << 24, 1 << 28)
_SIZES_ON_A_CPU = (1 << 12, 1 << 16, 1 << 20, 1 << 22)
_FRACTION = 0.01  # of the whole time, for one timing
_SWEEP_ROUNDS = 3
_UPPER_QUARTILE = 0.75  # among three hosts, one bad host slows two pairs of the three
_REMEDIES = {
    1: "check its NVLink or PCIe with nvidia-smi nvlink -s and nvidia-smi topo -m",
    2: "check the cables, the ports' rates and the switch",
}


def pairings(hosts: int) -> list[list[Unit]]:
    """Rounds of pairs, in none of which a host comes twice."""
    rounds: list[list[Unit]] = [
        [(host, host + 1) for host in range(first, hosts - 1, 2)] for first in (0, 1)
    ]
    if hosts > 2 and hosts % 2:
        rounds.append([(0, hosts - 1)])
    elif hosts > 2:
        rounds[1].append((0, hosts - 1))
    return [pairs for pairs in rounds if pairs]


def check_links(session: Session) -> Result:
    """Collective."""
    cluster = session.cluster
    if cluster.size == 1:
        return Result.not_run("links", "there is one rank")

    result = Result("links")
    sizes = _SIZES_ON_A_GPU if session.context.gpu else _SIZES_ON_A_CPU
    with session.in_groups(0) as (group, device):
        sweep = [_bandwidths(session, group, device, size, _SWEEP_ROUNDS) for size in sizes]
    if cluster.is_root:
        rates = [float(np.median(each.min(axis=0))) for each in sweep]
        result.figures |= {"message_bytes": list(sizes), "all_ranks": rates}
        result.summary = f"{rates[-1]:,.3g} GB/s over all ranks"

    ranks_of_hosts = np.bincount(cluster.host_indices)
    singles: list[Unit] = [(host,) for host in np.flatnonzero(ranks_of_hosts > 1).tolist()]
    for key, rounds in (
        ("within_hosts", [singles]),
        ("between_hosts", pairings(len(cluster.hosts))),
    ):
        if any(rounds):
            _check_units(session, result, key, rounds, sizes[-1])
    return result


def record(
    result: Result,
    key: str,
    units: Sequence[Unit],
    rates: np.ndarray,
    judgements: list[Judgement],
    hosts: list[str],
) -> None:
    place = key.replace("_", " ")
    result.figures[key] = float(np.median(rates))
    result.figures[f"each_{key}"] = [
        {"hosts": [hosts[host] for host in unit], "gigabytes_per_second": rate}
        for unit, rate in zip(units, rates.tolist(), strict=True)
    ]
    result.summary += f"; {np.median(rates):,.3g} {place} (least {rates.min():,.3g})"

    slow: dict[Unit, str] = {}
    for judgement in judgements:
        result.doubts += judgement.doubt(f"the bandwidth {place}", "group(s)")
        for index in judgement.slow:
            figure = f"{rates[index]:,.3g} GB/s, {judgement.shortfall(index)}"
            slow.setdefault(units[index], f"{figure}; {_REMEDIES[len(units[index])]}")

    slow_pairs = Counter(host for unit in slow if len(unit) == 2 for host in unit)
    bad_hosts = {host for host, count in slow_pairs.items() if count == 2}
    for host in sorted(bad_hosts):
        figure = next(figure for unit, figure in slow.items() if host in unit)
        result.name_host(hosts[host], f"its links to both hosts tried are slow, one at {figure}")
    for unit, figure in slow.items():
        names = " and ".join(hosts[host] for host in unit)
        if bad_hosts.isdisjoint(unit):
            where = "within" if len(unit) == 1 else "between"
            result.name_host(hosts[unit[0]], f"the allreduce {where} {names} runs at {figure}")


def _check_units(
    session: Session, result: Result, key: str, rounds: list[list[Unit]], size_bytes: int
) -> None:
    cluster = session.cluster
    own_host = int(cluster.host_indices[cluster.rank])
    _, first_ranks = np.unique(cluster.host_indices, return_index=True)

    def measure() -> np.ndarray:
        rows = []
        for units in rounds:
            idle = len(units) + cluster.rank
            own = next((index for index, unit in enumerate(units) if own_host in unit), idle)
            with session.in_groups(own) as (group, device):
                rates = _bandwidths(session, group, device, size_bytes, ROUNDS)
            rows.append(rates[[first_ranks[unit[0]] for unit in units if cluster.is_root]])
        return np.vstack(rows)

    standards = [peers(TOLERANCE, _UPPER_QUARTILE, "the others")]
    if before := session.baseline.figure("links", key):
        standards.append(fixed("the baseline", before, TOLERANCE))
    rates, judgements = time_until_clear(measure, standards, cluster)
    if cluster.is_root:
        units = [unit for units in rounds for unit in units]
        record(result, key, units, rates, judgements, cluster.hosts)


def _bandwidths(
    session: Session, group: Cluster, device: Device, size_bytes: int, rounds: int
) -> np.ndarray:
    """In GB/s. A rank that is alone in its group only keeps step."""
    work = device.allreduce(size_bytes) if group.size > 1 else lambda: None
    timer = session.timer(work, device.wait, session.seconds(_FRACTION) * rounds / ROUNDS, rounds)
    return timer.rates(rounds, size_bytes * 2 * (group.size - 1) / group.size / 1e9)
