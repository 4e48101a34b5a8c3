"""Averages gradients through Horovod, in groups that start while the backward pass still runs."""

import os

from mxnet.ndarray import NDArray

from ...cluster import Cluster
from ...errors import InputError

_GROUP_BYTES = 16 << 20


class GradientAverager:
    def __init__(self, gradients: list[NDArray], cluster: Cluster, on_gpu: bool) -> None:
        """`gradients` come in the order of the forward pass."""
        # On a CPU, Horovod's polling and its copies take the cores that the model needs.
        os.environ.setdefault("HOROVOD_CYCLE_TIME", "0.1" if on_gpu else "20")
        if not on_gpu:
            os.environ.setdefault("HOROVOD_FUSION_THRESHOLD", str(1 << 20))
        import horovod.mxnet

        with cluster.agreement():
            if on_gpu and not horovod.mxnet.cuda_built():
                raise InputError("Horovod was built without CUDA; run scripts/setup.sh mxnet-cu112")
        self._horovod = horovod.mxnet
        self._horovod.init(cluster.comm)
        self.bytes = sum(each.size * each.dtype().itemsize for each in gradients)
        self._groups: list[list[NDArray]] = []
        filling: dict[type, list[NDArray]] = {}
        for gradient in reversed(gradients):
            if gradient.dtype not in filling:
                self._groups.append(filling.setdefault(gradient.dtype, []))
            group = filling[gradient.dtype]
            group.append(gradient)
            if sum(each.size for each in group) * gradient.dtype().itemsize >= _GROUP_BYTES:
                del filling[gradient.dtype]

    def queue(self) -> None:
        """MXNet starts each group as soon as its own gradients are written."""
        for index, group in enumerate(self._groups):
            self._horovod.grouped_allreduce_(group, name=f"gradients{index}", priority=-index)
