"""The library's convolution and its two gradients, on NHWC activations and without autograd."""

from typing import Any

import torch
from torch import Tensor


def convolve(x: Tensor, weight: Tensor, stride: int = 1, padding: int = 0) -> Tensor:
    return to_nhwc(torch.convolution(*_operands(x, weight, stride, padding)))


def convolve_dgrad(
    gradient: Tensor, x: Tensor, weight: Tensor, stride: int = 1, padding: int = 0
) -> Tensor:
    dx, _, _ = torch.ops.aten.convolution_backward(
        to_nchw(gradient), *_operands(x, weight, stride, padding), [True, False, False]
    )
    return to_nhwc(dx)


def convolve_wgrad(
    gradient: Tensor, x: Tensor, weight: Tensor, stride: int = 1, padding: int = 0
) -> Tensor:
    """In the weight's shape, and channels-last in memory."""
    _, weight_grad, _ = torch.ops.aten.convolution_backward(
        to_nchw(gradient), *_operands(x, weight, stride, padding), [False, True, False]
    )
    return weight_grad.contiguous(memory_format=torch.channels_last)


def safe_stride(input_size: int, stride: int) -> int:
    """On one pixel all strides agree, but oneDNN's strided bf16 weight gradient holds garbage."""
    return stride if input_size > 1 else 1


def to_nhwc(x: Tensor) -> Tensor:
    return x.permute(0, 2, 3, 1).contiguous()


def to_nchw(x: Tensor) -> Tensor:
    """A view, which stays channels-last in memory."""
    return x.permute(0, 3, 1, 2)


def _operands(x: Tensor, weight: Tensor, stride: int, padding: int) -> tuple[Any, ...]:
    bias = None
    dilation = [1, 1]
    transposed = False
    output_padding = [0, 0]
    groups = 1
    return (
        to_nchw(x),
        weight,
        bias,
        [safe_stride(x.shape[1], stride)] * 2,
        [padding] * 2,
        dilation,
        transposed,
        output_padding,
        groups,
    )
