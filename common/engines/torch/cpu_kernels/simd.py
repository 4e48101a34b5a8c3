"""Vectors of fp32 for Numba kernels. LLVM maps them onto the registers that this CPU has.

Nothing here checks bounds: an index counts elements from a raw pointer. Numba has no bf16, so int16
stands for it, and int32 for a word that holds two.
"""

import math
import operator
from collections.abc import Callable
from typing import Any

import ml_dtypes
import numba
import numpy as np
from llvmlite import binding, ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, overload, register_model

from .cache import enable_cache

_FEATURES = binding.get_host_cpu_features()
# Several registers, so that the six sums of a product's tile keep both multipliers busy.
LANES = 64 if _FEATURES.get("avx512f") else 16
_NATIVE_BFLOAT16 = _FEATURES.get("avx512bf16")
_REGISTER = 16
SQUARE = 8  # the side of what `transpose` moves
FLOATS = ir.VectorType(ir.FloatType(), LANES)
_INT = ir.IntType(32)
_HALF = ir.IntType(16)
_WORDS = ir.VectorType(_INT, LANES)

Vector = Any
Pointer = Any
signed: Any = np.int64  # prange counts unsigned, which mixes with signed numbers into floats
_intrinsic: Callable[[Callable[..., Any]], Callable[..., Any]] = intrinsic
_OPTIONS = {"error_model": "numpy", "no_cfunc_wrapper": True}


def helper(function: Callable[..., Any]) -> Callable[..., Any]:
    """A function that only kernels call."""
    return numba.njit(no_cpython_wrapper=True, **_OPTIONS)(function)


def kernel(function: Callable[..., None]) -> Callable[..., None]:
    """Its `prange` runs on OpenMP's threads, as the framework does."""
    compiled = numba.njit(parallel=True, nogil=True, **_OPTIONS)(function)
    enable_cache(compiled)
    return compiled


def use_threads(count: int) -> None:
    numba.set_num_threads(min(count, numba.config.NUMBA_NUM_THREADS))


threads = numba.get_num_threads


def empty(*shape: int, dtype: Any = np.float32) -> np.ndarray:
    """On a cache line's boundary, which NumPy does not see to."""
    size = math.prod(shape)
    memory = np.empty(size + 64, dtype)
    first = -memory.ctypes.data % 64 // memory.itemsize
    return memory[first : first + size].reshape(shape)


def empty_like(array: np.ndarray) -> np.ndarray:
    return empty(*array.shape, dtype=array.dtype)


def as_float32(array: np.ndarray) -> np.ndarray:
    return array.view(ml_dtypes.bfloat16).astype(np.float32) if array.dtype == np.int16 else array


def as_bfloat16(array: np.ndarray) -> np.ndarray:
    return array.astype(ml_dtypes.bfloat16).view(np.int16)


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


