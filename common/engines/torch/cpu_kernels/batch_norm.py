"""Batch norm with its ReLU and residual add, in two passes over the activations each way.

For each channel, with n rows and g the gradient of the output (Ioffe and Szegedy, 2015):

    output = (z - mean) scale + beta                scale = gamma rstd
    dz     = scale (g - sum(g) / n - (z - mean) rstd^2 sum(g (z - mean)) / n)

The first pass takes the two sums, and the second applies them.
"""

from dataclasses import dataclass

import numpy as np
from numba import prange

from ....model.resnet import BN_DECAY, BN_EPSILON
from .simd import (
    LANES,
    Pointer,
    Vector,
    add_to_doubles,
    as_float32,
    at,
    fma,
    helper,
    kernel,
    load,
    signed,
    splat,
    store,
    threads,
    where_at_most,
)
from .tiles import split_range

_ROWS = 64  # summed in fp32 before they join the fp64 totals
_MEAN, _SCALE, _BETA = range(3)
_OFFSET, _SLOPE = range(2)


@dataclass(frozen=True)
class BatchNorm:
    """A convolution's output `z`, with the statistics that normalize it."""

    z: np.ndarray
    mean: np.ndarray
    rstd: np.ndarray
    affine: np.ndarray  # 3 x channels: the mean, the scale and beta

    @classmethod
    def of(cls, z: np.ndarray, parts: list[np.ndarray], training: bool) -> "BatchNorm":
        """`parts` are the norm's tensors, as in NORM_PARTS. Training moves the last two."""
        gamma, beta, running_mean, running_variance = parts
        mean, variance = running_mean, running_variance
        if training:
            count = z.size // len(gamma)
            totals = _totals(z)
            _moments(z.ravel(), totals)
            offset, square = totals.sum(0) / count
            mean = as_float32(z[0, 0, 0]) + offset
            variance = np.maximum(square - offset**2, 0)

            unbiased = variance * count / max(count - 1, 1)
            running_mean += (1 - BN_DECAY) * (mean - running_mean)
            running_variance += (1 - BN_DECAY) * (unbiased - running_variance)

        rstd = (variance + BN_EPSILON) ** -0.5
        return cls(z, mean, rstd, np.array([mean, gamma * rstd, beta], np.float32))

    def activate(
        self, out: np.ndarray, shortcut: "BatchNorm | np.ndarray | None" = None
    ) -> np.ndarray:
        """out = relu(norm(z) + shortcut), which may be in place."""
        z = self.z.ravel()
        # An empty array stands for none, so that Numba compiles one kernel.
        other = z[:0]
        other_affine = self.affine[:0]
        if isinstance(shortcut, BatchNorm):
            other = shortcut.z.ravel()
            other_affine = shortcut.affine
        elif shortcut is not None:
            other = shortcut.ravel()
        _activate(z, self.affine, other, other_affine, out.ravel(), threads())
        return out

    def backward(self, gradient: np.ndarray, gate: np.ndarray | None, own_relu: bool) -> np.ndarray:
        """Replaces z with its gradient, and returns those of gamma and beta.

        A `gate` is the output of a ReLU further on, by which `gradient` is first masked in place.
        """
        z = self.z.ravel()
        gates = z[:0] if gate is None else gate.ravel()
        totals = _totals(self.z)
        _gradient_sums(z, self.affine, own_relu, gradient.ravel(), gates, totals)
        g_sum, centred_sum = totals.sum(0)

        count = len(z) // len(self.mean)
        _, scale, _ = self.affine
        offset_and_slope = np.array([g_sum, centred_sum * self.rstd**2]) * (scale / -count)
        _input_gradient(
            z,
            self.affine,
            own_relu,
            gradient.ravel(),
            offset_and_slope.astype(np.float32),
            len(totals),
        )
        return np.array([centred_sum * self.rstd, g_sum], np.float32)


def _totals(z: np.ndarray) -> np.ndarray:
    return np.zeros((threads(), 2, z.shape[-1]))


@helper
def _row(table: np.ndarray, row: int, channel: int) -> Vector:
    return load(at(table, row * table.shape[1]), channel)


