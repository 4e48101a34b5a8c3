"""A model as the symbol and parameter files that MXNet's own loaders read."""

import tempfile
from pathlib import Path

from mxnet import nd, sym

from ...model.weights import Weights
from .symbol import SymbolBuilder


def to_symbol_and_params(weights: Weights) -> tuple[bytes, bytes]:
    network = weights.network
    symbol = SymbolBuilder(network, "float32", on_gpu=False).classify(sym.var("data"))
    arrays = {
        f"{'aux' if name in network.bn_stats else 'arg'}:{name}": nd.array(value)
        for name, value in weights.state.items()
    }
    # MXNet saves only to a path, and takes one with :// in it for a URL.
    with tempfile.NamedTemporaryFile() as file:
        nd.save(file.name, arrays)
        return symbol.tojson().encode(), Path(file.name).read_bytes()
