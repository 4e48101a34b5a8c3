"""The fprop and dgrad of 1x1 convolutions: matrix products, each fused with what follows it.

Weights are outputs x inputs. A block's last ReLU leaves one bit for each value, its `gates`, so
that the backward pass need not read the values again.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from .batch_norm import MEAN, factor, normalized, store_partials
from .blocks import Value, block_at, count_rows, locate, pixel_of, relu, rows_inside
from .tuning import Arguments, Tile, launch_tuned

TILES = (
    Tile(128, 128, 64, warps=8, stages=3, registers=255),
    Tile(128, 64, 64, warps=4, stages=3),
    Tile(64, 128, 64, warps=4, stages=3),
    Tile(64, 128, 32, warps=4, stages=3, registers=255),
    Tile(64, 64, 64, warps=4, stages=2),
)


class Affine(NamedTuple):
    """x @ weight.T + bias"""

    x: Tensor
    weight: Tensor
    bias: Tensor


def fprop_with_sums(x: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    """z, and the partial sums for its batch norm."""
    out, partials = _launch(
        _fprop_with_sums, x, len(weight), with_sums=True, x=x, weight=weight, depth=x.shape[-1]
    )
    assert partials is not None
    return out, partials


def fprop_relu(
    main: Affine, shortcut: Affine | Tensor | None = None, gates: Tensor | None = None
) -> Tensor:
    """relu(main + shortcut). Fills `gates`, if given."""
    projection = shortcut if isinstance(shortcut, Affine) else None
    out, _ = _launch(
        _fprop_relu,
        main.x,
        len(main.weight),
        x=main.x,
        weight=main.weight,
        bias=main.bias,
        depth=main.x.shape[-1],
        other_x=projection and projection.x,
        other_weight=projection and projection.weight,
        other_bias=projection and projection.bias,
        other_depth=projection and projection.x.shape[-1],
        residual=None if projection else shortcut,
        gates=gates,
    )
    return out


def dgrad_folded(
    gradient: Tensor,
    weight: Tensor,
    x: Tensor,
    feedback: Tensor,
    unscale: float,
    bias: Tensor,
    z: Tensor | None,
    factors: Tensor | None,
) -> tuple[Tensor, Tensor | None]:
    """gradient @ weight + unscale x @ feedback + bias; see folding.py.

    Where x is the ReLU of a batch norm of `z`, it gives that norm's backward partial sums too.
    """
    return _launch(
        _dgrad_folded,
        x,
        x.shape[-1],
        with_sums=z is not None,
        gradient=gradient,
        weight=weight,
        depth=len(weight),
        x=x,
        feedback=feedback,
        unscale=unscale,
        bias=bias,
        z=z,
        factors=factors,
    )


def dgrad_residual(
    gradient: Tensor, weight: Tensor, residual: Tensor, stride: int, gates: Tensor | None
) -> Tensor:
    """gradient @ weight + residual, passed back through the ReLU that wrote `gates`.

    The residual covers only every `stride`th row and column of an image.
    """
    out, _ = _launch(
        _dgrad_residual,
        gradient,
        weight.shape[1],
        gradient=gradient,
        weight=weight,
        depth=len(weight),
        residual=residual,
        gates=gates,
        size=gradient.shape[1],
        STRIDE=stride,
    )
    return out


def _launch(
    kernel: Any, like: Tensor, width: int, with_sums: bool = False, **arguments: Any
) -> tuple[Tensor, Tensor | None]:
    """The output has the pixels of `like`, and `width` channels."""
    rows = count_rows(like)
    out = like.new_empty(*like.shape[:-1], width)

    def plan(tile: Tile) -> tuple[tuple[int], Arguments]:
        blocks = triton.cdiv(rows, tile.rows)
        planned = {}
        if "partials" in kernel.arg_names:
            shape = (2, width, blocks)
            planned["partials"] = like.new_empty(shape, dtype=torch.float32) if with_sums else None
        return (blocks * (width // tile.columns),), planned

    tiles = [tile._replace(columns=min(tile.columns, width)) for tile in TILES]
    sizes = {"rows": rows, "width": width, "out_stride": out.stride(-2)}
    planned = launch_tuned(kernel, tiles, plan, out=out, **sizes, **arguments)
    return out, planned.get("partials")


@triton.jit
def _add_product(
    total: Value, x: Value, weight: Value, depth: Value, top: Value, left: Value, rows: Value,
    width: Value, DEPTH: tl.constexpr, TRANSPOSED: tl.constexpr,
) -> Value:  # fmt: skip
    """total + this block of x @ weight, or of x @ weight.T."""
    ROWS: tl.constexpr = total.shape[0]
    COLUMNS: tl.constexpr = total.shape[1]
    inside = rows_inside(top, rows, ROWS)
    for done in range(0, depth, DEPTH):
        x_block = tl.load(block_at(x, depth, top, done, ROWS, DEPTH), inside, 0)
        if TRANSPOSED:
            weight_block = tl.load(block_at(weight, depth, left, done, COLUMNS, DEPTH)).T
        else:
            weight_block = tl.load(block_at(weight, width, done, left, DEPTH, COLUMNS))
        total = tl.dot(x_block, weight_block, total)
    return total


@triton.jit
def _gates_at(
    gates: Value, width: Value, top: Value, left: Value, ROWS: tl.constexpr, COLUMNS: tl.constexpr
) -> Value:
    """Counted in runs of 8 bytes, so that the compiler sees that it may move them as one."""
    return block_at(gates, width // 64 * 8, top, left // 64 * 8, ROWS, COLUMNS // 8)


@triton.jit
def _gate_bits() -> Value:
    """A byte covers every eighth of 64 columns, as those are what one thread holds."""
    return 1 << tl.arange(0, 8)[None, None, :, None]


@triton.jit(do_not_specialize=["rows"])
def _fprop_with_sums(
    x: Value, weight: Value, depth: Value, partials: Value, out: Value, rows: Value, width: Value,
    out_stride: Value, ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
) -> None:  # fmt: skip
    top, left = locate(tl.program_id(0), width, ROWS, COLUMNS)
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    total = _add_product(total, x, weight, depth, top, left, rows, width, DEPTH, True)
    z = total.to(out.dtype.element_ty)
    tl.store(block_at(out, out_stride, top, left, ROWS, COLUMNS), z, rows_inside(top, rows, ROWS))

    stored = z.to(tl.float32)
    sums, squares = tl.sum(stored, 0), tl.sum(stored * stored, 0)
    channel = left + tl.arange(0, COLUMNS)
    store_partials(partials, sums, squares, channel, width, top // ROWS, tl.cdiv(rows, ROWS))


@triton.jit(do_not_specialize=["rows"])
def _fprop_relu(
    x: Value, weight: Value, bias: Value, depth: Value, other_x: Value, other_weight: Value,
    other_bias: Value, other_depth: Value, residual: Value, gates: Value, out: Value, rows: Value,
    width: Value, out_stride: Value, ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
) -> None:  # fmt: skip
    top, left = locate(tl.program_id(0), width, ROWS, COLUMNS)
    channel = left + tl.arange(0, COLUMNS)[None, :]
    inside = rows_inside(top, rows, ROWS)
    # What the shortcut adds is asked for early, to arrive during the product.
    if other_x is not None:
        biases = tl.load(bias + channel) + tl.load(other_bias + channel)
    if residual is not None:
        addend = tl.load(block_at(residual, width, top, left, ROWS, COLUMNS), inside)

    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    total = _add_product(total, x, weight, depth, top, left, rows, width, DEPTH, True)
    if other_x is not None:
        total = _add_product(
            total, other_x, other_weight, other_depth, top, left, rows, width, DEPTH, True
        )
        total += biases
    else:
        total += tl.load(bias + channel)
    if residual is not None:
        total += addend.to(tl.float32)
    tl.store(block_at(out, out_stride, top, left, ROWS, COLUMNS), relu(total), inside)

    if gates is not None:
        is_open = (total > 0).reshape(ROWS, COLUMNS // 64, 8, 8)
        packed = tl.sum(tl.where(is_open, _gate_bits(), 0), 2).reshape(ROWS, COLUMNS // 8)
        tl.store(_gates_at(gates, width, top, left, ROWS, COLUMNS), packed, inside)


@triton.jit(do_not_specialize=["rows"])
def _dgrad_folded(
    gradient: Value, weight: Value, depth: Value, x: Value, feedback: Value, unscale: Value,
    bias: Value, z: Value, factors: Value, partials: Value, out: Value, rows: Value, width: Value,
    out_stride: Value, ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
) -> None:  # fmt: skip
    top, left = locate(tl.program_id(0), width, ROWS, COLUMNS)
    channel = left + tl.arange(0, COLUMNS)
    inside = rows_inside(top, rows, ROWS)

    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    total = _add_product(total, x, feedback, width, top, left, rows, width, DEPTH, False)
    total = total * unscale + tl.load(bias + channel[None, :])
    total = _add_product(total, gradient, weight, depth, top, left, rows, width, DEPTH, False)
    dx = total.to(out.dtype.element_ty)
    tl.store(block_at(out, out_stride, top, left, ROWS, COLUMNS), dx, inside)

    if z is not None:
        value = tl.load(block_at(z, width, top, left, ROWS, COLUMNS), inside, 0).to(tl.float32)
        is_open = inside & (normalized(value, factors, channel[None, :], width) > 0)
        passed = tl.where(is_open, dx.to(tl.float32), 0)
        centred = value - factor(factors, MEAN, channel[None, :], width)
        sums, products = tl.sum(passed, 0), tl.sum(passed * centred, 0)
        store_partials(partials, sums, products, channel, width, top // ROWS, tl.cdiv(rows, ROWS))


@triton.jit(do_not_specialize=["rows", "size"])
def _dgrad_residual(
    gradient: Value, weight: Value, depth: Value, residual: Value, gates: Value, size: Value,
    out: Value, rows: Value, width: Value, out_stride: Value, STRIDE: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
) -> None:  # fmt: skip
    top, left = locate(tl.program_id(0), width, ROWS, COLUMNS)
    inside = rows_inside(top, rows, ROWS)
    if STRIDE == 1:
        addend = tl.load(block_at(residual, width, top, left, ROWS, COLUMNS), inside)
    else:
        image, y, x = pixel_of(top + tl.arange(0, ROWS)[:, None], size)
        small = tl.cdiv(size, STRIDE)
        source = (image * small + y // STRIDE) * small + x // STRIDE
        covered = inside & (y % STRIDE == 0) & (x % STRIDE == 0)
        channel = left + tl.arange(0, COLUMNS)[None, :]
        addend = tl.load(residual + (source * width + channel), covered, 0)
    if gates is not None:
        packed = tl.load(_gates_at(gates, width, top, left, ROWS, COLUMNS), inside)

    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    total = _add_product(total, gradient, weight, depth, top, left, rows, width, DEPTH, False)
    total += addend.to(tl.float32)
    if gates is not None:
        bits = packed.to(tl.int32).reshape(ROWS, COLUMNS // 64, 1, 8) & _gate_bits()
        total = tl.where(bits.reshape(ROWS, COLUMNS) != 0, total, 0)
    tl.store(block_at(out, out_stride, top, left, ROWS, COLUMNS), total, inside)
