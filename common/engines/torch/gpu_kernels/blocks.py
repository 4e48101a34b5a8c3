"""How a kernel addresses its block of an activation, and the types of its arguments."""

from typing import TypeAlias

import triton
import triton.language as tl
from torch import Tensor

# Inside a kernel: a number, a pointer, a block of either, or None.
Value: TypeAlias = tl.tensor  # noqa: UP040 - Triton reads annotations, and knows no `type` alias


def count_rows(x: Tensor) -> int:
    return x.numel() // x.shape[-1]


@triton.jit
def locate(
    program: Value, width: Value, ROWS: tl.constexpr, COLUMNS: tl.constexpr
) -> tuple[Value, Value]:
    """A program's first row and column. Neighbours share their rows, which then stay in L2."""
    across = width // COLUMNS
    return program // across * ROWS, program % across * COLUMNS


@triton.jit
def block_at(
    matrix: Value, stride: Value, top: Value, left: Value, ROWS: tl.constexpr, COLUMNS: tl.constexpr
) -> Value:
    """Pointers to a block. Only its corner needs 64 bits, which saves registers."""
    corner = matrix + (tl.cast(top, tl.int64) * stride + left)
    return corner + (tl.arange(0, ROWS)[:, None] * stride + tl.arange(0, COLUMNS)[None, :])


@triton.jit
def rows_inside(top: Value, rows: Value, ROWS: tl.constexpr) -> Value:
    return tl.arange(0, ROWS)[:, None] < rows - top


@triton.jit
def pixel_of(row: Value, size: Value) -> tuple[Value, Value, Value]:
    """The image, y and x of a row, in square images of this size."""
    return (row // (size * size)).to(tl.int64), row // size % size, row % size


@triton.jit
def relu(x: Value) -> Value:
    return tl.maximum(x, 0, tl.PropagateNan.ALL)  # a NaN must reach the loss, to be reported
