"""Picks how each convolution runs. Activations are NHWC, and weights outputs x H x W x inputs."""

import functools
import itertools
from typing import Protocol

import numpy as np
import torch
from numba import prange
from torch import Tensor
from torch.nn import functional

from ....resnet import PIXEL_MEAN, PIXEL_STD, ConvNorm
from .products import Taps
from .simd import LANES, SQUARE, flat, kernel
from .winograd import Winograd


class Convolution(Protocol):
    def forward(self, x: Tensor, weight: Tensor) -> Tensor: ...

    def backward(
        self,
        x: Tensor,
        weight: Tensor,
        gradient: Tensor,
        sums: Tensor,
        add: bool,
        into: Tensor | None,
    ) -> Tensor:
        """Writes or adds the weights' gradient to `sums`, and returns the input's. That is added
        to `into`, or without one may take the memory of `x`. Pixels get no gradient."""


def choose(unit: ConvNorm, x: Tensor, dtype: torch.dtype) -> Convolution:
    # Blocks of one stage share their tables.
    shape = ConvNorm("", "", unit.inputs, unit.outputs, unit.kernel, unit.stride)
    return _choose(shape, len(x), x.shape[1], dtype)


@functools.cache
def _choose(unit: ConvNorm, batch: int, side: int, dtype: torch.dtype) -> Convolution:
    if dtype != torch.float32:  # oneDNN has the instructions for bf16
        return _OneDnn(unit)
    if unit.inputs == len(PIXEL_MEAN):
        return _Stem(unit, batch, side)
    if (unit.kernel, unit.stride) == (3, 1) and Winograd.pays(batch, side):
        return Winograd(batch, side, unit.inputs)
    return _Direct(unit, batch, side)


class _Direct:
    def __init__(self, unit: ConvNorm, batch: int, side: int) -> None:
        self._unit, out_side = unit, unit.output_side(side)
        self._shape = (batch, out_side, out_side, unit.outputs)
        y, x = np.divmod(np.arange(out_side**2), out_side)
        pairs = []
        for down, across in itertools.product(np.arange(unit.kernel) - unit.padding, repeat=2):
            row, column = y * unit.stride + down, x * unit.stride + across
            inside = (row >= 0) & (row < side) & (column >= 0) & (column < side)
            sources = (row * side + column)[inside] * unit.inputs
            pairs.append((sources, np.flatnonzero(inside) * unit.outputs))
        strides = (side**2 * unit.inputs, out_side**2 * unit.outputs)
        self._taps = Taps.repeated(pairs, batch, strides, disjoint=False)

    def forward(self, x: Tensor, weight: Tensor) -> Tensor:
        several_taps = self._unit.kernel > 1
        out = (torch.zeros if several_taps else torch.empty)(self._shape)
        self._taps.forward(flat(x), _by_tap(weight), flat(out), several_taps)
        return out

    def backward(
        self,
        x: Tensor,
        weight: Tensor,
        gradient: Tensor,
        sums: Tensor,
        add: bool,
        into: Tensor | None,
    ) -> Tensor:
        self._taps.weight_gradient(flat(x), flat(gradient), _by_tap(sums), add)
        each_row_once = self._unit.kernel == self._unit.stride == 1
        out = into if into is not None else x if each_row_once else x.zero_()
        self._taps.backward(
            flat(gradient), _by_tap(weight), flat(out), into is not None or not each_row_once
        )
        return out


