"""Picks how each convolution runs. Activations are NHWC, and weights outputs x H x W x inputs."""

import functools
from dataclasses import replace
from typing import Protocol

import numpy as np
from numba import prange

from ...resnet import PIXEL_MEAN, PIXEL_STD, ConvNorm
from .correlation import Correlation
from .products import Product
from .simd import LANES, SQUARE, empty, kernel, signed
from .winograd import Winograd

_LEVELS = ((np.arange(256)[:, None] - PIXEL_MEAN) / PIXEL_STD).astype(np.float32)
_BFLOAT16_LEVELS = ((_LEVELS.view(np.int32) + 0x8000) >> 16).astype(np.int16)


class Convolutions:
    def forward(self, unit: ConvNorm, x: np.ndarray, weight: np.ndarray) -> np.ndarray:
        side = unit.output_side(x.shape[1])
        out = empty(len(x), side, side, unit.outputs, dtype=weight.dtype)
        _choose(unit, x).forward(x, weight, out)
        return out

    def backward(
        self,
        unit: ConvNorm,
        x: np.ndarray,
        weight: np.ndarray,
        gradient: np.ndarray,
        sums: np.ndarray,
        add: bool,
        into: np.ndarray | None,
    ) -> np.ndarray:
        """Writes or adds the weights' gradient to `sums`, and returns the input's. That is added to
        `into`, or without one may take the memory of `x`. Pixels get no gradient."""
        out = x if into is None else into
        _choose(unit, x).backward(x, weight, gradient, sums, out, add, into is not None)
        return out


class _Method(Protocol):
    def forward(self, x: np.ndarray, weight: np.ndarray, out: np.ndarray) -> None: ...

    def backward(
        self,
        x: np.ndarray,
        weight: np.ndarray,
        gradient: np.ndarray,
        sums: np.ndarray,
        out: np.ndarray,
        add_to_sums: bool,
        add_to_out: bool,
    ) -> None:
        """The weights' gradient goes to `sums`, and the input's to `out`, which may be `x`."""


def _choose(unit: ConvNorm, x: np.ndarray) -> _Method:
    nameless = replace(unit, conv="", norm="")  # the blocks of a stage share their tables
    return _planned(nameless, len(x), x.shape[1], x.dtype == np.float32)


@functools.lru_cache(maxsize=128)  # a few image sizes
def _planned(unit: ConvNorm, batch: int, side: int, is_float32: bool) -> _Method:
    if unit.inputs == len(PIXEL_MEAN):
        return _Stem(unit, batch, side)
    # Winograd's transforms would magnify bf16's rounding errors.
    if (unit.kernel, unit.stride) == (3, 1) and is_float32 and Winograd.pays(batch, side):
        return Winograd(batch, side, unit.inputs)
    return _Direct(unit, batch, side)


class _Direct:
    def __init__(self, unit: ConvNorm, batch: int, side: int) -> None:
        out_side = unit.output_side(side)
        lines = np.add.outer(np.arange(out_side) * unit.stride, np.arange(unit.kernel))
        y, x = lines[:, None, :, None] - unit.padding, lines[None, :, None, :] - unit.padding
        inside = (y >= 0) & (y < side) & (x >= 0) & (x < side)
        sources = np.where(inside, (y * side + x) * unit.inputs, -1).reshape(out_side**2, -1)
        targets = np.indices(sources.shape)[0] * unit.outputs
        readers, used = np.full((side**2, unit.kernel**2), -1), np.nonzero(sources >= 0)
        readers[sources[used] // unit.inputs, used[1]] = targets[used]
        strides = (side**2 * unit.inputs, out_side**2 * unit.outputs)
        self._forward = Product(sources, batch, strides[0], unit.outputs)
        self._backward = Product(readers, batch, strides[1], unit.inputs)
        self._correlate = Correlation(sources, targets, batch, strides)

    def forward(self, x: np.ndarray, weight: np.ndarray, out: np.ndarray) -> None:
        self._forward(x, _by_tap(weight).transpose(1, 2, 0), out, False)

    def backward(
        self,
        x: np.ndarray,
        weight: np.ndarray,
        gradient: np.ndarray,
        sums: np.ndarray,
        out: np.ndarray,
        add_to_sums: bool,
        add_to_out: bool,
    ) -> None:
        self._correlate(x, gradient, _by_tap(sums), add_to_sums)
        self._backward(gradient, _by_tap(weight).transpose(1, 0, 2), out, add_to_out)


class _Stem:
    """Takes uint8 pixels. Three channels are too few for a product. With the kernel's rows laid
    side by side for each row of outputs, every patch is one run of memory: a single tap."""

    def __init__(self, unit: ConvNorm, batch: int, side: int) -> None:
        self._unit, out_side = unit, unit.output_side(side)
        self._depth, column = unit.kernel**2 * unit.inputs, unit.kernel * unit.inputs
        # Products read past a patch's end, into the next or into these spare columns.
        self._strips = (batch, out_side, side + 2 * unit.padding + 4 - side % 2, column)
        y, x = np.divmod(np.arange(out_side**2)[:, None], out_side)
        sources = (y * self._strips[2] + x * unit.stride) * column
        strides = (out_side * self._strips[2] * column, len(y) * unit.outputs)
        self._forward = Product(sources, batch, strides[0], unit.outputs)
        self._correlate = Correlation(sources, (y * out_side + x) * unit.outputs, batch, strides)

    def forward(self, x: np.ndarray, weight: np.ndarray, out: np.ndarray) -> None:
        rows = weight.swapaxes(1, 2).reshape(len(weight), -1)
        weights = np.pad(rows, ((0, 0), (0, -self._depth % (2 * SQUARE))))
        self._forward(self._laid_out(x, weight.dtype), weights.T[None], out, False)

    def backward(
        self,
        x: np.ndarray,
        weight: np.ndarray,
        gradient: np.ndarray,
        sums: np.ndarray,
        out: np.ndarray,
        add_to_sums: bool,
        add_to_out: bool,
    ) -> None:
        """Pixels get no gradient."""
        rows = empty(len(weight), self._depth + -self._depth % LANES)
        self._correlate(self._laid_out(x, weight.dtype), gradient, _by_tap(rows), False)
        found = rows[:, : self._depth].reshape(weight.shape).swapaxes(1, 2)
        sums[:] = found + sums if add_to_sums else found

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
    side, rows = pixels.shape[1], column // 3
    for task in prange(batch * strip_count):
        image, strip = signed(task) // strip_count, signed(task) % strip_count
        strips[image, strip] = 0
        top = strip * stride - rows // 2
        for y in range(max(top, 0), min(top + rows, side)):
            for x in range(side):
                for channel in range(3):
                    level = levels[pixels[image, y, x, channel], channel]
                    strips[image, strip, x + rows // 2, (y - top) * 3 + channel] = level
