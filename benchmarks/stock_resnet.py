"""ResNet-50 from PyTorch's stock layers, as torchvision has it (which is not always here)."""

from torch import nn

from common.model.resnet import Network


def conv_norm(unit):
    conv = nn.Conv2d(unit.inputs, unit.outputs, unit.kernel, unit.stride, unit.padding, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(unit.outputs))


class Bottleneck(nn.Module):
    def __init__(self, block):
        super().__init__()
        self.first = conv_norm(block.first)
        self.middle = conv_norm(block.middle)
        self.last = conv_norm(block.last)
        self.shortcut = conv_norm(block.shortcut) if block.shortcut else nn.Identity()

    def forward(self, x):
        y = self.last(self.middle(self.first(x).relu_()).relu_())
        return y.add_(self.shortcut(x)).relu_()


def resnet50():
    network = Network(1000)
    return nn.Sequential(
        conv_norm(network.stem),
        nn.ReLU(inplace=True),
        nn.MaxPool2d(3, stride=2, padding=1),
        *map(Bottleneck, network.blocks),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(network.features, network.classes),
    )
