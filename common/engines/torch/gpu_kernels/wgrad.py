"""Products over all pixels, such as the weight gradient of a 1x1 convolution.

The result is small and the depth is huge, so programs split the depth, and their results are added.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from .blocks import Value, block_at, count_rows, locate, rows_inside
from .tuning import Arguments, Tile, launch_tuned, multiprocessors

MARGIN = tl.constexpr(16)  # the fewest columns that a tensor core takes
_WIDEST_BESIDE_MARGIN = 128  # more would spill registers on sm_80

TILES = (
    Tile(128, 128, 64, warps=8, stages=3, programs_per_sm=2),
    Tile(128, 128, 64, warps=8, stages=5, registers=255),
    Tile(128, 256, 64, warps=8, stages=4, registers=255),
    Tile(256, 128, 64, warps=8, stages=4, registers=255),
    Tile(64, 128, 64, warps=4, stages=3, programs_per_sm=3),
)


def wgrad(a: Tensor, b: Tensor | None = None, margin: bool = False) -> Tensor:
    """a.T @ b in fp32, or a.T @ a with no `b`. A `margin` gives b that many columns of ones."""
    rows, height = count_rows(a), a.shape[-1]
    width = height if b is None else b.shape[-1]

    def plan(tile: Tile) -> tuple[tuple[int, int], Arguments]:
        blocks = (height // tile.rows) * (width // tile.columns)
        most_splits = max(multiprocessors(a.device) * tile.programs_per_sm // blocks, 1)
        rows_each = triton.cdiv(rows, most_splits * tile.depth) * tile.depth
        splits = triton.cdiv(rows, rows_each)
        columns = width + MARGIN.value if margin else width
        parts = a.new_empty(splits, height, columns, dtype=torch.float32)
        return (blocks, splits), {"parts": parts, "rows_each": rows_each}

    widest = min(width, _WIDEST_BESIDE_MARGIN) if margin else width
    tiles = [t._replace(rows=min(t.rows, height), columns=min(t.columns, widest)) for t in TILES]
    sizes = {"rows": rows, "height": height, "width": width}
    planned = launch_tuned(_wgrad, tiles, plan, a=a, b=b, HAS_MARGIN=margin, **sizes)
    return planned["parts"].sum(0)


@triton.jit(do_not_specialize=["rows"])
def _wgrad(
    a: Value, b: Value, parts: Value, rows: Value, rows_each: Value, height: Value, width: Value,
    HAS_MARGIN: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
) -> None:  # fmt: skip
    top, left = locate(tl.program_id(0), width, ROWS, COLUMNS)
    split = tl.program_id(1)
    right = a if b is None else b
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    sums = tl.zeros((ROWS, MARGIN), tl.float32)
    ones = tl.full((DEPTH, MARGIN), 1, tl.float32).to(a.dtype.element_ty)

    for row in range(split * rows_each, tl.minimum((split + 1) * rows_each, rows), DEPTH):
        inside = rows_inside(row, rows, DEPTH)
        a_block = tl.load(block_at(a, height, row, top, DEPTH, ROWS).T, inside.T, 0)
        b_block = tl.load(block_at(right, width, row, left, DEPTH, COLUMNS), inside, 0)
        total = tl.dot(a_block, b_block, total)
        if HAS_MARGIN:
            sums = tl.dot(a_block, ones, sums)

    stride = width + HAS_MARGIN * MARGIN
    tl.store(block_at(parts, stride, split * height + top, left, ROWS, COLUMNS), total)
    if HAS_MARGIN and left == 0:
        tl.store(block_at(parts, stride, split * height + top, width, ROWS, MARGIN), sums)
