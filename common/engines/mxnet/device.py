"""The device itself and its links to the other ranks, for the checks that need no network."""

from functools import partial

import mxnet as mx
from mxnet import nd

from ...distributed.cluster import Cluster
from ..protocol import Device, Placement, Work
from .allreduce import join_horovod


class MxnetDevice(Device):
    def __init__(self, placement: Placement, cluster: Cluster) -> None:
        """Collective."""
        on_gpu = placement.gpu is not None
        self._context = mx.gpu(placement.gpu) if on_gpu else mx.cpu()
        self._dtype = placement.dtype if on_gpu else "float32"
        self._horovod = join_horovod(cluster, placement) if cluster.size > 1 else None

    def allreduce(self, size_bytes: int) -> Work:
        assert self._horovod
        values = nd.zeros(size_bytes // 4, self._context)
        return partial(self._horovod.allreduce_, values, name=f"probe{size_bytes}")

    def matmul(self, size: int) -> Work:
        a, b, product = (
            nd.random.normal(shape=(size, size), ctx=self._context).astype(self._dtype)
            for _ in range(3)
        )
        return partial(nd.dot, a, b, out=product)

    def copy(self, size_bytes: int) -> Work:
        source = nd.ones(size_bytes // 4, self._context)
        return partial(source.copyto, source.copy())

    def wait(self) -> None:
        nd.waitall()

    def disconnect(self) -> None:
        if self._horovod:
            self.wait()
            self._horovod.shutdown()