@_intrinsic
def at(context: Any, array: Any, index: Any) -> Any:
    """Points to that element of an array, or from a pointer."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        is_array = isinstance(array, types.Array)
        start = (
            context.make_array(array)(context, builder, values[0]).data if is_array else values[0]
        )
        return builder.gep(start, [values[1]])

    return types.CPointer(array.dtype)(array, types.int64), generate


@_intrinsic
def words(context: Any, pointer: Any) -> Any:
    """The same address, as a pointer to words."""
    kind = types.CPointer(types.int32) if pointer.dtype == types.int16 else pointer

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.bitcast(values[0], context.get_value_type(kind))

    return kind(pointer), generate


@_intrinsic
def per_line(context: Any, pointer: Any) -> Any:
    """How many of its elements fill a cache line."""
    count = 512 // pointer.dtype.bitwidth
    return types.int64(pointer), lambda context, *_: context.get_constant(types.int64, count)


def _vector_at(builder: Any, pointer: Any, index: Any, lanes: int = LANES) -> Any:
    kind = ir.VectorType(pointer.type.pointee, lanes)
    return builder.bitcast(builder.gep(pointer, [index]), kind.as_pointer())


def _shuffle(builder: Any, first: Any, second: Any, places: list[int]) -> Any:
    return builder.shuffle_vector(first, second, ir.VectorType(_INT, len(places))(places))


def _by_register(builder: Any, name: str, result: Any, *vectors: Any) -> Any:
    """Calls an AVX-512 bf16 instruction on each register of the vectors, and joins the results."""
    outputs = []
    for first in range(0, LANES, _REGISTER):
        parts = [_shuffle(builder, v, v, [*range(first, first + _REGISTER)]) for v in vectors]
        kind = ir.FunctionType(ir.VectorType(result, _REGISTER), [part.type for part in parts])
        name_in_llvm = f"llvm.x86.avx512bf16.{name}.512"
        function = cgutils.get_or_insert_function(builder.module, kind, name_in_llvm)
        outputs.append(builder.call(function, parts))
    while len(outputs) > 1:
        both = [*range(2 * outputs[0].type.count)]
        outputs = [*outputs[2:], _shuffle(builder, outputs[0], outputs[1], both)]
    return outputs[0]


def _widened(builder: Any, pointer: Any) -> Any:
    halves = builder.load(_vector_at(builder, pointer, _INT(0)), align=1)
    return builder.zext(halves, _WORDS)


def _splat(builder: Any, number: Any) -> Any:
    single = builder.insert_element(ir.VectorType(number.type, LANES)(None), number, _INT(0))
    return _shuffle(builder, single, single, [0] * LANES)


def emit_load(builder: Any, pointer: Any, index: Any) -> Any:
    if pointer.type.pointee == _HALF:
        bits = builder.shl(_widened(builder, builder.gep(pointer, [index])), _WORDS(16))
    else:
        bits = builder.load(_vector_at(builder, pointer, index), align=1)
    return builder.bitcast(bits, FLOATS)


def emit_store(builder: Any, pointer: Any, index: Any, value: Any) -> None:
    target = _vector_at(builder, pointer, index)
    if pointer.type.pointee != _HALF:
        value = builder.bitcast(value, target.type.pointee)
    elif _NATIVE_BFLOAT16:
        value = _by_register(builder, "cvtneps2bf16", _HALF, value)
    else:  # rounded to nearest even
        bits = builder.bitcast(value, _WORDS)
        odd = builder.and_(builder.lshr(bits, _WORDS(16)), _WORDS(1))
        rounded = builder.add(bits, builder.add(odd, _WORDS(0x7FFF)))
        value = builder.trunc(builder.lshr(rounded, _WORDS(16)), target.type.pointee)
    builder.store(value, target, align=1)


def emit_fma(builder: Any, a: Any, b: Any, c: Any) -> Any:
    kind = ir.FunctionType(FLOATS, [FLOATS] * 3)
    function = cgutils.get_or_insert_function(builder.module, kind, f"llvm.fmuladd.v{LANES}f32")
    return builder.call(function, [a, b, c])


load = operation(gives_vector=True)(emit_load)
store = operation(gives_vector=False)(emit_store)
fma = operation(gives_vector=True)(emit_fma)


@operation(gives_vector=True)
def splat(builder: Any, number: Any) -> Any:
    is_whole = isinstance(number.type, ir.IntType)
    return _splat(builder, builder.sitofp(number, ir.FloatType()) if is_whole else number)


@operation(gives_vector=True)
def load_words(builder: Any, first: Any, second: Any) -> Any:
    """In bf16, each word pairs an element of both rows. In fp32 the first row fills them."""
    if first.type.pointee != _HALF:
        return emit_load(builder, first, _INT(0))
    high = builder.shl(_widened(builder, second), _WORDS(16))
    return builder.bitcast(builder.or_(_widened(builder, first), high), FLOATS)


@operation(gives_vector=True)
def multiply_add(builder: Any, pointer: Any, index: Any, vector: Any, sums: Any) -> Any:
    """Adds one word times each word of the vector. For pairs, that is their dot product."""
    word = _splat(builder, builder.load(builder.gep(pointer, [index]), align=1))
    if word.type == FLOATS:
        return emit_fma(builder, word, vector, sums)
    pairs = word, builder.bitcast(vector, _WORDS)
    if _NATIVE_BFLOAT16:
        return _by_register(builder, "dpbf16ps", ir.FloatType(), sums, *pairs)
    for pick, operand in ((builder.shl, 16), (builder.and_, -1 << 16)):
        halves = (builder.bitcast(pick(each, _WORDS(operand)), FLOATS) for each in pairs)
        sums = emit_fma(builder, next(halves), next(halves), sums)
    return sums


@operation(gives_vector=True)
def where_at_most(builder: Any, a: Any, b: Any, then: Any, otherwise: Any) -> Any:
    """A NaN takes `otherwise`."""
    return builder.select(builder.fcmp_ordered("<=", a, b), then, otherwise)


@operation(gives_vector=False)
def add_to_doubles(builder: Any, pointer: Any, index: Any, value: Any) -> None:
    target = _vector_at(builder, pointer, index)
    wide = builder.fpext(value, target.type.pointee)
    builder.store(builder.fadd(builder.load(target, align=1), wide), target, align=1)


@operation(gives_vector=False)
def prefetch(builder: Any, pointer: Any, index: Any) -> None:
    address = builder.bitcast(builder.gep(pointer, [index]), cgutils.voidptr_t)
    kind = ir.FunctionType(ir.VoidType(), [address.type, _INT, _INT, _INT])
    function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
    for_reading = _INT(0)
    into_every_cache = _INT(3)
    is_data = _INT(1)
    builder.call(function, [address, for_reading, into_every_cache, is_data])


@operation(gives_vector=False)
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
    apply = operation(gives_vector=True)(lambda builder, a, b: getattr(builder, instruction)(a, b))
    overload(sign)(lambda a, b: (lambda a, b: apply(a, b)) if a == b == _vector else None)


_define_operator(operator.add, "fadd")
_define_operator(operator.sub, "fsub")
_define_operator(operator.mul, "fmul")
