"""Sums gradients through `torch.distributed`, among ranks that mpirun launched."""

import atexit
import os
import socket
from datetime import timedelta

import torch
from torch import Tensor, distributed

from ...cluster import Cluster
from ..protocol import Job, Placement
from .optimizer import Gradients

_NEVER = timedelta(days=7)  # the watchdog decides when a job is stuck, and says why


def wire_dtype(placement: Placement) -> torch.dtype:
    """A ring rounds its sum at every rank, which bf16's 8 bits do not survive. On a CPU, converting
    would cost more than it saves."""
    is_half = placement.gpu is not None and placement.dtype == "float16"
    return torch.float16 if is_half else torch.float32


class Reducer:
    """Sums the gradients over the ranks, in three runs of their one buffer. The late weights are
    most of it, and travel while the early blocks still run backward."""

    def __init__(self, gradients: Gradients, job: Job) -> None:
        self.ranks = job.cluster.size
        early, late, vectors = gradients.split(job.network.late_parameters)
        self._overlaps = not job.update or job.update.bn_group == 1
        wire = wire_dtype(job.placement)
        runs = [(late, wire), (early, wire), (vectors, torch.float32)] if self.ranks > 1 else []
        self._runs = [(rows, rows.to(dtype)) for rows, dtype in runs]
        self._pending: list[tuple[distributed.Work, Tensor, Tensor]] = []
        self.bytes = sum(sent.nbytes for _, sent in self._runs)

    def start(self) -> None:
        """A BN group has a communicator of its own, and two must never be in use at once."""
        if self._overlaps:
            self._send(self._runs[:1])

    def finish(self) -> None:
        self._send(self._runs[len(self._pending) :])
        for work, rows, sent in self._pending:
            work.wait()
            rows.copy_(sent)
        self._pending.clear()

    def _send(self, runs: list[tuple[Tensor, Tensor]]) -> None:
        for rows, sent in runs:
            self._pending.append(
                (distributed.all_reduce(sent.copy_(rows), async_op=True), rows, sent)
            )


def join_process_group(cluster: Cluster, device: torch.device) -> None:
    if distributed.is_initialized():
        return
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
