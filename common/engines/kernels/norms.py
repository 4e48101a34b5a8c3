"""Batch norm with its ReLU and residual add, in two passes over the activations each way."""

from dataclasses import dataclass

import numpy as np
from numba import prange

from ...resnet import BN_DECAY, BN_EPSILON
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
from .tiles import share

_ROWS = 64  # summed in fp32 before they join the fp64 totals


@dataclass(frozen=True)
class Normed:
    """A convolution's output `z`, and the line that batch norm maps each channel by."""

    z: np.ndarray
    mean: np.ndarray
    inverse_deviation: np.ndarray
    line: np.ndarray  # (z - line[0]) * line[1] + line[2]

    @classmethod
    def of(cls, z: np.ndarray, parts: list[np.ndarray], training: bool) -> "Normed":
        """`parts` are the norm's tensors, as in NORM_PARTS. Training moves the last two."""
        gamma, beta, running_mean, running_variance = parts
        mean, variance = running_mean, running_variance
        if training:
            count, totals = z.size // len(gamma), _totals(z)
            _moments(z.ravel(), totals)
            offset, square = totals.sum(0) / count
            mean, variance = as_float32(z[0, 0, 0]) + offset, np.maximum(square - offset**2, 0)
            running_mean += (1 - BN_DECAY) * (mean - running_mean)
            unbiased = variance * count / max(count - 1, 1)
            running_variance += (1 - BN_DECAY) * (unbiased - running_variance)
        inverse = (variance + BN_EPSILON) ** -0.5
        return cls(z, mean, inverse, np.array([mean, gamma * inverse, beta], np.float32))

    def activate(
        self, out: np.ndarray, shortcut: "Normed | np.ndarray | None" = None
    ) -> np.ndarray:
        """out = relu(norm(z) + shortcut), which may be in place."""
        other, other_line = (
            (shortcut.z, shortcut.line)
            if isinstance(shortcut, Normed)
            else (shortcut, self.line[:0])
        )
        others = self.z.ravel()[:0] if other is None else other.ravel()
        _activate(self.z.ravel(), self.line, others, other_line, out.ravel(), threads())
        return out

    def backward(self, gradient: np.ndarray, gate: np.ndarray | None, own_relu: bool) -> np.ndarray:
        """Replaces z with its gradient, and returns those of gamma and beta. A `gate` is the output
        of a ReLU further on, by which `gradient` is first masked in place."""
        z, totals = self.z.ravel(), _totals(self.z)
        _gradient_sums(
            z,
            self.line,
            own_relu,
            gradient.ravel(),
            z[:0] if gate is None else gate.ravel(),
            totals,
        )
        (total, product), count = totals.sum(0), len(z) // len(self.mean)
        slopes = np.array([total, product * self.inverse_deviation**2]) * (self.line[1] / -count)
        _input_gradient(
            z, self.line, own_relu, gradient.ravel(), slopes.astype(np.float32), len(totals)
        )
        return np.array([product * self.inverse_deviation, total], np.float32)


def _totals(z: np.ndarray) -> np.ndarray:
    return np.zeros((threads(), 2, z.shape[-1]))


@helper
def on_line(z: Vector, line: np.ndarray, channel: int) -> Vector:
    channels, p = line.shape[1], at(line, channel)
    return fma(z - load(p, 0), load(p, channels), load(p, 2 * channels))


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
        first, end = share(len(z) // channels, signed(part), parts)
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
    line: np.ndarray,
    other: np.ndarray,
    other_line: np.ndarray,
    out: np.ndarray,
    parts: int,
) -> None:
    channels = line.shape[1]
    for part in prange(parts):
        first, end = share(len(z) // channels, signed(part), parts)
        for row in range(first, end):
            for channel in range(0, channels, LANES):
                i = row * channels + channel
                y = on_line(load(at(z, 0), i), line, channel)
                if len(other):
                    added = load(at(other, 0), i)
                    y = y + (on_line(added, other_line, channel) if len(other_line) else added)
                store(at(out, 0), i, if_positive(y, y))


@kernel
def _gradient_sums(
    z: np.ndarray,
    line: np.ndarray,
    own_relu: bool,
    gradient: np.ndarray,
    gate: np.ndarray,
    totals: np.ndarray,
) -> None:
    parts, _, channels = totals.shape
    for part in prange(parts):
        first, end = share(len(z) // channels, signed(part), parts)
        sums = _zeros(2 * channels)
        for row in range(first, end):
            for channel in range(0, channels, LANES):
                i = row * channels + channel
                value, g = load(at(z, 0), i), load(at(gradient, 0), i)
                if own_relu:
                    g = if_positive(on_line(value, line, channel), g)
                elif len(gate):
                    g = if_positive(load(at(gate, 0), i), g)
                    store(at(gradient, 0), i, g)
                _add(at(sums, channel), channels, g, g * (value - load(at(line, 0), channel)))
            if (end - 1 - row) % _ROWS == 0:
                _carry(sums, totals, signed(part))


@kernel
def _input_gradient(
    z: np.ndarray,
    line: np.ndarray,
    own_relu: bool,
    gradient: np.ndarray,
    slopes: np.ndarray,
    parts: int,
) -> None:
    channels = line.shape[1]
    for part in prange(parts):
        first, end = share(len(z) // channels, signed(part), parts)
        for row in range(first, end):
            for channel in range(0, channels, LANES):
                i, p, q = row * channels + channel, at(line, channel), at(slopes, channel)
                value, g = load(at(z, 0), i), load(at(gradient, 0), i)
                if own_relu:
                    g = if_positive(on_line(value, line, channel), g)
                through_statistics = fma(value - load(p, 0), load(q, channels), load(q, 0))
                store(at(z, 0), i, fma(g, load(p, channels), through_statistics))
