"""Sixteen float32 lanes as a numba type, and the few scalar operations that numba lacks.

LLVM maps the lanes to whatever vectors the processor has. Nothing here may be reassociated or contracted, so results
are the same with any of them. Arrays hold float32, bfloat16 as uint16, int8, or float8 as uint8, and are indexed as if
flat.
"""

from collections.abc import Callable
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, register_model

LANES = 16
_FLOAT, _WORD, _HALF_WORD = ir.FloatType(), ir.IntType(32), ir.IntType(16)
_VECTOR = ir.VectorType(_FLOAT, LANES)

compiled = numba.njit(cache=True, nogil=True, error_model="numpy")
compiled_parallel = numba.njit(cache=True, nogil=True, error_model="numpy", parallel=True)


class _LanesType(types.Type):
    def __init__(self) -> None:
        super().__init__("Lanes")


@register_model(_LanesType)
class _LanesModel(models.PrimitiveModel):
    def __init__(self, manager: Any, numba_type: Any) -> None:
        super().__init__(manager, numba_type, _VECTOR)


_LANES = _LanesType()
Lowering = tuple[Any, Callable[..., Any]]


def _like(value: Any, element: Any) -> Any:
    return ir.VectorType(element, LANES) if isinstance(value.type, ir.VectorType) else element


def _constant(value: Any, number: int) -> Any:
    return ir.Constant(_like(value, _WORD), [number] * LANES if isinstance(value.type, ir.VectorType) else number)


def _pointer(context: Any, builder: Any, array_type: Any, array: Any, index: Any, wide: bool) -> tuple[Any, Any]:
    element = _FLOAT if array_type.dtype == types.float32 else ir.IntType(array_type.dtype.bitwidth)
    stored = ir.VectorType(element, LANES) if wide else element
    address = builder.gep(context.make_array(array_type)(context, builder, array).data, [index])
    return builder.bitcast(address, stored.as_pointer()), stored


def _from_float8(builder: Any, byte: Any) -> Any:
    """Without a float32 subnormal on the way, which would be slow."""
    bits, real = builder.zext(byte, _like(byte, _WORD)), _like(byte, _FLOAT)
    size = builder.and_(bits, _constant(byte, 0x7F))
    normal = builder.add(builder.shl(size, _constant(byte, 20)), _constant(byte, 120 << 23))
    small = builder.fmul(builder.sitofp(size, real), builder.bitcast(_constant(byte, (127 - 9) << 23), real))
    chosen = builder.select(
        builder.icmp_signed("<", size, _constant(byte, 8)), builder.bitcast(small, bits.type), normal
    )
    return builder.bitcast(builder.or_(chosen, builder.shl(builder.xor(bits, size), _constant(byte, 24))), real)


def _reader(result: Any) -> Any:
    def typer(_: Any, array: Any, index: Any) -> Lowering:
        def emit(context: Any, builder: Any, _: Any, args: Any) -> Any:
            pointer, stored = _pointer(context, builder, array, args[0], args[1], result is _LANES)
            value = builder.load(pointer, align=1, typ=stored)
            if array.dtype == types.float32:
                return value
            if array.dtype == types.int8:
                return builder.sitofp(value, _like(value, _FLOAT))
            if array.dtype == types.uint8:
                return _from_float8(builder, value)
            bits = builder.shl(builder.zext(value, _like(value, _WORD)), _constant(value, 16))
            return builder.bitcast(bits, _like(value, _FLOAT))

        return result(array, types.intp), emit

    return intrinsic(typer)


def _writer(kind: Any) -> Any:
    def typer(_: Any, array: Any, index: Any, value: Any) -> Lowering:
        def emit(context: Any, builder: Any, _: Any, args: Any) -> None:
            stored = args[2]
            if array.dtype != types.float32:
                bits = builder.bitcast(stored, _like(stored, _WORD))
                odd = builder.and_(builder.lshr(bits, _constant(bits, 16)), _constant(bits, 1))
                rounded = builder.add(builder.add(bits, _constant(bits, 0x7FFF)), odd)
                stored = builder.trunc(builder.lshr(rounded, _constant(bits, 16)), _like(bits, _HALF_WORD))
            builder.store(stored, _pointer(context, builder, array, args[0], args[1], kind is _LANES)[0], align=2)

        return types.void(array, types.intp, kind), emit

    return intrinsic(typer)


