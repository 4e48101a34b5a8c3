"""Brings a batch from the host, or from DALI, to the place that a CUDA graph reads."""

import ctypes
import functools
from collections import deque

import numpy as np
import torch
from torch import Tensor

from ..protocol import Images


class _Slot:
    """The memory that a batch passes through, while the step before it still runs."""

    def __init__(self, shape: tuple[int, ...]) -> None:
        self.on_device = torch.empty(shape, dtype=torch.uint8, device="cuda")
        # The allocator may have handed out memory that a queued step still uses.
        self.free = torch.cuda.Event()
        self.free.record()

    @functools.cached_property
    def pinned(self) -> Tensor:
        return torch.empty(self.on_device.shape, dtype=torch.uint8, pin_memory=True)


class StagingBuffers:
    """For batches of one image size. Two slots take turns."""

    def __init__(self, shape: tuple[int, ...], copy_stream: torch.cuda.Stream) -> None:
        self.images = torch.empty(shape, dtype=torch.uint8, device="cuda")
        self._slots = deque(_Slot(shape) for _ in range(2))
        self._copy_stream = copy_stream

    def feed(self, images: Images) -> Tensor:
        self._slots.rotate()
        slot = self._slots[0]
        slot.free.synchronize()
        if isinstance(images, np.ndarray):
            slot.pinned.copy_(torch.from_numpy(images))
            with torch.cuda.stream(self._copy_stream):
                slot.on_device.copy_(slot.pinned, non_blocking=True)
            torch.cuda.current_stream().wait_stream(self._copy_stream)
        else:
            images.copy_to_external(ctypes.c_void_p(slot.on_device.data_ptr()))
        self.images.copy_(slot.on_device)
        slot.free.record()
        return self.images
