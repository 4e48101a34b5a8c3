"""The stem's input and its pooling.

Three channels leave a tensor core idle. So each 2x2 square of pixels becomes one of 16 channels,
which turns the 7x7 convolution of stride 2 into a 4x4 one of stride 1.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn import functional

from .batch_norm import SCALE, factor, input_gradient, normalized
from .blocks import Value, block_at, count_rows, locate, pixel_of, relu

_SQUARES = tl.constexpr(128)
_ROWS, _COLUMNS = tl.constexpr(16), tl.constexpr(64)


class Pooled(NamedTuple):
    """Of each window: the z that the norm makes largest, and its place, -1 if the ReLU is shut."""

    z: Tensor
    choices: Tensor


def space_to_depth(images: Tensor, mean: Tensor, std: Tensor, dtype: torch.dtype) -> Tensor:
    """Normalised, and padded."""
    size = (images.shape[1] + 1) // 2 + 3
    squares = images.new_empty(len(images), size, size, 16, dtype=dtype)
    rows = count_rows(squares)
    _space_to_depth[(triton.cdiv(rows, _SQUARES.value),)](
        images.contiguous(), mean, std, squares, rows, size, images.shape[1]
    )
    return squares


def weight_for_squares(weight: Tensor) -> Tensor:
    padded = functional.pad(weight.permute(0, 2, 3, 1), (0, 1, 1, 0, 1, 0))
    return padded.reshape(-1, 4, 2, 4, 8).transpose(2, 3).reshape(-1, 4, 4, 16).permute(0, 3, 1, 2)


def weight_for_pixels(weight: Tensor) -> Tensor:
    padded = weight.permute(0, 2, 3, 1).reshape(-1, 4, 4, 2, 8).transpose(2, 3).reshape(-1, 8, 8, 4)
    return padded[:, 1:, 1:, :3].contiguous().permute(0, 3, 1, 2)


def pool(z: Tensor, factors: Tensor, training: bool) -> tuple[Tensor, Pooled | None]:
    """max_pool(relu(norm(z))). The norm is monotonic, so it is applied to the winners alone."""
    batch, full_size, _, width = z.shape
    size = (full_size + 1) // 2
    out = z.new_empty(batch, size, size, width)
    winners = torch.empty_like(out) if training else None
    choices = torch.empty_like(out, dtype=torch.int8) if training else None
    _pool[_grid(out)](z, factors, out, winners, choices, count_rows(out), width, size, full_size)
    return out, None if winners is None or choices is None else Pooled(winners, choices)


def unpool(z: Tensor, factors: Tensor, gradient: Tensor, choices: Tensor) -> Tensor:
    """Back through the pooling, the ReLU and the norm. Writes dz over z."""
    _, size, _, width = gradient.shape
    rows = count_rows(gradient)
    _unpool[_grid(gradient)](z, factors, gradient, choices, rows, width, size, z.shape[1])
    return z


def _grid(pooled: Tensor) -> tuple[int]:
    return (triton.cdiv(count_rows(pooled), _ROWS.value) * (pooled.shape[-1] // _COLUMNS.value),)


@triton.jit(do_not_specialize=["rows", "size", "full_size"])
def _space_to_depth(
    images: Value, mean: Value, std: Value, squares: Value, rows: Value, size: Value,
    full_size: Value,
) -> None:  # fmt: skip
    top = tl.program_id(0) * _SQUARES
    row = top + tl.arange(0, _SQUARES)[:, None]
    channel = tl.arange(0, 16)[None, :]
    image, square_y, square_x = pixel_of(row, size)
    y = 2 * square_y + channel // 8 - 4
    x = 2 * square_x + channel // 4 % 2 - 4
    colour = channel % 4

    inside = (row < rows) & (y >= 0) & (y < full_size) & (x >= 0) & (x < full_size) & (colour < 3)
    own_image = images + image * full_size * full_size * 3
    pixel = tl.load(own_image + ((y * full_size + x) * 3 + colour), inside)
    centred = pixel - tl.load(mean + colour, colour < 3)
    value = centred * (1 / tl.load(std + colour, colour < 3, 1))
    tl.store(block_at(squares, 16, top, 0, _SQUARES, 16), tl.where(inside, value, 0), row < rows)


@triton.jit(do_not_specialize=["rows", "size", "full_size"])
def _pool(
    z: Value, factors: Value, out: Value, winners: Value, choices: Value, rows: Value, width: Value,
    size: Value, full_size: Value,
) -> None:  # fmt: skip
    top, left = locate(tl.program_id(0), width, _ROWS, _COLUMNS)
    row = top + tl.arange(0, _ROWS)[:, None]
    channel = left + tl.arange(0, _COLUMNS)[None, :]
    image, pooled_y, pooled_x = pixel_of(row, size)

    sign = tl.where(factor(factors, SCALE, channel, width) < 0, -1.0, 1.0)
    best = tl.full((_ROWS, _COLUMNS), -float("inf"), tl.float32)
    choice = tl.zeros((_ROWS, _COLUMNS), tl.int32)
    for tap in tl.static_range(9):
        y = 2 * pooled_y + tap // 3 - 1
        x = 2 * pooled_x + tap % 3 - 1
        inside = (row < rows) & (y >= 0) & (y < full_size) & (x >= 0) & (x < full_size)
        source = (image * full_size + y) * full_size + x
        value = sign * tl.load(z + (source * width + channel), inside)
        wins = inside & (value > best)
        best = tl.where(wins, value, best)
        choice = tl.where(wins, tap, choice)

    activated = relu(normalized(sign * best, factors, channel, width))
    tl.store(block_at(out, width, top, left, _ROWS, _COLUMNS), activated, row < rows)
    if winners is not None:
        choice = tl.where(activated > 0, choice, -1)
        tl.store(block_at(winners, width, top, left, _ROWS, _COLUMNS), sign * best, row < rows)
        tl.store(block_at(choices, width, top, left, _ROWS, _COLUMNS), choice, row < rows)


@triton.jit(do_not_specialize=["rows", "size", "full_size"])
def _unpool(
    z: Value, factors: Value, gradient: Value, choices: Value, rows: Value, width: Value,
    size: Value, full_size: Value,
) -> None:  # fmt: skip
    """Each row is a 2x2 square of z, which lies in four windows."""
    top, left = locate(tl.program_id(0), width, _ROWS, _COLUMNS)
    row = top + tl.arange(0, _ROWS)[:, None]
    channel = left + tl.arange(0, _COLUMNS)[None, :]
    image, pooled_y, pooled_x = pixel_of(row, size)

    for corner in tl.static_range(4):
        passed = tl.zeros((_ROWS, _COLUMNS), tl.float32)
        for below in tl.static_range(corner // 2 + 1):
            for beside in tl.static_range(corner % 2 + 1):
                exists = (row < rows) & (pooled_y + below < size) & (pooled_x + beside < size)
                window = (row + below * size + beside).to(tl.int64) * width + channel
                tap = (corner // 2 + 1 - 2 * below) * 3 + corner % 2 + 1 - 2 * beside
                chosen = tl.load(choices + window, exists, -1) == tap
                passed += tl.where(chosen, tl.load(gradient + window, exists), 0)

        y = 2 * pooled_y + corner // 2
        x = 2 * pooled_x + corner % 2
        inside = (row < rows) & (y < full_size) & (x < full_size)
        at = z + (((image * full_size + y) * full_size + x) * width + channel)
        value = tl.load(at, inside).to(tl.float32)
        tl.store(at, input_gradient(passed, value, factors, channel, width), inside)
