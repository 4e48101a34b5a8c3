"""From pixels to pooled features and back, with each gradient written over what it replaces."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from ....resnet import NORM_PARTS, Block, ConvNorm
from ...kernels.simd import use_threads
from ..model import ResNet
from ..optimizer import Gradients
from . import convolutions, pooling
from .memory import flat
from .norms import Normed


@dataclass(frozen=True)
class _Saved:
    """What a block keeps for its backward pass. Its inner activations are made again there."""

    x: Tensor
    first: Normed
    middle: Normed
    last: Normed
    shortcut: Normed | None
    y: Tensor


class FusedTrunk:
    description = "fused kernels"

    def __init__(self, model: ResNet, threads: int) -> None:
        use_threads(threads)
        torch.set_num_threads(threads)  # starting Numba's threads resets OpenMP's count
        self._network = model.network
        tensors = model.state_dict()
        self._weights = {unit: _stored(tensors, unit) for unit in self._network.units}
        self._norms = {
            unit: [flat(tensors[f"{unit.norm}.{part}"]) for part in NORM_PARTS]
            for unit in self._network.units
        }
        self._saved: list[_Saved] = []
        self._stem: list[tuple[Tensor, Normed, Tensor]] = []

    @torch.no_grad()
    def forward(self, images: Tensor, training: bool) -> Tensor:
        # NaNs are for the meter to report.
        with np.errstate(all="ignore"):
            stem = self._conv_norm(images.contiguous(), self._network.stem, training)
            x, choices = pooling.pool(stem)
            self._stem, self._saved = [(images.contiguous(), stem, choices)] * training, []
            del stem, choices
            for block in self._network.blocks:
                x = self._block(x, block, training)
        return x.mean((1, 2))

    @torch.no_grad()
    def backward(self, gradient: Tensor, sums: Gradients, late_done: Callable[[], None]) -> None:
        shape = self._saved[-1].y.shape
        gradient = (gradient / (shape[1] * shape[2]))[:, None, None].expand(shape).contiguous()
        with np.errstate(all="ignore"):
            for block in reversed(self._network.blocks):
                gradient = self._block_backward(gradient, block, self._saved.pop(), sums)
                if block is self._network.late_blocks[0]:
                    late_done()
            (images, normed, choices), stem = self._stem.pop(), self._network.stem
            self._norm_backward(stem, normed, pooling.unpool(gradient, choices, normed.z), sums)
            self._conv_backward(stem, images, normed, sums)

    def _block(self, x: Tensor, block: Block, training: bool) -> Tensor:
        def room(normed: Normed) -> Tensor:
            return torch.empty_like(normed.z) if training else normed.z

        first = self._conv_norm(x, block.first, training)
        middle = self._conv_norm(first.activate(room(first)), block.middle, training)
        last = self._conv_norm(middle.activate(room(middle)), block.last, training)
        shortcut = self._conv_norm(x, block.shortcut, training) if block.shortcut else None
        y = last.activate(room(last), shortcut or x)
        if training:
            self._saved.append(_Saved(x, first, middle, last, shortcut, y))
        return y

    def _block_backward(
        self, gradient: Tensor, block: Block, saved: _Saved, sums: Gradients
    ) -> Tensor:
        self._norm_backward(block.last, saved.last, gradient, sums, gate=saved.y)
        for unit, normed, before, earlier in (
            (block.last, saved.last, block.middle, saved.middle),
            (block.middle, saved.middle, block.first, saved.first),
        ):
            inputs = earlier.activate(torch.empty_like(earlier.z))
            inner = self._conv_backward(unit, inputs, normed, sums)
            self._norm_backward(before, earlier, inner, sums, own_relu=True)
        if block.shortcut and saved.shortcut:
            self._norm_backward(block.shortcut, saved.shortcut, gradient, sums)
            zeros = torch.zeros_like(saved.x)  # x is still needed, so nothing may replace it
            gradient = self._conv_backward(block.shortcut, saved.x, saved.shortcut, sums, zeros)
        return self._conv_backward(block.first, saved.x, saved.first, sums, gradient)

    def _conv_norm(self, x: Tensor, unit: ConvNorm, training: bool) -> Normed:
        z = convolutions.forward(unit, x, self._weights[unit])
        return Normed.of(z, self._norms[unit], training)

    def _conv_backward(
        self, unit: ConvNorm, x: Tensor, normed: Normed, sums: Gradients, into: Tensor | None = None
    ) -> Tensor:
        weight, weight_sums = self._weights[unit], _stored(sums.views, unit)
        return convolutions.backward(unit, x, weight, normed.z, weight_sums, sums.accumulates, into)

    def _norm_backward(
        self,
        unit: ConvNorm,
        normed: Normed,
        gradient: Tensor,
        sums: Gradients,
        gate: Tensor | None = None,
        own_relu: bool = False,
    ) -> None:
        gamma, beta = torch.from_numpy(normed.backward(gradient, gate, own_relu))
        sums.deposit({f"{unit.norm}.weight": gamma, f"{unit.norm}.bias": beta})


def _stored(tensors: dict[str, Tensor], unit: ConvNorm) -> Tensor:
    """A channels-last weight, in the order in which it lies in memory."""
    return tensors[f"{unit.conv}.weight"].permute(0, 2, 3, 1)
