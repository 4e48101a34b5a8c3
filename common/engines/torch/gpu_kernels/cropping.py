"""Crops, resizes and flips stored images in one pass. image_store.py has the formula."""

import math

import triton
import triton.language as tl
from torch import Tensor

from ....data.pipeline import stored
from .blocks import Value

_PIXELS = tl.constexpr(256)
_ROW, _TOP, _HEIGHT = (
    tl.constexpr(stored.ROW),
    tl.constexpr(stored.TOP),
    tl.constexpr(stored.HEIGHT),
)
_LEFT, _WIDTH = tl.constexpr(stored.LEFT), tl.constexpr(stored.WIDTH)
_EDGE_SLACK = tl.constexpr(stored.EDGE_SLACK)


def crop(images: Tensor, table: Tensor, out: Tensor) -> None:
    size = out.shape[1]
    grid = (len(out), math.ceil(size * size / _PIXELS.value))
    _crop[grid](images, table, out, table.stride(0), images.shape[1], size)


@triton.jit(do_not_specialize=["stored_size", "size"])
def _crop(
    images: Value, table: Value, out: Value, stride: Value, stored_size: Value, size: Value
) -> None:
    entry = table + tl.program_id(0) * stride
    image = images + tl.load(entry + _ROW).to(tl.int64) * (stored_size * stored_size * 3)
    top = tl.load(entry + _TOP).to(tl.float32)
    height = tl.load(entry + _HEIGHT).to(tl.float32)
    left = tl.load(entry + _LEFT).to(tl.float32)
    width = tl.load(entry + _WIDTH).to(tl.float32)

    pixel = tl.program_id(1) * _PIXELS + tl.arange(0, _PIXELS)
    centre_y, radius_y, first_y, taps_y = _window(pixel // size, top, height, size)
    centre_x, radius_x, first_x, taps_x = _window(pixel % size, left, width, size)

    red = tl.zeros((_PIXELS,), tl.float32)
    green = tl.zeros((_PIXELS,), tl.float32)
    blue = tl.zeros((_PIXELS,), tl.float32)
    total = tl.zeros((_PIXELS,), tl.float32)
    for tap in range(taps_y * taps_x):
        y = first_y + tap // taps_x
        x = first_x + tap % taps_x
        weight = _weight(y, centre_y, radius_y, top, height)
        weight *= _weight(x, centre_x, radius_x, left, width)

        # Pixels outside the image have no weight, so any address will do for them.
        y = tl.minimum(tl.maximum(y, 0), stored_size - 1)
        x = tl.minimum(tl.maximum(x, 0), stored_size - 1)
        source = image + (y * stored_size + x) * 3
        red += weight * tl.load(source).to(tl.float32)
        green += weight * tl.load(source + 1).to(tl.float32)
        blue += weight * tl.load(source + 2).to(tl.float32)
        total += weight

    inside = pixel < size * size
    total = tl.where(inside, total, 1)
    target = out + (tl.program_id(0).to(tl.int64) * size * size + pixel) * 3
    tl.store(target, (red / total + 0.5).to(tl.uint8), inside)
    tl.store(target + 1, (green / total + 0.5).to(tl.uint8), inside)
    tl.store(target + 2, (blue / total + 0.5).to(tl.uint8), inside)


@triton.jit
def _window(index: Value, start: Value, extent: Value, size: Value) -> tuple[Value, ...]:
    """The filter's centre and radius, the first stored pixel under it, and how many there are."""
    centre = start + (index + 0.5) * extent / size
    radius = tl.maximum(tl.abs(extent) / size, 1)
    first = tl.floor(centre - radius + 0.5).to(tl.int32)
    return centre, radius, first, tl.ceil(2 * radius).to(tl.int32)


@triton.jit
def _weight(stored: Value, centre: Value, radius: Value, start: Value, extent: Value) -> Value:
    middle = stored + 0.5
    touches = tl.abs(middle - start - extent / 2) < (tl.abs(extent) + 1) / 2 - _EDGE_SLACK
    return tl.where(touches, tl.maximum(1 - tl.abs(middle - centre) / radius, 0), 0)
