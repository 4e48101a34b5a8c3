"""Sums gradients through `torch.distributed`, among ranks that mpirun launched."""

import atexit
import os
import socket
from datetime import timedelta
from typing import NamedTuple

import torch
from torch import Tensor, distributed

from ...distributed.cluster import Cluster
from ..protocol import EngineConfig, Placement
from .buffers import Gradients

_NEVER = timedelta(days=7)  # the watchdog decides when a job is stuck, and says why


def wire_dtype(placement: Placement) -> torch.dtype:
    """A ring rounds its sum at every rank, which bf16's 8 bits do not survive. On a CPU, converting
    would cost more than it saves."""
    is_half = placement.gpu is not None and placement.dtype == "float16"
    return torch.float16 if is_half else torch.float32


class _Bucket(NamedTuple):
    rows: Tensor
    wire: Tensor  # the same memory, unless it travels in another type


class Reducer:
    """Sums the gradients over the ranks, in buckets of their one buffer.

        buffer:  | late matrices | early matrices | vectors |

    The late bucket goes first, while the early blocks still run backward: see trunk.py.
    """

    def __init__(self, grads: Gradients, config: EngineConfig) -> None:
        self.ranks = config.cluster.size
        # A BN group has a communicator of its own, and two must never be in use at once.
        self._overlaps = not config.update or config.update.bn_group == 1
        self._buckets = _buckets(grads, config) if self.ranks > 1 else []
        self._in_flight: list[distributed.Work] = []
        self.bytes = sum(bucket.wire.nbytes for bucket in self._buckets)

    def start(self) -> None:
        """Once the late gradients are complete."""
        if self._overlaps:
            self._send(self._buckets[:1])

    def finish(self) -> None:
        self._send(self._buckets[len(self._in_flight) :])
        for work, bucket in zip(self._in_flight, self._buckets, strict=True):
            work.wait()
            bucket.rows.copy_(bucket.wire)
        self._in_flight.clear()

    def _send(self, buckets: list[_Bucket]) -> None:
        for bucket in buckets:
            bucket.wire.copy_(bucket.rows)
            self._in_flight.append(distributed.all_reduce(bucket.wire, async_op=True))


def _buckets(grads: Gradients, config: EngineConfig) -> list[_Bucket]:
    """In the order in which they are sent."""
    matrix_rows = grads.count_matrix_rows(among=config.network.parameters)
    late_rows = grads.count_matrix_rows(among=config.network.late_parameters)
    dtype = wire_dtype(config.placement)
    if dtype == torch.float32:  # what is left after the backward pass then takes a single call
        return [_Bucket(rows, rows) for rows in grads.rows.tensor_split([late_rows])]

    late, early, vectors = grads.rows.tensor_split([late_rows, matrix_rows])
    return [
        _Bucket(late, late.to(dtype)),
        _Bucket(early, early.to(dtype)),
        _Bucket(vectors, vectors),
    ]


def join_process_group(cluster: Cluster, device: torch.device) -> None:
    if distributed.is_initialized():
        return
    # The watchdog names stalls. PyTorch's recorder would have each rank warn as it changes groups.
    os.environ.setdefault("TORCH_FR_BUFFER_SIZE", "0")

    host = cluster.host_of(0)
    interface = ""
    if cluster.is_job_on_one_host:
        # A job on one host opens no port to the network.
        host = interface = "127.0.0.1"
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
        os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")

    listener = socket.create_server((interface, 0)) if cluster.is_root else None
    port = cluster.broadcast(listener.getsockname()[1] if listener else 0)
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
    atexit.register(leave_process_group)


def leave_process_group() -> None:
    if distributed.is_initialized():
        distributed.destroy_process_group()
