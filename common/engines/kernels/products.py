"""A convolution's outputs, or its inputs' gradient, taken straight from the activations' rows.

Each output row is a sum over the kernel's taps: an input row times that tap's slice of the weights.
Nothing is unfolded, no padding is multiplied, and each output is written once.
"""

import math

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
from .tiles import ROWS, share, split_work, start_of, strides_of, tile

_BLOCK_WORDS = 1 << 16  # a block of weights stays in the second-level cache


class Product:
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
        self, a: np.ndarray, weights: np.ndarray, c: np.ndarray, add: bool, plane: int = 0
    ) -> None:
        """`weights` is taps x depth x columns. With a `plane`, its first axis counts independent
        products of one tap, whose rows lie that far apart."""
        count, depth, columns = weights.shape
        planes, rows = count if plane else 1, len(self._c_rows)
        parts = split_work(planes, rows, columns, most_row_parts=rows)
        block = max(_BLOCK_WORDS, len(self._taps) * depth * a.itemsize // 4 * LANES)
        _multiply(
            (start_of(a), start_of(weights), start_of(c)),
            (self._taps, self._starts, self._a_rows, self._c_rows),
            self._offsets // (4 // a.itemsize),
            (planes, plane, depth, columns, *strides_of(weights)),
            add,
            parts,
            empty(math.prod(parts), block).view(a.dtype),
        )


@helper
def _six(table: np.ndarray, first: int, end: int, per_word: int) -> tuple[int, ...]:
    """Past the end, the last entry repeats."""
    t, last, shift = at(table, first), end - 1 - first, per_word - 1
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
    strides: tuple[int, int],
    per_word: int,
    depth: int,
    width: int,
    panels: Pointer,
    panel_depth: int,
) -> None:
    """Into panels that are LANES wide."""
    depth_stride, column_stride = strides
    if column_stride == 1:
        for k in range(depth):
            for n in range(0, width, LANES):
                i = k * per_word * depth_stride + n
                values = load_words(at(weights, i), at(weights, i + depth_stride))
                store(panels, n * panel_depth + k * LANES, values)
    else:
        line = column_stride // per_word
        for n in range(0, width, SQUARE):
            panel = at(panels, n // LANES * LANES * panel_depth + n % LANES)
            for k in range(0, depth, SQUARE):
                transpose(at(words(weights), n * line + k), line, at(panel, k * LANES))


@helper
def _multiply_part(
    arrays: tuple[np.ndarray, ...],
    tables: tuple[np.ndarray, ...],
    offsets: np.ndarray,
    shape: tuple[int, ...],
    add: bool,
    part: int,
    parts: tuple[int, int, int],
    scratch: np.ndarray,
) -> None:
    (a, weights, c), (taps, starts, a_rows, c_rows) = arrays, tables
    planes, plane_stride, elements, columns, tap_stride = shape[:5]
    plane_parts, row_parts, column_parts = parts
    per_word, panels = 4 // a.itemsize, words(at(scratch, part * scratch.shape[1]))
    depth = elements // per_word
    panel_depth = len(taps) * depth
    block_width = scratch.shape[1] // per_word // panel_depth // LANES * LANES
    left, right = share(columns // LANES, part % column_parts, column_parts)
    for plane in range(part // (row_parts * column_parts), planes, plane_parts):
        x = words(at(a, plane * plane_stride))
        for column in range(left * LANES, right * LANES, block_width):
            width = min(block_width, right * LANES - column)
            for slot in range(len(taps)):
                block = at(weights, (plane + taps[slot]) * tap_stride + column * shape[6])
                target = at(panels, slot * depth * LANES)
                _pack(block, shape[5:], per_word, depth, width, target, panel_depth)
            for group in range(len(offsets)):
                count, shifts = starts[group + 1] - starts[group], at(offsets, group * len(taps))
                first, end = share(count, part // column_parts % row_parts, row_parts)
                first, end = starts[group] + first, starts[group] + end
                for row in range(first, end, ROWS):
                    rows, places = _six(a_rows, row, end, per_word), _six(c_rows, row, end, 1)
                    for n in range(0, width, LANES):
                        panel = at(panels, n * panel_depth)
                        out = at(c, plane * plane_stride + column + n)
                        tile(x, rows, 1, shifts, len(taps), panel, depth, out, places, add)


@kernel
def _multiply(
    arrays: tuple[np.ndarray, ...],
    tables: tuple[np.ndarray, ...],
    offsets: np.ndarray,
    shape: tuple[int, ...],
    add: bool,
    parts: tuple[int, int, int],
    scratch: np.ndarray,
) -> None:
    (a, weights, c), (taps, starts, a_rows, c_rows) = arrays, tables
    for part in prange(len(scratch)):  # its body cannot be handed a tuple of arrays
        operands, rows = (a, weights, c), (taps, starts, a_rows, c_rows)
        _multiply_part(operands, rows, offsets, shape, add, signed(part), parts, scratch)
