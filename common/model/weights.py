"""Model weights in safetensors files, under torchvision's names."""

import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
import safetensors
import safetensors.numpy

from ..errors import InputError
from ..files import reading, refuse_above
from .resnet import MAX_CLASSES, Network, Shapes, State

FORMAT_VERSION = 1
MAX_WEIGHTS_BYTES = 10 << 30
_FLOAT_TYPES = {"F64": np.float64, "F32": np.float32, "F16": np.float16, "BF16": ml_dtypes.bfloat16}
_WRAPPER_PREFIXES = ("module.", "_orig_mod.")  # left by DistributedDataParallel and torch.compile
_TRANSFORMERS_NAME = re.compile(
    r"resnet\.(?:embedder\.embedder"
    r"|encoder\.stages\.(\d)\.layers\.(\d\d?)\.(?:layer\.(\d)|shortcut))"
    r"\.(convolution|normalization)\.(\w+)"
)


@dataclass(frozen=True)
class Weights:
    state: State
    classes: int  # those trained on, which may be fewer than the outputs
    image_size: int | None = None
    class_names: tuple[str, ...] | None = None
    # Another library's names, such as "tench, Tinca tinca", seldom match a data set's folders.
    has_foreign_names: bool = False

    @property
    def network(self) -> Network:
        return Network(len(self.state["fc.bias"]))

    @property
    def metadata(self) -> dict[str, str]:
        metadata = {name: getattr(self, name) for name in ("classes", "image_size", "class_names")}
        return {"rn50": json.dumps({"version": FORMAT_VERSION, **metadata})}


def to_safetensors(weights: Weights) -> bytes:
    return safetensors.numpy.save(weights.state, {"format": "pt", **weights.metadata})


def read_safetensors(path: Path) -> Weights:
    try:
        with reading(path):
            refuse_above(path, MAX_WEIGHTS_BYTES)
            content = path.read_bytes()
        with safetensors.safe_open(path, "numpy") as file:
            metadata = json.loads((file.metadata() or {}).get("rn50", "{}"))
        tensors = {_bare(name): tensor for name, tensor in safetensors.deserialize(content)}
    except (safetensors.SafetensorError, ValueError) as error:
        hint = "; rn50 never unpickles, so convert it" if path.suffix in (".pt", ".pth") else ""
        raise InputError(f"{path} is not a safetensors file ({error}){hint}") from None

    if metadata.get("version", FORMAT_VERSION) != FORMAT_VERSION:
        raise InputError(f"{path} was written by a newer rn50; upgrade to read it")

    expected = _expected_shapes(path, tensors)
    names = metadata.get("class_names")
    return Weights(
        {name: _as_float32(path, name, tensors[name]) for name in expected},
        metadata.get("classes", expected["fc.bias"][0]),
        metadata.get("image_size"),
        tuple(names) if names else None,
    )


def _bare(name: str) -> str:
    while name.startswith(_WRAPPER_PREFIXES):
        name = name.partition(".")[2]
    return _from_transformers(name)


def _from_transformers(name: str) -> str:
    """Its resnet.encoder.stages.0.layers.2.layer.1.convolution is torchvision's layer1.2.conv2."""
    match = _TRANSFORMERS_NAME.fullmatch(name)
    if not match:
        return name.replace("classifier.1.", "fc.")

    stage, block, unit, kind, part = match.groups()
    is_conv = kind == "convolution"
    if stage is None:
        return f"{'conv' if is_conv else 'bn'}1.{part}"
    prefix = f"layer{int(stage) + 1}.{block}"
    if unit is None:
        return f"{prefix}.downsample.{0 if is_conv else 1}.{part}"
    return f"{prefix}.{'conv' if is_conv else 'bn'}{int(unit) + 1}.{part}"


def _expected_shapes(path: Path, tensors: dict[str, Any]) -> Shapes:
    shapes = {name: tuple(tensor["shape"]) for name, tensor in tensors.items()}
    classes = (shapes.get("fc.bias") or (1,))[0]
    expected = Network(min(max(classes, 1), MAX_CLASSES)).tensors
    wrong = f"{path} is not a ResNet-50 with torchvision's or transformers' names"
    for name, shape in expected.items():
        if name not in shapes:
            raise InputError(f"{wrong}: it has no {name}")
        if shapes[name] != shape:
            raise InputError(f"{wrong}: {name} is {shapes[name]}, not {shape}")

    # A deeper ResNet holds every tensor of this one.
    if extra := [n for n in shapes if n not in expected and not n.endswith("num_batches_tracked")]:
        raise InputError(f"{wrong}: it also has {min(extra)}")
    return expected


def _as_float32(path: Path, name: str, tensor: dict[str, Any]) -> np.ndarray:
    if tensor["dtype"] not in _FLOAT_TYPES:
        raise InputError(f"{path}: {name} is {tensor['dtype']}, not a floating-point type")
    values = np.frombuffer(tensor["data"], _FLOAT_TYPES[tensor["dtype"]])
    if not np.isfinite(values).all():
        raise InputError(f"{path}: {name} holds values that are not finite")
    return values.astype(np.float32, copy=False).reshape(tensor["shape"])
