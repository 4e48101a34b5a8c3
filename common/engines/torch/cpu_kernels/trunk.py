"""Runs the trunk on rn50's CPU kernels, which see the tensors' memory as NumPy arrays."""

from collections.abc import Callable, Mapping

import numpy as np
import torch
from torch import Tensor

from ....distributed.hardware import cpu_has_matrix_unit
from ....model.resnet import PIXEL_MEAN, PIXEL_STD, ConvNorm, State
from ..buffers import Gradients
from ..convolution import convolve, convolve_dgrad, convolve_wgrad, to_nchw, to_nhwc
from ..model import ResNet
from .convolutions import Convolutions
from .passes import FusedPasses


class CpuTrunk:
    description = "fused kernels"

    def __init__(self, model: ResNet, threads: int) -> None:
        convolutions = Convolutions()
        if model.dtype == torch.bfloat16 and cpu_has_matrix_unit():
            convolutions = OneDnnConvolutions()
            self.description = "fused norms"
        self._passes = FusedPasses(model.network, threads, convolutions)
        torch.set_num_threads(threads)  # starting Numba's threads resets OpenMP's count

        self._tensors = _numpy_views(model.state_dict())
        self._grads: State = {}
        self._output_shape = torch.Size()

    def forward(self, images: Tensor, training: bool) -> Tensor:
        outputs = as_tensor(self._passes.forward(images.numpy(), self._tensors, training))
        self._output_shape = outputs.shape
        return outputs.mean((1, 2))

    def backward(self, gradient: Tensor, grads: Gradients, late_done: Callable[[], None]) -> None:
        if not self._grads:
            self._grads = _numpy_views(grads.views)
        _, height, width, _ = self._output_shape
        unpooled = (gradient / (height * width))[:, None, None].expand(self._output_shape)
        self._passes.backward(
            as_array(unpooled.contiguous()), self._grads, grads.accumulates, late_done
        )

    def discard(self) -> None:
        self._passes.discard()


class OneDnnConvolutions(Convolutions):
    """For a CPU with a bf16 matrix unit, which rn50's own kernels do not use."""

    def forward(self, unit: ConvNorm, x: np.ndarray, weight: np.ndarray) -> np.ndarray:
        return as_array(convolve(*_operands(unit, x, weight)))

    def backward(
        self,
        unit: ConvNorm,
        x: np.ndarray,
        weight: np.ndarray,
        gradient: np.ndarray,
        weight_grad: np.ndarray,
        add: bool,
        into: np.ndarray | None,
    ) -> np.ndarray:
        operands = (as_tensor(gradient), *_operands(unit, x, weight))
        dw = to_nhwc(convolve_wgrad(*operands))
        if add:
            as_tensor(weight_grad).add_(dw)
        else:
            as_tensor(weight_grad).copy_(dw)

        if x.dtype == np.uint8:
            return x
        dx = convolve_dgrad(*operands)
        return as_array(dx if into is None else as_tensor(into).add_(dx))


def as_array(tensor: Tensor) -> np.ndarray:
    return (tensor.view(torch.int16) if tensor.dtype == torch.bfloat16 else tensor).numpy()


def as_tensor(array: np.ndarray) -> Tensor:
    tensor = torch.from_numpy(array)
    return tensor.view(torch.bfloat16) if array.dtype == np.int16 else tensor


def _numpy_views(tensors: Mapping[str, Tensor]) -> State:
    """Channels-last weights are in this order in memory already."""
    return {n: as_array(t.permute(0, 2, 3, 1) if t.dim() == 4 else t) for n, t in tensors.items()}


def _operands(
    unit: ConvNorm, inputs: np.ndarray, weights: np.ndarray
) -> tuple[Tensor, Tensor, int, int]:
    x, weight = as_tensor(inputs), as_tensor(weights)
    if x.dtype == torch.uint8:
        x = (x - torch.tensor(PIXEL_MEAN)).div_(torch.tensor(PIXEL_STD)).to(weight.dtype)
    return x, to_nchw(weight), unit.stride, unit.padding
