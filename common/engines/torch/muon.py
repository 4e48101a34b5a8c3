"""Muon's step: pushes every singular value of a convolution's update towards 1."""

from collections import defaultdict
from collections.abc import Callable, Iterable

import torch
from torch import Tensor

# Newton-Schulz's odd quintic, with the steep slope at zero that Muon's authors chose.
_LINEAR, _CUBIC, _QUINTIC = 3.4445, -4.7750, 2.0315
ITERATION_PAIRS, BLOCK_ROWS = 2, 128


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
            x = torch.cat(group) if len(group) > 1 else group[0]
            if x.stride(2) == 1:
                x = _iterate(x.to(self._dtype), torch.bmm)
            else:  # stays transposed in memory, as turning it costs more than multiplying it
                x = x.mT.to(self._dtype, memory_format=torch.contiguous_format).mT
                x = _iterate(x, lambda factor, x: (x.mT @ factor.mT).mT)
            torch._foreach_copy_(group, x.split(len(group[0])))


def _iterate(x: Tensor, multiply: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
    """The second of each pair gets its Gram matrix from the first's, with no pass over `x`. More
    than two in a row would let bf16's rounding grow into negative eigenvalues."""
    for pair in range(ITERATION_PAIRS):
        gram = x @ x.mT
        if pair == 0:  # a closer bound on the largest singular value than x's own norm
            bound = gram.float().norm(dim=(1, 2), keepdim=True).clamp(min=1e-30)
            gram = (gram / bound).to(x.dtype)
        first = _quintic(gram)
        factor = _quintic(first @ gram @ first) @ first
        x = multiply(factor if pair else (factor * bound.rsqrt()).to(x.dtype), x)
    return x


def _quintic(gram: Tensor) -> Tensor:
    factor = torch.baddbmm(gram, gram, gram, beta=_CUBIC, alpha=_QUINTIC)
    factor.diagonal(dim1=1, dim2=2).add_(_LINEAR)
    return factor
