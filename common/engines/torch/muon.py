"""Muon's step: pushes every singular value of a convolution's update towards 1.

An update is read as a matrix X of rows x columns, with rows <= columns. For X = U S V', Muon steps
along U V' (Jordan et al., 2024, "Muon: an optimizer for hidden layers in neural networks"). With X
scaled so that S <= 1, Newton-Schulz iterations approach that without an SVD:

    A = X X'                    the Gram matrix, rows x rows
    X = q(A) X                  q(A) = a I + b A + c A^2, which maps each s to a s + b s^3 + c s^5

The next Gram matrix is q(A) A q(A), so a pair of iterations needs only one pass over X each way.
optimizer.py then scales the result to eta times the norm of a He-normal tensor, sqrt(2 outputs).
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.nn import functional

# a, b and c, with the steep slope at zero that Muon's authors chose.
_LINEAR, _CUBIC, _QUINTIC = 3.4445, -4.7750, 2.0315
ITERATION_PAIRS = 2
BLOCK_ROWS = 128  # the cost grows with a block's height
_TILE_COLUMNS = 256


class Orthogonalizer:
    """Works in place, on one update at a time, which then fits a CPU's cache."""

    def __init__(self, updates: Sequence[Tensor], dtype: torch.dtype) -> None:
        self._dtype = dtype
        self._blocks = [_as_blocks(update) for update in updates]

    def __call__(self) -> None:
        for blocks in self._blocks:
            if blocks.stride(2) == 1:
                x = _iterate(blocks.to(self._dtype), _gram, torch.bmm)
            else:  # stays transposed in memory, as turning it costs more than multiplying it
                x = blocks.mT.to(self._dtype, memory_format=torch.contiguous_format).mT
                x = _iterate(x, _gram, lambda factor, x: (x.mT @ factor.mT).mT)
            blocks.copy_(x)


class TiledOrthogonalizer:
    """The same on all updates at once, as on a GPU each kernel's launch outlasts its work.

    Every block is cut into tiles of one shape, and padded with zeros, which stay zero. With
    X = [T1 T2 ...], its Gram matrix is the sum of all T T', and q(A) multiplies each T alone.
    """

    def __init__(self, updates: Sequence[Tensor], dtype: torch.dtype) -> None:
        """`updates` are views of one buffer, in order, with nothing but zeros between them."""
        start = int(updates[0].storage_offset())
        size = int(updates[-1].storage_offset()) + updates[-1].numel() - start
        self._flat = updates[0].as_strided((size,), (1,))
        self._rounded = self._flat.new_zeros(size + 1, dtype=dtype)  # the last entry is the padding
        device = self._flat.device

        # Cut the elements' places as the elements themselves are to be cut.
        places = torch.arange(size, dtype=torch.int32, device=device)
        blocks = [
            block
            for update in updates
            for block in _as_blocks(
                places.as_strided(update.shape, update.stride(), update.storage_offset() - start)
            )
        ]
        height = max(map(len, blocks))
        tiles = [_as_tiles(block, height, padding=size) for block in blocks]
        self._tile_shape = (height, _TILE_COLUMNS)
        self._into_tiles = torch.cat(tiles).flatten()

        # Both ways are gathers. What lies between the updates comes from a padded place.
        sources = torch.arange(len(self._into_tiles), dtype=torch.int32, device=device)
        self._out_of_tiles = self._into_tiles.argmax().int().repeat(size + 1)
        self._out_of_tiles[self._into_tiles] = sources

        tile_counts = torch.tensor([len(each) for each in tiles])
        self._block_of_tile = torch.repeat_interleave(tile_counts).to(device)
        self._tiles_of_block = functional.one_hot(self._block_of_tile).T.to(dtype)

    def __call__(self) -> None:
        self._rounded[:-1] = self._flat
        tiles = self._rounded.index_select(0, self._into_tiles).view(-1, *self._tile_shape)
        tiles = _iterate(tiles, self._gram, self._multiply)
        self._flat.copy_(tiles.flatten().index_select(0, self._out_of_tiles[:-1]))

    def _gram(self, tiles: Tensor) -> Tensor:
        parts = _gram(tiles)
        return (self._tiles_of_block @ parts.flatten(1)).unflatten(1, parts.shape[1:])

    def _multiply(self, factors: Tensor, tiles: Tensor) -> Tensor:
        return factors.index_select(0, self._block_of_tile) @ tiles


def _as_blocks(update: Tensor) -> Tensor:
    """A view of it: blocks x rows x columns."""
    matrix = update.permute(0, 2, 3, 1).view(len(update), -1)
    if len(matrix) > matrix.shape[1]:
        matrix = matrix.T
    rows = BLOCK_ROWS if len(matrix) % BLOCK_ROWS == 0 else len(matrix)
    return matrix.unflatten(0, (-1, rows))


def _as_tiles(block: Tensor, height: int, padding: int) -> Tensor:
    rows, columns = block.shape
    padded = functional.pad(block, (0, -columns % _TILE_COLUMNS, 0, height - rows), value=padding)
    return padded.unflatten(1, (-1, _TILE_COLUMNS)).transpose(0, 1)


def _gram(x: Tensor) -> Tensor:
    return x @ x.mT


def _iterate(
    x: Tensor, gram_of: Callable[[Tensor], Tensor], multiply: Callable[[Tensor, Tensor], Tensor]
) -> Tensor:
    """More than two iterations on one Gram matrix would let bf16's rounding grow into negative
    eigenvalues."""
    for pair in range(ITERATION_PAIRS):
        gram = gram_of(x)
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
