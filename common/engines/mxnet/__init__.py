"""The MXNet engine: a symbol, Horovod and the fused update kernels."""

import os

os.environ.setdefault("MXNET_SUBGRAPH_VERBOSE", "0")
