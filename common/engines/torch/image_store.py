"""Decoded images in the device's memory, and their crops.

Resizing is Pillow's bilinear filter. Along one axis, for a crop that starts at s and is e long,
output pixel i of n has its centre at c = s + (i + 1/2) e / n, and stored pixel j the weight

    max(0, 1 - |j + 1/2 - c| / r),    r = max(1, |e| / n)

if it touches the crop, and else none. The weights are then scaled to a sum of 1.

A crop is thus resized twice, and would be blurrier than the validation images, which costs
accuracy. So a resized picture is sharpened as it is stored, by the taps -v/2, 1 + v and -v/2.
"""

import numpy as np
import torch
from torch import Tensor

from ...data.pipeline.stored import EDGE_SLACK, HEIGHT, LEFT, ROW, TOP, WIDTH, StoredCrops
from ..protocol import Images, shape_of
from .staging import StagingBuffers

# v. The first resizing has a variance of 1/6; on photos, 1/4 comes closest to the decoder's crops.
_SHARPENING = 1 / 4


class TorchImageStore:
    def __init__(self, images: int, size: int, device: torch.device, is_fused: bool) -> None:
        self.size = size
        self._pixels = torch.empty(images, size, size, 3, dtype=torch.uint8, device=device)
        self._is_fused = is_fused
        self._staging: StagingBuffers | None = None

    def put(self, rows: np.ndarray, images: Images, is_resized: np.ndarray | None = None) -> None:
        if self._pixels.is_cuda:
            self._staging = self._staging or StagingBuffers(shape_of(images), torch.cuda.Stream())
            pixels = self._staging.feed(images)
        else:
            pixels = torch.from_numpy(images)
        if is_resized is not None and is_resized.any():
            pixels = _sharpened(pixels, self._to_device(is_resized))
        self._pixels.index_copy_(0, self._to_device(rows), pixels)

    def read(self, crops: StoredCrops) -> np.ndarray:
        return self.crop(crops).cpu().numpy()

    def crop(self, crops: StoredCrops, out: Tensor | None = None) -> Tensor:
        """On a GPU it only queues work."""
        out = self._pixels.new_empty(crops.shape) if out is None else out
        table = self._to_device(crops.table)
        if self._is_fused:
            from .gpu_kernels.cropping import crop

            crop(self._pixels, table, out)
            return out

        images = self._pixels[table[:, ROW].long()].float()
        table = table.float()
        down = _weights(table[:, TOP], table[:, HEIGHT], self.size, crops.size)
        across = _weights(table[:, LEFT], table[:, WIDTH], self.size, crops.size)
        resized = torch.einsum("nyh,nhwc->nywc", down, images)
        return out.copy_(torch.einsum("nxw,nywc->nyxc", across, resized).round_())

    def _to_device(self, values: np.ndarray) -> Tensor:
        on_host = torch.from_numpy(values)
        if not self._pixels.is_cuda:
            return on_host
        return on_host.pin_memory().to(self._pixels.device, non_blocking=True)


def _sharpened(pixels: Tensor, is_resized: Tensor) -> Tensor:
    x = pixels.float()
    for axis, is_marked in enumerate(is_resized.T, start=1):
        curvature = x.diff(2, axis, prepend=x.narrow(axis, 0, 1), append=x.narrow(axis, -1, 1))
        x.addcmul_(curvature, is_marked.float()[:, None, None, None], value=-_SHARPENING / 2)
    return x.round_().clamp_(0, 255).byte()


def _weights(start: Tensor, extent: Tensor, stored_size: int, size: int) -> Tensor:
    """images x size x stored_size"""
    start = start[:, None, None]
    extent = extent[:, None, None]
    stored = torch.arange(stored_size, device=start.device) + 0.5
    centres = start + (torch.arange(size, device=start.device)[:, None] + 0.5) * extent / size
    radius = (extent.abs() / size).clamp(min=1)

    touches = (stored - start - extent / 2).abs() < (extent.abs() + 1) / 2 - EDGE_SLACK
    weights = (1 - (stored - centres).abs() / radius).clamp_(min=0) * touches
    return weights / weights.sum(dim=2, keepdim=True)
