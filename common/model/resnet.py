"""ResNet-50 v1.5 as a table that both engines build from. Names and shapes are torchvision's."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

State = dict[str, np.ndarray]
Shapes = dict[str, tuple[int, ...]]


class Stage(NamedTuple):
    width: int  # of its blocks' 3x3 convolutions
    blocks: int
    stride: int


RESNET50_STAGES = (Stage(64, 3, 1), Stage(128, 4, 2), Stage(256, 6, 2), Stage(512, 3, 2))
MAX_CLASSES = 1 << 20
EXPANSION = 4
TOTAL_STRIDE = 32  # an image this large is one pixel in the last stage
NORM_PARTS = ("weight", "bias", "running_mean", "running_var")
DENSE = ("fc.weight", "fc.bias")
BN_EPSILON = 1e-5
BN_DECAY = 0.9
DENSE_INITIAL_STD = 0.01
PIXEL_MEAN = (255 * 0.485, 255 * 0.456, 255 * 0.406)
PIXEL_STD = (255 * 0.229, 255 * 0.224, 255 * 0.225)


@dataclass(frozen=True)
class ConvNorm:
    """A convolution without bias, padded to keep its size, and the batch norm after it."""

    conv: str
    norm: str
    inputs: int
    outputs: int
    kernel: int
    stride: int = 1

    @property
    def padding(self) -> int:
        return self.kernel // 2

    def output_size(self, input_size: int) -> int:
        return (input_size - 1) // self.stride + 1

    def flops(self, input_size: int) -> int:
        """Of one image's forward convolution."""
        return 2 * (self.output_size(input_size) * self.kernel) ** 2 * self.inputs * self.outputs


@dataclass(frozen=True)
class Block:
    """relu(last(relu(middle(relu(first(x))))) + shortcut(x))"""

    first: ConvNorm
    middle: ConvNorm
    last: ConvNorm
    shortcut: ConvNorm | None


@dataclass(frozen=True)
class Network:
    classes: int
    stages: tuple[Stage, ...] = RESNET50_STAGES

    @property
    def stem(self) -> ConvNorm:
        return ConvNorm("conv1", "bn1", 3, self.stages[0].width, kernel=7, stride=2)

    @cached_property
    def blocks(self) -> list[Block]:
        blocks = []
        inputs = self.stem.outputs
        for number, stage in enumerate(self.stages, start=1):
            for index in range(stage.blocks):
                blocks.append(_block(f"layer{number}.{index}", inputs, stage, is_first=index == 0))
                inputs = stage.width * EXPANSION
        return blocks

    @cached_property
    def units(self) -> list[ConvNorm]:
        units = [self.stem]
        for block in self.blocks:
            units += [block.first, block.middle, block.last]
            if block.shortcut:
                units.append(block.shortcut)
        return units

    def truncated(self, most_blocks: int) -> "Network":
        """With only the first blocks of each stage. Its tensors keep their names."""
        stages = (stage._replace(blocks=min(stage.blocks, most_blocks)) for stage in self.stages)
        return Network(self.classes, tuple(stages))

    @property
    def late_blocks(self) -> list[Block]:
        """The later half of the stages: 94% of the weights, and half of the backward pass."""
        early_stages = self.stages[: len(self.stages) // 2]
        return self.blocks[sum(stage.blocks for stage in early_stages) :]

    @cached_property
    def late_parameters(self) -> list[str]:
        names = list(self.parameters)
        return names[names.index(f"{self.late_blocks[0].first.conv}.weight") :]

    @property
    def features(self) -> int:
        return self.blocks[-1].last.outputs

    @cached_property
    def parameters(self) -> Shapes:
        """The trained tensors, in the order of the forward pass."""
        shapes: Shapes = {}
        for unit in self.units:
            shapes[f"{unit.conv}.weight"] = (unit.outputs, unit.inputs, unit.kernel, unit.kernel)
            shapes[f"{unit.norm}.weight"] = shapes[f"{unit.norm}.bias"] = (unit.outputs,)
        return shapes | {"fc.weight": (self.classes, self.features), "fc.bias": (self.classes,)}

    @cached_property
    def bn_stats(self) -> Shapes:
        return {
            f"{unit.norm}.running_{kind}": (unit.outputs,)
            for unit in self.units
            for kind in ("mean", "var")
        }

    @property
    def tensors(self) -> Shapes:
        return self.parameters | self.bn_stats

    def flops(self, image_size: int, training: bool = True) -> int:
        """Of one image's convolutions and dense layer, as if computed directly."""
        stem = self.stem.flops(image_size)
        size = (self.stem.output_size(image_size) + 1) // 2  # after the max pool

        rest = 2 * self.features * self.classes
        for block in self.blocks:
            rest += block.first.flops(size) + block.middle.flops(size)
            if block.shortcut:
                rest += block.shortcut.flops(size)
            size = block.middle.output_size(size)
            rest += block.last.flops(size)

        # Training adds a dgrad and a wgrad of the same cost, but pixels need no dgrad.
        return 2 * stem + 3 * rest if training else stem + rest

    def initial_state(self, seed: int, zero_gamma: bool = False, init: str = "mlperf") -> State:
        """He normal by fan-in. `zero_gamma` silences each block."""
        random = np.random.default_rng(seed)
        state = {}
        for name, shape in self.tensors.items():
            if is_matrix(shape):
                std = math.sqrt(2 / math.prod(shape[1:]))
                if name == "fc.weight" and init == "mlperf":
                    std = DENSE_INITIAL_STD
                state[name] = random.standard_normal(shape, np.float32) * np.float32(std)
            elif name.endswith("weight") and init == "mosaic":
                state[name] = random.random(shape, np.float32)
            elif name.endswith(("weight", "running_var")):
                state[name] = np.ones(shape, np.float32)
            else:
                state[name] = np.zeros(shape, np.float32)

        if zero_gamma:
            for block in self.blocks:
                state[f"{block.last.norm}.weight"][:] = 0
        return state


def is_matrix(shape: tuple[int, ...]) -> bool:
    """Convolution and dense weights. Only they get a trust ratio or drop to 16 bits."""
    return len(shape) > 1


def is_finite(state: State) -> bool:
    return all(np.isfinite(value).all() for value in state.values())


def pack_bn_stats(bn_stats: State) -> np.ndarray:
    return np.concatenate(list(bn_stats.values()))


def unpack_bn_stats(packed: np.ndarray, network: Network) -> State:
    ends = np.cumsum([length for (length,) in network.bn_stats.values()])
    return dict(zip(network.bn_stats, np.split(packed, ends[:-1]), strict=True))


def _block(name: str, inputs: int, stage: Stage, is_first: bool) -> Block:
    """A stage's first block changes the shape, so it has the stride and a projection shortcut."""
    width = stage.width
    outputs = width * EXPANSION
    stride = stage.stride if is_first else 1
    shortcut = ConvNorm(f"{name}.downsample.0", f"{name}.downsample.1", inputs, outputs, 1, stride)
    return Block(
        ConvNorm(f"{name}.conv1", f"{name}.bn1", inputs, width, 1),
        ConvNorm(f"{name}.conv2", f"{name}.bn2", width, width, 3, stride),
        ConvNorm(f"{name}.conv3", f"{name}.bn3", width, outputs, 1),
        shortcut if is_first else None,
    )