@helper
def normalize(z: Vector, affine: np.ndarray, channel: int) -> Vector:
    return fma(
        z - _row(affine, _MEAN, channel),
        _row(affine, _SCALE, channel),
        _row(affine, _BETA, channel),
    )


@helper
def if_positive(gate: Vector, value: Vector) -> Vector:
    return where_at_most(gate, splat(0), splat(0), value)


@helper
def _zeros(count: int) -> np.ndarray:
    """In a kernel's own body, Numba would hoist this out of the loop that its threads share."""
    return np.zeros(count, np.float32)


@helper
def _add(sums: Pointer, channels: int, first: Vector, second: Vector) -> None:
    store(sums, 0, load(sums, 0) + first)
    store(sums, channels, load(sums, channels) + second)


@helper
def _carry(sums: np.ndarray, totals: np.ndarray, part: int) -> None:
    for i in range(0, len(sums), LANES):
        add_to_doubles(at(totals, part * len(sums)), i, load(at(sums, 0), i))
        store(at(sums, 0), i, splat(0))


@kernel
def _moments(z: np.ndarray, totals: np.ndarray) -> None:
    """About the first row, so that a large mean does not swamp the variance."""
    parts, _, channels = totals.shape
    for part in prange(parts):
        first, end = split_range(len(z) // channels, signed(part), parts)
        sums = _zeros(2 * channels)
        for row in range(first, end):
            for channel in range(0, channels, LANES):
                offset = load(at(z, row * channels), channel) - load(at(z, 0), channel)
                _add(at(sums, channel), channels, offset, offset * offset)
            if (end - 1 - row) % _ROWS == 0:
                _carry(sums, totals, signed(part))


@kernel
def _activate(
    z: np.ndarray,
    affine: np.ndarray,
    other: np.ndarray,
    other_affine: np.ndarray,
    out: np.ndarray,
    parts: int,
) -> None:
    channels = affine.shape[1]
    for part in prange(parts):
        first, end = split_range(len(z) // channels, signed(part), parts)
        for row in range(first, end):
            for channel in range(0, channels, LANES):
                i = row * channels + channel
                y = normalize(load(at(z, 0), i), affine, channel)
                if len(other):
                    added = load(at(other, 0), i)
                    y = y + (
                        normalize(added, other_affine, channel) if len(other_affine) else added
                    )
                store(at(out, 0), i, if_positive(y, y))


@kernel
def _gradient_sums(
    z: np.ndarray,
    affine: np.ndarray,
    own_relu: bool,
    gradient: np.ndarray,
    gate: np.ndarray,
    totals: np.ndarray,
) -> None:
    parts, _, channels = totals.shape
    for part in prange(parts):
        first, end = split_range(len(z) // channels, signed(part), parts)
        sums = _zeros(2 * channels)
        for row in range(first, end):
            for channel in range(0, channels, LANES):
                i = row * channels + channel
                value = load(at(z, 0), i)
                g = load(at(gradient, 0), i)
                if own_relu:
                    g = if_positive(normalize(value, affine, channel), g)
                elif len(gate):
                    g = if_positive(load(at(gate, 0), i), g)
                    store(at(gradient, 0), i, g)
                _add(at(sums, channel), channels, g, g * (value - _row(affine, _MEAN, channel)))
            if (end - 1 - row) % _ROWS == 0:
                _carry(sums, totals, signed(part))


@kernel
def _input_gradient(
    z: np.ndarray,
    affine: np.ndarray,
    own_relu: bool,
    gradient: np.ndarray,
    offset_and_slope: np.ndarray,
    parts: int,
) -> None:
    channels = affine.shape[1]
    for part in prange(parts):
        first, end = split_range(len(z) // channels, signed(part), parts)
        for row in range(first, end):
            for channel in range(0, channels, LANES):
                i = row * channels + channel
                value = load(at(z, 0), i)
                g = load(at(gradient, 0), i)
                if own_relu:
                    g = if_positive(normalize(value, affine, channel), g)
                centred = value - _row(affine, _MEAN, channel)
                slope = _row(offset_and_slope, _SLOPE, channel)
                through_statistics = fma(centred, slope, _row(offset_and_slope, _OFFSET, channel))
                store(at(z, 0), i, fma(g, _row(affine, _SCALE, channel), through_statistics))