class _Stem:
    """Three channels are too few for a product. With the kernel's rows laid side by side for each
    row of outputs, every patch is one run of memory, and the stem is a single tap."""

    def __init__(self, unit: ConvNorm, batch: int, side: int) -> None:
        self._unit, out_side = unit, unit.output_side(side)
        self._shape = (batch, out_side, out_side, unit.outputs)
        self._depth, column = unit.kernel**2 * unit.inputs, unit.kernel * unit.inputs
        # Products read past a patch's end, into the next or into these spare columns.
        self._strips = (batch, out_side, side + 2 * unit.padding + 2, unit.kernel, unit.inputs)
        y, x = np.divmod(np.arange(out_side**2), out_side)
        pair = ((y * self._strips[2] + x * unit.stride) * column, np.arange(len(y)) * unit.outputs)
        strides = (out_side * self._strips[2] * column, len(y) * unit.outputs)
        self._taps = Taps.repeated([pair], batch, strides, disjoint=False)

    def forward(self, x: Tensor, weight: Tensor) -> Tensor:
        out, rows = torch.empty(self._shape), weight.transpose(1, 2).flatten(1)
        weights = functional.pad(rows, (0, -self._depth % SQUARE))
        self._taps.forward(self._laid_out(x), _by_tap(weights), flat(out), False)
        return out

    def backward(
        self,
        x: Tensor,
        weight: Tensor,
        gradient: Tensor,
        sums: Tensor,
        add: bool,
        into: Tensor | None,
    ) -> Tensor:
        rows = torch.empty(len(weight), self._depth + -self._depth % LANES)
        self._taps.weight_gradient(self._laid_out(x), flat(gradient), _by_tap(rows), False)
        _deposit(rows[:, : self._depth].reshape(weight.shape).transpose(1, 2), sums, add)
        return x

    def _laid_out(self, pixels: Tensor) -> np.ndarray:
        strips = torch.empty(self._strips)
        levels = ((np.arange(256)[:, None] - PIXEL_MEAN) / PIXEL_STD).astype(np.float32)
        _lay_out(pixels.numpy(), levels, self._unit.stride, strips.numpy())
        return flat(strips)


class _OneDnn:
    def __init__(self, unit: ConvNorm) -> None:
        self._geometry = ([unit.stride] * 2, [unit.padding] * 2, [1, 1], False, [0, 0], 1)

    def forward(self, x: Tensor, weight: Tensor) -> Tensor:
        return _nhwc(torch.convolution(*self._operands(x, weight), None, *self._geometry))

    def backward(
        self,
        x: Tensor,
        weight: Tensor,
        gradient: Tensor,
        sums: Tensor,
        add: bool,
        into: Tensor | None,
    ) -> Tensor:
        wanted = [x.dtype != torch.uint8, True, False]
        inputs, weights, _ = torch.ops.aten.convolution_backward(
            gradient.permute(0, 3, 1, 2), *self._operands(x, weight), None, *self._geometry, wanted
        )
        _deposit(weights.permute(0, 2, 3, 1), sums, add)
        if not wanted[0]:
            return x
        return _nhwc(inputs) if into is None else into.add_(_nhwc(inputs))

    def _operands(self, x: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
        if x.dtype == torch.uint8:
            x = (x - torch.tensor(PIXEL_MEAN)).div_(torch.tensor(PIXEL_STD)).to(weight.dtype)
        return x.permute(0, 3, 1, 2), weight.permute(0, 3, 1, 2)


def _nhwc(x: Tensor) -> Tensor:
    return x.permute(0, 2, 3, 1).contiguous()


def _by_tap(weight: Tensor) -> np.ndarray:
    return flat(weight).reshape(len(weight), -1, weight.shape[-1])


def _deposit(gradient: Tensor, sums: Tensor, add: bool) -> None:
    (sums.add_ if add else sums.copy_)(gradient)


@kernel
def _lay_out(pixels: np.ndarray, levels: np.ndarray, stride: int, strips: np.ndarray) -> None:
    """Normalises through a table of each channel's 256 levels, and pads with zeros."""
    batch, strip_count, width, rows, _ = strips.shape
    side, padding = pixels.shape[1], rows // 2
    for task in prange(batch * strip_count):
        image, strip = task // strip_count, task % strip_count
        for row in range(rows):
            y = np.int64(strip) * stride + row - padding
            for column in range(width):
                x = column - padding
                inside = 0 <= y < side and 0 <= x < side
                for channel in range(3):
                    level = (
                        levels[pixels[image, y, x, channel], channel] if inside else np.float32(0)
                    )
                    strips[image, strip, column, row, channel] = level
