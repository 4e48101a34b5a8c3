"""A convolution's fprop or dgrad as an indirect GEMM (Dukhan, 2019, arXiv 1907.02129).

In NHWC an activation is a matrix with a row for each pixel. With a tap for each of the kernel's
positions, and weights of taps x depth x columns:

    c[row] = sum over taps of a[source(row, tap)] weights[tap]

A table gives each source's offset, so nothing is unfolded as im2col would. Output rows are grouped
by which of their taps fall inside the image, so no padding is multiplied. dgrad is the same sum
with the table inverted and the weights transposed. Each output is written once.
"""

import math
from typing import NamedTuple

import numpy as np
from numba import prange

from .simd import (
    LANES,
    SQUARE,
    Pointer,
    at,
    empty,
    helper,
    kernel,
    load_words,
    signed,
    store,
    transpose,
    words,
)
from .tiles import ROWS, Split, locate_part, split_range, split_work, start_of, strides_of, tile

_BLOCK_WORDS = 1 << 16  # a block of weights stays in the second-level cache


class _Shape(NamedTuple):
    """Strides count elements. The last three are those of the weights."""

    planes: int
    plane_stride: int
    depth: int
    columns: int
    tap_stride: int
    depth_stride: int
    column_stride: int


class Gemm:
    def __init__(self, sources: np.ndarray, images: int, stride: int, columns: int) -> None:
        """`sources` is one image's output rows x taps: the element at which each input row starts,
        or -1 for none. The input's images lie `stride` elements apart."""
        self._taps = np.flatnonzero((sources >= 0).any(axis=0))
        sources = sources[:, self._taps]
        bases = np.where(sources >= 0, sources, sources.max()).min(axis=1)
        offsets = np.where(sources >= 0, sources - bases[:, None], -1)

        # The rows of a group, such as one edge of the image, have the same taps.
        self._offsets, group_of = np.unique(offsets, axis=0, return_inverse=True)
        groups = [np.flatnonzero(group_of == group) for group in range(len(self._offsets))]
        image = np.arange(images)[:, None]
        self._starts = np.cumsum([0, *(len(rows) * images for rows in groups)])
        self._a_rows = np.concatenate([(image * stride + bases[rows]).ravel() for rows in groups])
        self._c_rows = np.concatenate([(image * len(bases) + rows).ravel() for rows in groups])
        self._c_rows *= columns

    def __call__(
        self, a: np.ndarray, weights: np.ndarray, c: np.ndarray, add: bool, plane_stride: int = 0
    ) -> None:
        """`weights` is taps x depth x columns.

        With a `plane_stride`, its first axis instead counts independent products of one tap, whose
        rows lie that far apart.
        """
        taps, depth, columns = weights.shape
        tap_stride, depth_stride, column_stride = strides_of(weights)
        planes = taps if plane_stride else 1
        shape = _Shape(
            planes, plane_stride, depth, columns, tap_stride, depth_stride, column_stride
        )

        rows = len(self._c_rows)
        split = split_work(planes, rows, columns, most_row_parts=rows)
        per_word = 4 // a.itemsize
        block_words = max(_BLOCK_WORDS, len(self._taps) * depth // per_word * LANES)
        _multiply(
            (start_of(a), start_of(weights), start_of(c)),
            (self._taps, self._starts, self._a_rows, self._c_rows),
            self._offsets // per_word,
            shape,
            add,
            split,
            empty(math.prod(split), block_words).view(a.dtype),
        )


@helper
def _six(table: np.ndarray, first: int, end: int, per_word: int) -> tuple[int, ...]:
    """Past the end, the last entry repeats."""
    t = at(table, first)
    last = end - 1 - first
    shift = per_word - 1  # from elements to words
    return (
        t[0] >> shift,
        t[min(1, last)] >> shift,
        t[min(2, last)] >> shift,
        t[min(3, last)] >> shift,
        t[min(4, last)] >> shift,
        t[min(5, last)] >> shift,
    )


@helper
def _pack(
    weights: Pointer,
    shape: _Shape,
    per_word: int,
    depth: int,
    width: int,
    panels: Pointer,
    panel_depth: int,
) -> None:
    """Into panels that are LANES wide."""
    if shape.column_stride == 1:
        for k in range(depth):
            for n in range(0, width, LANES):
                i = k * per_word * shape.depth_stride + n
                values = load_words(at(weights, i), at(weights, i + shape.depth_stride))
                store(panels, n * panel_depth + k * LANES, values)
    else:
        line = shape.column_stride // per_word
        for n in range(0, width, SQUARE):
            panel = at(panels, n // LANES * LANES * panel_depth + n % LANES)
            for k in range(0, depth, SQUARE):
                transpose(at(words(weights), n * line + k), line, at(panel, k * LANES))


@helper
def _multiply_part(
    arrays: tuple[np.ndarray, ...],
    tables: tuple[np.ndarray, ...],
    offsets: np.ndarray,
    shape: _Shape,
    add: bool,
    part: int,
    split: Split,
    scratch: np.ndarray,
) -> None:
    a, weights, c = arrays
    taps, starts, a_rows, c_rows = tables
    plane_part, row_part, column_part = locate_part(part, split)
    left, right = split_range(shape.columns // LANES, column_part, split.columns)

    per_word = 4 // a.itemsize
    depth = shape.depth // per_word
    panels = words(at(scratch, part * scratch.shape[1]))
    panel_depth = len(taps) * depth
    block_width = scratch.shape[1] // per_word // panel_depth // LANES * LANES

    for plane in range(plane_part, shape.planes, split.planes):
        x = words(at(a, plane * shape.plane_stride))
        for column in range(left * LANES, right * LANES, block_width):
            # Pack a block of the weights, for every tap.
            width = min(block_width, right * LANES - column)
            for slot in range(len(taps)):
                corner = (plane + taps[slot]) * shape.tap_stride + column * shape.column_stride
                target = at(panels, slot * depth * LANES)
                _pack(at(weights, corner), shape, per_word, depth, width, target, panel_depth)

            # Multiply this thread's rows of each group by it.
            for group in range(len(offsets)):
                tap_offsets = at(offsets, group * len(taps))
                start = starts[group]
                first, end = split_range(starts[group + 1] - start, row_part, split.rows)
                for row in range(start + first, start + end, ROWS):
                    rows = _six(a_rows, row, start + end, per_word)
                    places = _six(c_rows, row, start + end, 1)
                    for n in range(0, width, LANES):
                        panel = at(panels, n * panel_depth)
                        out = at(c, plane * shape.plane_stride + column + n)
                        tile(x, rows, 1, tap_offsets, len(taps), panel, depth, out, places, add)


@kernel
def _multiply(
    arrays: tuple[np.ndarray, ...],
    tables: tuple[np.ndarray, ...],
    offsets: np.ndarray,
    shape: _Shape,
    add: bool,
    split: Split,
    scratch: np.ndarray,
) -> None:
    # The body of a prange cannot be handed a tuple of arrays, so it packs them again.
    a, weights, c = arrays
    taps, starts, a_rows, c_rows = tables
    for part in prange(len(scratch)):
        operands = (a, weights, c)
        rows = (taps, starts, a_rows, c_rows)
        _multiply_part(operands, rows, offsets, shape, add, signed(part), split, scratch)
