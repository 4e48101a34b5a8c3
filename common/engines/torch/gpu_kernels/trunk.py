"""Chains the kernels into the forward and backward passes of the stem and the blocks."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from ....model.resnet import NORM_PARTS, Block, ConvNorm
from ..buffers import Gradients, Tensors
from ..convolution import convolve, convolve_dgrad, convolve_wgrad
from ..model import ResNet
from . import gemm, stem
from .batch_norm import BatchNorm
from .blocks import count_rows
from .cache import guard_cache
from .folding import FoldedConv
from .side_stream import SideStream
from .wgrad import wgrad


class _SavedStem(NamedTuple):
    squares: Tensor
    z: Tensor
    pooled: stem.Pooled


class _SavedBlock(NamedTuple):
    x: Tensor
    first_z: Tensor
    middle_x: Tensor
    middle_z: Tensor
    last: FoldedConv
    shortcut: FoldedConv | None
    gates: Tensor


class GpuTrunk:
    description = "fused kernels"

    def __init__(self, model: ResNet) -> None:
        guard_cache()
        self._model, self._network = model, model.network
        tensors = model.state_dict()
        self._weights = {unit: tensors[f"{unit.conv}.weight"] for unit in self._network.units}
        self._norms = {}
        for unit in self._network.units:
            parts = {part: tensors[f"{unit.norm}.{part}"] for part in NORM_PARTS}
            factors = parts["weight"].new_empty(8, unit.outputs)
            self._norms[unit] = BatchNorm(**parts, factors=factors, group=model.bn_group)
        self._side_stream = SideStream(model.pixel_mean.device)

        self._stem: list[_SavedStem] = []
        self._blocks: list[_SavedBlock] = []
        self._outputs: list[Tensor] = []
        self._pending: Tensors = {}

    def forward(self, images: Tensor, training: bool) -> Tensor:
        self.discard()
        x = self._stem_forward(images, training)
        for block in self._network.blocks:
            x = self._block_forward(x, block) if training else self._block_evaluate(x, block)
        if training:
            self._outputs.append(x)
        return x.mean((1, 2))

    def backward(self, gradient: Tensor, grads: Gradients, late_done: Callable[[], None]) -> None:
        """Between blocks, the gradient has already passed back through the ReLU."""
        y = self._outputs.pop()
        gradient = (gradient / (y.shape[1] * y.shape[2]))[:, None, None].where(y > 0, 0)
        for block in reversed(self._network.blocks):
            gradient = self._block_backward(gradient, block, self._blocks.pop())
            if block is self._network.late_blocks[0]:
                self._flush(grads)
                late_done()
        self._stem_backward(gradient, self._stem.pop())
        self._flush(grads)

    def discard(self) -> None:
        for saved in (self._stem, self._blocks, self._outputs):
            saved.clear()

    def _stem_forward(self, images: Tensor, training: bool) -> Tensor:
        model, unit = self._model, self._network.stem
        norm = self._norms[unit]
        squares = stem.space_to_depth(images, model.pixel_mean, model.pixel_std, model.dtype)
        z = convolve(squares, stem.weight_for_squares(self._weights[unit]))
        norm.finalize(norm.partial_sums(z) if training else None, count_rows(z))
        x, pooled = stem.pool(z, norm.factors, training)
        if pooled:
            self._stem.append(_SavedStem(squares, z, pooled))
        return x

    def _stem_backward(self, gradient: Tensor, saved: _SavedStem) -> None:
        unit = self._network.stem
        norm = self._norms[unit]
        # Only the winners of the pooling have a gradient, so they alone make up the grads.
        norm.finalize_backward(norm.partial_sums(saved.pooled.z, gradient), count_rows(saved.z))
        dz = stem.unpool(saved.z, norm.factors, gradient, saved.pooled.choices)
        weight = stem.weight_for_squares(self._weights[unit])
        self._keep(unit, stem.weight_for_pixels(convolve_wgrad(dz, saved.squares, weight)))

    def _block_forward(self, x: Tensor, block: Block) -> Tensor:
        norm = self._norms[block.first]
        first_z, partials = gemm.fprop_with_sums(x, self._matrix(block.first))
        norm.finalize(partials, count_rows(first_z))
        middle_x = norm.activate(first_z)

        middle_z, last_x = self._middle(middle_x, block.middle, training=True)

        last = self._fold(last_x, block.last, training=True)
        shortcut = self._fold(x, block.shortcut, training=True) if block.shortcut else None
        gates = x.new_empty(*last_x.shape[:3], block.last.outputs // 8, dtype=torch.uint8)
        self._blocks.append(_SavedBlock(x, first_z, middle_x, middle_z, last, shortcut, gates))
        return gemm.fprop_relu(last.affine, shortcut.affine if shortcut else x, gates)

    def _block_evaluate(self, x: Tensor, block: Block) -> Tensor:
        """With the statistics known beforehand, the first convolution folds too."""
        middle_x = gemm.fprop_relu(self._fold(x, block.first, training=False).affine)
        _, last_x = self._middle(middle_x, block.middle, training=False)
        last = self._fold(last_x, block.last, training=False)
        shortcut = self._fold(x, block.shortcut, training=False) if block.shortcut else None
        return gemm.fprop_relu(last.affine, shortcut.affine if shortcut else x)

    def _block_backward(self, gradient: Tensor, block: Block, saved: _SavedBlock) -> Tensor:
        norm = self._norms[block.middle]
        weight_grad, inner, partials = saved.last.backward(gradient, saved.middle_z, norm.factors)
        assert partials is not None
        self._keep(block.last, weight_grad)
        middle_dz = norm.backward(saved.middle_z, inner, partials)

        unit = block.middle
        operands = (middle_dz, saved.middle_x, self._weights[unit], unit.stride, unit.padding)
        inner = convolve_dgrad(*operands)
        self._side_stream.join()
        self._keep(unit, self._side_stream.run(convolve_wgrad, *operands))

        norm = self._norms[block.first]
        first_dz = norm.backward(saved.first_z, inner, norm.partial_sums(saved.first_z, inner))
        if block.shortcut and saved.shortcut:
            weight_grad, gradient, _ = saved.shortcut.backward(gradient)
            self._keep(block.shortcut, weight_grad)
        gates = self._blocks[-1].gates if self._blocks else None  # the stem minds its own ReLU
        dx = gemm.dgrad_residual(first_dz, self._matrix(block.first), gradient, unit.stride, gates)
        self._keep(block.first, self._side_stream.run(wgrad, first_dz, saved.x))
        return dx

    def _middle(self, x: Tensor, unit: ConvNorm, training: bool) -> tuple[Tensor, Tensor]:
        """The 3x3 convolution's output, before and after its norm and ReLU."""
        norm = self._norms[unit]
        z = convolve(x, self._weights[unit], unit.stride, unit.padding)
        norm.finalize(norm.partial_sums(z) if training else None, count_rows(z))
        return z, norm.activate(z)

    def _fold(self, x: Tensor, unit: ConvNorm, training: bool) -> FoldedConv:
        x = x[:, :: unit.stride, :: unit.stride].contiguous()
        return FoldedConv(x, self._matrix(unit), self._norms[unit], training)

    def _matrix(self, unit: ConvNorm) -> Tensor:
        return self._weights[unit].flatten(1)

    def _keep(self, unit: ConvNorm, weight_grad: Tensor) -> None:
        weight = self._weights[unit]
        # With the weight's very strides, all gradients are accumulated by one kernel.
        self._pending[f"{unit.conv}.weight"] = weight_grad.as_strided(weight.shape, weight.stride())
        names = (f"{unit.norm}.weight", f"{unit.norm}.bias")
        self._pending.update(zip(names, self._norms[unit].gradients, strict=True))

    def _flush(self, grads: Gradients) -> None:
        self._side_stream.join()
        grads.accumulate(self._pending)
        self._pending.clear()
