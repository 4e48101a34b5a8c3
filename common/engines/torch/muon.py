"""Muon's step: pushes every singular value of a convolution's update towards 1.

An update is read as a matrix X of rows x columns, with rows <= columns. For X = U S V', Muon steps
along U V' (Jordan et al., 2024, "Muon: an optimizer for hidden layers in neural networks"). With X
scaled so that S <= 1, Newton-Schulz iterations approach that without an SVD:

    A = X X'                    the Gram matrix, rows x rows
    X = q(A) X                  q(A) = a I + b A + c A^2, which maps each s to a s + b s^3 + c s^5

The next Gram matrix is q(A) A q(A), so a pair of iterations needs only one pass over X each way.
optimizer.py then scales the result to eta times the norm of a He-normal tensor, sqrt(2 outputs).
"""

from collections import defaultdict
from collections.abc import Callable, Iterable

import torch
from torch import Tensor

# a, b and c, with the steep slope at zero that Muon's authors chose.
_LINEAR, _CUBIC, _QUINTIC = 3.4445, -4.7750, 2.0315
ITERATION_PAIRS = 2
BLOCK_ROWS = 128


class Orthogonalizer:
    """Works in place, on blocks of rows: the cost grows with a block's height."""

    def __init__(self, updates: Iterable[Tensor], dtype: torch.dtype) -> None:
        self._dtype = dtype
        groups: dict[object, list[Tensor]] = defaultdict(list)
        for index, update in enumerate(updates):
            matrix = update.permute(0, 2, 3, 1).view(len(update), -1)
            if len(matrix) > matrix.shape[1]:
                matrix = matrix.T
            rows = BLOCK_ROWS if len(matrix) % BLOCK_ROWS == 0 else len(matrix)
            blocks = matrix.unflatten(0, (-1, rows))
            # A GPU wants few large kernels, and a CPU what fits its cache.
            groups[blocks.shape if update.is_cuda else index].append(blocks)
        self._groups = list(groups.values())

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
    """On blocks x rows x columns.

    More than two iterations on one Gram matrix would let bf16's rounding grow into negative
    eigenvalues.
    """
    for pair in range(ITERATION_PAIRS):
        gram = x @ x.mT
        if pair == 0:  # a closer bound on the largest singular value than x's own norm
            bound = gram.float().norm(dim=(1, 2), keepdim=True).clamp(min=1e-30)
            gram = (gram / bound).to(x.dtype)

        first = _quintic(gram)
        second = _quintic(first @ gram @ first)
        factor = second @ first
        if pair == 0:  # x itself is still unscaled
            factor = (factor * bound.rsqrt()).to(x.dtype)
        x = multiply(factor, x)
    return x


def _quintic(gram: Tensor) -> Tensor:
    factor = torch.baddbmm(gram, gram, gram, beta=_CUBIC, alpha=_QUINTIC)
    factor.diagonal(dim1=1, dim2=2).add_(_LINEAR)
    return factor
