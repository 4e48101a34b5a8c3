"""Vectors of fp32 for Numba kernels. LLVM maps them onto the registers that this CPU has.

Nothing here checks bounds: an index counts elements from a raw pointer.
"""

import hashlib
import operator
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import numba
import numpy as np
import torch
from llvmlite import binding, ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, overload, register_model

from ....files import cache_folder

# Two registers, so that the six sums of a product's tile keep both multipliers busy.
LANES = 32 if binding.get_host_cpu_features().get("avx512f") else 16
SQUARE = 8  # the side of what `transpose` moves
FLOATS = ir.VectorType(ir.FloatType(), LANES)
_INT = ir.IntType(32)
_WORDS = ir.VectorType(_INT, LANES)

# Numba notices a change to a kernel's own file, but not to those that it calls into.
_sources = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")))
numba.config.CACHE_DIR = str(
    cache_folder() / f"kernels-{hashlib.sha256(_sources).hexdigest()[:16]}"
)

Vector = Any
Pointer = Any
_OPTIONS = {"error_model": "numpy", "no_cfunc_wrapper": True}


def helper(function: Callable[..., Any]) -> Callable[..., Any]:
    """A function that only kernels call."""
    return numba.njit(no_cpython_wrapper=True, **_OPTIONS)(function)


def kernel(function: Callable[..., None]) -> Callable[..., None]:
    """Its `prange` runs on the threads that PyTorch uses."""
    compiled = numba.njit(parallel=True, nogil=True, **_OPTIONS)(function)
    with suppress(RuntimeError):  # no folder is writable
        compiled.enable_caching()
    return compiled


def use_threads(count: int) -> None:
    numba.set_num_threads(min(count, numba.config.NUMBA_NUM_THREADS))
    torch.set_num_threads(count)  # starting Numba's threads resets OpenMP's count


def flat(tensor: torch.Tensor) -> np.ndarray:
    """The memory of a contiguous tensor. NumPy has no bf16, so int16 stands for it."""
    row = tensor.detach().view(-1)
    return (row.view(torch.int16) if row.dtype == torch.bfloat16 else row).numpy()


class _VectorType(types.Type):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__("Vector")


_vector = _VectorType()
register_model(_VectorType)(lambda manager, kind: models.PrimitiveModel(manager, kind, FLOATS))


def operation(gives_vector: bool) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Makes `emit(builder, *values)`, which writes LLVM code, callable from a kernel."""

    def define(emit: Callable[..., Any]) -> Callable[..., Any]:
        def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            result = emit(builder, *cgutils.unpack_tuple(builder, values[0]))
            return result if gives_vector else context.get_dummy_value()

        def typer(context: Any, *kinds: Any) -> Any:
            result = _vector if gives_vector else types.void
            return result(types.StarArgTuple.from_types(kinds)), generate

        typer.__name__ = emit.__name__
        return intrinsic(typer)

    return define


def _pointer(context: Any, array: Any, index: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        is_array = isinstance(array, types.Array)
        start = (
            context.make_array(array)(context, builder, values[0]).data if is_array else values[0]
        )
        return builder.gep(start, [values[1]])

    return types.CPointer(array.dtype)(array, types.int64), generate


at = intrinsic(_pointer)  # at(array or pointer, index) points to that element


def _vector_at(builder: Any, pointer: Any, index: Any, lanes: int = LANES) -> Any:
    kind = ir.VectorType(pointer.type.pointee, lanes)
    return builder.bitcast(builder.gep(pointer, [index]), kind.as_pointer())


def _shuffle(builder: Any, first: Any, second: Any, places: list[int]) -> Any:
    return builder.shuffle_vector(first, second, ir.VectorType(_INT, len(places))(places))


def emit_load(builder: Any, pointer: Any, index: Any) -> Any:
    stored = builder.load(_vector_at(builder, pointer, index), align=1)
    if stored.type == FLOATS:
        return stored
    return builder.bitcast(builder.shl(builder.zext(stored, _WORDS), _WORDS(16)), FLOATS)


def emit_store(builder: Any, pointer: Any, index: Any, value: Any) -> None:
    target = _vector_at(builder, pointer, index)
    if target.type.pointee != FLOATS:  # bf16, rounded to nearest even
        bits = builder.bitcast(value, _WORDS)
        odd = builder.and_(builder.lshr(bits, _WORDS(16)), _WORDS(1))
        rounded = builder.add(bits, builder.add(odd, _WORDS(0x7FFF)))
        value = builder.trunc(builder.lshr(rounded, _WORDS(16)), target.type.pointee)
    builder.store(value, target, align=1)


def emit_fma(builder: Any, a: Any, b: Any, c: Any) -> Any:
    kind = ir.FunctionType(FLOATS, [FLOATS] * 3)
    function = cgutils.get_or_insert_function(builder.module, kind, f"llvm.fmuladd.v{LANES}f32")
    return builder.call(function, [a, b, c])


load, store = operation(True)(emit_load), operation(False)(emit_store)
fma = operation(True)(emit_fma)


@operation(True)
def splat(builder: Any, number: Any) -> Any:
    if isinstance(number.type, ir.IntType):
        number = builder.sitofp(number, ir.FloatType())
    single = builder.insert_element(FLOATS(None), number, _INT(0))
    return _shuffle(builder, single, single, [0] * LANES)


@operation(True)
def where_at_most(builder: Any, a: Any, b: Any, then: Any, otherwise: Any) -> Any:
    """A NaN takes `otherwise`."""
    return builder.select(builder.fcmp_ordered("<=", a, b), then, otherwise)


@operation(False)
def add_to_doubles(builder: Any, pointer: Any, index: Any, value: Any) -> None:
    target = _vector_at(builder, pointer, index)
    wide = builder.fpext(value, target.type.pointee)
    builder.store(builder.fadd(builder.load(target, align=1), wide), target, align=1)


@operation(False)
def prefetch(builder: Any, pointer: Any, index: Any) -> None:
    address = builder.bitcast(builder.gep(pointer, [index]), cgutils.voidptr_t)
    kind = ir.FunctionType(ir.VoidType(), [address.type, _INT, _INT, _INT])
    function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
    builder.call(function, [address, _INT(0), _INT(3), _INT(1)])


@operation(False)
def transpose(builder: Any, source: Any, stride: Any, target: Any) -> None:
    """A square whose rows are `stride` apart, into one whose rows are LANES apart."""
    starts = (builder.mul(stride, stride.type(row)) for row in range(SQUARE))
    rows = [builder.load(_vector_at(builder, source, start, SQUARE), align=1) for start in starts]
    for step in (1, 2, 4):  # swap the blocks of this side that lie off each diagonal
        low = [lane - step + SQUARE if lane & step else lane for lane in range(SQUARE)]
        high = [place + step for place in low]
        rows = [
            _shuffle(builder, rows[row & ~step], rows[row | step], high if row & step else low)
            for row in range(SQUARE)
        ]
    for row, values in enumerate(rows):
        builder.store(
            values, _vector_at(builder, target, stride.type(row * LANES), SQUARE), align=1
        )


def _define_operator(sign: Any, instruction: str) -> None:
    apply = operation(True)(lambda builder, a, b: getattr(builder, instruction)(a, b))
    overload(sign)(lambda a, b: (lambda a, b: apply(a, b)) if a == b == _vector else None)


_define_operator(operator.add, "fadd")
_define_operator(operator.sub, "fsub")
_define_operator(operator.mul, "fmul")
