"""The architecture table as an `nn.Module` with torchvision's parameter names."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from ...model.resnet import BN_DECAY, BN_EPSILON, PIXEL_MEAN, PIXEL_STD, Block, ConvNorm, Network
from .convolution import safe_stride
from .sync_batch_norm import sync_batch_norm


class BatchNorm(nn.BatchNorm2d):
    def __init__(self, channels: int) -> None:
        super().__init__(channels, eps=BN_EPSILON, momentum=1 - BN_DECAY)
        self.num_batches_tracked = None  # unused with a fixed momentum, yet a kernel a step


class ResNet(nn.Module):
    """head(late(early(uint8 NHWC pixels))) gives fp32 logits. Its weights start uninitialised."""

    pixel_mean: Tensor
    pixel_std: Tensor

    def __init__(self, network: Network, dtype: torch.dtype, device: torch.device) -> None:
        super().__init__()
        self.network = network
        self.dtype = dtype
        self.bn_group: torch.distributed.ProcessGroup | None = None

        self._layers: dict[str, nn.Module] = {}
        with torch.device("meta"):
            for unit in network.units:
                conv = nn.Conv2d(
                    unit.inputs,
                    unit.outputs,
                    unit.kernel,
                    unit.stride,
                    unit.padding,
                    bias=False,
                    dtype=dtype,
                )
                self._add(unit.conv, conv)
                self._add(unit.norm, BatchNorm(unit.outputs))
            self.fc = nn.Linear(network.features, network.classes)
            self.fc.weight = nn.Parameter(self.fc.weight.to(dtype))
        self.to(memory_format=torch.channels_last).to_empty(device=device)
        for name, values in (("pixel_mean", PIXEL_MEAN), ("pixel_std", PIXEL_STD)):
            self.register_buffer(name, torch.tensor(values, device=device), persistent=False)

        self._stem = network.stem
        self._late_blocks = network.late_blocks
        self._early_blocks = network.blocks[: -len(self._late_blocks)]

    def early(self, images: Tensor) -> Tensor:
        x = ((images - self.pixel_mean) / self.pixel_std).to(self.dtype).permute(0, 3, 1, 2)
        x = functional.max_pool2d(self._conv_norm(x, self._stem).relu_(), 3, stride=2, padding=1)
        return self._through(x, self._early_blocks)

    def late(self, x: Tensor) -> Tensor:
        return functional.adaptive_avg_pool2d(self._through(x, self._late_blocks), 1).flatten(1)

    def head(self, features: Tensor) -> Tensor:
        return functional.linear(features, self.fc.weight).float() + self.fc.bias

    def _through(self, x: Tensor, blocks: list[Block]) -> Tensor:
        for block in blocks:
            y = self._conv_norm(x, block.first).relu_()
            y = self._conv_norm(y, block.middle).relu_()
            y = self._conv_norm(y, block.last)
            shortcut = self._conv_norm(x, block.shortcut) if block.shortcut else x
            x = y.add_(shortcut).relu_()
        return x

    def _conv_norm(self, x: Tensor, unit: ConvNorm) -> Tensor:
        conv = self._layers[unit.conv]
        assert isinstance(conv, nn.Conv2d)
        x = functional.conv2d(
            x, conv.weight, None, safe_stride(x.shape[-1], unit.stride), unit.padding
        )
        norm = self._layers[unit.norm]
        if self.training and self.bn_group is not None:
            assert isinstance(norm, BatchNorm)
            return sync_batch_norm(x, norm, self.bn_group)
        return norm(x)

    def _add(self, name: str, layer: nn.Module) -> None:
        *path, leaf = name.split(".")
        parent: nn.Module = self
        for part in path:
            if not hasattr(parent, part):
                parent.add_module(part, nn.Module())
            parent = parent.get_submodule(part)
        parent.add_module(leaf, layer)
        self._layers[name] = layer
