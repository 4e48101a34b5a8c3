"""The arrays that the symbol is bound to."""

from dataclasses import dataclass

import mxnet as mx
from mxnet import nd
from mxnet.ndarray import NDArray

from ...model.resnet import PIXEL_MEAN, PIXEL_STD, Network, is_matrix
from .arrays import Arrays, flat_views


@dataclass(frozen=True)
class Model:
    weights: Arrays
    bn_stats: Arrays
    flat_bn_stats: NDArray  # which `bn_stats` are views of
    constants: Arrays

    @classmethod
    def allocate(cls, network: Network, dtype: str, context: mx.Context) -> "Model":
        weights = {
            name: nd.zeros(shape, context, dtype if is_matrix(shape) else "float32")
            for name, shape in network.parameters.items()
        }
        flat_bn_stats, bn_stats = flat_views(network.bn_stats, context)
        constants = {
            "pixel_mean": nd.array([[[PIXEL_MEAN]]], context),
            "pixel_std": nd.array([[[PIXEL_STD]]], context),
        }
        return cls(weights, bn_stats, flat_bn_stats, constants)

    def arguments(self, images: NDArray) -> Arrays:
        """All that the logits depend on, beside the BN statistics."""
        return self.weights | self.constants | {"images": images}
