"""Brings a batch from the host, or from DALI, into the arrays that an executor is bound to."""

import ctypes
from collections import deque

import mxnet as mx
import numpy as np
from mxnet import nd
from mxnet.ndarray import NDArray

from ..protocol import Images


class StagingBuffers:
    """The device memory that batches of one image size pass through."""

    def __init__(self, shape: tuple[int, ...], labels: NDArray) -> None:
        self._images = nd.zeros(shape, labels.context, "uint8")
        self._labels = labels
        # Filling a buffer waits for its last reader, so two take turns.
        self._staging = deque((self._images.copy(), labels.copy()) for _ in range(2))

    def feed(self, images: Images, labels: np.ndarray | None = None) -> NDArray:
        self._staging.rotate()
        staged_images, staged_labels = self._staging[0]
        if isinstance(images, np.ndarray):
            staged_images[:] = images
        else:
            images.copy_to_external(_writable_address(staged_images))
        staged_images.copyto(self._images)
        if labels is not None:
            staged_labels[:] = labels
            staged_labels.copyto(self._labels)
        return self._images


def _writable_address(array: NDArray) -> ctypes.c_void_p:
    """MXNet's Python side offers neither the wait nor the address."""
    address = ctypes.c_void_p()
    mx.base.check_call(mx.base._LIB.MXNDArrayWaitToWrite(array.handle))
    mx.base.check_call(mx.base._LIB.MXNDArrayGetData(array.handle, ctypes.byref(address)))
    return address
