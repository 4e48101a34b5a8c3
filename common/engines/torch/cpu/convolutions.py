"""Convolutions of NHWC tensors: rn50's own, or oneDNN's for a CPU's bf16 matrix unit."""

from typing import Any

import torch
from torch import Tensor

from ....hardware import cpu_has_matrix_unit
from ....resnet import PIXEL_MEAN, PIXEL_STD, ConvNorm
from ...kernels.convolutions import choose
from .memory import shown

LEFT_TO_ONEDNN = [torch.bfloat16] * cpu_has_matrix_unit()


def forward(unit: ConvNorm, x: Tensor, weight: Tensor) -> Tensor:
    if weight.dtype in LEFT_TO_ONEDNN:
        return _nhwc(torch.convolution(*_operands(unit, x, weight)))
    side = unit.output_side(x.shape[1])
    out = weight.new_empty(len(x), side, side, unit.outputs)
    choose(unit, shown(x)).forward(shown(x), shown(weight), shown(out))
    return out


def backward(
    unit: ConvNorm,
    x: Tensor,
    weight: Tensor,
    gradient: Tensor,
    sums: Tensor,
    add: bool,
    into: Tensor | None,
) -> Tensor:
    """Writes or adds the weights' gradient to `sums`, and returns the input's. That is added to
    `into`, or without one may take the memory of `x`. Pixels get no gradient."""
    if weight.dtype not in LEFT_TO_ONEDNN:
        out = x if into is None else into
        choose(unit, shown(x)).backward(
            shown(x), shown(weight), shown(gradient), shown(sums), shown(out), add, into is not None
        )
        return out
    wanted = [x.dtype != torch.uint8, True, False]
    inputs, weights, _ = torch.ops.aten.convolution_backward(
        gradient.permute(0, 3, 1, 2), *_operands(unit, x, weight), wanted
    )
    (sums.add_ if add else sums.copy_)(weights.permute(0, 2, 3, 1))
    if not wanted[0]:
        return x
    return _nhwc(inputs) if into is None else into.add_(_nhwc(inputs))


def _operands(unit: ConvNorm, x: Tensor, weight: Tensor) -> tuple[Any, ...]:
    if x.dtype == torch.uint8:
        x = (x - torch.tensor(PIXEL_MEAN)).div_(torch.tensor(PIXEL_STD)).to(weight.dtype)
    geometry = ([unit.stride] * 2, [unit.padding] * 2, [1, 1], False, [0, 0], 1)
    return x.permute(0, 3, 1, 2), weight.permute(0, 3, 1, 2), None, *geometry


def _nhwc(x: Tensor) -> Tensor:
    return x.permute(0, 2, 3, 1).contiguous()
