"""Float32 vectors for numba, as portable LLVM IR that becomes AVX-512, AVX2 or NEON.

Each `intrinsic` below is called from a kernel as its docstring says, without the first parameter.
Its body runs once, at compile time: it gets the numba *types* of the arguments, and returns a
signature and a function that emits the IR for their *values*.

Memory is addressed by plain integers, in bytes, and nothing here checks bounds. numba's disk
cache does not notice changes to this file: after editing it, touch the files that import it.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from llvmlite import ir
from numba import config, extending, njit, types
from numba.core import cgutils
from numba.core.base import BaseContext
from numba.core.codegen import get_host_cpu_features
from numba.core.typing import Context, Signature
from numba.extending import models, register_model
from numpy.typing import NDArray

_FORCED_FEATURES = getattr(config, "CPU_FEATURES", None)
_FEATURES = get_host_cpu_features() if _FORCED_FEATURES is None else _FORCED_FEATURES
_HAS_AVX512 = "+avx512f" in _FEATURES

FLOAT_BYTES = 4
# The lengths of vector, in lanes. A medium one fills a register, and a wide one two.
NARROW = 8
MEDIUM = 16 if _HAS_AVX512 else 8
WIDE = 2 * MEDIUM
# Rows of a matrix tile: enough sums in flight to hide the latency, and few enough for registers.
NARROW_ROWS = 8
WIDE_ROWS = 8 if _HAS_AVX512 else 6

_FLOAT = ir.FloatType()
_INT32 = ir.IntType(32)
_INT64 = ir.IntType(64)

# What an intrinsic returns to numba: its signature, and the function that generates its code.
_Definition = tuple[Signature, Callable[..., ir.Value]]
_Operation = Callable[[ir.IRBuilder, ir.Value, ir.Value], ir.Value]

# Vectors have no Python type, so the functions that take them can have no wrappers.
_NO_WRAPPERS: dict[str, Any] = {"no_cpython_wrapper": True, "no_cfunc_wrapper": True}
kernel = njit(nogil=True, cache=True, error_model="numpy")
"""Compiles a function that Python calls."""
routine = njit(error_model="numpy", **_NO_WRAPPERS)
"""Compiles a function that only kernels call."""
inlined = njit(error_model="numpy", forceinline=True, **_NO_WRAPPERS)
"""Compiles a function into each kernel that calls it."""

intrinsic: Any = extending.intrinsic  # callers omit the first parameter, which its stubs keep


class Vector(types.Type):
    """The numba type of a vector of `lanes` float32 values."""

    def __init__(self, lanes: int) -> None:
        self.lanes = lanes
        super().__init__(name=f"float32x{lanes}")


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    """Tells numba to hold a `Vector` as one of LLVM's own."""

    def __init__(self, manager: object, vector: Vector) -> None:
        super().__init__(manager, vector, ir.VectorType(_FLOAT, vector.lanes))


def _define(signature: Signature, emit: Callable[..., ir.Value | None]) -> _Definition:
    """Make what `intrinsic` expects from `emit`, a function of the IR builder and the arguments."""

    def generate(
        context: BaseContext, builder: ir.IRBuilder, _: Signature, arguments: Sequence[ir.Value]
    ) -> ir.Value:
        value = emit(builder, *arguments)
        return context.get_dummy_value() if signature.return_type is types.void else value

    return signature, generate


def _operand(given: types.Type) -> types.Type:
    """Return the type as which an argument is taken: a vector as it is, any number as float32."""
    return given if isinstance(given, Vector) else types.float32


def _emit_load(builder: ir.IRBuilder, address: ir.Value, ir_type: ir.Type) -> ir.Value:
    pointer = builder.inttoptr(address, ir_type.as_pointer())
    return builder.load(pointer, align=FLOAT_BYTES)


def _emit_store(builder: ir.IRBuilder, address: ir.Value, value: ir.Value) -> None:
    pointer = builder.inttoptr(address, value.type.as_pointer())
    builder.store(value, pointer, align=FLOAT_BYTES)


def _emit_broadcast(builder: ir.IRBuilder, value: ir.Value, ir_type: ir.VectorType) -> ir.Value:
    """Repeat a number in every lane. A vector stays as it is."""
    if value.type == ir_type:
        return value
    first = builder.insert_element(ir_type(None), value, _INT32(0))
    lane_zero_everywhere = ir.VectorType(_INT32, ir_type.count)(None)
    return builder.shuffle_vector(first, first, lane_zero_everywhere)


