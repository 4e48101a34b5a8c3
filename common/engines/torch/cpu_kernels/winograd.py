"""Winograd's F(4x4, 3x3): 36 multiplications for each 4x4 tile of outputs, in place of 144.

For one pair of channels (Lavin and Gray, 2016, arXiv 1509.09308), with * elementwise:

    tile = A' [(G kernel G') * (B' patch B)] A

    patch 6x6    B' 6x6        kernel 3x3    G 6x3        tile 4x4    A' 4x6

Summed over the input channels, each of the 36 elements is a GEMM of its own, in its own plane:

    products[e] = patches[e] kernels[e]        tiles x channels, times channels x channels

The backward pass goes through the same three maps, transposed.
"""

import functools
import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numba import prange

from . import simd
from .gemm import Gemm
from .simd import FLOATS, LANES, at, empty, kernel, signed, threads
from .tiles import split_range
from .wgrad import Wgrad

TILE = 4
PATCH = 6
_POINTS = (0, 1, -1, 2, -2)  # and infinity
_CHUNK_FLOATS = 1 << 19  # for each thread, so that transformed tiles stay in the last-level cache


def _evaluation(terms: int) -> np.ndarray:
    return np.vstack([np.vander(_POINTS, terms, increasing=True), np.eye(terms)[-1]])


# Multiplying polynomials by evaluation and interpolation, with the fractions moved into G.
_SCALES = np.array([[4], [-6], [-6], [24], [24], [1]])
_PATCH_MAP = (np.linalg.inv(_evaluation(PATCH)).T * _SCALES).round()  # B'
_KERNEL_MAP = _evaluation(3) / _SCALES  # G
_TILE_MAP = _evaluation(TILE).T  # A'
_FROM_PATCH, _FROM_KERNEL, _TO_TILE, _TO_PATCH, _TO_KERNEL, _FROM_TILE = range(6)


