"""From pixels to the last block's outputs and back, with gradients written over activations."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ....model.resnet import NORM_PARTS, Block, ConvNorm, Network, State
from . import pooling
from .batch_norm import BatchNorm
from .convolutions import Convolutions
from .simd import empty_like, use_threads


@dataclass(frozen=True)
class _Saved:
    """What a block keeps for its backward pass. Its inner activations are made again there."""

    x: np.ndarray
    first: BatchNorm
    middle: BatchNorm
    last: BatchNorm
    shortcut: BatchNorm | None
    y: np.ndarray


class _SavedStem(NamedTuple):
    images: np.ndarray
    norm: BatchNorm
    choices: np.ndarray


class FusedPasses:
    """Activations are NHWC, and convolution weights outputs x H x W x inputs."""

    def __init__(self, network: Network, threads: int, convolutions: Convolutions) -> None:
        use_threads(threads)
        self._network = network
        self._convolutions = convolutions
        self._saved: list[_Saved] = []
        self._stem: _SavedStem | None = None

    @np.errstate(all="ignore")  # NaNs are for the meter to report
    def forward(self, pixels: np.ndarray, tensors: State, training: bool) -> np.ndarray:
        self._tensors = tensors
        self.discard()
        x = self._stem_forward(np.ascontiguousarray(pixels), training)
        for block in self._network.blocks:
            x = self._block(x, block, training)
        return x

    @np.errstate(all="ignore")
    def backward(
        self,
        gradient: np.ndarray,
        grads: State,
        add: bool,
        late_done: Callable[[], None] = lambda: None,
    ) -> None:
        """Writes or adds every weight's gradient to `grads`."""
        self._grads = grads
        self._add = add
        for block in reversed(self._network.blocks):
            gradient = self._block_backward(gradient, block, self._saved.pop())
            if block is self._network.late_blocks[0]:
                late_done()
        self._stem_backward(gradient)

    def discard(self) -> None:
        self._saved = []
        self._stem = None

    def _stem_forward(self, images: np.ndarray, training: bool) -> np.ndarray:
        norm = self._conv_norm(images, self._network.stem, training)
        x, choices = pooling.pool(norm)
        self._stem = _SavedStem(images, norm, choices) if training else None
        return x

    def _stem_backward(self, gradient: np.ndarray) -> None:
        assert self._stem
        images, norm, choices = self._stem
        self._stem = None
        self._norm_backward(self._network.stem, norm, pooling.unpool(gradient, choices, norm.z))
        self._conv_backward(self._network.stem, images, norm)

    def _block(self, x: np.ndarray, block: Block, training: bool) -> np.ndarray:
        def output_of(norm: BatchNorm) -> np.ndarray:
            return empty_like(norm.z) if training else norm.z

        first = self._conv_norm(x, block.first, training)
        middle = self._conv_norm(first.activate(output_of(first)), block.middle, training)
        last = self._conv_norm(middle.activate(output_of(middle)), block.last, training)
        shortcut = self._conv_norm(x, block.shortcut, training) if block.shortcut else None
        y = last.activate(output_of(last), shortcut or x)
        if training:
            self._saved.append(_Saved(x, first, middle, last, shortcut, y))
        return y

    def _block_backward(self, gradient: np.ndarray, block: Block, saved: _Saved) -> np.ndarray:
        self._norm_backward(block.last, saved.last, gradient, gate=saved.y)
        for unit, norm, before, earlier in (
            (block.last, saved.last, block.middle, saved.middle),
            (block.middle, saved.middle, block.first, saved.first),
        ):
            inner = self._conv_backward(unit, earlier.activate(empty_like(earlier.z)), norm)
            self._norm_backward(before, earlier, inner, own_relu=True)
        if block.shortcut and saved.shortcut:
            self._norm_backward(block.shortcut, saved.shortcut, gradient)
            zeros = empty_like(saved.x)  # x is still needed, so nothing may replace it
            zeros.fill(0)
            gradient = self._conv_backward(block.shortcut, saved.x, saved.shortcut, zeros)
        return self._conv_backward(block.first, saved.x, saved.first, gradient)

    def _conv_norm(self, x: np.ndarray, unit: ConvNorm, training: bool) -> BatchNorm:
        z = self._convolutions.forward(unit, x, self._tensors[f"{unit.conv}.weight"])
        return BatchNorm.of(
            z, [self._tensors[f"{unit.norm}.{part}"] for part in NORM_PARTS], training
        )

    def _conv_backward(
        self, unit: ConvNorm, x: np.ndarray, norm: BatchNorm, into: np.ndarray | None = None
    ) -> np.ndarray:
        weight, grads = (table[f"{unit.conv}.weight"] for table in (self._tensors, self._grads))
        return self._convolutions.backward(unit, x, weight, norm.z, grads, self._add, into)

    def _norm_backward(
        self,
        unit: ConvNorm,
        norm: BatchNorm,
        gradient: np.ndarray,
        gate: np.ndarray | None = None,
        own_relu: bool = False,
    ) -> None:
        for part, found in zip(NORM_PARTS, norm.backward(gradient, gate, own_relu), strict=False):
            grads = self._grads[f"{unit.norm}.{part}"]
            grads[:] = grads + found if self._add else found
