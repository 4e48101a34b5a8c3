"""The architecture table as an ONNX model."""

from typing import Any

from onnx import TensorProto, helper, numpy_helper

from .resnet import BN_EPSILON, NORM_PARTS, ConvNorm
from .weights import Weights

# Old enough for every runtime in use.
_OPSET = 13
_IR_VERSION = 7


def to_onnx(weights: Weights) -> bytes:
    """Takes `data`, normalised float NCHW of any batch and image size, and gives `logits`."""
    network = weights.network
    nodes: list[Any] = []

    def node(kind: str, *inputs: str, **attributes: Any) -> str:
        output = f"{kind.lower()}{len(nodes)}"
        nodes.append(helper.make_node(kind, inputs, [output], output, **attributes))
        return output

    def conv_norm(x: str, unit: ConvNorm) -> str:
        shape = {"kernel_shape": [unit.kernel] * 2, "strides": [unit.stride] * 2}
        x = node("Conv", x, f"{unit.conv}.weight", pads=[unit.padding] * 4, **shape)
        parts = (f"{unit.norm}.{part}" for part in NORM_PARTS)
        return node("BatchNormalization", x, *parts, epsilon=BN_EPSILON)

    x = node("Relu", conv_norm("data", network.stem))
    x = node("MaxPool", x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    for block in network.blocks:
        y = node("Relu", conv_norm(x, block.first))
        y = node("Relu", conv_norm(y, block.middle))
        shortcut = conv_norm(x, block.shortcut) if block.shortcut else x
        x = node("Relu", node("Add", conv_norm(y, block.last), shortcut))
    x = node("Flatten", node("GlobalAveragePool", x))
    nodes.append(helper.make_node("Gemm", [x, "fc.weight", "fc.bias"], ["logits"], transB=1))

    graph = helper.make_graph(
        nodes,
        "resnet50",
        [helper.make_tensor_value_info("data", TensorProto.FLOAT, ["batch", 3, "height", "width"])],
        [helper.make_tensor_value_info("logits", TensorProto.FLOAT, ["batch", network.classes])],
        [numpy_helper.from_array(value, name) for name, value in weights.state.items()],
    )
    model = helper.make_model(
        graph,
        producer_name="rn50",
        ir_version=_IR_VERSION,
        opset_imports=[helper.make_opsetid("", _OPSET)],
    )
    helper.set_model_props(model, weights.metadata)
    return model.SerializeToString()
