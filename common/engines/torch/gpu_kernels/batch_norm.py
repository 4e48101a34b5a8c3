"""Batch norm and its ReLU, split so that other kernels can take over its passes.

With z the input, g the gradient of the output and n rows (Ioffe and Szegedy, 2015):

    output = scale z + shift            scale = weight rstd       shift = bias - scale mean
    dz = scale g + slope z + offset     slope = -scale rstd^2 sum(g (z - mean)) / n
                                        offset = -scale sum(g) / n - slope mean

Each direction needs two sums a channel. Whichever kernel has the values at hand writes them as
`partials`, 2 x channels x blocks of rows, as atomic additions would round in a varying order.
Finalizing adds them up in float64, since E[z^2] - E[z]^2 cancels, and fills a table of `factors`.
"""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor, distributed

from ....model.resnet import BN_DECAY, BN_EPSILON
from .blocks import Value, block_at, count_rows, locate, relu, rows_inside

# The rows of the table of factors.
SCALE, SHIFT, MEAN, RSTD, SLOPE, OFFSET, WEIGHT_GRAD, BIAS_GRAD = map(tl.constexpr, range(8))
CHANNELS = tl.constexpr(4)  # that one program finalizes
_PARTIALS_AT_ONCE = tl.constexpr(512)
_ROWS, _COLUMNS = tl.constexpr(32), tl.constexpr(64)
_SUMMED_ROWS = tl.constexpr(512)
_EPSILON, _DECAY = tl.constexpr(BN_EPSILON), tl.constexpr(BN_DECAY)


