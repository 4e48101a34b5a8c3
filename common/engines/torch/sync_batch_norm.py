"""Batch norm over a group of ranks, for the plain trunk. PyTorch's own runs only on a GPU."""

from typing import Any

import torch
from torch import Tensor, distributed, nn
from torch.nn.modules._functions import SyncBatchNorm

from ...model.resnet import BN_DECAY, BN_EPSILON


class _MeanOverRanks(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, values: Tensor, group: distributed.ProcessGroup) -> Tensor:
        context.group = group
        mean = values / group.size()
        distributed.all_reduce(mean, group=group)
        return mean

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return _MeanOverRanks.apply(gradient, context.group), None


def sync_batch_norm(x: Tensor, norm: nn.BatchNorm2d, group: distributed.ProcessGroup) -> Tensor:
    assert norm.running_mean is not None and norm.running_var is not None
    if x.is_cuda:
        return SyncBatchNorm.apply(
            x,
            norm.weight,
            norm.bias,
            norm.running_mean,
            norm.running_var,
            norm.eps,
            norm.momentum,
            group,
            group.size(),
        )

    wide = x.float()
    variance, mean = (part.double() for part in torch.var_mean(wide, (0, 2, 3), correction=0))
    mean, square = _MeanOverRanks.apply(torch.stack((mean, variance + mean * mean)), group)
    variance = (square - mean * mean).float()
    mean = mean.float()

    with torch.no_grad():
        count = x.numel() // len(mean) * group.size()
        norm.running_mean.lerp_(mean, 1 - BN_DECAY)
        norm.running_var.lerp_(variance * count / (count - 1), 1 - BN_DECAY)

    scale = norm.weight * (variance + BN_EPSILON).rsqrt()
    normalized = (wide - mean[:, None, None]) * scale[:, None, None] + norm.bias[:, None, None]
    return normalized.to(x.dtype)
