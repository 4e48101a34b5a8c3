"""Winograd's F(4x4, 3x3): 36 multiplications for each 4x4 tile of outputs, in place of 144.

    tile = A' [(G kernel G') * (B' patch B)] A

The backward pass goes through the same three maps, transposed.
"""

import functools
import itertools
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numba import prange
from torch import Tensor

from . import simd
from .products import Taps, share
from .simd import FLOATS, LANES, at, flat, kernel

TILE, PATCH = 4, 6
_POINTS = (0, 1, -1, 2, -2)  # and infinity
_CHUNK_FLOATS = 1 << 19  # for each thread, so that transformed tiles stay in the last-level cache


def _evaluation(terms: int) -> np.ndarray:
    return np.vstack([np.vander(_POINTS, terms, increasing=True), np.eye(terms)[-1]])


# Multiplying polynomials by evaluation and interpolation, with the fractions moved into G.
_SCALES = np.array([[4], [-6], [-6], [24], [24], [1]])
_PATCH_MAP = (np.linalg.inv(_evaluation(PATCH)).T * _SCALES).round()
_KERNEL_MAP, _TILE_MAP = _evaluation(3) / _SCALES, _evaluation(TILE).T
_FROM_PATCH, _FROM_KERNEL, _TO_TILE, _TO_PATCH, _TO_KERNEL, _FROM_TILE = range(6)


