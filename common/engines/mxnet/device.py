"""The device itself and its links to the other ranks, for the checks that need no network."""

import time
from collections.abc import Callable

import mxnet as mx
from mxnet import nd

from ...distributed.cluster import Cluster
from ..protocol import Device, Placement
from .allreduce import join_horovod


class MxnetDevice(Device):
    def __init__(self, placement: Placement, cluster: Cluster) -> None:
        """Collective."""
        on_gpu = placement.gpu is not None
        self._context = mx.gpu(placement.gpu) if on_gpu else mx.cpu()
        if cluster.size > 1:
            self._horovod = join_horovod(cluster, on_gpu)

    def allreduce(self, size_bytes: int, calls: int = 1) -> float:
        values = nd.zeros(size_bytes // 4, self._context)
        return _time(lambda: self._horovod.allreduce_(values, name=f"probe{size_bytes}"), calls)


def _time(work: Callable[[], object], calls: int) -> float:
    nd.waitall()
    started = time.perf_counter()
    for _ in range(calls):
        work()
    nd.waitall()
    return (time.perf_counter() - started) / calls