@dataclass(frozen=True)
class BatchNorm:
    weight: Tensor
    bias: Tensor
    running_mean: Tensor
    running_var: Tensor
    factors: Tensor
    group: distributed.ProcessGroup | None  # the ranks that share statistics

    @property
    def gradients(self) -> tuple[Tensor, Tensor]:
        """Of the weight and the bias."""
        return self.factors[WEIGHT_GRAD.value], self.factors[BIAS_GRAD.value]

    def finalize(self, partials: Tensor | None, rows: int) -> None:
        """Moves the running statistics too. With no partials, it takes them as they are."""
        _finalize[self.grid](*self.forward_arguments(partials, rows))

    def finalize_backward(self, partials: Tensor, rows: int) -> None:
        _finalize_backward[self.grid](*self.backward_arguments(partials, rows))

    def activate(self, z: Tensor) -> Tensor:
        out = torch.empty_like(z)
        width = z.shape[-1]
        _activate[_grid(z, _ROWS.value)](z, self.factors, out, count_rows(z), width, out.stride(-2))
        return out

    def backward(self, z: Tensor, gradient: Tensor, partials: Tensor) -> Tensor:
        """Turns the gradient of the ReLU's output into dz, in place."""
        rows, width = count_rows(z), z.shape[-1]
        self.finalize_backward(partials, rows)
        _backward[_grid(z, _ROWS.value)](
            z, self.factors, gradient, rows, width, gradient.stride(-2)
        )
        return gradient

    def partial_sums(self, z: Tensor, gradient: Tensor | None = None) -> Tensor:
        """In a pass of their own: the forward ones, or with the ReLU's gradient the backward."""
        rows, width = count_rows(z), z.shape[-1]
        blocks = triton.cdiv(rows, _SUMMED_ROWS.value)
        partials = z.new_empty(2, width, blocks, dtype=torch.float32)
        _sum[_grid(z, _SUMMED_ROWS.value)](z, gradient, self.factors, partials, rows, width)
        return partials

    @property
    def grid(self) -> tuple[int]:
        return (len(self.weight) // CHANNELS.value,)

    def forward_arguments(self, partials: Tensor | None, rows: int) -> tuple[object, ...]:
        """Those of `finalize_channels`."""
        population = rows * (self.group.size() if self.group else 1)
        bessel = population / max(population - 1, 1)
        sums = (None, 0) if partials is None else self._shared(partials)
        tensors = (self.weight, self.bias, self.running_mean, self.running_var, self.factors)
        return *sums, *tensors, rows, bessel, len(self.weight)

    def backward_arguments(self, partials: Tensor, rows: int) -> tuple[object, ...]:
        """Those of `finalize_channels_backward`."""
        return *self._shared(partials), self.factors, rows, len(self.weight)

    def _shared(self, partials: Tensor) -> tuple[Tensor, int]:
        """A group's ranks each go on with the mean of their sums. The gradients of the weight and
        the bias are then that mean too, and add up to the right total in the allreduce."""
        if self.group:
            partials = partials.sum(2, keepdim=True, dtype=torch.float64) / self.group.size()
            distributed.all_reduce(partials, group=self.group)
        return partials, partials.shape[2]


def _grid(z: Tensor, rows_each: int) -> tuple[int]:
    return (triton.cdiv(count_rows(z), rows_each) * (z.shape[-1] // _COLUMNS.value),)


@triton.jit
def factor(factors: Value, NAME: tl.constexpr, channel: Value, width: Value) -> Value:
    return tl.load(factors + (NAME * width + channel))


@triton.jit
def normalized(z: Value, factors: Value, channel: Value, width: Value) -> Value:
    return z * factor(factors, SCALE, channel, width) + factor(factors, SHIFT, channel, width)


@triton.jit
def input_gradient(g: Value, z: Value, factors: Value, channel: Value, width: Value) -> Value:
    scaled = g * factor(factors, SCALE, channel, width)
    slope = factor(factors, SLOPE, channel, width)
    return scaled + (slope * z + factor(factors, OFFSET, channel, width))


@triton.jit
def store_partials(
    partials: Value, first: Value, second: Value, channel: Value, width: Value, block: Value,
    blocks: Value,
) -> None:  # fmt: skip
    at = partials + (channel * blocks + block)
    tl.store(at, first)
    tl.store(at + width * blocks, second)


@triton.jit
def own_channels() -> Value:
    return tl.program_id(0) * CHANNELS + tl.arange(0, CHANNELS)[:, None]


@triton.jit
def _add_partials(partials: Value, blocks: Value, width: Value) -> tuple[Value, Value]:
    block = tl.arange(0, _PARTIALS_AT_ONCE)[None, :]
    at = partials + (own_channels() * blocks + block)
    first = tl.zeros((CHANNELS, _PARTIALS_AT_ONCE), tl.float64)
    second = tl.zeros((CHANNELS, _PARTIALS_AT_ONCE), tl.float64)
    for done in range(0, blocks, _PARTIALS_AT_ONCE):
        first += tl.load(at + done, block < blocks - done, 0)
        second += tl.load(at + done + width * blocks, block < blocks - done, 0)
    return tl.sum(first, 1, keep_dims=True), tl.sum(second, 1, keep_dims=True)


@triton.jit
def finalize_channels(
    partials: Value, blocks: Value, weight: Value, bias: Value, running_mean: Value,
    running_var: Value, factors: Value, rows: Value, bessel: Value, width: Value,
) -> Value:  # fmt: skip
    """From the sums of z and z^2. Returns the scale."""
    channel = own_channels()
    old_mean = tl.load(running_mean + channel)
    old_variance = tl.load(running_var + channel)
    if partials is None:
        mean = old_mean
        variance = old_variance
    else:
        total, squares = _add_partials(partials, blocks, width)
        exact_mean = total / rows
        mean = exact_mean.to(tl.float32)
        variance = relu((squares / rows - exact_mean * exact_mean).to(tl.float32))
        tl.debug_barrier()  # several threads read each statistic, and one writes it
        tl.store(running_mean + channel, old_mean * _DECAY + mean * (1 - _DECAY))
        tl.store(running_var + channel, old_variance * _DECAY + variance * bessel * (1 - _DECAY))

    rstd = tl.rsqrt(variance + _EPSILON)
    scale = tl.load(weight + channel) * rstd
    tl.store(factors + SCALE * width + channel, scale)
    tl.store(factors + SHIFT * width + channel, tl.load(bias + channel) - scale * mean)
    tl.store(factors + MEAN * width + channel, mean)
    tl.store(factors + RSTD * width + channel, rstd)
    return scale


@triton.jit
def finalize_channels_backward(
    partials: Value, blocks: Value, factors: Value, rows: Value, width: Value
) -> tuple[Value, Value, Value]:
    """From the sums of g and g (z - mean). Returns the scale, the slope and the offset."""
    channel = own_channels()
    scale = factor(factors, SCALE, channel, width)
    rstd = factor(factors, RSTD, channel, width)
    total, centred = _add_partials(partials, blocks, width)
    bias_grad = total.to(tl.float32)
    weight_grad = centred.to(tl.float32) * rstd

    slope = -scale * rstd * weight_grad / rows
    offset = -scale * bias_grad / rows - slope * factor(factors, MEAN, channel, width)
    tl.store(factors + SLOPE * width + channel, slope)
    tl.store(factors + OFFSET * width + channel, offset)
    tl.store(factors + WEIGHT_GRAD * width + channel, weight_grad)
    tl.store(factors + BIAS_GRAD * width + channel, bias_grad)
    return scale, slope, offset


@triton.jit(do_not_specialize=["blocks", "rows"])
def _finalize(
    partials: Value, blocks: Value, weight: Value, bias: Value, running_mean: Value,
    running_var: Value, factors: Value, rows: Value, bessel: Value, width: Value,
) -> None:  # fmt: skip
    finalize_channels(
        partials, blocks, weight, bias, running_mean, running_var, factors, rows, bessel, width
    )


@triton.jit(do_not_specialize=["blocks", "rows"])
def _finalize_backward(
    partials: Value, blocks: Value, factors: Value, rows: Value, width: Value
) -> None:
    finalize_channels_backward(partials, blocks, factors, rows, width)


@triton.jit
def _last_first() -> Value:
    """The end of a tensor that has just been written is still in L2."""
    return tl.num_programs(0) - 1 - tl.program_id(0)


@triton.jit(do_not_specialize=["rows"])
def _sum(
    z: Value, gradient: Value, factors: Value, partials: Value, rows: Value, width: Value
) -> None:
    top, left = locate(_last_first(), width, _SUMMED_ROWS, _COLUMNS)
    channel = left + tl.arange(0, _COLUMNS)
    first = tl.zeros((_ROWS, _COLUMNS), tl.float32)
    second = tl.zeros((_ROWS, _COLUMNS), tl.float32)
    if gradient is not None:
        scale = factor(factors, SCALE, channel[None, :], width)
        shift = factor(factors, SHIFT, channel[None, :], width)
        mean = factor(factors, MEAN, channel[None, :], width)

    for row in tl.range(top, tl.minimum(top + _SUMMED_ROWS, rows), _ROWS, num_stages=4):
        inside = rows_inside(row, rows, _ROWS)
        value = tl.load(block_at(z, width, row, left, _ROWS, _COLUMNS), inside, 0).to(tl.float32)
        if gradient is None:
            first += value
            second += value * value
        else:
            g = tl.load(block_at(gradient, width, row, left, _ROWS, _COLUMNS), inside, 0)
            passed = tl.where(value * scale + shift > 0, g.to(tl.float32), 0)
            first += passed
            second += passed * (value - mean)

    block, blocks = top // _SUMMED_ROWS, tl.cdiv(rows, _SUMMED_ROWS)
    store_partials(partials, tl.sum(first, 0), tl.sum(second, 0), channel, width, block, blocks)


@triton.jit(do_not_specialize=["rows"])
def _activate(
    z: Value, factors: Value, out: Value, rows: Value, width: Value, out_stride: Value
) -> None:
    top, left = locate(_last_first(), width, _ROWS, _COLUMNS)
    channel = left + tl.arange(0, _COLUMNS)[None, :]
    inside = rows_inside(top, rows, _ROWS)
    value = tl.load(block_at(z, width, top, left, _ROWS, _COLUMNS), inside).to(tl.float32)
    activated = relu(normalized(value, factors, channel, width))
    tl.store(block_at(out, out_stride, top, left, _ROWS, _COLUMNS), activated, inside)


@triton.jit(do_not_specialize=["rows"])
def _backward(
    z: Value, factors: Value, gradient: Value, rows: Value, width: Value, gradient_stride: Value
) -> None:
    top, left = locate(tl.program_id(0), width, _ROWS, _COLUMNS)
    channel = left + tl.arange(0, _COLUMNS)[None, :]
    inside = rows_inside(top, rows, _ROWS)
    gradient_at = block_at(gradient, gradient_stride, top, left, _ROWS, _COLUMNS)
    value = tl.load(block_at(z, width, top, left, _ROWS, _COLUMNS), inside).to(tl.float32)
    g = tl.load(gradient_at, inside).to(tl.float32)
    passed = tl.where(normalized(value, factors, channel, width) > 0, g, 0)
    tl.store(gradient_at, input_gradient(passed, value, factors, channel, width), inside)