@dataclass(frozen=True)
class _Grid:
    """Where the elements of each square of one item lie. -1 is outside the image."""

    places: np.ndarray  # squares x elements
    stride: int  # between items

    @classmethod
    def of_image(cls, side: int, channels: int, square: int) -> "_Grid":
        lines = np.add.outer(np.arange(0, side, TILE), np.arange(square) - (square - TILE) // 2)
        y, x = lines[:, None, :, None], lines[None, :, None, :]
        inside = (y >= 0) & (y < side) & (x >= 0) & (x < side)
        places = np.where(inside, (y * side + x) * channels, -1)
        return cls(places.reshape(-1, square * square), side * side * channels)

    @classmethod
    def packed(cls, squares: int, channels: int, square: int) -> "_Grid":
        places = np.arange(squares * square * square).reshape(squares, -1) * channels
        return cls(places, places.size * channels)


class Winograd:
    """A 3x3 convolution of stride 1 that keeps its number of channels."""

    def __init__(self, batch: int, side: int, channels: int) -> None:
        self._channels, self._tiles = channels, (-(-side // TILE)) ** 2
        self._patches, self._outputs = (_Grid.of_image(side, channels, n) for n in (PATCH, TILE))
        self._spectra = _Grid.packed(self._tiles, channels, PATCH)
        self._kernels, self._kernel_spectra = (_Grid.packed(1, channels, n) for n in (3, PATCH))
        # Each chunk reads all the weights, so it must not be much smaller than they are.
        threads = torch.get_num_threads()
        floats = max(_CHUNK_FLOATS * threads, 2 * channels * self._kernel_spectra.stride)
        self._chunk = min(batch, threads * -(-floats // (self._spectra.stride * threads)))

    @staticmethod
    def pays(batch: int, side: int) -> bool:
        """Counted in multiplications for each pair of channels. The constants are measured."""
        direct, transformed = (3 * side - 2) ** 2, 1.2 * (PATCH * -(-side // TILE)) ** 2
        return batch * (direct - transformed) > 800

    def forward(self, x: Tensor, weight: Tensor) -> Tensor:
        weights, out = self._transformed(weight), torch.empty_like(x)
        patches, products = self._buffers(2)
        for source, target in zip(x.split(self._chunk), out.split(self._chunk), strict=True):
            count = len(source)
            self._map(_FROM_PATCH, count, flat(source), self._patches, patches, self._spectra)
            _taps(count * self._tiles, self._channels).forward(patches, weights, products, False)
            self._map(_TO_TILE, count, products, self._spectra, flat(target), self._outputs)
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
        """The input's gradient replaces `x`, a chunk at a time, while that is in the cache."""
        assert into is None
        weights = self._transformed(weight)
        spectrum_sums = torch.empty(weights.shape).numpy()
        patches, products = self._buffers(2)
        chunks = zip(x.split(self._chunk), gradient.split(self._chunk), strict=True)
        for index, (inputs, outputs) in enumerate(chunks):
            count, taps = len(inputs), _taps(len(inputs) * self._tiles, self._channels)
            self._map(_FROM_PATCH, count, flat(inputs), self._patches, patches, self._spectra)
            self._map(_FROM_TILE, count, flat(outputs), self._outputs, products, self._spectra)
            taps.weight_gradient(patches, products, spectrum_sums, index > 0)
            taps.backward(products, weights, patches, False)
            self._map(_TO_PATCH, count, patches, self._spectra, flat(inputs.zero_()), self._patches)
        spectra = spectrum_sums.ravel(), self._kernel_spectra
        self._map(_TO_KERNEL, self._channels, *spectra, flat(sums), self._kernels, add)
        return x

    def _transformed(self, weight: Tensor) -> np.ndarray:
        spectra = torch.empty(self._channels, PATCH * PATCH, self._channels)
        self._map(
            _FROM_KERNEL,
            self._channels,
            flat(weight),
            self._kernels,
            flat(spectra),
            self._kernel_spectra,
        )
        return spectra.numpy()

    def _buffers(self, count: int) -> list[np.ndarray]:
        return [flat(torch.empty(self._chunk * self._spectra.stride)) for _ in range(count)]

    def _map(
        self,
        which: int,
        items: int,
        source: np.ndarray,
        here: _Grid,
        target: np.ndarray,
        there: _Grid,
        add: bool = False,
    ) -> None:
        sides = (source, here.places, here.stride, target, there.places, there.stride)
        _transform(which, items, *sides, self._channels, add, torch.get_num_threads())


@functools.cache
def _taps(tiles: int, channels: int) -> Taps:
    places = np.arange(PATCH * PATCH)[:, None] * channels
    return Taps.repeated(
        [(p, p) for p in places], tiles, (places.size * channels,) * 2, disjoint=True
    )


def _sandwich(matrix: np.ndarray) -> Any:
    """An operation that stores `matrix @ square @ matrix.T`, unrolled, with its zeros left out."""

    def combine(builder: Any, factors: np.ndarray, vectors: Any) -> Any:
        terms = sorted(
            ((f, v) for f, v in zip(factors, vectors, strict=True) if f), key=lambda t: t[0] != 1
        )
        total = builder.fmul(FLOATS(float(terms[0][0])), terms[0][1])
        for factor, vector in terms[1:]:
            total = simd.emit_fma(builder, FLOATS(float(factor)), vector, total)
        return total

    def emit(builder: Any, source: Any, here: Any, target: Any, there: Any, add: Any) -> None:
        def place(table: Any, index: int) -> tuple[Any, Any]:
            offset = builder.load(builder.gep(table, [table.type.pointee(index)]))
            return offset, builder.icmp_signed(">=", offset, offset.type(0))

        def read(index: int) -> Any:
            offset, inside = place(here, index)
            value = simd.emit_load(builder, source, builder.select(inside, offset, offset.type(0)))
            return builder.select(inside, value, FLOATS(None))

        size, side = matrix.shape
        halves = []
        for y in range(side):
            row = [read(y * side + x) for x in range(side)]
            halves.append([combine(builder, factors, row) for factors in matrix])
        for x, y in itertools.product(range(size), repeat=2):
            value = combine(builder, matrix[y], [half[x] for half in halves])
            offset, inside = place(there, y * size + x)
            with builder.if_then(inside), builder.if_else(add) as (adding, replacing):
                with adding:
                    total = builder.fadd(value, simd.emit_load(builder, target, offset))
                    simd.emit_store(builder, target, offset, total)
                with replacing:
                    simd.emit_store(builder, target, offset, value)

    return simd.operation(False)(emit)


_from_patch, _from_kernel, _to_tile, _to_patch, _to_kernel, _from_tile = map(
    _sandwich, (_PATCH_MAP, _KERNEL_MAP, _TILE_MAP, _PATCH_MAP.T, _KERNEL_MAP.T, _TILE_MAP.T)
)


@simd.helper
def _transform_square(
    which: int, a: Any, here: Any, b: Any, there: Any, channels: int, add: bool
) -> None:
    for channel in range(0, channels, LANES):
        source, target = at(a, channel), at(b, channel)
        if which == _FROM_PATCH:
            _from_patch(source, here, target, there, False)
        elif which == _FROM_KERNEL:
            _from_kernel(source, here, target, there, False)
        elif which == _TO_TILE:
            _to_tile(source, here, target, there, False)
        elif which == _TO_PATCH:
            _to_patch(source, here, target, there, True)  # patches overlap
        elif which == _TO_KERNEL:
            _to_kernel(source, here, target, there, add)
        else:
            _from_tile(source, here, target, there, False)


@kernel
def _transform(
    which: int,
    items: int,
    source: np.ndarray,
    here: np.ndarray,
    source_stride: int,
    target: np.ndarray,
    there: np.ndarray,
    target_stride: int,
    channels: int,
    add: bool,
    parts: int,
) -> None:
    for part in prange(parts):
        first, end = share(items, np.int64(part), parts)
        for item in range(first, end):
            a, b = at(source, item * source_stride), at(target, item * target_stride)
            for square in range(len(here)):
                places = at(here, square * here.shape[1]), at(there, square * there.shape[1])
                _transform_square(which, a, places[0], b, places[1], channels, add)
