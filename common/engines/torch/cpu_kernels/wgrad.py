"""The gradient of a convolution's weights, through tables of offsets as in gemm.py.

For each tap, over the pairs of an input row and an output row that it joins:

    dw[:, tap, :] = sum over pairs of dy[target]' x[source]        outputs x inputs

The pairs are the product's depth. Blocks of them are packed into panels for the tile of tiles.py.
"""

import math
from typing import NamedTuple

import numpy as np
from numba import prange

from .simd import LANES, Pointer, at, empty, helper, kernel, load_words, signed, store, words
from .tiles import (
    ROWS,
    Split,
    fetch,
    locate_part,
    split_range,
    split_work,
    start_of,
    strides_of,
    tile,
)

# A block of inputs stays in the second-level cache.
_DEPTH = 192
_COLUMNS = 256
_LINE = LANES + 16  # an odd number of cache lines, so that a column spreads over the cache's sets
_AHEAD = 16  # rows
_NO_OFFSET = np.zeros(1, np.int64)


class _Shape(NamedTuple):
    """Of the sums, which are row parts x outputs x taps x inputs. Strides count elements."""

    outputs: int
    taps: int
    inputs: int
    part_stride: int
    output_stride: int
    tap_stride: int
    most_pairs: int  # of any tap


class Wgrad:
    def __init__(
        self, sources: np.ndarray, targets: np.ndarray, images: int, strides: tuple[int, int]
    ) -> None:
        """Both tables are one image's pairs x taps: where an input row and an output row start. A
        source of -1 is no pair. `strides` say how far apart each side's images lie."""
        used_by_tap = (sources >= 0).T
        self._starts = np.cumsum([0, *(used_by_tap.sum(axis=1) * images)])
        self._most_pairs = int(np.diff(self._starts).max())

        def whole_batch(table: np.ndarray, stride: int) -> np.ndarray:
            image_starts = np.arange(images)[:, None] * stride
            by_tap = (image_starts + table[used, tap] for tap, used in enumerate(used_by_tap))
            return np.concatenate([rows.ravel() for rows in by_tap])

        source_stride, target_stride = strides
        self._sources = whole_batch(sources, source_stride)
        self._targets = whole_batch(targets, target_stride)

    def __call__(
        self, x: np.ndarray, gradient: np.ndarray, out: np.ndarray, add: bool, planes: int = 1
    ) -> None:
        """`out` is outputs x taps x inputs, in fp32. Taps that share no rows count as `planes`."""
        outputs, taps, inputs = out.shape
        split = split_work(planes, self._most_pairs, outputs, self._most_pairs // _DEPTH)
        in_place = split.rows == 1
        sums = out[None] if in_place else empty(split.rows, outputs, taps, inputs)
        part_stride, output_stride, tap_stride, _ = strides_of(sums)

        scratch_words = _DEPTH * (_COLUMNS + outputs // LANES * _LINE)
        _wgrad(
            start_of(x),
            start_of(gradient),
            start_of(sums),
            self._starts,
            self._sources,
            self._targets,
            _Shape(outputs, taps, inputs, part_stride, output_stride, tap_stride, self._most_pairs),
            add and in_place,
            split,
            empty(math.prod(split), scratch_words).view(x.dtype),
        )

        if not in_place:
            np.add(sums[0], sums[1] + out if add else sums[1], out=out)
            for part in sums[2:]:
                out += part


@helper
def _pack(
    x: Pointer, rows: Pointer, count: int, per_word: int, width: int, panels: Pointer, line: int
) -> None:
    depth = (count + per_word - 1) // per_word
    for k in range(depth):
        first = k * per_word
        second = min(first + 1, count - 1)
        for row in range(first + _AHEAD, min(first + _AHEAD + per_word, count)):
            fetch(at(x, rows[row]), width)
        for n in range(0, width, LANES):
            values = load_words(at(x, rows[first] + n), at(x, rows[second] + n))
            store(panels, (n // LANES * depth + k) * line, values)


@helper
def _drop_repeats(panels: Pointer, depth: int, width: int) -> None:
    """With an odd number of bf16 rows, the last word holds its row twice."""
    for n in range(width):
        panels[(n // LANES * depth + depth - 1) * LANES * 2 + n % LANES * 2 + 1] = 0


@helper
def _in_panels(column: int, depth: int) -> int:
    return column // LANES * _LINE * depth + column % LANES


@helper
def _multiply_block(
    dy: Pointer,
    x: Pointer,
    depth: int,
    height: int,
    width: int,
    out: Pointer,
    stride: int,
    add: bool,
) -> None:
    """From packed panels, into height x width sums whose rows lie `stride` apart."""
    one_tap = at(_NO_OFFSET, 0)
    for top in range(0, height, ROWS):
        # A tile is three pairs of outputs. Past the end, the last pair repeats.
        middle = min(top + 2, height - 2)
        bottom = min(top + 4, height - 2)
        u, v, w = _in_panels(top, depth), _in_panels(middle, depth), _in_panels(bottom, depth)
        rows = (u, u + 1, v, v + 1, w, w + 1)
        u, v, w = top * stride, middle * stride, bottom * stride
        places = (u, u + stride, v, v + stride, w, w + stride)
        for n in range(0, width, LANES):
            tile(dy, rows, _LINE, one_tap, 1, at(x, n * depth), depth, at(out, n), places, add)


@kernel
def _wgrad(
    x: np.ndarray,
    gradient: np.ndarray,
    sums: np.ndarray,
    starts: np.ndarray,
    sources: np.ndarray,
    targets: np.ndarray,
    shape: _Shape,
    add: bool,
    split: Split,
    scratch: np.ndarray,
) -> None:
    """Each part of the rows gets sums of its own."""
    for task in prange(len(scratch)):
        first_tap, row_part, column_part = locate_part(signed(task), split)
        left, right = split_range(shape.outputs // LANES, column_part, split.columns)
        top = left * LANES
        height = (right - left) * LANES
        own_sums = at(sums, row_part * shape.part_stride + top * shape.output_stride)

        own_scratch = at(scratch, signed(task) * scratch.shape[1])
        x_panels = words(own_scratch)
        dy_panels = at(x_panels, _DEPTH * _COLUMNS)
        per_word = 4 // x.itemsize
        blocks = max(-(-shape.most_pairs // (split.rows * _DEPTH * per_word)), 1)

        # Every tap takes its turn on a block, as they read much the same rows.
        for block in range(blocks):
            adds = add or block > 0
            for tap in range(first_tap, shape.taps, split.planes):
                pairs = starts[tap + 1] - starts[tap]
                first, end = split_range(pairs, row_part * blocks + block, split.rows * blocks)
                count = end - first
                depth = (count + per_word - 1) // per_word
                x_rows = at(sources, starts[tap] + first)
                dy_rows = at(targets, starts[tap] + first)

                _pack(at(gradient, top), dy_rows, count, per_word, height, dy_panels, _LINE)
                for column in range(0, shape.inputs, _COLUMNS):
                    width = min(_COLUMNS, shape.inputs - column)
                    _pack(at(x, column), x_rows, count, per_word, width, x_panels, LANES)
                    if count % per_word:
                        _drop_repeats(own_scratch, depth, width)
                    out = at(own_sums, tap * shape.tap_stride + column)
                    _multiply_block(
                        dy_panels, x_panels, depth, height, width, out, shape.output_stride, adds
                    )
