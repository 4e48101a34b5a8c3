"""Runs the trunk on rn50's CPU kernels, in the memory of MXNet's arrays."""

import ctypes

import numpy as np
from mxnet import nd
from mxnet.ndarray import NDArray

from ...resnet import State
from ..kernels.convolutions import Convolutions
from ..kernels.trunk import FusedTrunk
from ..protocol import Job
from .inlet import writable_address
from .optimizer import Arrays


class KernelTrunk:
    """It stands outside the symbol, which then starts at the pooled features."""

    def __init__(self, job: Job, tensors: Arrays) -> None:
        self._trunk = FusedTrunk(job.network, job.placement.threads, Convolutions())
        self._tensors, self._shape = tensors, tuple[int, ...]()
        self.gradient = nd.zeros((job.batch_size, job.network.features))

    def forward(self, images: np.ndarray, training: bool) -> np.ndarray:
        outputs = self._trunk.forward(images, _shown(self._tensors), training)
        self._shape = outputs.shape
        return outputs.mean((1, 2))

    def backward(self, sums: Arrays, add: bool) -> None:
        """From `gradient`, which the symbol fills."""
        share = self.gradient.asnumpy()[:, None, None] / (self._shape[1] * self._shape[2])
        self._trunk.backward(np.broadcast_to(share, self._shape).copy(), _shown(sums), add)


def _shown(arrays: Arrays) -> State:
    def memory(array: NDArray) -> np.ndarray:
        start = ctypes.cast(writable_address(array), ctypes.POINTER(ctypes.c_float))
        return np.ctypeslib.as_array(start, array.shape)

    return {name: memory(array) for name, array in arrays.items()}
