"""From pixels to the last block's outputs and back, with gradients written over activations."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from ...resnet import NORM_PARTS, Block, ConvNorm, Network, State
from . import pooling
from .convolutions import Convolutions
from .norms import Normed
from .simd import empty_like, use_threads


@dataclass(frozen=True)
class _Saved:
    """What a block keeps for its backward pass. Its inner activations are made again there."""

    x: np.ndarray
    first: Normed
    middle: Normed
    last: Normed
    shortcut: Normed | None
    y: np.ndarray


class FusedTrunk:
    """Activations are NHWC, and convolution weights outputs x H x W x inputs."""

    def __init__(self, network: Network, threads: int, convolutions: Convolutions) -> None:
        use_threads(threads)
        self._network, self._convolutions = network, convolutions
        self._saved: list[_Saved] = []
        self._stem: list[tuple[np.ndarray, Normed, np.ndarray]] = []

    @np.errstate(all="ignore")  # NaNs are for the meter to report
    def forward(self, pixels: np.ndarray, tensors: State, training: bool) -> np.ndarray:
        self._tensors, images = tensors, np.ascontiguousarray(pixels)
        stem = self._conv_norm(images, self._network.stem, training)
        x, choices = pooling.pool(stem)
        self._stem, self._saved = [(images, stem, choices)] * training, []
        del stem, choices
        for block in self._network.blocks:
            x = self._block(x, block, training)
        return x

    @np.errstate(all="ignore")
    def backward(
        self,
        gradient: np.ndarray,
        sums: State,
        add: bool,
        late_done: Callable[[], None] = lambda: None,
    ) -> None:
        """Writes or adds every weight's gradient to `sums`."""
        self._sums, self._add = sums, add
        for block in reversed(self._network.blocks):
            gradient = self._block_backward(gradient, block, self._saved.pop())
            if block is self._network.late_blocks[0]:
                late_done()
        (images, normed, choices), stem = self._stem.pop(), self._network.stem
        self._norm_backward(stem, normed, pooling.unpool(gradient, choices, normed.z))
        self._conv_backward(stem, images, normed)

    def _block(self, x: np.ndarray, block: Block, training: bool) -> np.ndarray:
        def room(normed: Normed) -> np.ndarray:
            return empty_like(normed.z) if training else normed.z

        first = self._conv_norm(x, block.first, training)
        middle = self._conv_norm(first.activate(room(first)), block.middle, training)
        last = self._conv_norm(middle.activate(room(middle)), block.last, training)
        shortcut = self._conv_norm(x, block.shortcut, training) if block.shortcut else None
        y = last.activate(room(last), shortcut or x)
        if training:
            self._saved.append(_Saved(x, first, middle, last, shortcut, y))
        return y

    def _block_backward(self, gradient: np.ndarray, block: Block, saved: _Saved) -> np.ndarray:
        self._norm_backward(block.last, saved.last, gradient, gate=saved.y)
        for unit, normed, before, earlier in (
            (block.last, saved.last, block.middle, saved.middle),
            (block.middle, saved.middle, block.first, saved.first),
        ):
            inner = self._conv_backward(unit, earlier.activate(empty_like(earlier.z)), normed)
            self._norm_backward(before, earlier, inner, own_relu=True)
        if block.shortcut and saved.shortcut:
            self._norm_backward(block.shortcut, saved.shortcut, gradient)
            zeros = empty_like(saved.x)  # x is still needed, so nothing may replace it
            zeros.fill(0)
            gradient = self._conv_backward(block.shortcut, saved.x, saved.shortcut, zeros)
        return self._conv_backward(block.first, saved.x, saved.first, gradient)

    def _conv_norm(self, x: np.ndarray, unit: ConvNorm, training: bool) -> Normed:
        z = self._convolutions.forward(unit, x, self._tensors[f"{unit.conv}.weight"])
        return Normed.of(z, [self._tensors[f"{unit.norm}.{part}"] for part in NORM_PARTS], training)

    def _conv_backward(
        self, unit: ConvNorm, x: np.ndarray, normed: Normed, into: np.ndarray | None = None
    ) -> np.ndarray:
        weight, sums = (table[f"{unit.conv}.weight"] for table in (self._tensors, self._sums))
        return self._convolutions.backward(unit, x, weight, normed.z, sums, self._add, into)

    def _norm_backward(
        self,
        unit: ConvNorm,
        normed: Normed,
        gradient: np.ndarray,
        gate: np.ndarray | None = None,
        own_relu: bool = False,
    ) -> None:
        for part, found in zip(NORM_PARTS, normed.backward(gradient, gate, own_relu), strict=False):
            sums = self._sums[f"{unit.norm}.{part}"]
            sums[:] = sums + found if self._add else found