def _emit_multiply_add(
    builder: ir.IRBuilder, factor: ir.Value, vector: ir.Value, addend: ir.Value
) -> ir.Value:
    ir_type = vector.type
    function = cgutils.get_or_insert_function(
        builder.module, ir.FunctionType(ir_type, [ir_type] * 3), f"llvm.fmuladd.v{ir_type.count}f32"
    )
    factor = _emit_broadcast(builder, factor, ir_type)
    return builder.call(function, [factor, vector, _emit_broadcast(builder, addend, ir_type)])


def _emit_at_least(builder: ir.IRBuilder, vector: ir.Value, floor: ir.Value) -> ir.Value:
    return builder.select(builder.fcmp_ordered("<", vector, floor), floor, vector)


def _emit_at_most(builder: ir.IRBuilder, vector: ir.Value, ceiling: ir.Value) -> ir.Value:
    return builder.select(builder.fcmp_ordered(">", vector, ceiling), ceiling, vector)


@inlined
def address(array: NDArray[np.generic]) -> int:
    """Return the address of an array's first element."""
    return int(np.int64(array.ctypes.data))


@intrinsic(prefer_literal=True)
def zeros(_: Context, lanes: types.IntegerLiteral) -> _Definition:
    """Return a vector of zeros. `lanes` must be a constant."""
    ir_type = ir.VectorType(_FLOAT, lanes.literal_value)
    result = Vector(ir_type.count)
    return _define(result(lanes), lambda builder, _: ir_type(None))


@intrinsic
def byte_size(_: Context, vector: Vector) -> _Definition:
    """Return the size of a vector in bytes, as a constant."""
    size = _INT64(vector.lanes * FLOAT_BYTES)
    return _define(types.int64(vector), lambda builder, _: size)


@intrinsic
def load(_: Context, address: types.Integer, like: Vector) -> _Definition:
    """Read a vector with as many lanes as `like`."""

    def emit(builder: ir.IRBuilder, address: ir.Value, like: ir.Value) -> ir.Value:
        return _emit_load(builder, address, like.type)

    return _define(like(types.int64, like), emit)


@intrinsic
def store(_: Context, address: types.Integer, vector: Vector) -> _Definition:
    """Write a vector."""
    return _define(types.void(types.int64, vector), _emit_store)


@intrinsic
def store_bytes(_: Context, address: types.Integer, vector: Vector) -> _Definition:
    """Write the whole part of each lane as one byte. The lanes must be from 0 to below 256."""

    def emit(builder: ir.IRBuilder, address: ir.Value, vector: ir.Value) -> None:
        whole = builder.fptosi(vector, ir.VectorType(_INT32, vector.type.count))
        as_bytes = builder.trunc(whole, ir.VectorType(ir.IntType(8), vector.type.count))
        _emit_store(builder, address, as_bytes)

    return _define(types.void(types.int64, vector), emit)


def _lane_by_lane(vector: Vector, other: types.Type, emit: _Operation) -> _Definition:
    """Define an operation on a vector and either another vector or a number."""
    return _define(
        vector(vector, _operand(other)),
        lambda builder, a, b: emit(builder, a, _emit_broadcast(builder, b, a.type)),
    )


@intrinsic
def add(_: Context, a: Vector, b: types.Type) -> _Definition:
    """Return a + b, for a `b` that is a vector or a number."""
    return _lane_by_lane(a, b, ir.IRBuilder.fadd)


@intrinsic
def subtract(_: Context, a: Vector, b: types.Type) -> _Definition:
    """Return a - b, for a `b` that is a vector or a number."""
    return _lane_by_lane(a, b, ir.IRBuilder.fsub)


@intrinsic
def multiply(_: Context, a: Vector, b: types.Type) -> _Definition:
    """Return a × b, for a `b` that is a vector or a number."""
    return _lane_by_lane(a, b, ir.IRBuilder.fmul)


@intrinsic
def multiply_add(_: Context, factor: types.Type, vector: Vector, addend: types.Type) -> _Definition:
    """Return factor × vector + addend. The factor and the addend are vectors or numbers."""
    return _define(vector(_operand(factor), vector, _operand(addend)), _emit_multiply_add)