@dataclass(frozen=True)
class _Grid:
    """Where the elements of each square of one item lie. -1 is outside the image."""

    places: np.ndarray  # squares x elements
    stride: int  # between items

    @classmethod
    def of_image(cls, size: int, channels: int, square: int) -> "_Grid":
        lines = np.add.outer(np.arange(0, size, TILE), np.arange(square) - (square - TILE) // 2)
        y, x = lines[:, None, :, None], lines[None, :, None, :]
        inside = (y >= 0) & (y < size) & (x >= 0) & (x < size)
        places = np.where(inside, (y * size + x) * channels, -1)
        return cls(places.reshape(-1, square * square), size * size * channels)

    @classmethod
    def in_planes(cls, items: int, squares: int, channels: int) -> "_Grid":
        """Each element of a patch has a plane, which is one operand of a product."""
        planes = np.arange(PATCH * PATCH) * _plane(items * squares, channels)
        return cls(np.add.outer(np.arange(squares) * channels, planes), squares * channels)


def _plane(rows: int, channels: int) -> int:
    """Padded, or all planes would compete for the same few lines of the cache."""
    return rows * channels + 5 * LANES


class Winograd:
    """A 3x3 convolution of stride 1 that keeps its number of channels."""

    def __init__(self, batch: int, size: int, channels: int) -> None:
        self._channels = channels
        self._tiles = math.ceil(size / TILE) ** 2
        self._patches = _Grid.of_image(size, channels, PATCH)
        self._outputs = _Grid.of_image(size, channels, TILE)
        self._kernels = _Grid(np.arange(9)[None] * channels, 9 * channels)
        self._kernel_spectra = _Grid.in_planes(channels, 1, channels)

        # Each chunk reads all the weights, so it must not be much smaller than they are.
        parts = threads()
        tiles = max(_CHUNK_FLOATS * parts // (PATCH * PATCH * channels), 2 * channels)
        self._chunk = min(batch, parts * math.ceil(tiles / (self._tiles * parts)))
        self._spectra = _Grid.in_planes(self._chunk, self._tiles, channels)
        self._plane = _plane(self._chunk * self._tiles, channels)

    @staticmethod
    def pays(batch: int, size: int) -> bool:
        """Counted in multiplications for each pair of channels. The constants are measured."""
        direct = (3 * size - 2) ** 2
        transformed = 1.2 * (PATCH * math.ceil(size / TILE)) ** 2
        return batch * (direct - transformed) > 800

    def forward(self, x: np.ndarray, weight: np.ndarray, out: np.ndarray) -> None:
        weights = self._transformed(weight)
        patches, products = _planes(self._plane, 2)
        for source, target in self._chunks(x, out):
            self._map(_FROM_PATCH, len(source), source, self._patches, patches, self._spectra)
            gemm, _ = self._products(len(source))
            gemm(patches, weights.transpose(1, 2, 0), products, add=False, plane_stride=self._plane)
            self._map(_TO_TILE, len(source), products, self._spectra, target, self._outputs)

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
        weights = self._transformed(weight)
        patches, products = _planes(self._plane, 2)
        channels = self._channels
        (spectra,) = _planes(_plane(channels, channels), 1)

        for index, (inputs, outputs, target) in enumerate(self._chunks(x, gradient, out)):
            count = len(inputs)
            gemm, wgrad = self._products(count)
            self._map(_FROM_PATCH, count, inputs, self._patches, patches, self._spectra)
            self._map(_FROM_TILE, count, outputs, self._outputs, products, self._spectra)
            wgrad(patches, products, self._as_weights(spectra), add=index > 0, planes=PATCH * PATCH)
            gemm(products, weights.transpose(1, 0, 2), patches, add=False, plane_stride=self._plane)
            if not add_to_out:
                _clear(target.ravel())
            self._map(_TO_PATCH, count, patches, self._spectra, target, self._patches)
        self._map(
            _TO_KERNEL,
            channels,
            spectra,
            self._kernel_spectra,
            weight_grad,
            self._kernels,
            add_to_grad,
        )

    def _chunks(self, *arrays: np.ndarray) -> Iterator[list[np.ndarray]]:
        for first in range(0, len(arrays[0]), self._chunk):
            yield [array[first : first + self._chunk] for array in arrays]

    def _transformed(self, weight: np.ndarray) -> np.ndarray:
        channels = self._channels
        (spectra,) = _planes(_plane(channels, channels), 1)
        self._map(_FROM_KERNEL, channels, weight, self._kernels, spectra, self._kernel_spectra)
        return self._as_weights(spectra)

    def _as_weights(self, spectra: np.ndarray) -> np.ndarray:
        planes = spectra.reshape(PATCH * PATCH, -1)[:, : self._channels**2]
        return planes.reshape(len(planes), self._channels, -1).transpose(1, 0, 2)

    def _products(self, images: int) -> tuple[Gemm, Wgrad]:
        return _products(images * self._tiles, self._channels, self._plane)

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
        _transform(
            which,
            items,
            source.ravel(),
            here.places,
            here.stride,
            target.ravel(),
            there.places,
            there.stride,
            self._channels,
            add,
            threads(),
        )


def _planes(size: int, count: int) -> np.ndarray:
    return empty(count, PATCH * PATCH * size)


@functools.cache
def _products(tiles: int, channels: int, plane: int) -> tuple[Gemm, Wgrad]:
    places = np.arange(PATCH * PATCH)[None] * plane
    gemm = Gemm(places[:, :1], tiles, channels, channels)
    return gemm, Wgrad(places, places, tiles, (channels, channels))


@kernel
def _clear(values: np.ndarray) -> None:
    for i in prange(len(values)):
        values[i] = 0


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

        outputs, inputs = matrix.shape
        halves = []  # square @ matrix.T
        for y in range(inputs):
            row = [read(y * inputs + x) for x in range(inputs)]
            halves.append([combine(builder, factors, row) for factors in matrix])

        for x, y in itertools.product(range(outputs), repeat=2):
            value = combine(builder, matrix[y], [half[x] for half in halves])
            offset, inside = place(there, y * outputs + x)
            with builder.if_then(inside), builder.if_else(add) as (adding, replacing):
                with adding:
                    total = builder.fadd(value, simd.emit_load(builder, target, offset))
                    simd.emit_store(builder, target, offset, total)
                with replacing:
                    simd.emit_store(builder, target, offset, value)

    return simd.operation(gives_vector=False)(emit)


_from_patch = _sandwich(_PATCH_MAP)
_from_kernel = _sandwich(_KERNEL_MAP)
_to_tile = _sandwich(_TILE_MAP)
_to_patch = _sandwich(_PATCH_MAP.T)
_to_kernel = _sandwich(_KERNEL_MAP.T)
_from_tile = _sandwich(_TILE_MAP.T)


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
        first, end = split_range(items, signed(part), parts)
        for item in range(first, end):
            a = at(source, item * source_stride)
            b = at(target, item * target_stride)
            for square in range(len(here)):
                a_places = at(here, square * here.shape[1])
                b_places = at(there, square * there.shape[1])
                _transform_square(which, a, a_places, b, b_places, channels, add)
