"""Averages gradients through `torch.distributed`, among ranks that mpirun launched."""

import atexit
import os
import socket
import warnings
from datetime import timedelta

import torch
from torch import distributed, nn
from torch.nn.parallel import DistributedDataParallel

from ...cluster import Cluster

_NEVER = timedelta(days=7)  # the watchdog decides when a job is stuck, and says why


def data_parallel(
    model: nn.Module, cluster: Cluster, device: torch.device
) -> DistributedDataParallel:
    """Wraps `model` so that its backward pass reduces each bucket as soon as it is full."""
    if not distributed.is_initialized():
        _join_process_group(cluster, device)
    # torch 2.13 deprecates broadcast_buffers for an argument that 2.11 lacks.
    with warnings.catch_warnings(action="ignore", category=FutureWarning):
        return DistributedDataParallel(
            model, broadcast_buffers=False, init_sync=False, gradient_as_bucket_view=True
        )


def _join_process_group(cluster: Cluster, device: torch.device) -> None:
    host, interface = cluster.hosts[0], ""
    if len(cluster.local_ranks) == cluster.size:
        # A job on one host opens no port to the network.
        host = interface = "127.0.0.1"
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
        os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
    listener = socket.create_server((interface, 0)) if cluster.is_root else None
    port = cluster.gather(listener.getsockname()[1] if listener else 0)[0]
    store = distributed.TCPStore(
        host,
        port,
        cluster.size,
        timeout=_NEVER,
        is_master=cluster.is_root,
        master_listen_fd=listener.detach() if listener else None,
    )
    on_gpu = device.type == "cuda"
    distributed.init_process_group(
        "nccl" if on_gpu else "gloo",
        store=store,
        timeout=_NEVER,
        rank=cluster.rank,
        world_size=cluster.size,
        device_id=device if on_gpu else None,
    )
    atexit.register(distributed.destroy_process_group)
