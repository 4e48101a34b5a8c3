"""The three matrix products of a convolution, taken straight from the rows of its activations.

A convolution is a sum over the taps of its kernel. Each tap pairs input rows with output rows and
multiplies by its own slice of the weights, so nothing is unfolded and no padding is multiplied.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numba import prange

from .simd import (
    LANES,
    SQUARE,
    Pointer,
    at,
    flat,
    fma,
    helper,
    kernel,
    load,
    prefetch,
    splat,
    store,
    transpose,
)

_ROWS = 6  # of a tile, whose sums stay in registers
_DEPTH, _PANEL_FLOATS = 512, 1 << 16  # a block of weights stays in the second-level cache
_PAIRS, _PAIR_COLUMNS = 192, 256  # and so does a block of inputs, for the weights' gradient


@dataclass(frozen=True)
class Taps:
    """Tap t pairs `sources[i]` with `targets[i]` for i from starts[t] to starts[t + 1], image by
    image. Both count elements."""

    images: int
    starts: np.ndarray
    sources: np.ndarray
    targets: np.ndarray
    disjoint: bool  # no two taps share a row

    @classmethod
    def repeated(
        cls,
        pairs: Sequence[tuple[np.ndarray, np.ndarray]],
        images: int,
        strides: tuple[int, int],
        disjoint: bool,
    ) -> "Taps":
        """From one image's pairs, and how far apart the images lie on each side."""
        sides = (
            np.concatenate(
                [np.add.outer(np.arange(images) * stride, tap[side]).ravel() for tap in pairs]
            )
            for side, stride in enumerate(strides)
        )
        starts = np.cumsum([0, *(len(sources) * images for sources, _ in pairs)])
        return cls(images, starts, next(sides), next(sides), disjoint)

    def forward(self, x: np.ndarray, weights: np.ndarray, out: np.ndarray, add: bool) -> None:
        """`weights` is outputs x taps x inputs."""
        outputs, taps, inputs = weights.shape
        shape = (inputs, outputs, inputs, 1, taps * inputs)
        self._multiply(x, self.sources, weights, shape, out, self.targets, add)

    def backward(
        self, gradient: np.ndarray, weights: np.ndarray, out: np.ndarray, add: bool
    ) -> None:
        outputs, taps, inputs = weights.shape
        shape = (outputs, inputs, inputs, taps * inputs, 1)
        self._multiply(gradient, self.targets, weights, shape, out, self.sources, add)

    def weight_gradient(
        self, x: np.ndarray, gradient: np.ndarray, out: np.ndarray, add: bool
    ) -> None:
        parts = self._parts(
            len(out), out.size // len(out), most_row_parts=self.starts[1:].max() // _PAIRS
        )
        row_parts = parts[1]
        sums = out if row_parts == 1 else np.empty((row_parts, *out.shape), np.float32)
        scratch = _scratch(parts, _PAIRS * (len(out) + _PAIR_COLUMNS))
        pairs = (self.starts, self.sources, self.targets)
        _correlate(
            x, gradient, *pairs, sums.ravel(), out.shape, add and sums is out, parts, scratch
        )
        if sums is not out:
            np.add(sums.sum(0), out if add else 0, out=out)

    def _multiply(
        self,
        a: np.ndarray,
        a_rows: np.ndarray,
        weights: np.ndarray,
        shape: tuple[int, int, int, int, int],
        c: np.ndarray,
        c_rows: np.ndarray,
        add: bool,
    ) -> None:
        parts = self._parts(shape[1], shape[0], most_row_parts=self.images)
        scratch = _scratch(parts, _PANEL_FLOATS)
        _multiply(
            a,
            a_rows,
            weights.ravel(),
            shape,
            c,
            c_rows,
            self.starts,
            self.images,
            add,
            parts,
            scratch,
        )

    def _parts(self, columns: int, depth: int, most_row_parts: int) -> tuple[int, int, int]:
        """How many ways the threads split taps, rows and columns. Each reads all of what is not
        split, so the larger side is split first."""
        threads, taps = torch.get_num_threads(), len(self.starts) - 1
        tap_parts = math.gcd(threads, taps) if self.disjoint else 1
        threads //= tap_parts
        rows = int(np.diff(self.starts).max())
        limit = max(min(most_row_parts, rows // columns), threads // (columns // LANES), 1)
        row_parts = max(n for n in range(1, min(limit, threads) + 1) if threads % n == 0)
        return tap_parts, row_parts, threads // row_parts


def _scratch(parts: tuple[int, int, int], floats: int) -> np.ndarray:
    return flat(torch.empty(math.prod(parts) * floats))  # PyTorch aligns it to a cache line


@helper
def share(total: int, part: int, parts: int) -> tuple[int, int]:
    return total * part // parts, total * (part + 1) // parts


@helper
def _tile(
    a: Pointer,
    rows: tuple[int, ...],
    step: int,
    panel: Pointer,
    depth: int,
    c: Pointer,
    places: tuple[int, ...],
    add: bool,
) -> None:
    """Six rows of `a` times a panel. Rows may repeat, so all loads come before any store."""
    a0, a1, a2 = at(a, rows[0]), at(a, rows[1]), at(a, rows[2])
    a3, a4, a5 = at(a, rows[3]), at(a, rows[4]), at(a, rows[5])
    for place in places:
        prefetch(c, place)
    s0 = s1 = s2 = s3 = s4 = s5 = splat(0)
    for k in range(depth):
        b, i = load(panel, k * LANES), k * step
        s0, s1, s2 = fma(splat(a0[i]), b, s0), fma(splat(a1[i]), b, s1), fma(splat(a2[i]), b, s2)
        s3, s4, s5 = fma(splat(a3[i]), b, s3), fma(splat(a4[i]), b, s4), fma(splat(a5[i]), b, s5)
    if add:
        s0, s1, s2 = s0 + load(c, places[0]), s1 + load(c, places[1]), s2 + load(c, places[2])
        s3, s4, s5 = s3 + load(c, places[3]), s4 + load(c, places[4]), s5 + load(c, places[5])
    store(c, places[0], s0)
    store(c, places[1], s1)
    store(c, places[2], s2)
    store(c, places[3], s3)
    store(c, places[4], s4)
    store(c, places[5], s5)


@helper
def _six(table: Pointer, first: int, end: int) -> tuple[int, ...]:
    """Past the end, the last entry repeats."""
    t, last = at(table, first), end - 1 - first
    return t[0], t[min(1, last)], t[min(2, last)], t[min(3, last)], t[min(4, last)], t[min(5, last)]


@helper
def _pack_weights(
    weights: Pointer, depth_stride: int, column_stride: int, depth: int, width: int, panels: Pointer
) -> None:
    """Into panels of depth x LANES."""
    if column_stride == 1:
        for k in range(depth):
            for n in range(0, width, LANES):
                store(panels, n * depth + k * LANES, load(weights, k * depth_stride + n))
    else:
        for n in range(0, width, SQUARE):
            panel = at(panels, n // LANES * LANES * depth + n % LANES)
            for k in range(0, depth, SQUARE):
                transpose(at(weights, n * column_stride + k), column_stride, at(panel, k * LANES))


@kernel
def _multiply(
    a: np.ndarray,
    a_rows: np.ndarray,
    weights: np.ndarray,
    shape: tuple[int, int, int, int, int],
    c: np.ndarray,
    c_rows: np.ndarray,
    starts: np.ndarray,
    images: int,
    add: bool,
    parts: tuple[int, int, int],
    scratch: np.ndarray,
) -> None:
    all_depth, columns, tap_stride, depth_stride, column_stride = shape
    tap_parts, row_parts, column_parts = parts
    block_width = _PANEL_FLOATS // min(all_depth, _DEPTH) // LANES * LANES
    for task in prange(tap_parts * row_parts * column_parts):
        part = np.int64(task)
        panels = at(scratch, part * _PANEL_FLOATS)
        first_image, end_image = share(images, part // column_parts % row_parts, row_parts)
        left, right = share(columns // LANES, part % column_parts, column_parts)
        for tap in range(part // (row_parts * column_parts), len(starts) - 1, tap_parts):
            pairs = (starts[tap + 1] - starts[tap]) // images
            first, end = starts[tap] + first_image * pairs, starts[tap] + end_image * pairs
            for column in range(left * LANES, right * LANES if end > first else 0, block_width):
                width = min(block_width, right * LANES - column)
                for k in range(0, all_depth, _DEPTH):
                    depth = min(_DEPTH, all_depth - k)
                    block = at(
                        weights, tap * tap_stride + k * depth_stride + column * column_stride
                    )
                    _pack_weights(block, depth_stride, column_stride, depth, width, panels)
                    for row in range(first, end, _ROWS):
                        rows, places = _six(at(a_rows, 0), row, end), _six(at(c_rows, 0), row, end)
                        for n in range(0, width, LANES):
                            panel, target = at(panels, n * depth), at(c, column + n)
                            _tile(at(a, k), rows, 1, panel, depth, target, places, add or k > 0)


@helper
def _pack_rows(x: Pointer, rows: Pointer, depth: int, width: int, panels: Pointer) -> None:
    for k in range(depth):
        for n in range(0, width, LANES):
            store(panels, n * depth + k * LANES, load(x, rows[k] + n))


@helper
def _in_panels(column: int, depth: int) -> int:
    return column // LANES * LANES * depth + column % LANES


@kernel
def _correlate(
    x: np.ndarray,
    gradient: np.ndarray,
    starts: np.ndarray,
    sources: np.ndarray,
    targets: np.ndarray,
    sums: np.ndarray,
    shape: tuple[int, int, int],
    add: bool,
    parts: tuple[int, int, int],
    scratch: np.ndarray,
) -> None:
    """Each part of the rows gets sums of its own."""
    outputs, taps, inputs = shape
    tap_parts, row_parts, column_parts = parts
    for task in prange(tap_parts * row_parts * column_parts):
        part = np.int64(task)
        row_part = part // column_parts % row_parts
        panels = at(scratch, part * _PAIRS * (outputs + _PAIR_COLUMNS))
        gradients = at(panels, _PAIRS * _PAIR_COLUMNS)
        left, right = share(outputs // LANES, part % column_parts, column_parts)
        top, height, line = left * LANES, (right - left) * LANES, taps * inputs
        for tap in range(part // (row_parts * column_parts), taps, tap_parts):
            first, end = share(starts[tap + 1] - starts[tap], row_part, row_parts)
            mine = at(sums, (row_part * outputs + top) * line + tap * inputs)
            for pair in range(first, max(end, first + 1), _PAIRS):  # a tap with no pairs gets zeros
                depth, adds = min(_PAIRS, end - pair), add or pair > first
                _pack_rows(
                    at(gradient, top), at(targets, starts[tap] + pair), depth, height, gradients
                )
                for column in range(0, inputs, _PAIR_COLUMNS):
                    width = min(_PAIR_COLUMNS, inputs - column)
                    _pack_rows(at(x, column), at(sources, starts[tap] + pair), depth, width, panels)
                    for o in range(0, height, _ROWS):
                        p, q = min(o + 2, height - 2), min(o + 4, height - 2)
                        u, v, w = _in_panels(o, depth), _in_panels(p, depth), _in_panels(q, depth)
                        rows = (u, u + 1, v, v + 1, w, w + 1)
                        o, p, q = o * line, p * line, q * line
                        places = (o, o + line, p, p + line, q, q + line)
                        for n in range(0, width, LANES):
                            panel, target = at(panels, n * depth), at(mine, column + n)
                            _tile(gradients, rows, LANES, panel, depth, target, places, adds)
