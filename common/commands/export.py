"""Write a model as torchvision safetensors, an MXNet symbol and params, or ONNX."""

import os
from argparse import Namespace
from pathlib import Path

from ..checkpoint.weights import load_weights
from ..distributed.cluster import Cluster
from ..errors import Exit, InputError
from ..files import write_whole, writing
from ..model.weights import Weights, to_safetensors
from ..settings.parser import Parser
from ..terminal import Terminal

_FORMAT_OF_SUFFIX = {".safetensors": "torchvision", ".onnx": "onnx"}


def add_arguments(parser: Parser) -> None:
    parser.add_argument(
        "source", type=Path, help="a checkpoint, a run's folder or a safetensors file"
    )
    parser.add_argument("output", type=Path, help="the file to write, or for MXNet a prefix")
    parser.add_argument(
        "--format", choices=["torchvision", "mxnet", "onnx"], help="default: by the output's suffix"
    )


def run(arguments: Namespace, cluster: Cluster, terminal: Terminal) -> int:
    cluster.refuse_ranks("export")
    output: Path = arguments.output
    kind = arguments.format or _FORMAT_OF_SUFFIX.get(output.suffix.lower())
    if kind is None:
        raise InputError(f"{output} ends in neither .safetensors nor .onnx, so give --format")

    suffixes = ("-symbol.json", "-0000.params") if kind == "mxnet" else ("",)
    paths = [Path(f"{output}{suffix}") for suffix in suffixes]
    if existing := next(filter(os.path.lexists, paths), None):
        raise InputError(f"{existing} exists; remove it or name another output")

    contents = _encode(load_weights(arguments.source, terminal.say), kind)
    with writing(output):
        output.parent.mkdir(parents=True, exist_ok=True)
    for path, content in zip(paths, contents, strict=True):
        write_whole(path, content)

    files = list(map(str, paths))
    terminal.result({"format": kind, "files": files}, f"Wrote {' and '.join(files)}")
    return Exit.DONE


def _encode(weights: Weights, kind: str) -> tuple[bytes, ...]:
    try:
        if kind == "mxnet":
            from ..engines.mxnet.export import to_symbol_and_params

            return to_symbol_and_params(weights)
        if kind == "onnx":
            from ..model.onnx_graph import to_onnx

            return (to_onnx(weights),)
    except ImportError as error:
        raise InputError(f"{error}: install rn50 with its [{kind}] extra") from None
    return (to_safetensors(weights),)
