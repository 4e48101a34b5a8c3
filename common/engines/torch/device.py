"""The device itself and its links to the other ranks, for the checks that need no network."""

import time
from collections.abc import Callable

import torch
from torch import distributed

from ...distributed.cluster import Cluster
from ..protocol import Device, Placement
from .allreduce import join_process_group
from .image_store import TorchImageStore


def select_device(placement: Placement) -> torch.device:
    torch.set_num_threads(placement.threads)
    if placement.gpu is None:
        return torch.device("cpu")
    device = torch.device("cuda", placement.gpu)
    torch.cuda.set_device(device)
    return device


class TorchDevice(Device):
    def __init__(self, placement: Placement, cluster: Cluster) -> None:
        """Collective."""
        self._is_fused = placement.fused and placement.gpu is not None
        self._device = select_device(placement)
        if cluster.size > 1:
            join_process_group(cluster, self._device)

    def allreduce(self, size_bytes: int, calls: int = 1) -> float:
        values = torch.zeros(size_bytes // 4, device=self._device)
        return self._time(lambda: distributed.all_reduce(values), calls)

    def make_store(self, images: int, size: int) -> TorchImageStore:
        return TorchImageStore(images, size, self._device, self._is_fused)

    def _time(self, work: Callable[[], object], calls: int) -> float:
        self._drain()
        started = time.perf_counter()
        for _ in range(calls):
            work()
        self._drain()
        return (time.perf_counter() - started) / calls

    def _drain(self) -> None:
        if self._device.type == "cuda":
            torch.cuda.synchronize()
