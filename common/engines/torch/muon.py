"""Muon's step: pushes every singular value of a convolution's update towards 1."""

from collections import defaultdict
from collections.abc import Iterable

import torch
from torch import Tensor

# Newton-Schulz's odd quintic, with the steep slope at zero that Muon's authors chose.
_LINEAR, _CUBIC, _QUINTIC = 3.4445, -4.7750, 2.0315
ITERATIONS, BLOCK_ROWS = 4, 128


class Orthogonalizer:
    """Works in place, on blocks of rows: the cost grows with a block's height."""

    def __init__(self, updates: Iterable[Tensor], dtype: torch.dtype) -> None:
        self._dtype = dtype
        by_shape: dict[object, list[Tensor]] = defaultdict(list)
        for update in updates:
            matrix = update.permute(0, 2, 3, 1).view(len(update), -1)
            matrix = matrix.T if len(matrix) > matrix.shape[1] else matrix
            rows = BLOCK_ROWS if len(matrix) % BLOCK_ROWS == 0 else len(matrix)
            blocks = matrix.unflatten(0, (-1, rows))
            # A GPU wants few large kernels, and a CPU what fits its cache.
            by_shape[blocks.shape if update.is_cuda else len(by_shape)].append(blocks)
        self._groups = list(by_shape.values())

    def __call__(self) -> None:
        for group in self._groups:
            x = (torch.cat(group) if len(group) > 1 else group[0]).to(self._dtype)
            for iteration in range(ITERATIONS):
                gram = x @ x.mT
                if iteration == 0:  # a closer bound on the largest singular value than x's own norm
                    bound = gram.float().norm(dim=(1, 2), keepdim=True).clamp(min=1e-30)
                    gram = (gram / bound).to(x.dtype)
                factor = torch.baddbmm(gram, gram, gram, beta=_CUBIC, alpha=_QUINTIC)
                factor.diagonal(dim1=1, dim2=2).add_(_LINEAR)
                x = (factor if iteration else (factor * bound.rsqrt()).to(x.dtype)) @ x
            torch._foreach_copy_(group, x.split(len(group[0])))
