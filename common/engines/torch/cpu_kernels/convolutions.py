"""Picks how each convolution runs. Activations are NHWC, and weights outputs x H x W x inputs."""

import functools
from dataclasses import replace
from typing import Protocol

import numpy as np
from numba import prange

from ....model.resnet import PIXEL_MEAN, PIXEL_STD, ConvNorm
from .gemm import Gemm
from .simd import LANES, SQUARE, as_bfloat16, empty, kernel, signed
from .wgrad import Wgrad
from .winograd import Winograd

_LEVELS = ((np.arange(256)[:, None] - PIXEL_MEAN) / PIXEL_STD).astype(np.float32)
_BFLOAT16_LEVELS = as_bfloat16(_LEVELS)


class Convolutions:
    def forward(self, unit: ConvNorm, x: np.ndarray, weight: np.ndarray) -> np.ndarray:
        size = unit.output_size(x.shape[1])
        out = empty(len(x), size, size, unit.outputs, dtype=weight.dtype)
        _choose(unit, x).forward(x, weight, out)
        return out

    def backward(
        self,
        unit: ConvNorm,
        x: np.ndarray,
        weight: np.ndarray,
        gradient: np.ndarray,
        weight_grad: np.ndarray,
        add: bool,
        into: np.ndarray | None,
    ) -> np.ndarray:
        """Writes or adds to `weight_grad`, and returns the input's gradient.

        That is added to `into`, or without one may take the memory of `x`. Pixels get no gradient.
        """
        out = x if into is None else into
        _choose(unit, x).backward(x, weight, gradient, weight_grad, out, add, into is not None)
        return out


class _Method(Protocol):
    def forward(self, x: np.ndarray, weight: np.ndarray, out: np.ndarray) -> None: ...

    def backward(
        self,
        x: np.ndarray,
        weight: np.ndarray,
        gradient: np.ndarray,
        weight_grad: np.ndarray,
        out: np.ndarray,
        add_to_grad: bool,
        add_to_out: bool,
    ) -> None:
        """The input's gradient goes to `out`, which may be `x`."""


def _choose(unit: ConvNorm, x: np.ndarray) -> _Method:
    nameless = replace(unit, conv="", norm="")  # the blocks of a stage share their tables
    return _planned(nameless, len(x), x.shape[1], x.dtype == np.float32)


@functools.lru_cache(maxsize=128)  # a few image sizes
def _planned(unit: ConvNorm, batch: int, size: int, is_float32: bool) -> _Method:
    if unit.inputs == len(PIXEL_MEAN):
        return _Stem(unit, batch, size)
    # Winograd's transforms would magnify bf16's rounding errors.
    if (unit.kernel, unit.stride) == (3, 1) and is_float32 and Winograd.pays(batch, size):
        return Winograd(batch, size, unit.inputs)
    return _Direct(unit, batch, size)


