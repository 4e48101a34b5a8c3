"""The momentum step of update_rule.py in one pass, where separate operations take five."""

import triton
import triton.language as tl
from torch import Tensor

from .blocks import Value, block_at, rows_inside

_ROWS = tl.constexpr(8)


def momentum_step(
    grads: Tensor,
    velocity: Tensor,
    masters: Tensor,
    low_precision: Tensor,
    tensor_of_row: Tensor,
    gradient_steps: Tensor,
    decay_steps: Tensor,
    momentum: Tensor,
    is_finite: Tensor,
    is_decoupled: bool,
) -> None:
    """The first four are rows of flat buffers, and the steps have an entry for each tensor."""
    rows, width = masters.shape
    _momentum_step[(triton.cdiv(rows, _ROWS.value),)](
        grads,
        velocity,
        masters,
        low_precision,
        tensor_of_row,
        gradient_steps,
        decay_steps,
        momentum,
        is_finite,
        rows,
        len(low_precision),
        WIDTH=width,
        IS_DECOUPLED=is_decoupled,
    )


@triton.jit(do_not_specialize=["rows", "low_precision_rows"])
def _momentum_step(
    grads: Value,
    velocity: Value,
    masters: Value,
    low_precision: Value,
    tensor_of_row: Value,
    gradient_steps: Value,
    decay_steps: Value,
    momentum: Value,
    is_finite: Value,
    rows: Value,
    low_precision_rows: Value,
    WIDTH: tl.constexpr,
    IS_DECOUPLED: tl.constexpr,
) -> None:
    top = tl.program_id(0) * _ROWS
    inside = rows_inside(top, rows, _ROWS)
    tensor = tl.load(block_at(tensor_of_row, 1, top, 0, _ROWS, 1), inside, 0)
    applies = tl.load(is_finite)

    velocity = block_at(velocity, WIDTH, top, 0, _ROWS, WIDTH)
    masters = block_at(masters, WIDTH, top, 0, _ROWS, WIDTH)
    gradient = tl.load(block_at(grads, WIDTH, top, 0, _ROWS, WIDTH), inside, 0)
    gradient = tl.where(applies > 0, gradient, 0)  # a rate of zero would not cancel a NaN
    w = tl.load(masters, inside, 0)

    v = tl.load(velocity, inside, 0) * tl.load(momentum)
    v += gradient * tl.load(gradient_steps + tensor)
    if IS_DECOUPLED:
        w += w * tl.load(decay_steps + tensor)
    else:
        v += w * tl.load(decay_steps + tensor)
    w += v * applies

    tl.store(velocity, v, inside)
    tl.store(masters, w, inside)
    copies = block_at(low_precision, WIDTH, top, 0, _ROWS, WIDTH)
    tl.store(
        copies, w.to(low_precision.dtype.element_ty), rows_inside(top, low_precision_rows, _ROWS)
    )
