"""The device itself and its links to the other ranks, for the checks that need no network."""

import gc
from functools import partial

import torch
from torch import distributed

from ...distributed.cluster import Cluster
from ..protocol import Device, Placement, Work
from .allreduce import join_process_group, leave_process_group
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
        self._dtype = getattr(torch, placement.dtype)
        self._is_fused = placement.fused and placement.gpu is not None
        self._device = select_device(placement)
        if cluster.size > 1:
            join_process_group(cluster, self._device)

    def allreduce(self, size_bytes: int) -> Work:
        return partial(distributed.all_reduce, torch.zeros(size_bytes // 4, device=self._device))

    def matmul(self, size: int) -> Work:
        """On random values, which draw more power than zeros do."""
        a, b = torch.randn(2, size, size, device=self._device).to(self._dtype)
        return partial(torch.mm, a, b)

    def copy(self, size_bytes: int) -> Work:
        source, target = torch.ones(2, size_bytes // 4, device=self._device)
        return partial(target.copy_, source)

    def wait(self) -> None:
        if self._device.type == "cuda":
            torch.cuda.synchronize()

    def disconnect(self) -> None:
        gc.collect()  # NCCL does not shut down while a discarded graph holds its collectives
        leave_process_group()

    def make_store(self, images: int, size: int) -> TorchImageStore:
        return TorchImageStore(images, size, self._device, self._is_fused)
