"""Ways of treating many arrays as one, since each operation costs MXNet's scheduler a push."""

import math
from typing import Any

import mxnet as mx
import numpy as np
from mxnet import nd
from mxnet.ndarray import NDArray

from ...model.resnet import Shapes

Arrays = dict[str, NDArray]


def flat_views(
    shapes: Shapes, context: mx.Context, dtype: Any = np.float32
) -> tuple[NDArray, Arrays]:
    """One zeroed buffer, and a view into it for each shape."""
    flat = nd.zeros(sum(map(math.prod, shapes.values())), context, dtype)
    views = {}
    start = 0
    for name, shape in shapes.items():
        end = start + math.prod(shape)
        views[name] = flat[start:end].reshape(shape)
        start = end
    return flat, views


def keep_if(flag: NDArray, target: NDArray, otherwise: NDArray) -> None:
    """Overwrites `target` unless the device-side flag is set. Multiplying would keep a NaN."""
    row = target.reshape(1, -1)
    nd.where(flag, row, otherwise.reshape(1, -1), out=row)
