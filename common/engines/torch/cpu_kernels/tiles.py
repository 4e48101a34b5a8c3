"""What the matrix products share: the tile that stays in registers, and the split over threads.

Products count their depth in words. A word is one fp32 number, or two bf16 ones.
"""

import math
from typing import NamedTuple

import numpy as np

from .simd import (
    LANES,
    Pointer,
    at,
    helper,
    load,
    multiply_add,
    per_line,
    prefetch,
    splat,
    store,
    threads,
)

ROWS = 6


class Split(NamedTuple):
    """How many ways the threads split independent planes, rows and columns."""

    planes: int
    rows: int
    columns: int


def split_work(planes: int, rows: int, columns: int, most_row_parts: int) -> Split:
    """Each thread reads all of what is not split, so the larger side is split first."""
    plane_parts = math.gcd(threads(), planes)
    left = threads() // plane_parts
    limit = max(min(most_row_parts, rows // columns), left // (columns // LANES), 1)
    row_parts = max(n for n in range(1, min(limit, left) + 1) if left % n == 0)
    return Split(plane_parts, row_parts, left // row_parts)


def start_of(array: np.ndarray) -> np.ndarray:
    """Its first element, of one type for Numba whatever the strides."""
    return array[(0,) * array.ndim + (None,)]


def strides_of(array: np.ndarray) -> tuple[int, ...]:
    return tuple(stride // array.itemsize for stride in array.strides)


@helper
def locate_part(part: int, split: Split) -> tuple[int, int, int]:
    """Which part of the planes, of the rows and of the columns a thread has."""
    return (
        part // (split.rows * split.columns),
        part // split.columns % split.rows,
        part % split.columns,
    )


@helper
def split_range(total: int, part: int, parts: int) -> tuple[int, int]:
    return total * part // parts, total * (part + 1) // parts


@helper
def fetch(start: Pointer, count: int) -> None:
    for i in range(0, count, per_line(start)):
        prefetch(start, i)


@helper
def tile(
    a: Pointer,
    rows: tuple[int, ...],
    step: int,
    offsets: Pointer,
    taps: int,
    panel: Pointer,
    depth: int,
    c: Pointer,
    places: tuple[int, ...],
    add: bool,
) -> None:
    """A tile of 6 x LANES sums, which stay in registers:

        c[places[r] + n] = sum of a[offsets[tap] + rows[r] + k step] panel[tap, k, n]

    over k < depth, and over the taps whose offset is not negative. Rows may repeat, so all loads
    come before any store.
    """
    s0 = s1 = s2 = s3 = s4 = s5 = splat(0)
    for tap in range(taps):
        x = at(a, offsets[tap])
        weights = at(panel, tap * depth * LANES)
        a0, a1, a2 = at(x, rows[0]), at(x, rows[1]), at(x, rows[2])
        a3, a4, a5 = at(x, rows[3]), at(x, rows[4]), at(x, rows[5])
        for k in range(depth if offsets[tap] >= 0 else 0):
            b = load(weights, k * LANES)
            i = k * step
            s0 = multiply_add(a0, i, b, s0)
            s1 = multiply_add(a1, i, b, s1)
            s2 = multiply_add(a2, i, b, s2)
            s3 = multiply_add(a3, i, b, s3)
            s4 = multiply_add(a4, i, b, s4)
            s5 = multiply_add(a5, i, b, s5)

    if add:
        s0 = s0 + load(c, places[0])
        s1 = s1 + load(c, places[1])
        s2 = s2 + load(c, places[2])
        s3 = s3 + load(c, places[3])
        s4 = s4 + load(c, places[4])
        s5 = s5 + load(c, places[5])
    store(c, places[0], s0)
    store(c, places[1], s1)
    store(c, places[2], s2)
    store(c, places[3], s3)
    store(c, places[4], s4)
    store(c, places[5], s5)
