"""A 1x1 convolution and its batch norm as one matrix and a bias.

For z = x W', with n rows, all that the norm needs follows from the narrower x. So z is never
stored or read, in either direction. With mu and C the mean and covariance of x's rows:

    P = W C    (outputs x inputs)       mean(z) = W mu        var(z) = rowsum(P * W)
    output = x (scale W)' + shift

Backward, with dz = scale g + slope z + offset as in batch_norm.py, and S = g' x:

    sum(g z) = rowsum(S * W)
    dW = dz' x = scale S + n slope P + n (slope mean(z) + offset) mu'
    dx = dz W = g (scale W) + x F + b           F = (slope W)' W, the feedback

In exact arithmetic b = offset' W. But the matrices are rounded to 16 bits, and their error is alike
in every row, so it would grow n-fold in the bias gradients below. So b is what makes the mean of dx
right for the matrices as they were rounded: b = mean(dz) W - mean(g) (scale W) - mu F.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from . import gemm
from .batch_norm import (
    MEAN,
    SHIFT,
    BatchNorm,
    factor,
    finalize_channels,
    finalize_channels_backward,
    input_gradient,
    own_channels,
    store_partials,
)
from .blocks import Value, block_at, count_rows, locate
from .wgrad import MARGIN, wgrad

_BLOCK, _DEPTH = tl.constexpr(64), tl.constexpr(32)
_INPUTS_AT_ONCE = tl.constexpr(256)
_BIAS_ROWS, _BIAS_COLUMNS = tl.constexpr(256), tl.constexpr(16)
# The feedback is a mean over the rows, and would underflow in fp16. It is kept as a sum, over this.
_HEADROOM = 64


class FoldedConv:
    """Holds what its backward pass needs."""

    def __init__(self, x: Tensor, weight: Tensor, norm: BatchNorm, training: bool) -> None:
        self._x, self._weight, self._norm = x, weight, norm
        self._rows = count_rows(x)
        partials = self._project() if training else None

        folded = torch.empty_like(weight)
        arguments = norm.forward_arguments(partials, self._rows)
        _fold[norm.grid](*arguments, weight, folded, weight.shape[1])
        self.affine = gemm.Affine(x, folded, norm.factors[SHIFT.value])

    def backward(
        self, gradient: Tensor, z: Tensor | None = None, factors: Tensor | None = None
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        """dW, dx, and the backward partial sums of the norm that made x from `z`, if one did."""
        weight, norm, rows = self._weight, self._norm, self._rows
        outputs, inputs = weight.shape
        products = wgrad(gradient, self._x, margin=True)
        partials = weight.new_empty(2, outputs, 1, dtype=torch.float32)
        _gradient_sums[norm.grid](weight, products, norm.factors, partials, outputs, inputs)

        weight_grad = torch.empty_like(weight, dtype=torch.float32)
        sloped = torch.empty_like(weight)
        upscale = max(rows / _HEADROOM, 1.0)
        _fold_backward[norm.grid](
            *norm.backward_arguments(partials, rows),
            plain=weight,
            gram=self._gram,
            projected=self._projected,
            z_mean=self._z_mean,
            products=products,
            weight_grad=weight_grad,
            sloped=sloped,
            upscale=upscale,
            inputs=inputs,
        )

        feedback = sloped.T @ weight
        bias = weight.new_empty(inputs, dtype=torch.float32)
        _dgrad_bias[(inputs // _BIAS_COLUMNS.value,)](
            plain=weight,
            folded=self.affine.weight,
            feedback=feedback,
            unscale=1 / upscale,
            gram=self._gram,
            products=products,
            z_mean=self._z_mean,
            factors=norm.factors,
            bias=bias,
            rows=rows,
            outputs=outputs,
            inputs=inputs,
        )
        dx, earlier_partials = gemm.dgrad_folded(
            gradient, self.affine.weight, self._x, feedback, 1 / upscale, bias, z, factors
        )
        return weight_grad, dx, earlier_partials

    def _project(self) -> Tensor:
        """Keeps P and mean(z), and returns the forward partial sums."""
        weight = self._weight
        outputs, inputs = weight.shape
        blocks = inputs // _BLOCK.value
        self._gram = wgrad(self._x, margin=True)
        self._projected = torch.empty_like(weight, dtype=torch.float32)
        self._z_mean = weight.new_empty(outputs, dtype=torch.float32)
        partials = weight.new_empty(2, outputs, blocks, dtype=torch.float64)
        _project[(outputs // _BLOCK.value * blocks,)](
            weight, self._gram, self._projected, self._z_mean, partials, self._rows, outputs, inputs
        )
        return partials


@triton.jit
def _margin(table: Value, row: Value, inputs: Value) -> Value:
    """Of a `wgrad` with a margin: the sum of a column of its left operand."""
    return table + (row * (inputs + MARGIN) + inputs)


@triton.jit(do_not_specialize=["rows"])
def _project(
    plain: Value, gram: Value, projected: Value, z_mean: Value, partials: Value, rows: Value,
    outputs: Value, inputs: Value,
) -> None:  # fmt: skip
    top, left = locate(tl.program_id(0), inputs, _BLOCK, _BLOCK)
    own_mean = tl.load(_margin(gram, left + tl.arange(0, _BLOCK), inputs))[None, :] / rows
    total = tl.zeros((_BLOCK, _BLOCK), tl.float32)
    weighted_means = tl.zeros((_BLOCK, _DEPTH), tl.float32)
    for done in range(0, inputs, _DEPTH):
        x_mean = tl.load(_margin(gram, done + tl.arange(0, _DEPTH), inputs)) / rows
        moments = tl.load(block_at(gram, inputs + MARGIN, done, left, _DEPTH, _BLOCK)) / rows
        # Centred before the product, whose rounding would otherwise be that of the squared means.
        covariance = moments - x_mean[:, None] * own_mean
        weight = tl.load(block_at(plain, inputs, top, done, _BLOCK, _DEPTH)).to(tl.float32)
        total = tl.dot(weight, covariance, total, input_precision="tf32x3")
        weighted_means += weight * x_mean[None, :]
    tl.store(block_at(projected, inputs, top, left, _BLOCK, _BLOCK), total)

    channel = top + tl.arange(0, _BLOCK)
    mean = tl.sum(weighted_means, 1)
    if left == 0:
        tl.store(z_mean + channel, mean)
    own_weight = tl.load(block_at(plain, inputs, top, left, _BLOCK, _BLOCK)).to(tl.float32)
    variance_part = tl.sum(total * own_weight, 1).to(tl.float64)
    mean_part = tl.where(left == 0, mean, 0).to(tl.float64)
    sums, squares = mean_part * rows, (variance_part + mean_part * mean_part) * rows
    store_partials(partials, sums, squares, channel, outputs, left // _BLOCK, inputs // _BLOCK)


@triton.jit(do_not_specialize=["blocks", "rows"])
def _fold(
    partials: Value, blocks: Value, weight: Value, bias: Value, running_mean: Value,
    running_var: Value, factors: Value, rows: Value, bessel: Value, outputs: Value, plain: Value,
    folded: Value, inputs: Value,
) -> None:  # fmt: skip
    scale = finalize_channels(
        partials, blocks, weight, bias, running_mean, running_var, factors, rows, bessel, outputs
    )
    for done in range(0, inputs, _INPUTS_AT_ONCE):
        column = done + tl.arange(0, _INPUTS_AT_ONCE)[None, :]
        place, inside = own_channels() * inputs + column, column < inputs
        tl.store(folded + place, scale * tl.load(plain + place, inside).to(tl.float32), inside)


@triton.jit
def _gradient_sums(
    plain: Value, products: Value, factors: Value, partials: Value, outputs: Value, inputs: Value
) -> None:
    channel = own_channels()
    total = tl.load(_margin(products, channel, inputs))
    centred = -factor(factors, MEAN, channel, outputs) * total
    for done in range(0, inputs, _INPUTS_AT_ONCE):
        column = done + tl.arange(0, _INPUTS_AT_ONCE)[None, :]
        weight = tl.load(plain + (channel * inputs + column), column < inputs, 0).to(tl.float32)
        product = tl.load(products + (channel * (inputs + MARGIN) + column), column < inputs, 0)
        centred += tl.sum(product * weight, 1, keep_dims=True)
    store_partials(partials, total, centred, channel, outputs, 0, 1)


@triton.jit(do_not_specialize=["blocks", "rows"])
def _fold_backward(
    partials: Value, blocks: Value, factors: Value, rows: Value, outputs: Value, plain: Value,
    gram: Value, projected: Value, z_mean: Value, products: Value, weight_grad: Value,
    sloped: Value, upscale: Value, inputs: Value,
) -> None:  # fmt: skip
    channel = own_channels()
    scale, slope, offset = finalize_channels_backward(partials, blocks, factors, rows, outputs)
    constant = slope * tl.load(z_mean + channel) + offset
    for done in range(0, inputs, _INPUTS_AT_ONCE):
        column = done + tl.arange(0, _INPUTS_AT_ONCE)[None, :]
        inside = column < inputs
        place = channel * inputs + column
        grad = scale * tl.load(products + (channel * (inputs + MARGIN) + column), inside)
        grad += slope * rows * tl.load(projected + place, inside)
        grad += constant * tl.load(_margin(gram, column, inputs), inside)
        tl.store(weight_grad + place, grad, inside)
        weight = tl.load(plain + place, inside).to(tl.float32)
        tl.store(sloped + place, slope * upscale * weight, inside)


@triton.jit(do_not_specialize=["rows"])
def _dgrad_bias(
    plain: Value, folded: Value, feedback: Value, unscale: Value, gram: Value, products: Value,
    z_mean: Value, factors: Value, bias: Value, rows: Value, outputs: Value, inputs: Value,
) -> None:  # fmt: skip
    column = tl.program_id(0) * _BIAS_COLUMNS + tl.arange(0, _BIAS_COLUMNS)
    total = tl.zeros((_BIAS_ROWS, _BIAS_COLUMNS), tl.float32)
    for done in range(0, outputs, _BIAS_ROWS):
        row = done + tl.arange(0, _BIAS_ROWS)[:, None]
        channel = tl.minimum(row, outputs - 1)
        g_mean = tl.load(_margin(products, channel, inputs)) / rows
        dz_mean = input_gradient(g_mean, tl.load(z_mean + channel), factors, channel, outputs)
        place = row * inputs + column[None, :]
        total += dz_mean * tl.load(plain + place, row < outputs, 0).to(tl.float32)
        total -= g_mean * tl.load(folded + place, row < outputs, 0).to(tl.float32)

    for done in range(0, inputs, _BIAS_ROWS):
        row = done + tl.arange(0, _BIAS_ROWS)[:, None]
        x_mean = tl.load(_margin(gram, row, inputs), row < inputs, 0) / rows
        block = tl.load(feedback + (row * inputs + column[None, :]), row < inputs, 0)
        total -= x_mean * unscale * block.to(tl.float32)
    tl.store(bias + column, tl.sum(total, 0))
