"""The stem's batch norm, ReLU and 3x3 max pool of stride 2, in one pass."""

import numpy as np
from numba import prange

from .norms import Normed, on_line
from .simd import LANES, at, empty, empty_like, kernel, load, signed, splat, store, where_at_most


def pool(normed: Normed) -> tuple[np.ndarray, np.ndarray]:
    """The pooled activations, and which tap each came from: none if the ReLU stopped them all."""
    batch, side, _, channels = normed.z.shape
    out = empty(batch, (side + 1) // 2, (side + 1) // 2, channels, dtype=normed.z.dtype)
    choices = empty(*out.shape, dtype=np.int16)
    _pool(normed.z.ravel(), normed.line, batch, side, out.ravel(), choices.ravel())
    return out, choices


def unpool(gradient: np.ndarray, choices: np.ndarray, like: np.ndarray) -> np.ndarray:
    out = empty_like(like)
    batch, side, _, channels = like.shape
    _unpool(gradient.ravel(), choices.ravel(), batch, side, channels, out.ravel())
    return out


@kernel
def _pool(
    z: np.ndarray, line: np.ndarray, batch: int, side: int, out: np.ndarray, choices: np.ndarray
) -> None:
    channels, small = line.shape[1], (side + 1) // 2
    for task in prange(batch * small):
        image, top = signed(task) // small, signed(task) % small * 2 - 1
        for column in range(small):
            left = column * 2 - 1
            for channel in range(0, channels, LANES):
                best, choice = splat(0), splat(-1)
                for y in range(max(top, 0), min(top + 3, side)):
                    for x in range(max(left, 0), min(left + 3, side)):
                        i = ((image * side + y) * side + x) * channels + channel
                        value = on_line(load(at(z, 0), i), line, channel)
                        choice = where_at_most(value, best, choice, splat((y - top) * 3 + x - left))
                        best = where_at_most(value, best, best, value)
                i = (signed(task) * small + column) * channels + channel
                store(at(out, 0), i, best)
                store(at(choices, 0), i, choice)


@kernel
def _unpool(
    gradient: np.ndarray, choices: np.ndarray, batch: int, side: int, channels: int, out: np.ndarray
) -> None:
    small = (side + 1) // 2
    for task in prange(batch * side):
        image, y = signed(task) // side, signed(task) % side
        for x in range(side):
            for channel in range(0, channels, LANES):
                total = splat(0)
                for row in range(y // 2, min((y + 1) // 2 + 1, small)):
                    for column in range(x // 2, min((x + 1) // 2 + 1, small)):
                        i = ((image * small + row) * small + column) * channels + channel
                        miss = load(at(choices, 0), i) - splat(
                            (y - 2 * row + 1) * 3 + x - 2 * column + 1
                        )
                        added = total + load(at(gradient, 0), i)
                        total = where_at_most(miss * miss, splat(0), added, total)
                store(at(out, 0), (signed(task) * side + x) * channels + channel, total)
