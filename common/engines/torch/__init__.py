"""The PyTorch engine, for the GPUs that MXNet has no code for."""

import os

# Triton 3.9 warns unless told whether to fuse multiply-adds, and 3.10 will not fuse them unasked.
os.environ.setdefault("TRITON_DEFAULT_FP_FUSION", "1")
