"""The stem's batch norm, ReLU and 3x3 max pool of stride 2, in one pass."""

import numpy as np
from numba import prange

from .batch_norm import BatchNorm, normalize
from .simd import LANES, at, empty, empty_like, kernel, load, signed, splat, store, where_at_most


def pool(norm: BatchNorm) -> tuple[np.ndarray, np.ndarray]:
    """The pooled activations, and which tap each came from: none if the ReLU stopped them all."""
    batch, size, _, channels = norm.z.shape
    out = empty(batch, (size + 1) // 2, (size + 1) // 2, channels, dtype=norm.z.dtype)
    choices = empty(*out.shape, dtype=np.int16)
    _pool(norm.z.ravel(), norm.affine, batch, size, out.ravel(), choices.ravel())
    return out, choices


def unpool(gradient: np.ndarray, choices: np.ndarray, like: np.ndarray) -> np.ndarray:
    out = empty_like(like)
    batch, size, _, channels = like.shape
    _unpool(gradient.ravel(), choices.ravel(), batch, size, channels, out.ravel())
    return out


@kernel
def _pool(
    z: np.ndarray, affine: np.ndarray, batch: int, size: int, out: np.ndarray, choices: np.ndarray
) -> None:
    channels = affine.shape[1]
    pooled_size = (size + 1) // 2
    for task in prange(batch * pooled_size):
        image, row = divmod(signed(task), pooled_size)
        top = row * 2 - 1
        for column in range(pooled_size):
            left = column * 2 - 1
            for channel in range(0, channels, LANES):
                best = splat(0)  # which is the ReLU
                choice = splat(-1)
                for y in range(max(top, 0), min(top + 3, size)):
                    for x in range(max(left, 0), min(left + 3, size)):
                        i = ((image * size + y) * size + x) * channels + channel
                        value = normalize(load(at(z, 0), i), affine, channel)
                        choice = where_at_most(value, best, choice, splat((y - top) * 3 + x - left))
                        best = where_at_most(value, best, best, value)
                i = (signed(task) * pooled_size + column) * channels + channel
                store(at(out, 0), i, best)
                store(at(choices, 0), i, choice)


@kernel
def _unpool(
    gradient: np.ndarray, choices: np.ndarray, batch: int, size: int, channels: int, out: np.ndarray
) -> None:
    pooled_size = (size + 1) // 2
    for task in prange(batch * size):
        image, y = divmod(signed(task), size)
        for x in range(size):
            for channel in range(0, channels, LANES):
                total = splat(0)
                for row in range(y // 2, min((y + 1) // 2 + 1, pooled_size)):
                    for column in range(x // 2, min((x + 1) // 2 + 1, pooled_size)):
                        i = (
                            (image * pooled_size + row) * pooled_size + column
                        ) * channels + channel
                        tap = (y - 2 * row + 1) * 3 + x - 2 * column + 1
                        miss = load(at(choices, 0), i) - splat(tap)
                        added = total + load(at(gradient, 0), i)
                        total = where_at_most(miss * miss, splat(0), added, total)
                store(at(out, 0), (signed(task) * size + x) * channels + channel, total)
