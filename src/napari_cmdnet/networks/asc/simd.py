"""Float32 vectors for numba, as portable LLVM IR that becomes AVX-512, AVX2 or NEON.

Memory is addressed by plain integers, in bytes, and nothing here checks bounds. numba's disk
cache does not notice changes to this file: touch `cpu_kernels.py` after editing it.
"""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import config, extending, types
from numba.core import cgutils
from numba.core.codegen import get_host_cpu_features
from numba.extending import models, register_model

_FORCED_FEATURES = getattr(config, "CPU_FEATURES", None)
_HAS_AVX512 = "+avx512f" in (
    get_host_cpu_features() if _FORCED_FEATURES is None else _FORCED_FEATURES
)

FLOAT_BYTES = 4
NARROW = 8
WIDE = 32 if _HAS_AVX512 else 16
# Rows of a matrix tile: enough sums in flight to hide the latency, and few enough for registers.
NARROW_ROWS = 8
WIDE_ROWS = 8 if _HAS_AVX512 else 6

_FLOAT, _INT32 = ir.FloatType(), ir.IntType(32)

intrinsic: Any = extending.intrinsic  # callers omit the first parameter, which its stubs keep


class Vector(types.Type):
    def __init__(self, lanes: int) -> None:
        self.lanes = lanes
        super().__init__(name=f"float32x{lanes}")


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: Vector) -> None:
        super().__init__(manager, vector, ir.VectorType(_FLOAT, vector.lanes))


def _emit(signature: Any, emit: Callable[..., Any]) -> tuple[Any, Callable[..., Any]]:
    """What `intrinsic` expects, from a function of the IR builder and the arguments."""

    def generate(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        value = emit(builder, *arguments)
        return context.get_dummy_value() if signature.return_type is types.void else value

    return signature, generate


def _load(builder: Any, address: Any, kind: Any) -> Any:
    return builder.load(builder.inttoptr(address, kind.as_pointer()), align=FLOAT_BYTES)


def _store(builder: Any, address: Any, value: Any) -> None:
    builder.store(value, builder.inttoptr(address, value.type.as_pointer()), align=FLOAT_BYTES)


def _broadcast(builder: Any, value: Any, kind: Any) -> Any:
    if value.type == kind:
        return value
    first = builder.insert_element(kind(None), value, _INT32(0))
    return builder.shuffle_vector(first, first, ir.VectorType(_INT32, kind.count)(None))


def _multiply_add(builder: Any, factor: Any, vector: Any, addend: Any) -> Any:
    kind = vector.type
    function = cgutils.get_or_insert_function(
        builder.module, ir.FunctionType(kind, [kind] * 3), f"llvm.fmuladd.v{kind.count}f32"
    )
    return builder.call(function, [_broadcast(builder, factor, kind), vector, addend])


@intrinsic(prefer_literal=True)
def zeros(_: Any, lanes: Any) -> Any:
    kind = ir.VectorType(_FLOAT, lanes.literal_value)
    return _emit(Vector(kind.count)(lanes), lambda builder, _: kind(None))


@intrinsic
def byte_size(_: Any, vector: Any) -> Any:
    size = ir.IntType(64)(vector.lanes * FLOAT_BYTES)
    return _emit(types.int64(vector), lambda builder, _: size)


@intrinsic
def load(_: Any, address: Any, like: Any) -> Any:
    return _emit(like(types.int64, like), lambda builder, at, v: _load(builder, at, v.type))


@intrinsic
def store(_: Any, address: Any, vector: Any) -> Any:
    return _emit(types.void(types.int64, vector), _store)


@intrinsic
def add(_: Any, a: Any, b: Any) -> Any:
    return _emit(a(a, a), lambda builder, a, b: builder.fadd(a, b))


@intrinsic
def subtract(_: Any, a: Any, b: Any) -> Any:
    return _emit(a(a, a), lambda builder, a, b: builder.fsub(a, b))


@intrinsic
def multiply_add(_: Any, factor: Any, vector: Any, addend: Any) -> Any:
    """factor × vector + addend, for a factor that is a vector or a number."""
    factor = factor if isinstance(factor, Vector) else types.float32
    return _emit(vector(factor, vector, vector), _multiply_add)


@intrinsic
def at_least(_: Any, vector: Any, floor: Any) -> Any:
    """Raise the lanes below `floor` to it. NaN stays NaN."""

    def emit(builder: Any, vector: Any, floor: Any) -> Any:
        floor = _broadcast(builder, floor, vector.type)
        return builder.select(builder.fcmp_ordered("<", vector, floor), floor, vector)

    return _emit(vector(vector, types.float32), emit)


@intrinsic
def lane_sum(_: Any, vector: Any) -> Any:
    def emit(builder: Any, vector: Any) -> Any:
        while (half := vector.type.count // 2) > 0:
            mask = ir.VectorType(_INT32, half)
            low = builder.shuffle_vector(vector, vector, mask(list(range(half))))
            high = builder.shuffle_vector(vector, vector, mask(list(range(half, 2 * half))))
            vector = builder.fadd(low, high)
        return builder.extract_element(vector, _INT32(0))

    return _emit(types.float32(vector), emit)


@intrinsic(prefer_literal=True)
def multiply_tile(
    _: Any, rows: Any, lanes: Any, c: Any, a: Any, b: Any, depth: Any, accumulate: Any
) -> Any:
    """C = A B, or C += A B, for a C of `rows` × `lanes` that stays in registers.

    Each matrix is (address, bytes between rows, bytes between columns). The columns of B and C
    must be adjacent.
    """
    kind = ir.VectorType(_FLOAT, lanes.literal_value)
    row_numbers = [ir.IntType(64)(row) for row in range(rows.literal_value)]

    def emit(builder: Any, _: Any, __: Any, c: Any, a: Any, b: Any, depth: Any, keep: Any) -> None:
        def advance(address: Any, stride: Any, steps: Any) -> Any:
            return builder.add(address, builder.mul(stride, steps))

        c, a, b = (cgutils.unpack_tuple(builder, matrix) for matrix in (c, a, b))
        targets = [advance(c[0], c[1], row) for row in row_numbers]
        sums = [cgutils.alloca_once_value(builder, kind(None)) for _ in row_numbers]
        with cgutils.for_range(builder, depth) as loop:
            b_row = _load(builder, advance(b[0], b[1], loop.index), kind)
            a_column = advance(a[0], a[2], loop.index)
            for row, total in zip(row_numbers, sums, strict=True):
                factor = _load(builder, advance(a_column, a[1], row), _FLOAT)
                builder.store(_multiply_add(builder, factor, b_row, builder.load(total)), total)
        with builder.if_then(keep):
            for target, total in zip(targets, sums, strict=True):
                earlier = _load(builder, target, kind)
                builder.store(builder.fadd(builder.load(total), earlier), total)
        for target, total in zip(targets, sums, strict=True):
            _store(builder, target, builder.load(total))

    return _emit(types.void(rows, lanes, c, a, b, types.int64, types.boolean), emit)
