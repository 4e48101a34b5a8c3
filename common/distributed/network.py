"""What to tell a user whose ranks cannot reach each other."""

import os
import socket

import psutil

from .cluster import Cluster

# For each library, the variables that choose its interface.
_VARIABLES = {
    "MPI": ("UCX_NET_DEVICES", "FI_TCP_IFACE", "OMPI_MCA_btl_tcp_if_include"),
    "NCCL": ("NCCL_SOCKET_IFNAME", "NCCL_IB_HCA"),
    "Gloo": ("GLOO_SOCKET_IFNAME",),
}
_VARIABLES["Horovod"] = (*_VARIABLES["MPI"], *_VARIABLES["NCCL"])
_HOSTS_SHOWN = 3
_INTERFACES_SHOWN = 12


def describe_host() -> str:
    """As in `node1 (eth0 10.0.0.1, ib0 down)`."""
    states = psutil.net_if_stats()
    interfaces = []
    for name, addresses in sorted(psutil.net_if_addrs().items()):
        address = next((a.address for a in addresses if a.family == socket.AF_INET), "no address")
        if name != "lo":
            interfaces.append(
                f"{name} {address if name in states and states[name].isup else 'down'}"
            )
    return f"{socket.gethostname()} ({', '.join(interfaces[:_INTERFACES_SHOWN]) or 'no interface'})"


def remedy(library: str) -> str:
    names = _VARIABLES[library]
    given = [f"{name}={os.environ[name]}" for name in names if name in os.environ]
    return (
        f"Set {' or '.join(names)} to an interface that every host has"
        + (f" (now {', '.join(given)})" if given else "")
        + ", and let the hosts reach each other on all TCP ports"
    )


def advice(cluster: Cluster, library: str) -> str:
    """Gathered while MPI still works, for when that library turns out not to. Collective."""
    own = describe_host()
    firsts = [
        cluster.host_indices.tolist().index(i) for i in range(len(cluster.hosts))[:_HOSTS_SHOWN]
    ]
    hosts = [cluster.broadcast(own, rank) for rank in firsts]
    more = len(cluster.hosts) - len(hosts)
    return (
        f"The hosts are {', '.join(hosts)}{f' and {more} more' if more else ''}. {remedy(library)}"
    )
