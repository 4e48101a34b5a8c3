"""The PyTorch engine, for the GPUs that MXNet has no code for."""

import os

# Unless told whether it may fuse multiply-adds, Triton 3.9 warns, and announces an error for later.
os.environ.setdefault("TRITON_DEFAULT_FP_FUSION", "1")