@intrinsic
def at_least(_: Context, vector: Vector, floor: types.Type) -> _Definition:
    """Raise the lanes below `floor`, which is a vector or a number, to it. NaN stays NaN."""
    return _lane_by_lane(vector, floor, _emit_at_least)


@intrinsic
def at_most(_: Context, vector: Vector, ceiling: types.Type) -> _Definition:
    """Lower the lanes above `ceiling`, which is a vector or a number, to it. NaN stays NaN."""
    return _lane_by_lane(vector, ceiling, _emit_at_most)


def _across_lanes(vector: Vector, combine: _Operation) -> _Definition:
    """Define a reduction that combines a vector's halves until one lane is left."""

    def emit(builder: ir.IRBuilder, vector: ir.Value) -> ir.Value:
        while vector.type.count > 1:
            half = vector.type.count // 2
            mask = ir.VectorType(_INT32, half)
            low = builder.shuffle_vector(vector, vector, mask(list(range(half))))
            high = builder.shuffle_vector(vector, vector, mask(list(range(half, 2 * half))))
            vector = combine(builder, low, high)
        return builder.extract_element(vector, _INT32(0))

    return _define(types.float32(vector), emit)


@intrinsic
def lane_sum(_: Context, vector: Vector) -> _Definition:
    """Return the sum of a vector's lanes."""
    return _across_lanes(vector, ir.IRBuilder.fadd)


@intrinsic
def lane_min(_: Context, vector: Vector) -> _Definition:
    """Return the least of a vector's lanes."""
    return _across_lanes(vector, _emit_at_most)


@intrinsic
def lane_max(_: Context, vector: Vector) -> _Definition:
    """Return the greatest of a vector's lanes."""
    return _across_lanes(vector, _emit_at_least)


@intrinsic(prefer_literal=True)
def multiply_tile(
    _: Context,
    rows: types.IntegerLiteral,
    lanes: types.IntegerLiteral,
    c: types.UniTuple,
    a: types.UniTuple,
    b: types.UniTuple,
    depth: types.Integer,
    accumulate: types.Boolean,
) -> _Definition:
    """Compute C = A B, or C += A B, for a C of `rows` × `lanes` that stays in registers.

    Each matrix is (address, bytes between rows, bytes between columns). The columns of B and C
    must be adjacent. A has `depth` columns.
    """
    row_type = ir.VectorType(_FLOAT, lanes.literal_value)
    row_numbers = [_INT64(row) for row in range(rows.literal_value)]

    def emit(
        builder: ir.IRBuilder,
        _rows: ir.Value,
        _lanes: ir.Value,
        c: ir.Value,
        a: ir.Value,
        b: ir.Value,
        depth: ir.Value,
        accumulate: ir.Value,
    ) -> None:
        def advance(address: ir.Value, stride: ir.Value, steps: ir.Value) -> ir.Value:
            return builder.add(address, builder.mul(stride, steps))

        c_address, c_row_stride, _ = cgutils.unpack_tuple(builder, c)
        a_address, a_row_stride, a_column_stride = cgutils.unpack_tuple(builder, a)
        b_address, b_row_stride, _ = cgutils.unpack_tuple(builder, b)
        targets = [advance(c_address, c_row_stride, row) for row in row_numbers]
        sums = [cgutils.alloca_once_value(builder, row_type(None)) for _ in row_numbers]
        with cgutils.for_range(builder, depth) as loop:
            b_row = _emit_load(builder, advance(b_address, b_row_stride, loop.index), row_type)
            a_column = advance(a_address, a_column_stride, loop.index)
            for row, total in zip(row_numbers, sums, strict=True):
                factor = _emit_load(builder, advance(a_column, a_row_stride, row), _FLOAT)
                updated = _emit_multiply_add(builder, factor, b_row, builder.load(total))
                builder.store(updated, total)
        with builder.if_then(accumulate):
            for target, total in zip(targets, sums, strict=True):
                earlier = _emit_load(builder, target, row_type)
                builder.store(builder.fadd(builder.load(total), earlier), total)
        for target, total in zip(targets, sums, strict=True):
            _emit_store(builder, target, builder.load(total))

    return _define(types.void(rows, lanes, c, a, b, types.int64, types.boolean), emit)