load, store = _reader(_LANES), _writer(_LANES)
get, put = _reader(types.float32), _writer(types.float32)


def _spread(builder: Any, vector: Any, value: Any) -> Any:
    first = builder.insert_element(ir.Constant(vector, None), value, _WORD(0))
    return builder.shuffle_vector(first, first, ir.Constant(ir.VectorType(_WORD, LANES), None))


@intrinsic
def splat(_: Any, value: Any) -> Lowering:
    def emit(_: Any, builder: Any, signature: Any, args: Any) -> Any:
        return _spread(builder, _VECTOR, args[0])

    return _LANES(types.float32), emit


@intrinsic
def fma(_: Any, a: Any, b: Any, c: Any) -> Lowering:
    """`a * b + c` with one rounding, of lanes or of scalars."""
    kind, name = (_LANES, f"llvm.fma.v{LANES}f32") if a == _LANES else (types.float32, "llvm.fma.f32")

    def emit(_: Any, builder: Any, signature: Any, args: Any) -> Any:
        function = ir.FunctionType(args[0].type, [args[0].type] * 3)
        return builder.call(cgutils.get_or_insert_function(builder.module, function, name), args)

    return kind(kind, kind, kind), emit


@intrinsic
def field(_: Any, lanes: Any, shift: Any, mask: Any) -> Lowering:
    """`floor(lanes) >> shift & mask`."""

    def emit(_: Any, builder: Any, signature: Any, args: Any) -> Any:
        words = ir.VectorType(_WORD, LANES)
        floor = cgutils.get_or_insert_function(
            builder.module, ir.FunctionType(_VECTOR, [_VECTOR]), f"llvm.floor.v{LANES}f32"
        )
        shifts, masks = (_spread(builder, words, number) for number in args[1:])
        whole = builder.fptosi(builder.call(floor, args[:1]), words)
        return builder.sitofp(builder.and_(builder.ashr(whole, shifts), masks), _VECTOR)

    return _LANES(_LANES, types.int32, types.int32), emit


@intrinsic
def total(_: Any, lanes: Any) -> Lowering:
    """Sum the lanes by adding the upper half to the lower, four times."""

    def emit(_: Any, builder: Any, signature: Any, args: Any) -> Any:
        value, width = args[0], LANES // 2
        while width:
            halves = [ir.Constant(ir.VectorType(_WORD, width), list(range(at, at + width))) for at in (0, width)]
            value, width = builder.fadd(*(builder.shuffle_vector(value, value, half) for half in halves)), width // 2
        return builder.extract_element(value, _WORD(0))

    return types.float32(_LANES), emit


@intrinsic
def _power_of_two(_: Any, exponent: Any) -> Lowering:
    def emit(_: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.bitcast(builder.shl(builder.add(builder.fptosi(args[0], _WORD), _WORD(127)), _WORD(23)), _FLOAT)

    return types.float32(types.float32), emit


@compiled
def exp(x: np.float32) -> np.float32:
    """e^x, for x clamped to ±87. Unlike libm's it vectorises, and a loop's body and tail give the same bits."""
    x = min(max(x, np.float32(-87)), np.float32(87))
    twos = np.rint(x * np.float32(1.4426950408889634))
    rest = fma(twos, -1.428606765330187e-06, fma(twos, -0.693145751953125, x))  # ln 2, in two parts
    series = np.float32(1 / 5040)
    for coefficient in (1 / 720, 1 / 120, 1 / 24, 1 / 6, 1 / 2, 1.0, 1.0):
        series = fma(series, rest, coefficient)
    return series * _power_of_two(twos)


@numba.njit(inline="always")
def dot(a: np.ndarray, a_at: int, b: np.ndarray, b_at: int, size: int) -> np.float32:
    sums = splat(0)
    body = size - size % LANES
    for i in range(0, body, LANES):
        sums = fma(load(a, a_at + i), load(b, b_at + i), sums)
    result = total(sums)
    for i in range(body, size):
        result = fma(get(a, a_at + i), get(b, b_at + i), result)
    return result
