"""Averages gradients through Horovod, in groups that start while the backward pass still runs."""

import os
from types import ModuleType

from mxnet.ndarray import NDArray

from ...distributed.cluster import Cluster
from ...errors import InputError
from ..protocol import Placement

_GROUP_BYTES = 16 << 20


def join_horovod(cluster: Cluster, placement: Placement) -> ModuleType:
    """Collective."""
    on_gpu = placement.gpu is not None
    # On a CPU, Horovod's polling and its copies take the cores that the model needs.
    os.environ.setdefault("HOROVOD_CYCLE_TIME", "0.1" if on_gpu else "20")
    if not on_gpu:
        os.environ.setdefault("HOROVOD_FUSION_THRESHOLD", str(1 << 20))
    if placement.rejoins:  # Horovod crashes on a second start if both of these were ever set
        os.environ.pop("HOROVOD_FUSION_THRESHOLD", None)
    import horovod.mxnet

    with cluster.sync_errors():
        if on_gpu and not horovod.mxnet.cuda_built():
            raise InputError("Horovod was built without CUDA; run scripts/setup.sh mxnet-cu112")
    if not horovod.mxnet.is_initialized():
        horovod.mxnet.init(cluster.comm)
    return horovod.mxnet


class GradientAverager:
    def __init__(self, gradients: list[NDArray], cluster: Cluster, placement: Placement) -> None:
        """`gradients` come in the order of the forward pass."""
        self._horovod = join_horovod(cluster, placement)
        self.bytes = _bytes(gradients)
        self._groups = _groups(gradients)

    def queue(self) -> None:
        """MXNet starts each group as soon as its own gradients are written."""
        for index, group in enumerate(self._groups):
            self._horovod.grouped_allreduce_(group, name=f"gradients{index}", priority=-index)


def _groups(gradients: list[NDArray]) -> list[list[NDArray]]:
    """Each of one type, in the order of the backward pass."""
    groups = []
    filling: dict[type, list[NDArray]] = {}
    for gradient in reversed(gradients):
        if gradient.dtype not in filling:
            filling[gradient.dtype] = []
            groups.append(filling[gradient.dtype])
        filling[gradient.dtype].append(gradient)
        if _bytes(filling[gradient.dtype]) >= _GROUP_BYTES:
            del filling[gradient.dtype]
    return groups


def _bytes(arrays: list[NDArray]) -> int:
    return sum(array.size * array.dtype().itemsize for array in arrays)
