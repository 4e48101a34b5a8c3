"""The doctor's faults, as a check."""

from collections import defaultdict

from ..distributed.cluster import Cluster
from .diagnosis import Findings, all_faults
from .results import Result


def judge_health(ranks: list[Findings], cluster: Cluster) -> Result:
    """A fault that all of a host's ranks have is the host's."""
    result = Result("health")
    ranks_of_host: dict[str, int] = defaultdict(int)
    for rank in range(cluster.size):
        ranks_of_host[cluster.host_of(rank)] += 1

    for where, fault in all_faults(ranks):
        by_host = defaultdict(list)
        for rank in where:
            by_host[cluster.host_of(rank)].append(rank)
        for host, faulty in by_host.items():
            if len(faulty) == ranks_of_host[host] > 1:
                result.name_host(host, fault)
            else:
                for rank in faulty:
                    result.name_rank(cluster, rank, fault)

    result.summary = f"{len(result.findings):,} fault(s) on {len(ranks_of_host):,} host(s)"
    unread = (rank.properties.get("telemetry", "") for rank in ranks)
    if obstacle := next((text for text in unread if text.startswith("NVML says")), None):
        result.summary += f"; ECC, power and PCIe were not checked, as {obstacle}"
    return result
