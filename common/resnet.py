"""ResNet-50 v1.5 as a table that both engines build from. Names and shapes are torchvision's."""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np

State = dict[str, np.ndarray]
Shapes = dict[str, tuple[int, ...]]

# (bottleneck width, blocks, stride) of each stage.
RESNET50_STAGES = ((64, 3, 1), (128, 4, 2), (256, 6, 2), (512, 3, 2))
EXPANSION = 4
NORM_PARTS = ("weight", "bias", "running_mean", "running_var")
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

    def output_side(self, side: int) -> int:
        return (side - 1) // self.stride + 1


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
    stages: tuple[tuple[int, int, int], ...] = RESNET50_STAGES

    @property
    def stem(self) -> ConvNorm:
        return ConvNorm("conv1", "bn1", 3, self.stages[0][0], kernel=7, stride=2)

    @cached_property
    def blocks(self) -> list[Block]:
        blocks = []
        inputs = self.stem.outputs
        for stage, (width, count, stride) in enumerate(self.stages, start=1):
            for index in range(count):
                blocks.append(_block(f"layer{stage}.{index}", inputs, width, stride, index == 0))
                inputs, stride = width * EXPANSION, 1
        return blocks

    @cached_property
    def units(self) -> list[ConvNorm]:
        parts = (part for b in self.blocks for part in (b.first, b.middle, b.last, b.shortcut))
        return [self.stem, *filter(None, parts)]

    @property
    def first_blocks(self) -> "Network":
        """With one block a stage. Its tensors keep their names."""
        return Network(self.classes, tuple((width, 1, stride) for width, _, stride in self.stages))

    @property
    def late_blocks(self) -> list[Block]:
        """The later half of the stages: 94% of the weights, and half of the backward pass."""
        return self.blocks[sum(count for _, count, _ in self.stages[: len(self.stages) // 2]) :]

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
    def statistics(self) -> Shapes:
        return {
            f"{unit.norm}.running_{kind}": (unit.outputs,)
            for unit in self.units
            for kind in ("mean", "var")
        }

    @property
    def tensors(self) -> Shapes:
        return self.parameters | self.statistics

    def flops(self, side: int, training: bool = True) -> int:
        """Of one image's convolutions and dense layer, as if computed directly."""

        def forward(unit: ConvNorm, side: int) -> int:
            return 2 * (unit.output_side(side) * unit.kernel) ** 2 * unit.inputs * unit.outputs

        stem, rest = forward(self.stem, side), 2 * self.features * self.classes
        side = (self.stem.output_side(side) + 1) // 2
        for block in self.blocks:
            rest += sum(forward(u, side) for u in (block.first, block.middle, block.shortcut) if u)
            side = block.middle.output_side(side)
            rest += forward(block.last, side)
        return 2 * stem + 3 * rest if training else stem + rest  # pixels need no gradient

    def initial_state(self, seed: int, zero_gamma: bool = False) -> State:
        """The MLPerf initialisation: He normal by fan-in. `zero_gamma` silences each block."""
        random = np.random.default_rng(seed)
        state = {}
        for name, shape in self.tensors.items():
            if is_matrix(shape):
                fan_in = math.prod(shape[1:])
                std = DENSE_INITIAL_STD if name == "fc.weight" else math.sqrt(2 / fan_in)
                state[name] = random.standard_normal(shape, np.float32) * np.float32(std)
            else:
                state[name] = np.full(shape, name.endswith(("weight", "var")), np.float32)
        for block in self.blocks * zero_gamma:
            state[f"{block.last.norm}.weight"][:] = 0
        return state


def is_matrix(shape: tuple[int, ...]) -> bool:
    """Convolution and dense weights. Only they get a trust ratio or drop to 16 bits."""
    return len(shape) > 1


def pack_statistics(statistics: State) -> np.ndarray:
    return np.concatenate(list(statistics.values()))


def unpack_statistics(packed: np.ndarray, network: Network) -> State:
    ends = np.cumsum([length for (length,) in network.statistics.values()])
    return dict(zip(network.statistics, np.split(packed, ends[:-1]), strict=True))


def _block(name: str, inputs: int, width: int, stride: int, projects: bool) -> Block:
    outputs = width * EXPANSION
    shortcut = ConvNorm(f"{name}.downsample.0", f"{name}.downsample.1", inputs, outputs, 1, stride)
    return Block(
        ConvNorm(f"{name}.conv1", f"{name}.bn1", inputs, width, 1),
        ConvNorm(f"{name}.conv2", f"{name}.bn2", width, width, 3, stride),
        ConvNorm(f"{name}.conv3", f"{name}.bn3", width, outputs, 1),
        shortcut if projects else None,
    )
