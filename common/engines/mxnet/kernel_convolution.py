"""rn50's own CPU convolution as an MXNet operator, on NHWC activations and weights."""

import ctypes
from typing import Any

import mxnet as mx
import numpy as np
from mxnet.ndarray import NDArray
from mxnet.symbol import Symbol

from ...resnet import ConvNorm
from ..kernels.convolutions import choose
from ..kernels.simd import use_threads

_NAME = "rn50_convolution"


def convolution(x: Symbol, weight: Symbol, unit: ConvNorm, threads: int) -> Symbol:
    facts = (threads, unit.inputs, unit.outputs, unit.kernel, unit.stride)
    return mx.sym.Custom(x, weight, op_type=_NAME, facts=" ".join(map(str, facts)), name=unit.conv)


class _Operator(mx.operator.CustomOp):  # type: ignore[misc]
    def __init__(self, unit: ConvNorm, threads: int) -> None:
        super().__init__()
        self._unit, self._threads = unit, threads

    def forward(
        self, is_train: bool, req: list[str], in_data: Any, out_data: Any, aux: Any
    ) -> None:
        use_threads(self._threads)  # MXNet calls this on any of its threads
        x, weight, out = map(_memory, (*in_data, *out_data))
        choose(self._unit, x).forward(x, weight, out)

    def backward(
        self, req: list[str], out_grad: Any, in_data: Any, out_data: Any, in_grad: Any, aux: Any
    ) -> None:
        use_threads(self._threads)
        x, weight, gradient, out, sums = map(_memory, (*in_data, *out_grad, *in_grad))
        adds = {"add_to_out": req[0] == "add", "add_to_sums": req[1] == "add"}
        choose(self._unit, x).backward(x, weight, gradient, sums, out, **adds)


class _Properties(mx.operator.CustomOpProp):  # type: ignore[misc]
    def __init__(self, facts: str) -> None:
        super().__init__()
        self._threads, *geometry = map(int, facts.split())
        self._unit = ConvNorm("", "", *geometry)

    def list_arguments(self) -> list[str]:
        return ["data", "weight"]

    def infer_shape(self, in_shape: list[list[int]]) -> tuple[list[list[int]], ...]:
        unit, (batch, side, _, _) = self._unit, in_shape[0]
        weight = [unit.outputs, unit.kernel, unit.kernel, unit.inputs]
        return [in_shape[0], weight], [[batch, *[unit.output_side(side)] * 2, unit.outputs]], []

    def declare_backward_dependency(self, out_grad: Any, in_data: Any, out_data: Any) -> Any:
        return [*out_grad, *in_data]

    def create_operator(self, *_: Any) -> _Operator:
        return _Operator(self._unit, self._threads)


mx.operator.register(_NAME)(_Properties)


def _memory(array: NDArray) -> np.ndarray:
    address = ctypes.POINTER(ctypes.c_float)()
    mx.base.check_call(mx.base._LIB.MXNDArrayGetData(array.handle, ctypes.byref(address)))
    return np.ctypeslib.as_array(address, array.shape)
