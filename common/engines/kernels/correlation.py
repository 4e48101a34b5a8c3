"""The gradient of a convolution's weights: for each tap, its input rows times its output rows."""

import math

import numpy as np
from numba import prange

from .simd import LANES, Pointer, at, empty, helper, kernel, load_words, signed, store, words
from .tiles import ROWS, fetch, share, split_work, start_of, strides_of, tile

_DEPTH, _COLUMNS = 192, 256  # a block of inputs stays in the second-level cache
_LINE = LANES + 16  # an odd number of cache lines, so that a column spreads over the cache's sets
_AHEAD = 16  # rows
_NO_OFFSET = np.zeros(1, np.int64)


class Correlation:
    def __init__(
        self, sources: np.ndarray, targets: np.ndarray, images: int, strides: tuple[int, int]
    ) -> None:
        """Both tables are one image's pairs x taps: where an input row and an output row start. A
        source of -1 is no pair. `strides` say how far apart each side's images lie."""
        taps, image = (sources >= 0).T, np.arange(images)[:, None]
        self._starts = np.cumsum([0, *(taps.sum(axis=1) * images)])
        self._rows = tuple(
            np.concatenate(
                [(image * stride + table[used, tap]).ravel() for tap, used in enumerate(taps)]
            )
            for table, stride in zip((sources, targets), strides, strict=True)
        )
        self._most_pairs = int(np.diff(self._starts).max())

    def __call__(
        self, x: np.ndarray, gradient: np.ndarray, out: np.ndarray, add: bool, planes: int = 1
    ) -> None:
        """`out` is outputs x taps x inputs, in fp32. Taps that share no rows count as `planes`."""
        parts = split_work(planes, self._most_pairs, len(out), self._most_pairs // _DEPTH)
        in_place = parts[1] == 1
        sums = out[None] if in_place else empty(parts[1], *out.shape)
        room = _DEPTH * (_COLUMNS + len(out) // LANES * _LINE)
        _correlate(
            *map(start_of, (x, gradient, sums)),
            self._starts,
            *self._rows,
            (*out.shape, *strides_of(sums)[:3], self._most_pairs),
            add and in_place,
            parts,
            empty(math.prod(parts), room).view(x.dtype),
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


@kernel
def _correlate(
    x: np.ndarray,
    gradient: np.ndarray,
    sums: np.ndarray,
    starts: np.ndarray,
    sources: np.ndarray,
    targets: np.ndarray,
    shape: tuple[int, ...],
    add: bool,
    parts: tuple[int, int, int],
    scratch: np.ndarray,
) -> None:
    """Each part of the rows gets sums of its own."""
    outputs, taps, inputs, part_stride, line, tap_stride, most_pairs = shape
    tap_parts, row_parts, column_parts = parts
    for task in prange(len(scratch)):
        part, per_word = signed(task), 4 // x.itemsize
        row_part, room = part // column_parts % row_parts, at(scratch, part * scratch.shape[1])
        panels, gradients = words(room), at(words(room), _DEPTH * _COLUMNS)
        left, right = share(outputs // LANES, part % column_parts, column_parts)
        top, height, one_tap = left * LANES, (right - left) * LANES, at(_NO_OFFSET, 0)
        first_tap, room_for = part // (row_parts * column_parts), _DEPTH * per_word
        blocks = max(-(-most_pairs // (row_parts * room_for)), 1)
        # Every tap takes its turn on a block, as they read much the same rows.
        for block in range(blocks):
            for tap in range(first_tap, taps, tap_parts):
                mine = at(sums, row_part * part_stride + top * line + tap * tap_stride)
                pairs = starts[tap + 1] - starts[tap]
                first, end = share(pairs, row_part * blocks + block, row_parts * blocks)
                count, adds, here = end - first, add or block > 0, starts[tap] + first
                depth = (count + per_word - 1) // per_word
                _pack(
                    at(gradient, top), at(targets, here), count, per_word, height, gradients, _LINE
                )
                for column in range(0, inputs, _COLUMNS):
                    width = min(_COLUMNS, inputs - column)
                    _pack(at(x, column), at(sources, here), count, per_word, width, panels, LANES)
                    if count % per_word:
                        _drop_repeats(room, depth, width)
                    for o in range(0, height, ROWS):
                        p, q = min(o + 2, height - 2), min(o + 4, height - 2)
                        u, v, w = _in_panels(o, depth), _in_panels(p, depth), _in_panels(q, depth)
                        rows = (u, u + 1, v, v + 1, w, w + 1)
                        o, p, q = o * line, p * line, q * line
                        places = (o, o + line, p, p + line, q, q + line)
                        for n in range(0, width, LANES):
                            panel, out = at(panels, n * depth), at(mine, column + n)
                            tile(
                                gradients, rows, _LINE, one_tap, 1, panel, depth, out, places, adds
                            )