class _Direct:
    def __init__(self, unit: ConvNorm, batch: int, size: int) -> None:
        out_size = unit.output_size(size)

        # Output pixels x taps: where each one's input row starts, or -1 in the padding.
        lines = np.add.outer(np.arange(out_size) * unit.stride, np.arange(unit.kernel))
        y = lines[:, None, :, None] - unit.padding
        x = lines[None, :, None, :] - unit.padding
        inside = (y >= 0) & (y < size) & (x >= 0) & (x < size)
        sources = np.where(inside, (y * size + x) * unit.inputs, -1).reshape(out_size**2, -1)
        targets = np.indices(sources.shape)[0] * unit.outputs

        # Its inverse, of input pixels x taps: where the output row that read it starts.
        pixels, taps = np.nonzero(sources >= 0)
        readers = np.full((size**2, unit.kernel**2), -1)
        readers[sources[pixels, taps] // unit.inputs, taps] = targets[pixels, taps]

        x_stride = size**2 * unit.inputs
        y_stride = out_size**2 * unit.outputs
        self._fprop = Gemm(sources, batch, x_stride, unit.outputs)
        self._dgrad = Gemm(readers, batch, y_stride, unit.inputs)
        self._wgrad = Wgrad(sources, targets, batch, (x_stride, y_stride))

    def forward(self, x: np.ndarray, weight: np.ndarray, out: np.ndarray) -> None:
        self._fprop(x, _by_tap(weight).transpose(1, 2, 0), out, add=False)

    def backward(
        self,
        x: np.ndarray,
        weight: np.ndarray,
        gradient: np.ndarray,
        weight_grad: np.ndarray,
        out: np.ndarray,
        add_to_grad: bool,
        add_to_out: bool,
    ) -> None:
        self._wgrad(x, gradient, _by_tap(weight_grad), add_to_grad)
        self._dgrad(gradient, _by_tap(weight).transpose(1, 0, 2), out, add_to_out)


class _Stem:
    """Takes uint8 pixels. Three channels are too few for a product. With the kernel's rows laid
    side by side for each row of outputs, every patch is one run of memory: a single tap."""

    def __init__(self, unit: ConvNorm, batch: int, size: int) -> None:
        self._unit = unit
        self._depth = unit.kernel**2 * unit.inputs
        out_size = unit.output_size(size)
        column = unit.kernel * unit.inputs
        # A product reads past a patch's end, into the next or into these spare columns.
        strip_width = size + 2 * unit.padding + 4 - size % 2
        self._strips = (batch, out_size, strip_width, column)

        y, x = np.divmod(np.arange(out_size**2)[:, None], out_size)
        sources = (y * strip_width + x * unit.stride) * column
        targets = (y * out_size + x) * unit.outputs
        x_stride = out_size * strip_width * column
        y_stride = out_size**2 * unit.outputs
        self._fprop = Gemm(sources, batch, x_stride, unit.outputs)
        self._wgrad = Wgrad(sources, targets, batch, (x_stride, y_stride))

    def forward(self, x: np.ndarray, weight: np.ndarray, out: np.ndarray) -> None:
        rows = weight.swapaxes(1, 2).reshape(len(weight), -1)
        weights = np.pad(rows, ((0, 0), (0, -self._depth % (2 * SQUARE))))
        self._fprop(self._laid_out(x, weight.dtype), weights.T[None], out, add=False)

    def backward(
        self,
        x: np.ndarray,
        weight: np.ndarray,
        gradient: np.ndarray,
        weight_grad: np.ndarray,
        out: np.ndarray,
        add_to_grad: bool,
        add_to_out: bool,
    ) -> None:
        """Pixels get no gradient."""
        rows = empty(len(weight), self._depth + -self._depth % LANES)
        self._wgrad(self._laid_out(x, weight.dtype), gradient, _by_tap(rows), add=False)
        found = rows[:, : self._depth].reshape(weight.shape).swapaxes(1, 2)
        weight_grad[:] = found + weight_grad if add_to_grad else found

    def _laid_out(self, pixels: np.ndarray, dtype: np.dtype) -> np.ndarray:
        strips = np.empty(self._strips, dtype)
        levels = _LEVELS if dtype == np.float32 else _BFLOAT16_LEVELS
        _lay_out(pixels, levels, self._unit.stride, strips)
        return strips


def _by_tap(weight: np.ndarray) -> np.ndarray:
    return weight.reshape(len(weight), -1, weight.shape[-1])


@kernel
def _lay_out(pixels: np.ndarray, levels: np.ndarray, stride: int, strips: np.ndarray) -> None:
    """Normalises through a table of each channel's 256 levels, and pads with zeros."""
    batch, strip_count, _, column = strips.shape
    size = pixels.shape[1]
    rows = column // 3
    for task in prange(batch * strip_count):
        image, strip = divmod(signed(task), strip_count)
        strips[image, strip] = 0
        top = strip * stride - rows // 2
        for y in range(max(top, 0), min(top + rows, size)):
            for x in range(size):
                for channel in range(3):
                    level = levels[pixels[image, y, x, channel], channel]
                    strips[image, strip, x + rows // 2, (y - top) * 3 + channel] = level
