"""Shows tensors to the kernels without a copy."""

import numpy as np
import torch


def shown(tensor: torch.Tensor) -> np.ndarray:
    """NumPy has no bf16, so int16 stands for it."""
    return (tensor.view(torch.int16) if tensor.dtype == torch.bfloat16 else tensor).numpy()


def flat(tensor: torch.Tensor) -> np.ndarray:
    return shown(tensor.view(-1))
